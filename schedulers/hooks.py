"""Code of an author's that a kernel runs around each tile, whatever the scheduler."""

import difflib
import functools
from collections.abc import Iterable
from typing import Any, Literal

from cutlass import Int32

from .protocol import FieldAccess, Tile, Traced, Work, require_frozen

Point = Literal["dealt", "load", "loaded", "multiply", "multiplied", "joined", "stored"]
"""What a CTA is about to do with a work record, or has just done."""


class Hooks(Traced):
    """Subclass it as a frozen dataclass, and override any of its methods. One full warp runs each."""

    def before_loads(self, tile: Tile, worker: FieldAccess) -> None:
        """Runs before anything is read for a tile, or for a split of it, whose K is then `tile.block.k`."""

    def after_stores(self, tile: Tile, worker: FieldAccess) -> None:
        """Runs once for each tile, when all of it has been stored."""

    def at(self, point: Point, turn: Int32, work: Work, worker: FieldAccess) -> None:
        """Runs in each CTA at each point of its `turn`-th record. Here `worker` writes once for each CTA."""


def checked_hooks(given: object) -> tuple[Hooks, ...]:
    """One or several, as a tuple."""
    hooks = () if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)
    for each in hooks:
        if not isinstance(each, Hooks):
            raise TypeError(f"hooks must be instances of cute_kernels.schedulers.Hooks, not {each!r}")
        require_frozen(name := f"hooks {type(each).__name__}", each)
        if not any(defining([each], method) for method in ("before_loads", "after_stores", "at")):
            raise TypeError(f"{name} must override before_loads, after_stores or at")
        kind: Any = type(each)
        for method in "before_loads", "after_stores":
            if not defining([each], method) and (near := _misspelling(kind, method)):
                raise TypeError(f"{name} has a method {near}, which is never called: name it {method}")
    return hooks


@functools.lru_cache(maxsize=256)
def _misspelling(kind: type, method: str) -> str | None:
    others = [x for x in dir(kind) if x != method and x[0] != "_" and callable(getattr(kind, x))]
    return next(iter(difflib.get_close_matches(method, others, 1, cutoff=0.9)), None)


def defining(hooks: Iterable[Hooks], method: str) -> list[Hooks]:
    """Those that override a method. What none overrides is compiled out."""
    return [each for each in hooks if getattr(type(each), method) is not getattr(Hooks, method)]
