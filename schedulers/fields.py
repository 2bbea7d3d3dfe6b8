"""Fields that hold tensors. The rest of a scheduler, a space or a hook is compiled in, and these are passed.

On the host a `TensorField` stands in for each tensor, so no plan or kernel can come to rest on its values.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import cutlass

T = TypeVar("T")

TYPES = {
    "bool": cutlass.Boolean,
    **{name.lower(): getattr(cutlass, name) for name in ("Int8", "Uint8", "Int16", "Int32", "Int64")},
    **{name.lower(): getattr(cutlass, name) for name in ("Float16", "BFloat16", "Float32")},
}
_PLAIN = frozenset({type(None), bool, int, float, str})


def mutable(**options: Any) -> Any:
    """Declares a tensor field that the kernel writes: `done: torch.Tensor = mutable()`."""
    return dataclasses.field(metadata={"mutable": True}, **options)


@dataclasses.dataclass(frozen=True)
class TensorField:
    """A field's tensor, as the host's methods see it."""

    name: str
    kind: str  # of its elements, a key of `TYPES`
    ndim: int
    mutable: bool
    extents: tuple[int, ...] | None  # None in what is compiled in

    @property
    def shape(self) -> tuple[int, ...]:
        if self.extents is None:
            raise ValueError(f"the shape of {self.name} is a run-time value, so no constant may depend on it")
        return self.extents

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return math.prod(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the host sees only the shape of a field's tensor, and not its {name}")

    def __getitem__(self, index: Any) -> NoReturn:
        raise ValueError(f"the host sees only the shape of {self.name}: read its values on the device")


def take_tensors(parts: T) -> tuple[T, list[Any]]:
    """The parts with a `TensorField` for each tensor, and the tensors in order."""
    tensors: list[Any] = []

    def describe(value: Any, name: str, is_mutable: bool) -> Any:
        if not hasattr(type(value), "__dlpack__"):
            return value
        if not hasattr(value, "data_ptr"):
            raise TypeError(
                f"{name} must be a torch tensor, not {type(value).__name__}: use torch.from_dlpack"
            )
        if (kind := str(value.dtype).removeprefix("torch.")) not in TYPES:
            raise TypeError(f"{name} must hold one of {', '.join(TYPES)}, not {kind}")
        if not value.ndim:
            raise ValueError(f"{name} must have at least one dimension: pass tensor[None]")
        tensors.append(value)
        return TensorField(name, kind, value.ndim, is_mutable, tuple(value.shape))

    return _mapped(parts, describe), tensors


def each_field(parts: T, change: Callable[[TensorField], Any]) -> T:
    """The parts with each `TensorField` changed, in order."""
    return _mapped(parts, lambda value, *_: change(value) if isinstance(value, TensorField) else value)


def fields_of(parts: Any) -> list[TensorField]:
    found: list[TensorField] = []
    each_field(parts, found.append)
    return found


def without_shapes(parts: T) -> T:
    """What is compiled in."""
    return each_field(parts, lambda field: dataclasses.replace(field, extents=None))


def filled(parts: T, tensors: Iterable[Any]) -> T:
    """The opposite of `take_tensors`."""
    remaining = iter(tensors)
    return each_field(parts, lambda _: next(remaining))


def _mapped(value: Any, change: Callable[[Any, str, bool], Any], name: str = "", writes: bool = False) -> Any:
    """Through tuples and dataclasses. It copies only what changes, and calls no author's constructor."""
    if isinstance(value, tuple):
        items = [_mapped(item, change, name, writes) for item in value]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else tuple.__new__(type(value), items)
    if (members := _members(value.__class__)) is None:
        return change(value, name, writes)
    changes = {}
    for member, title, is_mutable in members:
        old = getattr(value, member)
        if type(old) not in _PLAIN and (new := _mapped(old, change, title, writes or is_mutable)) is not old:
            changes[member] = new
    if not changes:
        return value
    _require_only_fields(value)
    return assembled(type(value), {member: getattr(value, member) for member, *_ in members} | changes)


@functools.lru_cache(maxsize=1024)
def _members(kind: type) -> list[tuple[str, str, bool]] | None:
    """Of a dataclass, each field's name, its name in messages, and whether it is mutable."""
    if kind is TensorField or not dataclasses.is_dataclass(kind):
        return None
    fields = dataclasses.fields(kind)
    return [(x.name, f"the field {x.name!r} of {kind.__name__}", "mutable" in x.metadata) for x in fields]


def assembled(kind: type[T], values: dict[str, Any]) -> T:
    """A dataclass with these fields. Its constructor may expect real tensors, so it is not called."""
    result = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(result, name, value)
    return result


def _require_only_fields(part: Any) -> None:
    """Parts that compare equal share a kernel, so nothing that follows from a tensor may escape the test."""
    kind, declared = type(part), part.__dataclass_fields__
    if not kind.__dataclass_params__.eq or not all(field.compare for field in dataclasses.fields(part)):
        raise TypeError(
            f"{kind.__name__} holds a tensor, so leave out eq=False and compare=False:"
            " its fields find its kernel, and the tensor's values are never compared"
        )
    for name in getattr(part, "__dict__", ()):
        if name not in declared and not isinstance(getattr(kind, name, None), functools.cached_property):
            raise TypeError(
                f"{kind.__name__} holds a tensor, so its attribute {name!r} must be a field too:"
                " declare it with dataclasses.field(init=False)"
            )
