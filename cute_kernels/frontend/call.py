"""The arguments of one public call."""

import difflib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..epilogues import BoundEpilogue
from ..heuristics.config import Config
from ..schedulers import Scheduler
from ..schedulers.hooks import checked_hooks
from .description import signature_of

Epilogues = BoundEpilogue | Sequence[BoundEpilogue]

MISTAKES = (AttributeError, TypeError, RuntimeError, IndexError)
"""What a wrong argument may raise while its signature is read. Planning then says what is wrong."""

_NUMBERS = frozenset({float, int, np.float32, np.float64})
_CHAINS = list, tuple
_ONE = 1.0  # the default alpha, which `signature` knows by its identity


class Call(NamedTuple):
    a: Tensor
    b: Tensor
    grouped: bool = False
    offs: Tensor | None = None
    counts: Tensor | None = None
    gather: Tensor | None = None
    c: Tensor | None = None
    alpha: float | Tensor = _ONE
    beta: float | Tensor | None = None
    bias: Tensor | None = None
    activation: str | Callable[..., Any] | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    outer_a: Tensor | None = None  # the `outer` of a `Quantized`
    outer_b: Tensor | None = None
    out: Tensor | None = None
    out_dtype: torch.dtype | None = None
    scheduler: Scheduler | None = None
    config: Config | None = None
    epilogue: Epilogues | None = None
    precision: str | None = None  # what the operands are to be quantised to first. No plan sees one
    packing: str = ""  # what the operands hold, if they are those of a `Quantized`. It comes last

    @property
    def c_factor(self) -> float | Tensor:
        """Beta. Left out, it is 1 where there is a C, as in `torch.addmm`."""
        if self.beta is None:
            return 0.0 if self.c is None else 1.0
        return self.beta

    @property
    def authored(self) -> list[Any]:
        """The options that may be a user's code."""
        parts: list[Any] = [self.activation, self.scheduler]
        parts += [each.declared.function for each in chain_of(self.epilogue)]
        if isinstance(self.config, Config):
            parts += [self.config.space, *checked_hooks(self.config.hooks)]
        return [part for part in parts if part is not None and not isinstance(part, str)]

    def tensors(self) -> dict[str, Tensor]:
        given = zip(self._fields, self, strict=True)
        return {name: x for name, x in given if x is not None and isinstance(x, Tensor)}

    def signature(self, rooms: list[int]) -> tuple[Any, ...]:
        """All that a plan depends on: no tensor's values, and of alpha and beta only whether they matter.

        See `signature_of` for `rooms`. Every call runs this, and a loop over the fields takes twice as long.
        """
        return (
            self.a is None or signature_of(self.a, rooms),
            self.b is None or signature_of(self.b, rooms),
            self.grouped,
            self.offs is None or signature_of(self.offs, rooms),
            self.counts is None or signature_of(self.counts, rooms),
            self.gather is None or signature_of(self.gather, rooms),
            self.c is None or signature_of(self.c, rooms),
            (False, True) if self.alpha is _ONE else _of_coefficient(self.alpha, rooms),
            None if self.beta is None else _of_coefficient(self.beta, rooms),
            self.bias is None or signature_of(self.bias, rooms),
            self.activation,
            self.scale_a is None or signature_of(self.scale_a, rooms),
            self.scale_b is None or signature_of(self.scale_b, rooms),
            self.outer_a is None or signature_of(self.outer_a, rooms),
            self.outer_b is None or signature_of(self.outer_b, rooms),
            self.out is None or signature_of(self.out, rooms),
            self.out_dtype,
            self.scheduler,
            self.config,
            self.epilogue is None or epilogue_signature(self.epilogue, rooms),
            self.packing,
        )


def chain_of(epilogue: Any) -> Sequence[BoundEpilogue]:
    """The epilogues that a call was given, in the order in which they apply."""
    if epilogue is None:
        return ()
    return epilogue if isinstance(epilogue, _CHAINS) else (epilogue,)


def epilogue_values(call: Call) -> list[Any]:
    """The tensors and floats of its epilogues' fields."""
    return [x for each in chain_of(call.epilogue) if isinstance(each, BoundEpilogue) for x in each.values]


def epilogue_signature(epilogue: Epilogues, rooms: list[int]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for each in chain_of(epilogue):
        parts.append(each.declared)
        for x in each.values:  # a comprehension would slow every call
            parts.append(signature_of(x, rooms) if isinstance(x, Tensor) else type(x))
    return tuple(parts)


def _of_coefficient(value: Any, rooms: list[int]) -> Any:
    if type(value) in _NUMBERS:
        return value == 0, value == 1
    return signature_of(value, rooms) if isinstance(value, Tensor) else value


def refuse_unknown(function: str, given: Iterable[str], accepted: Collection[str]) -> None:
    """Raise for a keyword that a public function does not take, and name the one that was likely meant."""
    name = next((name for name in given if name not in accepted), None)
    if name is None:
        return
    if name in ("offs", "counts", "gather"):
        advice = "that is for grouped_mm"
    elif name in ("epilogue", "precision", "out_format", "outer"):
        advice = "that is for gemm and grouped_mm"
    elif name in Config.__dataclass_fields__:
        advice = f"pass config=Config({name}=...)"
    elif name.lower().startswith("trans"):
        advice = "a transpose is a view, so pass a.mT or b.mT"
    else:
        advice = f"the nearest is {difflib.get_close_matches(name.lower(), accepted, 1, 0)[0]!r}"
    raise TypeError(f"{function} has no option {name!r}: {advice}. It takes {', '.join(accepted)}") from None
