"""Tensors and spaces that check each index, for code whose indices come from data.

A broken bound ends a plan with an error, and a kernel with a device-side assert. Either is told the `Rule`
by its number.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.tensor import _Tensor

from .fields import TensorField, fields_of, filled
from .protocol import Block, Group, Space, Tile

Rule = int
Require = Callable[[Any, Any, Rule], None]
"""`require(value, limit, rule)` stops unless `0 <= value < limit`."""

_MOST_SECONDS = 3600  # of one wait
_messages: dict[Rule, str] = {}


def rule(message: str) -> Rule:
    """A number for a message about a `{value}` and its `{limit}`, which is the same in every process."""
    number = zlib.crc32(message.encode()) >> 1
    _messages[number] = message
    return number


def explain(number: Rule, value: int, limit: int) -> str:
    return _messages[number].format(value=value, limit=limit)


def index_rule(field: TensorField) -> Rule:
    return rule(f"index {{value}} is outside {field.name}, whose extent is {{limit}}")


def wait_rule(field: TensorField) -> Rule:
    return rule(f"a wait for {field.name} ran out of time: the flag is {{value}}, and was to reach {{limit}}")


def register(parts: Any) -> None:
    """The rules of their fields, which a kernel from the disk cache may report though it was not traced."""
    for field in fields_of(parts):
        index_rule(field)
        wait_rule(field)


_TILE = rule("the scheduler asks for space.tile({value}), and the space has {limit} tiles")
_FIND = rule("the scheduler asks for space.find({value}), and the space's cost is {limit}")
_GROUP = rule("the scheduler asks for space.group({value}), and the space has {limit} groups")
_PLACE = rule("the space puts a tile outside the product: place() must give a row and a column that it has")


class FieldTensor(_Tensor):
    """A field on the device. Every lane of a cluster runs the same code, so only `worker` may write to it."""

    def __init__(self, tensor: cute.Tensor, field: TensorField, require: Require) -> None:
        super().__init__(tensor, tensor.element_type)
        self.field = field
        self._require = require

    def __extract_mlir_values__(self) -> list[Any]:
        return []  # as in `Traced`

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        return self

    def __getitem__(self, index: Any, **options: Any) -> Any:
        """An element, or with None in the index a view, which is held to the same rules."""
        if self.field.mutable and not cute.has_underscore(index):
            raise ValueError(
                f"{self.field.name} is mutable, so the CTAs of a cluster might read different values:"
                " use worker.wait, or a field of its own for what is read"
            )
        self.check(index)
        found = super().__getitem__(index, **options)
        return FieldTensor(found, self.field, self._require) if isinstance(found, _Tensor) else found

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"the length of {self.field.name} is a run-time value: read it as .shape[0],"
            " and loop with cutlass.range"
        )

    __len__ = __iter__

    def __bool__(self) -> bool:
        return True

    def __setitem__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(
            f"every lane would write to {self.field.name}: declare it `= mutable()`, and use worker.store"
        )

    store = fill = __setitem__

    def check(self, index: Any) -> None:
        """A lone index counts through all elements, and None keeps an axis."""
        pairs = (
            zip(index, self.shape, strict=True) if isinstance(index, tuple) else [(index, cute.size(self))]
        )
        for value, extent in pairs:
            if value is not None:
                self._require(value, extent, index_rule(self.field))


def check_access(field: cute.Tensor, index: Any, method: str, seconds: float = 1) -> None:
    """For the methods of `FieldAccess`. An author's own kernel passes them ordinary tensors."""
    if not isinstance(field, FieldTensor if method == "wait" else _Tensor):
        raise TypeError(
            f"worker.{method} takes a tensor field, or a slice of one, not {type(field).__name__}"
        )
    if method != "store" and field.element_type is not Int32:
        raise TypeError(f"worker.{method} takes int32 flags, not {field.element_type}")
    if not isinstance(seconds, int | float) or not 0 < seconds <= _MOST_SECONDS:
        raise ValueError(f"seconds must be a constant above 0 and up to {_MOST_SECONDS}, not {seconds!r}")
    if isinstance(field, FieldTensor):
        if method != "wait" and not field.field.mutable:
            raise ValueError(f"worker.{method} writes to {field.field.name}: declare it `= mutable()`")
        field.check(index)


def guarded_fields(parts: Any, tensors: Sequence[cute.Tensor], require: Require) -> Any:
    """The parts as device code sees them."""
    pairs = zip(tensors, fields_of(parts), strict=True)
    return filled(parts, [FieldTensor(tensor, field, require) for tensor, field in pairs])


class GuardedSpace(Space):
    """With `whole`, it also checks that each tile lies in that block."""

    def __init__(self, space: Space, require: Require, whole: Block | None = None) -> None:
        self._space = space
        self._require = require
        self._whole = whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self._space, name)

    def tile(self, index: Int32) -> Tile:
        self._require(index, self.tiles, _TILE)
        tile = self._space.tile(index)
        if self._whole is not None:
            for span, whole in (tile.block.m, self._whole.m), (tile.block.n, self._whole.n):
                self._require(span.begin, span.end, _PLACE)
                self._require(span.end - 1, whole.end, _PLACE)
        return tile

    def find(self, cost: Int32) -> Int32:
        self._require(cost, self.cost, _FIND)
        return self._space.find(cost)

    def group(self, index: Int32) -> Group:
        self._require(index, self.groups, _GROUP)
        return self._space.group(index)
