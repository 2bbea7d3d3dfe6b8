"""The parts of a kernel's `Spec` beside its scheduler: a space, two operands and an epilogue.

A part is a frozen dataclass, whose fields are its share of the compile-time key. `Any` stands for a part's
own argument, and for the types that are built on these: `Spec`, `SmemTile`, `OutputCoords` and `Subtile`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Numeric, Uint8
from cutlass.memory import SmemAllocator

from ..schedulers import Space, Span, Tiling, Traced, Worker
from .columns import IDENTITY, ColumnMap, ColumnView
from .params import GridShare, Params, Strided, WorkTile
from .resources import Needs

Axis = Literal["m", "n", "k"]
ROW_BYTES = 128  # the span of TMA's widest swizzle, which a K step of the wider operand fills


class Reading(NamedTuple):
    """How a launch reads an operand."""

    once: Boolean | bool = False  # so that L2 need not keep it
    wide: Boolean | bool = False  # whether the GPU's memory is faster if L2 fetches two lines for one
    height: Int32 | None = None  # as in `Params`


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
    shrinks: ClassVar[bool] = False  # whether each launch has its own `height`
    ragged: Axis | None = None  # the axis on which a tile may end before its tensors do

    @property
    def form(self) -> str:
        """Its word in a kernel's name."""
        return type(self).__name__.lower()

    @property
    def bounded(self) -> bool:
        """Whether `most_tiles` is an author's promise, which the kernel must check."""
        return False

    @property
    def foreseeable(self) -> bool:
        """Whether its tiles cover the output, so that the host can count them but for the groups' ends."""
        return False

    def most_tiles(self, rows: int, columns: int) -> int:
        """Of a product that has so many rows and columns of tiles."""
        return rows * columns

    def typical(self, axis: Axis, extent: Int32, sizes: Any) -> Int32:
        """A group's mean extent on an axis, given the output's. Runs in the launcher."""
        return extent

    def height(self, spec: Any, d: cute.Tensor, workers: Int32) -> Int32 | None:
        """The most rows of a cluster's tile, if it `shrinks`. Runs in the launcher."""
        return None

    def columns(self, params: Params, work_tile: WorkTile) -> Int32:
        """The N of the output that a work tile belongs to."""
        return params.n

    def groups(self, sizes: Any, batch: Int32) -> Int32:
        """How many there are, given the output's `batch`."""
        return batch

    def covered(self, sizes: Any, extent: Int32, first: Int32, last: Int32) -> Span:
        """What the groups from `first` to `last` cover of the `ragged` axis, if the sizes are valid."""
        raise NotImplementedError

    def allocate(self, smem: SmemAllocator) -> cute.Tensor | None:
        """The `table` for `build`."""
        return None

    def build(self, tiling: Tiling, params: Params, table: cute.Tensor | None, worker: Worker) -> Space:
        """What the scheduler runs on."""
        raise NotImplementedError

    def check(self, spec: Any, params: Params, share: GridShare) -> None:
        """Assert that a share of the sizes is valid. One warp runs it, and nobody waits for that.

        So the rest of the kernel must stay inside its tensors, whatever the sizes are.
        """

    def zero_ungrouped(self, spec: Any, params: Params, share: GridShare) -> None:
        """Zero a share of what belongs to no group, in a contiguous output. One warp runs it."""


class OperandSource(Part):
    """Says where an operand lies in global memory, and how its tiles get to shared memory."""

    falls_back: bool = False  # whether groups that TMA cannot address are to come by ordinary loads
    interleaves: ClassVar[bool] = False  # whether it can fill a tile in runs of 8 rows
    unpacks: ClassVar[bool] = False  # whether it gives a 4-bit element the room of a byte

    def assistants(self, spec: Any) -> int:
        """The spare warps that copy it. With none, the load warp does, by TMA."""
        return 0

    def trims(self, spec: Any) -> bool:
        """Whether an operand with fewer rows than a tile is loaded at its own height."""
        return spec.space.ragged != "k"

    def describe(self, smem_tile: Any, tensor: cute.Tensor, argument: Any, reading: Reading) -> Any:
        """What the kernel is passed for the operand. Runs in the launcher."""
        raise NotImplementedError

    def open(self, smem: SmemAllocator, smem_tile: Any, described: Any, params: Params) -> Any:
        """What fills the tile: a `TmaCopy`, or with assistants an `AssistedCopy`."""
        raise NotImplementedError

    def side_load(self, smem: SmemAllocator, spec: Any, params: Params) -> Any:
        """The `SideLoad` that is to come with its tiles, if any."""
        return None

    def locate(self, spec: Any, scales: Strided, work_tile: WorkTile) -> Strided:
        """Where a work tile finds the operand's block scales, given the launch's."""
        return scales


class OperandFormat(Part):
    """Says what an operand's elements mean. Each chip picks its mainloop by the two formats."""

    promoted: ClassVar[bool] = False  # whether each step's product is to be added to the sums in fp32
    scaled: ClassVar[bool] = False  # whether that product is scaled first
    step: ClassVar[int] = 0  # the elements of K in a stage, if it fixes them


@dataclass(frozen=True)
class Matrix:
    """A layout in global memory. `minor` is the axis with the smallest stride."""

    dtype: type[Numeric]
    minor: Axis
    batched: bool = False
    as_bytes: bool = False  # whether its tensor is uint8, whatever the elements are

    @property
    def bits(self) -> int:
        return self.dtype.width

    @property
    def holder(self) -> type[Numeric]:
        """The type of its tensor, of which an element may hold several of its own."""
        return Uint8 if self.as_bytes else self.dtype

    @property
    def per_holder(self) -> int:
        return self.holder.width // self.bits

    def bytes_of(self, elements: Any) -> Any:
        """Of an int, or of an integer on the device."""
        return elements * (self.bits // 8) if self.bits >= 8 else elements // (8 // self.bits)

    def elements_in(self, size: int) -> int:
        return 8 * size // self.bits


def k_step(a: "Operand", b: "Operand") -> int:
    """The elements of K in one stage of the load pipeline."""
    return b.format.step or min(a.elements_in(ROW_BYTES), b.elements_in(ROW_BYTES))


@dataclass(frozen=True, kw_only=True)
class Operand(Matrix):
    """At launch it takes its tensor, and the arguments of its source and of its format."""

    source: OperandSource
    format: OperandFormat

    @property
    def in_smem(self) -> Matrix:
        """The room that its elements take there."""
        return Matrix(Uint8, self.minor, self.batched) if self.source.unpacks else self

    def needs(self, spec: Any) -> Needs:
        return self.source.needs(spec) + self.format.needs(spec)

    def cannot_implement(self, spec: Any) -> str | None:
        if spec.b.format.step not in (0, spec.tile[2]):
            return f"with quantised weights a tile's k must be {spec.b.format.step}"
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


@dataclass(frozen=True, kw_only=True)
class Port(Part):
    """One input or output of an epilogue's function. At launch it takes one argument, if it has a `fake`."""

    writes: ClassVar[bool] = False
    name: str
    pairs: tuple[ColumnMap, ...] = ()
    """From D's columns to its tensor's: the formula's mapping if it precedes the pairing, then its own."""
    paired: bool = False  # whether it has a mapping of its own, so that its element is a 2-tuple
    siblings: tuple[str, ...] = ()  # other ports of its link. With any, it is opened with all their arguments

    @property
    def span(self) -> int:
        """How many neighbouring columns of D one warpgroup must finish for it."""
        return 1

    @property
    def views(self) -> list[ColumnView]:
        return ColumnView.each(self.pairs)

    @property
    def staged(self) -> list[Matrix]:
        """The layouts of the subtiles that it would move through shared memory."""
        return []

    @property
    def registers(self) -> int:
        """What it adds to a thread's accumulators, at the least."""
        return 0

    def describe(self, shape: Any, argument: Any, d: cute.Tensor) -> Any:
        """What the kernel is passed, given its `AccumulatorShape`. Runs in the launcher."""
        return argument

    def open(self, argument: Any, tile: Any, live: Any) -> Any:
        """Get ready for the subtiles of an `OpenTile`. An input is zero, and unread, unless `live`.

        An input gives a function from a subtile and a view's number to the values. An output gives one that
        takes a subtile and the values of each view.
        """
        raise NotImplementedError

    def conclude(self, shape: Any, argument: Any, params: Params, stream: Any) -> None:
        """Launch whatever must follow the product."""


@dataclass(frozen=True)
class Link:
    """One function of an epilogue's chain. It maps the result of the one before it to its own."""

    key: str  # its name in messages and in a tuning file
    function: Callable[..., Any]
    ports: tuple[Port, ...] = ()
    pairs: bool = False  # whether it makes one value of the two inputs of a column
    result: bool = True
    light: bool = False  # whether it is known to take only an instruction or two
    own: bool = False  # whether the caller declared its ports


@dataclass(frozen=True)
class Formula:
    """What is done to the sums: the links in turn. Those before the one that pairs run on both inputs."""

    links: tuple[Link, ...] = ()
    columns: ColumnMap = IDENTITY

    @property
    def ports(self) -> list[Port]:
        return [port for link in self.links for port in link.ports]

    @property
    def result(self) -> bool:
        """Whether there is a D to store."""
        return all(link.result for link in self.links)

    @property
    def registers(self) -> int:
        """The library's own terms fit in what `MOST_REGISTERS` leaves spare."""
        return sum(port.registers for link in self.links if link.own for port in link.ports)

    @property
    def span(self) -> int:
        return max((port.span for port in self.ports), default=1)

    def staged(self, writes: bool) -> list[Matrix]:
        return [matrix for port in self.ports if port.writes == writes for matrix in port.staged]


@dataclass(frozen=True)
class EpilogueSpec:
    """At launch it takes the output's tensor, and the arguments of the formula's ports."""

    formula: Formula
    output: Output

    @cached_property
    def stored(self) -> list[Matrix]:
        """The layouts of the outputs that take turns in the staging buffers."""
        return [*[self.output] * self.formula.result, *self.formula.staged(writes=True)]

    @cached_property
    def loaded(self) -> list[Matrix]:
        """And of the inputs that come through shared memory, if it has room."""
        return self.formula.staged(writes=False)

    @cached_property
    def widest(self) -> int:
        """The most columns of a subtile with which the buffers take what those of a 16-bit D alone do."""
        stored = 2 * max((x.bytes_of(1) for x in self.stored), default=2)
        size = stored + sum(x.bytes_of(1) for x in self.loaded)
        return 64 if size <= 4 else 32 if size <= 8 else 16

    def needs(self, spec: Any) -> Needs:
        own = Needs(registers=self.formula.registers)
        return sum((port.needs(spec) for port in self.formula.ports), own)

    def cannot_implement(self, spec: Any) -> str | None:
        of_ports = (port.cannot_implement(spec) for port in self.formula.ports)
        return next(filter(None, of_ports), None) or self._cannot_pair(spec)

    def _cannot_pair(self, spec: Any) -> str | None:
        """One warp must hold both inputs of a column, in subtiles that are at least 16 wide."""
        if self.formula.columns.inputs == 1:
            return None
        if spec.tile[1] % 32:
            return "paired columns, as of 'swiglu', need the tile's n to be a multiple of 32"
        interleaved = spec.swap_ab and self.formula.columns.step == 1
        fits = (spec.b.minor == "k" or spec.banded) and spec.b.source.interleaves
        if interleaved and (spec.scaled or not fits):
            return "with block scales, or in grouped_gemm, 'swiglu' and other halves run without swap_ab"
        return None
