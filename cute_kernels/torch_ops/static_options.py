"""Names for what a torch operator's schema cannot hold: a scheduler, a config and an author's activation."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..frontend.call import Call
from ..frontend.tracing import is_recorded
from ..heuristics.config import Config
from ..runtime import cache, fingerprint
from ..schedulers import Hooks, Scheduler, SpaceBuilder
from ..schedulers.fields import assembled, fields_of, take_tensors
from ..schedulers.protocol import require_no_tensor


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


def name_of(
    activation: Callable[..., Any] | None,
    scheduler: Scheduler | None,
    config: Config | None,
    tensors: list[torch.Tensor] | None = None,
) -> str:
    """A name that follows from the values alone, so that torch's caches of compiled graphs may keep it.

    It leaves out the tensors in their fields, which it adds to `tensors`.
    """
    if activation is None and scheduler is None and config is None:
        return ""
    return _register(activation, _take_apart(scheduler, tensors), _take_apart(config, tensors))


def of_call(call: Call) -> tuple[str | None, str, list[torch.Tensor]]:
    """An operator's `activation`, `knobs` and `fields`."""
    own, built_in = (call.activation, None) if callable(call.activation) else (None, call.activation)
    tensors: list[torch.Tensor] = []
    name = name_of(own, call.scheduler, call.config, tensors)
    if tensors and not torch.compiler.is_dynamo_compiling() and is_recorded():
        refuse_writes(call)  # a tracer with real tensors never runs the fake kernel, which does so too
    return built_in, name, tensors


def named(name: str, tensors: Sequence[torch.Tensor] = ()) -> StaticOptions:
    if name not in _named:
        raise ValueError(
            f"this process has made no call with the scheduler, config and activation named {name!r}:"
            " make one, or trace the graph again"
        )
    options = _named[name]
    return (
        StaticOptions(options[0], *(_put_together(x, tensors) for x in options[1:])) if tensors else options
    )


def refuse_writes(call: Call) -> None:
    """For a call that is being traced. An operator's schema says that it only reads its fields."""
    for field in fields_of(take_tensors((call.scheduler, call.config))[0]):
        if field.mutable:
            raise ValueError(
                f"a traced graph would not know that the kernel writes to {field.name}:"
                " make the call in a function under torch.compiler.disable"
            )


def pinned(value: Any) -> Any:
    """A number as a constant of the graph, where `dynamic=True` would have made it a symbol."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def _take_apart(value: Any, tensors: list[torch.Tensor] | None) -> tuple[Any, ...]:
    """A tree of constants. Reading every field is what makes torch.compile guard on it."""
    if value is None or isinstance(value, (int, float, str)):
        return "leaf", pinned(value)
    if isinstance(value, tuple):
        kind = type(value) if _is_named(type(value)) else tuple
        return "tuple", kind, tuple([_take_apart(item, tensors) for item in value])
    if isinstance(value, torch.Tensor) and tensors is not None:
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if (names := _field_names(type(value))) is None:
        return "leaf", value
    before = len(tensors or ())
    tree = "record", type(value), tuple([_take_apart(getattr(value, x), tensors) for x in names.split()])
    ours = isinstance(value, (Scheduler, Config, SpaceBuilder, Hooks))
    return tree if ours or len(tensors or ()) > before else ("leaf", value)


def _put_together(tree: Any, tensors: Sequence[torch.Tensor] = ()) -> Any:
    if tree[0] in ("leaf", "tensor"):
        return tree[1] if tree[0] == "leaf" else tensors[tree[1]]
    form, kind, branches = tree
    parts = tuple(_put_together(branch, tensors) for branch in branches)
    if form == "tuple":
        return tuple.__new__(kind, parts)
    values = dict(zip(_field_names(kind).split(), parts, strict=True))
    if tensors and _has_tensors(tree):
        return assembled(kind, values)
    return kind(**{name: x for name, x in values.items() if kind.__dataclass_fields__[name].init})


def _has_tensors(tree: Any) -> bool:
    if tree[0] == "leaf":
        require_no_tensor("a value", tree[1], "put it in a field of the scheduler, the space or the hooks")
    return tree[0] == "tensor" or (tree[0] != "leaf" and any([_has_tensors(branch) for branch in tree[-1]]))


@constant_result
def _is_named(kind: type) -> bool:
    return hasattr(kind, "_fields")


@constant_result
def _field_names(kind: type) -> str | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return " ".join(field.name for field in dataclasses.fields(kind) if field.init or field.compare)


@constant_result
def _register(activation: Any, scheduler: tuple[Any, ...], config: tuple[Any, ...]) -> str:
    return _register_once(activation, scheduler, config)


@functools.cache
def _register_once(activation: Any, scheduler: tuple[Any, ...], config: tuple[Any, ...]) -> str:
    """Options with tensors stay trees, which `named` puts together for each call."""
    trees: Any = scheduler, config
    options = StaticOptions(
        activation, *(trees if _has_tensors(("tuple", trees)) else map(_put_together, trees))
    )
    name = cache.key_of(fingerprint.describe(options))
    if _named.setdefault(name, options) != options:  # other code that reads the same values, for now
        name += f"-{next(_twins[name])}"
        _named[name] = options
    return name
