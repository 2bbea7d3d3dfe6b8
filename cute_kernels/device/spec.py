"""Everything that is fixed when a kernel is compiled."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from cutlass import Int32, Numeric

from ..schedulers import Cut, Raster, Scheduler, Tiling, Traced
from .columns import IDENTITY, ColumnMap
from .resources import Needs

Axis = Literal["m", "n", "k"]
OUTPUT_AXES: tuple[Axis, Axis] = ("m", "n")

ROW_BYTES = 128  # the span of TMA's widest swizzle, which a K step of the wider operand fills
GRANULE = 16  # the steps in which an MMA's N can follow a group's size
BLOCK = 128  # FP8 block scales are for 1 x 128 blocks of A, and 128 x 128 blocks of B
_SMALL_TILE = 128 * 160


@dataclass(frozen=True)
class Matrix:
    """An operand or the output. `minor` is the axis with the smallest stride."""

    dtype: type[Numeric]
    minor: Axis
    batched: bool = False
    tma: bool = True

    @property
    def size(self) -> int:
        """Bytes per element."""
        return self.dtype.width // 8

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


class GeometryProtocol(Protocol):
    """A `Geometry`, which documents these. `Any` stands for the types that are built on `Spec`."""

    @property
    def ragged(self) -> Axis | None: ...
    @property
    def even(self) -> bool: ...
    @property
    def trims(self) -> bool: ...
    @property
    def loader(self) -> Any: ...
    @property
    def store(self) -> Any: ...
    def needs(self, spec: "Spec") -> Needs: ...
    def tma_copy(self, smem: Any, smem_tile: Any, source: Any, params: Any) -> Any: ...
    def columns(self, spec: "Spec", params: Any, work_tile: Any) -> Int32: ...
    def matrix(self, argument: Any, work_tile: Any) -> Any: ...
    def fake_sizes(self) -> Any: ...
    def typical(self, axis: Axis, extent: Int32, sizes: Any) -> Int32: ...
    def complete(self, params: Any, a: Any) -> Any: ...
    def allocate(self, smem: Any) -> Any: ...
    def space(self, tiling: Tiling, params: Any, table: Any, worker: Any) -> Any: ...
    def check(self, spec: "Spec", params: Any) -> None: ...
    def zero_ungrouped(self, spec: "Spec", params: Any) -> None: ...


class FormulaProtocol(Protocol):
    """The epilogue's `Formula`, whose terms are built on `Spec`."""

    @property
    def terms(self) -> tuple[Any, ...]: ...
    @property
    def activation(self) -> Any: ...
    @property
    def columns(self) -> ColumnMap: ...
    def needs(self, spec: "Spec") -> Needs: ...


@dataclass(frozen=True)
class Spec(Traced):
    arch: str
    a: Matrix
    b: Matrix
    d: Matrix
    geometry: GeometryProtocol
    formula: FormulaProtocol
    summation: Literal["direct", "promoted", "block-scaled"]
    tile: tuple[int, int, int]
    cluster: tuple[int, int]
    pingpong: bool
    swap_ab: bool
    stages: int
    scheduler: Scheduler
    splits: bool  # whether the scheduler may cut a tile
    cluster_k: int = 1  # split-K slices of a cluster: they take the same tiles, and divide the K steps

    def needs(self) -> Needs:
        return self.geometry.needs(self) + self.formula.needs(self)

    def cannot_implement(self) -> str | None:
        """The first rule of a part that the tile breaks, on any chip."""
        if self.tile[2] != (step := k_step(self.a, self.b)):
            return f"a tile's k must span {ROW_BYTES} bytes, which is {step} elements"
        return self.formula.columns.cannot_implement(self.tile[1], self.swap_ab)

    @property
    def slice_ctas(self) -> int:
        """The CTAs in one split-K slice of a cluster."""
        return self.cluster[0] * self.cluster[1]

    @property
    def ctas(self) -> int:
        return self.slice_ctas * self.cluster_k

    @property
    def spare_warps(self) -> int:
        """Of the producer's four, beside those that load and schedule. On Blackwell one issues the MMAs."""
        return 2 if self.arch == "sm_90a" else 1

    @property
    def may_overfetch(self) -> bool:
        """Whether the chip's descriptors have `memory.OVERFETCH_BIT`."""
        return self.arch != "sm_90a"

    @property
    def mma_axes(self) -> tuple[Axis, Axis]:
        """The axes that lie along the MMA's M and N: the accumulator's rows and columns."""
        return ("n", "m") if self.swap_ab else ("m", "n")

    @property
    def mma_tile(self) -> tuple[int, int]:
        rows, columns = self.mma_axes
        return self.extent(rows), self.extent(columns)

    def operand(self, axis: Axis) -> Matrix:
        return self.a if axis == "m" else self.b

    def extent(self, axis: Axis) -> int:
        return self.tile["mnk".index(axis)]

    def mapping(self, axis: Axis) -> ColumnMap:
        """How an operand's axis makes the output's. Only along n can that be other than the identity."""
        return self.formula.columns if axis == "n" else IDENTITY

    def partners(self, axis: Axis) -> int:
        """The cluster's CTAs along an axis."""
        return 1 if axis == "k" else self.cluster["mn".index(axis)]

    def rank_stride(self, axis: Axis) -> int:
        """CTA ranks count along the MMA's M first, where Blackwell wants its pairs."""
        return 1 if axis == self.mma_axes[0] else self.partners(self.mma_axes[0])

    def cut(self, axis: Axis, ctas: int = 1) -> Cut:
        """How `ctas` CTAs' tiles cut an axis."""
        ragged, inputs = axis == self.geometry.ragged, self.mapping(axis).inputs
        contiguous = [x for x in (self.a, self.b) if ragged and x.minor == axis]
        align = max(x.elements_in(16) for x in contiguous) if contiguous else 1
        flexible = ragged and axis == self.mma_axes[1] and not contiguous and inputs == 1
        return Cut(self.extent(axis) // inputs * ctas, align, GRANULE if flexible else 0)

    @property
    def tiling(self) -> Tiling:
        m, n, k = self.cut("m", self.cluster[0]), self.cut("n", self.cluster[1]), self.cut("k")
        return Tiling(m, n, k, self._raster)

    @property
    def _raster(self) -> Raster:
        """A GPC fetches once what its SMs load together, unless it is a multicast.

        Small tiles are short of that bandwidth. So pairs of them are lined up to share their other operand,
        and the others lie in narrow bands, of which a GPC gets a square.
        """
        raster = self.scheduler.raster
        small = self.tile[0] * self.tile[1] <= _SMALL_TILE and self.geometry.even
        if small and self.slice_ctas == 1 and raster == Raster():
            return Raster(band=4)
        if raster.order != "auto" or self.slice_ctas != 2 or not small:
            return raster
        return Raster("m" if self.cluster == (1, 2) else "n", raster.band)
