"""FP8 block scales, which come with each stage: a consumer has no time between two MMAs to fetch them."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.memory import SmemAllocator

from ..device import ptx
from ..device.epilogue.layout import EpilogueWarpgroup
from ..device.formats import ColumnScaled, locate_scales
from ..device.load.loader import SideLoad
from ..device.params import Params, Strided, WorkTile
from ..device.pipeline import PipelineState
from ..device.resources import Needs
from ..device.spec import BLOCK, GRANULE, Spec
from ..schedulers.spaces.tiling import choose, choose64, div, least, most
from .factors import ColumnScaleReader, ScaleReader

_COPY = "setp.gt.s32 p, $4, {}; @p cp.async.ca.shared.global [$3+{}], [a], 4; add.u64 a, a, $2;"
_COPY_FOUR = "setp.lt.s32 p, $4, -{0}; @p cp.async.cg.shared.global [$5+{1}], [a+{1}], 16;"


def product_columns(spec: Spec) -> int:
    """Those of a step that are promoted at once. The widest tile leaves the registers for only a part."""
    columns = spec.mma_tile[1]
    if columns < 256 or spec.swap_ab:
        return columns
    return columns // (4 if isinstance(spec.b.format, ColumnScaled) else 2)


def scale_needs(spec: Spec) -> Needs:
    """A stage has A's scale for each row, then B's for each granule of columns, or for each column.

    Under `swap_ab` a thread's sums lie in many rows of A, whose scales take about one register a row.
    """
    if not spec.scaled:
        return Needs()
    if isinstance(spec.b.format, ColumnScaled):
        return Needs(stage_smem=4 * (spec.tile[0] + spec.tile[1]), registers=product_columns(spec) // 4)
    return Needs(stage_smem=4 * (spec.tile[0] + 256 // GRANULE), registers=spec.tile[0] * spec.swap_ab)


class _Run(NamedTuple):
    """Evenly spaced scales, of which a lane copies every 32nd."""

    source: Int64  # of the lane's first, in the work tile's first step
    step: Int64
    stride: Int64
    live: Int32  # how many the work tile has, counted from the lane's first

    def by_fours(self) -> "_Run":
        """If the scales lie in aligned fours, a lane copies every 32nd four. Then `live` is negated."""
        lane = cute.arch.lane_idx()
        start, count = self.source - 4 * Int64(lane), self.live + lane
        aligned = (self.stride == 4) & (((start | self.step) & 15) == 0) & ((count & 3) == 0)
        live = choose(aligned, least(4 * lane - count, 0), most(self.live, 0))
        return self._replace(source=choose64(aligned, start + 16 * Int64(lane), self.source), live=live)


class StagedScales(SideLoad):
    """A stage has a run of A's scales, with one for each row, and then one of B's, for each granule."""

    arrivals = 32

    def __init__(self, smem: SmemAllocator, spec: Spec, params: Params) -> None:
        self._spec = spec
        self._params = params
        self._stage_bytes = scale_needs(spec).stage_smem
        self._start = ptx.allocate(smem, spec.stages * self._stage_bytes, alignment=16)
        self._lengths = [spec.tile[0], *self._lengths_of_b()]
        self._addresses = [cute.make_rmem_tensor(3, Int64) for _ in self._lengths]
        self._live = cute.make_rmem_tensor(len(self._lengths), Int32)

    def begin(self, work_tile: WorkTile) -> None:
        spec, lane, block = self._spec, cute.arch.lane_idx(), div(work_tile.k.begin, BLOCK)
        a, b = locate_scales(spec, self._params.scales, work_tile)
        first = spec.cut("m").origin(work_tile.m)
        rows = least(work_tile.m.end - first, spec.tile[0])
        of_a = _Run(a.at(work_tile.group, first + lane, block), a.column, a.row, rows - lane)
        for index, run in enumerate([of_a.by_fours(), *self._runs_of_b(work_tile, b, block)]):
            self._live[index] = run.live
            for i, value in enumerate((run.source, run.step, 32 * run.stride)):
                self._addresses[index][i] = value

    def load(self, work_tile: WorkTile, state: PipelineState) -> None:
        """As PTX, so that the compiler does not work out each address anew. Only A's may come by fours."""
        target, lane = self._stage(state), cute.arch.lane_idx()
        for index, (length, own) in enumerate(zip(self._lengths, self._addresses, strict=True)):
            fours = [_COPY_FOUR.format(first, 4 * first) for first in range(0, length, 128) if index == 0]
            copies = " ".join(fours + [_COPY.format(first, 4 * first) for first in range(0, length, 32)])
            text = f"{{.reg .b64 a; .reg .pred p; mov.b64 a, $0; add.u64 $0, $0, $1; {copies}}}"
            inputs = own[1], own[2], target + 4 * lane, self._live[index], target + 16 * lane
            (own[0],) = ptx.asm(text, *inputs, returns=[Int64], updates=[own[0]])
            target += 4 * length
        cute.arch.cp_async_mbarrier_arrive_noinc(state.full)

    def reader(self, warpgroup: EpilogueWarpgroup) -> ScaleReader:
        return ScaleReader(warpgroup, self._stage)

    def _stage(self, state: PipelineState) -> Int32:
        return self._start + state.slot * self._stage_bytes

    def _lengths_of_b(self) -> list[int]:
        return [self._spec.tile[1] // GRANULE]

    def _runs_of_b(self, work_tile: WorkTile, b: Strided, block: Int32) -> list[_Run]:
        """A lane has one granule at most, so their spacing does not matter."""
        spec, (which, first) = self._spec, self._granule(work_tile)
        column = spec.mapping("n").source(which, first, spec.space.columns(self._params, work_tile))
        live = (cute.arch.lane_idx() < spec.tile[1] // GRANULE) & (first < work_tile.n.end)
        return [_Run(b.at(work_tile.group, block, div(column, BLOCK)), b.row, Int64(0), Int32(live))]

    def _granule(self, work_tile: WorkTile) -> tuple[Int32, Int32]:
        """The input that this lane's granule lies in, and its first column of the output."""
        cut, offset = self._spec.cut("n"), GRANULE * cute.arch.lane_idx()
        if self._spec.mapping("n").step > 1:
            return Int32(0), cut.origin(work_tile.n) + self._spec.mapping("n").output_at(offset, cut.size)
        which = sum(choose(offset >= i * cut.size, 1, 0) for i in range(1, self._spec.mapping("n").inputs))
        return which, cut.origin(work_tile.n) + offset - which * cut.size


class ColumnScales(StagedScales):
    """B has a scale for each column, in one run, or in one for each half if the epilogue pairs those."""

    def reader(self, warpgroup: EpilogueWarpgroup) -> ScaleReader:
        return ColumnScaleReader(warpgroup, self._stage)

    def _lengths_of_b(self) -> list[int]:
        length = self._spec.mapping("n").run(self._spec.cut("n").size)
        return [length] * (self._spec.tile[1] // length)

    def _runs_of_b(self, work_tile: WorkTile, b: Strided, block: Int32) -> list[_Run]:
        spec, mapping, lane = self._spec, self._spec.mapping("n"), cute.arch.lane_idx()
        (begin, end), columns = work_tile.n, spec.space.columns(self._params, work_tile)
        live = least(end - begin, spec.cut("n").size) * mapping.step - lane
        firsts = (mapping.source(which, begin, columns) for which in range(len(self._lengths) - 1))
        return [_Run(b.at(work_tile.group, block, first + lane), b.row, b.column, live) for first in firsts]


def staged_scales(smem: SmemAllocator, spec: Spec, params: Params) -> StagedScales:
    return (ColumnScales if isinstance(spec.b.format, ColumnScaled) else StagedScales)(smem, spec, params)
