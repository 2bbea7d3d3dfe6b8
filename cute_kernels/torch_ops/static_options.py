"""Names for what a torch operator's schema cannot hold: a scheduler, a config and an author's activation."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..frontend.call import Call
from ..heuristics.config import Config
from ..runtime import cache, fingerprint
from ..schedulers import Scheduler


class StaticOptions(NamedTuple):
    """An operator gets their name in its `knobs` argument."""

    activation: Callable[..., Any] | None = None
    scheduler: Scheduler | None = None
    config: Config | None = None


_named = {"": StaticOptions()}
_twins: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def constant_result(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that it spends importing the compiler."""
    function._dynamo_marked_constant = True
    return function


def name_of(activation: Callable[..., Any] | None, scheduler: Scheduler | None, config: Config | None) -> str:
    """A name that follows from the values alone, so that torch's caches of compiled graphs may keep it."""
    if activation is None and scheduler is None and config is None:
        return ""
    return _register(activation, _take_apart(scheduler), _take_apart(config))


def of_call(call: Call) -> tuple[str | None, str]:
    """An operator's `activation` and `knobs`."""
    own, built_in = (call.activation, None) if callable(call.activation) else (None, call.activation)
    return built_in, name_of(own, call.scheduler, call.config)


def named(name: str) -> StaticOptions:
    if name not in _named:
        raise ValueError(
            f"this process has made no call with the scheduler, config and activation named {name!r}:"
            " make one, or trace the graph again"
        )
    return _named[name]


def pinned(value: Any) -> Any:
    """A number as a constant of the graph, where `dynamic=True` would have made it a symbol."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def _take_apart(value: Any) -> tuple[Any, ...]:
    """A tree of constants. Reading every field is what makes torch.compile guard on it."""
    if isinstance(value, tuple):
        return "tuple", tuple([_take_apart(item) for item in value])
    names = _field_names(type(value)) if isinstance(value, (Scheduler, Config)) else None
    if names is None:
        return "leaf", pinned(value)
    return "record", type(value), tuple([_take_apart(getattr(value, name)) for name in names.split()])


def _put_together(tree: tuple[Any, ...]) -> Any:
    if tree[0] == "leaf":
        return tree[1]
    parts = tuple(map(_put_together, tree[-1]))
    if tree[0] == "tuple":
        return parts
    return tree[1](**dict(zip(_field_names(tree[1]).split(), parts, strict=True)))


@constant_result
def _field_names(kind: type) -> str | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return " ".join(field.name for field in dataclasses.fields(kind) if field.init)


@constant_result
def _register(activation: Any, scheduler: tuple[Any, ...], config: tuple[Any, ...]) -> str:
    return _register_once(activation, scheduler, config)


@functools.cache
def _register_once(activation: Any, scheduler: tuple[Any, ...], config: tuple[Any, ...]) -> str:
    options = StaticOptions(activation, _put_together(scheduler), _put_together(config))
    name = cache.key_of(fingerprint.describe(options))
    if _named.setdefault(name, options) != options:  # other code that reads the same values, for now
        name += f"-{next(_twins[name])}"
        _named[name] = options
    return name
