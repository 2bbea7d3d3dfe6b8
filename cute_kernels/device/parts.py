"""The parts of a kernel's `Spec` beside its scheduler: a space, two operands and an epilogue.

A part is a frozen dataclass, whose fields are its share of the compile-time key. `Any` stands for a part's
own argument, and for the types that are built on these: `Spec`, `SmemTile`, `OutputCoords` and `Subtile`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Numeric
from cutlass.memory import SmemAllocator

from ..schedulers import Space, Tiling, Traced, Worker
from .columns import IDENTITY, ColumnMap
from .params import Params, Strided, WorkTile
from .resources import Needs

Axis = Literal["m", "n", "k"]
ROW_BYTES = 128  # the span of TMA's widest swizzle, which a K step of the wider operand fills


class Part(Traced):
    """What every part declares. If both operands have the same source or format, its needs count twice."""

    key: ClassVar[str]  # its name in a tuning file

    @property
    def fake(self) -> Any:
        """A value of the type that it takes at launch, to compile with. None if it takes nothing."""
        return None

    def needs(self, spec: Any) -> Needs:
        return Needs()

    def cannot_implement(self, spec: Any) -> str | None:
        """The rule of its own that a spec breaks, on any chip."""
        return None


class SpaceSpec(Part):
    """Says which tiles exist. At launch it takes the groups' `sizes`."""

    even: ClassVar[bool] = False  # whether all groups have one shape
    ragged: Axis | None = None  # the axis on which a group may end before its tensors do

    @property
    def form(self) -> str:
        """Its word in a kernel's name."""
        return type(self).__name__.lower()

    @property
    def bounded(self) -> bool:
        """Whether `most_tiles` is an author's promise, which the kernel must check."""
        return False

    def most_tiles(self, rows: int, columns: int) -> int:
        """Of a product that has so many rows and columns of tiles."""
        return rows * columns

    def typical(self, axis: Axis, extent: Int32, sizes: Any) -> Int32:
        """A group's mean extent on an axis, given the output's. Runs in the launcher."""
        return extent

    def columns(self, params: Params, work_tile: WorkTile) -> Int32:
        """The N of the output that a work tile belongs to."""
        return params.n

    def allocate(self, smem: SmemAllocator) -> cute.Tensor | None:
        """The `table` for `build`."""
        return None

    def build(self, tiling: Tiling, params: Params, table: cute.Tensor | None, worker: Worker) -> Space:
        """What the scheduler runs on."""
        raise NotImplementedError

    def check(self, spec: Any, params: Params) -> None:
        """Assert that this CTA's share of the sizes is valid. One warp runs it, and nobody waits for that.

        So the rest of the kernel must stay inside its tensors, whatever the sizes are.
        """

    def zero_ungrouped(self, spec: Any, params: Params) -> None:
        """Zero this CTA's share of what belongs to no group, in a contiguous output. One warp runs it."""


class OperandSource(Part):
    """Says where an operand lies in global memory, and how its tiles get to shared memory."""

    falls_back: bool = False  # whether groups that TMA cannot address are to come by ordinary loads

    def assistants(self, spec: Any) -> int:
        """The spare warps that copy it. With none, the load warp does, by TMA."""
        return 0

    def trims(self, spec: Any) -> bool:
        """Whether an operand with fewer rows than a tile is loaded at its own height."""
        return spec.space.ragged != "k"

    def describe(self, smem_tile: Any, tensor: cute.Tensor, argument: Any, streamed: Boolean) -> Any:
        """What the kernel is passed for the operand. `streamed`: it is read once. Runs in the launcher."""
        raise NotImplementedError

    def open(self, smem: SmemAllocator, smem_tile: Any, described: Any, params: Params) -> Any:
        """What fills the tile: a `TmaCopy`, or with assistants an `AssistedCopy`."""
        raise NotImplementedError

    def locate(self, spec: Any, scales: Strided, work_tile: WorkTile) -> Strided:
        """Where a work tile finds the operand's block scales, given the launch's."""
        return scales


class OperandFormat(Part):
    """Says what an operand's elements mean. Each chip picks its mainloop by the two formats."""

    promoted: ClassVar[bool] = False  # whether each step's product is to be added to the sums in fp32
    scaled: ClassVar[bool] = False  # whether that product is scaled first


@dataclass(frozen=True)
class Matrix:
    """A layout in global memory. `minor` is the axis with the smallest stride."""

    dtype: type[Numeric]
    minor: Axis
    batched: bool = False

    @property
    def bits(self) -> int:
        return self.dtype.width

    def bytes_of(self, elements: Any) -> Any:
        """Of an int, or of an integer on the device."""
        return elements * (self.bits // 8) if self.bits >= 8 else elements // (8 // self.bits)

    def elements_in(self, size: int) -> int:
        return 8 * size // self.bits


def k_step(a: Matrix, b: Matrix) -> int:
    """The elements of K in one stage of the load pipeline."""
    return min(a.elements_in(ROW_BYTES), b.elements_in(ROW_BYTES))


@dataclass(frozen=True, kw_only=True)
class Operand(Matrix):
    """At launch it takes its tensor, and the arguments of its source and of its format."""

    source: OperandSource
    format: OperandFormat

    def needs(self, spec: Any) -> Needs:
        return self.source.needs(spec) + self.format.needs(spec)

    def cannot_implement(self, spec: Any) -> str | None:
        if spec.tile[2] != (step := k_step(spec.a, spec.b)):
            return f"a tile's k must span {ROW_BYTES} bytes, which is {step} elements"
        return self.source.cannot_implement(spec) or self.format.cannot_implement(spec)


@dataclass(frozen=True, kw_only=True)
class Output(Matrix):
    store: Any  # a subclass of `Store`

    @property
    def size(self) -> int:
        """Bytes per element."""
        return self.bytes_of(1)

    @property
    def tma(self) -> bool:
        return self.store.mapped


class Term(Part):
    """One operation of the epilogue on the sums, before the activation."""

    def prepare(self, argument: Any, coords: Any) -> Callable[[Any, list[Float32]], list[Float32]]:
        """Load what the tile at these `OutputCoords` needs, and return what to do to each subtile."""
        raise NotImplementedError


@dataclass(frozen=True)
class Formula:
    """What is done to the sums: the terms in turn, and then the activation.

    Where a column of D has several inputs, only the first is activated, and it multiplies the others.
    """

    terms: tuple[Term, ...] = ()
    activation: Callable[[Float32], Float32] | None = None
    columns: ColumnMap = IDENTITY


@dataclass(frozen=True)
class EpilogueSpec:
    """At launch it takes the output's tensor, and an argument for each term."""

    formula: Formula
    output: Output

    def needs(self, spec: Any) -> Needs:
        return sum((term.needs(spec) for term in self.formula.terms), Needs())

    def cannot_implement(self, spec: Any) -> str | None:
        reasons = (term.cannot_implement(spec) for term in self.formula.terms)
        mapping = self.formula.columns.cannot_implement(spec.tile[1], spec.swap_ab)
        return next(filter(None, reasons), mapping)
