"""Everything that is fixed when a kernel is compiled."""

from dataclasses import dataclass

from ..schedulers import Cut, Hooks, Raster, Scheduler, Tiling, Traced
from ..schedulers.fields import fields_of
from .columns import IDENTITY, ColumnMap
from .parts import Axis, EpilogueSpec, Operand, Output, SpaceSpec
from .resources import Needs
from .weights.format import WeightFormat

OUTPUT_AXES: tuple[Axis, Axis] = ("m", "n")

BAND = 64  # the M of one WGMMA
GRANULE = 16  # the steps in which an MMA's N can follow a group's size
BLOCK = 128  # FP8 block scales are for 1 x 128 blocks of A, and 128 x 128 blocks of B
_SMALL_TILE = 128 * 160


@dataclass(frozen=True)
class Spec(Traced):
    """Five parts, and the tiling that they run with."""

    arch: str
    space: SpaceSpec
    scheduler: Scheduler
    a: Operand
    b: Operand
    epilogue: EpilogueSpec
    tile: tuple[int, int, int]
    cluster: tuple[int, int]
    pingpong: bool
    swap_ab: bool
    stages: int
    splits: bool  # whether the scheduler may cut a tile
    cluster_k: int = 1  # split-K slices of a cluster: they take the same tiles, and divide the K steps
    hooks: tuple[Hooks, ...] = ()

    def needs(self) -> Needs:
        return self.space.needs(self) + self.a.needs(self) + self.b.needs(self) + self.epilogue.needs(self)

    def cannot_implement(self) -> str | None:
        """The first rule of a part that the spec breaks."""
        parts = self.space, self.a, self.b, self.epilogue
        return next(filter(None, (part.cannot_implement(self) for part in parts)), None)

    @property
    def d(self) -> Output:
        return self.epilogue.output

    @property
    def shrink(self) -> bool:
        return self.space.shrinks

    @property
    def promoted(self) -> bool:
        return self.a.format.promoted or self.b.format.promoted

    @property
    def scaled(self) -> bool:
        return self.a.format.scaled or self.b.format.scaled

    @property
    def widens(self) -> bool:
        """Whether B is quantised weights, which the kernel widens to A's type."""
        return isinstance(self.b.format, WeightFormat)

    @property
    def authored(self) -> tuple[Scheduler, SpaceSpec, tuple[Hooks, ...]]:
        """The parts that may have tensor fields, in the order in which a launch passes those."""
        return self.scheduler, self.space, self.hooks

    @property
    def slice_ctas(self) -> int:
        """The CTAs in one split-K slice of a cluster."""
        return self.cluster[0] * self.cluster[1]

    @property
    def ctas(self) -> int:
        return self.slice_ctas * self.cluster_k

    @property
    def spare_warps(self) -> int:
        """The producer warpgroup's warps that do not load, schedule or, on Blackwell, issue the MMAs."""
        return 2 if self.arch == "sm_90a" else 1

    @property
    def fits_another_warpgroup(self) -> bool:
        """Whether Hopper's two consumers leave the registers for a fourth warpgroup.

        A thread then starts with 128, and ptxas refuses an MMA that needs more. The scheduler may get 24.
        """
        (rows, columns), plain = self.mma_tile, self.a.format == self.b.format and not self.promoted
        sums = rows * columns // (128 if self.pingpong else 256)
        suits = self.arch == "sm_90a" and (self.pingpong or rows > BAND) and plain and not self.splits
        return suits and columns <= 192 and sums + self.epilogue.formula.registers <= 200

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

    def operand(self, axis: Axis) -> Operand:
        return self.a if axis == "m" else self.b

    def extent(self, axis: Axis) -> int:
        return self.tile["mnk".index(axis)]

    def mapping(self, axis: Axis) -> ColumnMap:
        """How an operand's axis makes the output's. Only along n can that be other than the identity."""
        columns = self.epilogue.formula.columns if axis == "n" else IDENTITY
        return columns.swapped(BAND if self.banded else 8) if self.swap_ab else columns

    @property
    def banded(self) -> bool:
        """Whether a warpgroup holds two bands of sums, whose operand TMA can load from two places."""
        rows = self.mma_tile[0] // (1 if self.pingpong else 2)
        return self.arch == "sm_90a" and rows == 2 * BAND and not self.widens

    def partners(self, axis: Axis) -> int:
        """The cluster's CTAs along an axis."""
        return 1 if axis == "k" else self.cluster["mn".index(axis)]

    def rank_stride(self, axis: Axis) -> int:
        """CTA ranks count along the MMA's M first, where Blackwell wants its pairs."""
        return 1 if axis == self.mma_axes[0] else self.partners(self.mma_axes[0])

    def cut(self, axis: Axis, ctas: int = 1) -> Cut:
        """How `ctas` CTAs' tiles cut an axis."""
        ragged, inputs = axis == self.space.ragged, self.mapping(axis).inputs
        contiguous = [x for x in (self.a, self.b) if ragged and x.minor == axis]
        align = max(x.elements_in(16) for x in contiguous) if contiguous else 1
        align = BLOCK if ragged and axis == "k" and self.scaled else align  # a step is one block of scales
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
        if fields_of((self.scheduler, self.space)):  # their data may be indexed by tile
            return raster
        small = self.tile[0] * self.tile[1] <= _SMALL_TILE and self.space.even
        if small and self.slice_ctas == 1 and raster == Raster():
            return Raster(band=4)
        if raster.order != "auto" or self.slice_ctas != 2 or not small:
            return raster
        return Raster("m" if self.cluster == (1, 2) else "n", raster.band)
