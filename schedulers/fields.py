"""Fields that hold tensors. The rest of a scheduler, a space or a hook is compiled in, and these are passed.

On the host a `TensorField` stands in for each tensor, so no plan or kernel can come to rest on its values.
"""

import copy
import dataclasses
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
    if not dataclasses.is_dataclass(value) or isinstance(value, type | TensorField):
        return change(value, name, writes)
    result = value
    for field in dataclasses.fields(value):
        old, title = getattr(value, field.name), f"the field {field.name!r} of {type(value).__name__}"
        if (new := _mapped(old, change, title, "mutable" in field.metadata)) is not old:
            result = copy.copy(value) if result is value else result
            object.__setattr__(result, field.name, new)
    return result
