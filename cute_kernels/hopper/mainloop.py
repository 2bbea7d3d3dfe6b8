"""A consumer warpgroup's K loop over WGMMA."""

import itertools
import math
from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu.warpgroup import commit_group, fence, wait_group

from ..device import ptx
from ..device.epilogue.layout import AccumulatorShape, EpilogueWarpgroup, OutputCoords, Subtile
from ..device.load.loader import Loader
from ..device.load.smem_tile import Rows
from ..device.params import WorkTile
from ..device.parts import Axis
from ..device.pipeline import PipelineState
from ..device.scheduling.queue import k_slice_in_cluster
from ..device.spec import GRANULE, Spec
from ..schedulers import Traced
from ..schedulers.spaces.tiling import ceil_div, most
from . import wgmma
from .factors import Factors
from .scales import StagedScales, product_columns


class RegisterAccumulator(Traced):
    """A warpgroup's fp32 accumulators, in bands of 64 rows."""

    def __init__(self, shape: AccumulatorShape) -> None:
        self.bands = shape.rows // wgmma.ROWS
        self._width = shape.width
        self._count = shape.columns // 2
        self._values = [cute.make_rmem_tensor(self._count, Float32) for _ in range(self.bands)]

    def clear(self) -> None:
        """In PTX, as the compiler would repeat constant zeros in front of each width's loop, twice."""
        text = " ".join(f"mov.b32 ${i}, 0;" for i in range(self._count))
        for band in range(self.bands):
            self.set(band, ptx.asm(text, returns=[Float32] * self._count))

    def get(self, band: int, width: int, column: int = 0) -> list[Float32]:
        return [self._values[band][column // 2 + i] for i in range(width // 2)]

    def set(self, band: int, values: list[Float32], column: int = 0) -> None:
        for i, value in enumerate(values, column // 2):
            self._values[band][i] = value

    def read(self, subtile: Subtile) -> list[Float32]:
        return self.get(subtile.row // wgmma.ROWS, self._width, subtile.column)


class HopperMainloop(Traced):
    """Sums in the tensor cores' accumulators, with one step in flight while the next is issued."""

    def __init__(self, loader: Loader, warpgroup: EpilogueWarpgroup) -> None:
        self.spec = loader.spec
        self.warpgroup = warpgroup
        self.state = PipelineState(loader.pipeline)
        self.sums = RegisterAccumulator(warpgroup.shape)
        self.loader = loader

    @staticmethod
    def widths(columns: int) -> tuple[int, ...]:
        """The Ns that get a loop. Few are below half the tile: a tile that narrow is bound by its loads."""
        return tuple(n for n in range(GRANULE, columns + 1, GRANULE) if 2 * n >= columns or n % 64 == 0)

    def own_steps(self, work_tile: WorkTile) -> Int32:
        """Those that this warpgroup multiplies."""
        return work_tile.steps

    def run(self, coords: OutputCoords, issued: Callable[[], None]) -> None:
        """Add a work tile's steps to the sums. `issued` is called once the tensor cores have the last."""
        axis, columns = self.spec.mma_axes[1], self.warpgroup.shape.columns
        span = getattr(coords.work_tile, axis)
        widths = self.widths(columns) if self.spec.cut(axis).granule else (columns,)
        self._dispatch(coords, issued, span.end - span.begin, widths)

    @cute.jit
    def _dispatch(
        self, coords: OutputCoords, issued: Callable[[], None], needed: Int32, widths: tuple[int, ...]
    ) -> None:
        """WGMMA's N is part of the instruction, so each width has a loop. Run the narrowest that will do."""
        half = len(widths) // 2
        if cutlass.const_expr(half == 0):
            self.steps(coords, issued, widths[0])
        elif needed <= widths[half - 1]:
            self._dispatch(coords, issued, needed, widths[:half])
        else:
            self._dispatch(coords, issued, needed, widths[half:])

    @cute.jit
    def steps(self, coords: OutputCoords, issued: Callable[[], None], width: int) -> None:
        previous = self.whole_steps(coords.work_tile.steps, width)
        issued()
        wait_group(0)
        self.release(previous, coords.work_tile.steps > 0)

    @cute.jit
    def whole_steps(self, count: Int32, width: int) -> Int32:
        """Returns the stage of the last, which is still in flight."""
        previous = Int32(0)
        for step in cutlass.range(count, unroll=1):
            self.loader.wait(self.state)
            self.accumulate(width)
            wait_group(1)
            self.release(previous, step > 0)
            previous = self.state.slot
            self.state.advance()
        return previous

    def in_stage(self, axis: Axis) -> Rows:
        """This warpgroup's rows of an operand, in the current stage."""
        first = self.warpgroup.part * self.warpgroup.shape.rows if axis == self.spec.mma_axes[0] else 0
        return self.loader.stages.rows(axis, self.state.slot, first)

    def accumulate(self, width: int, first: Int32 | int = 0, quarters: int = wgmma.QUARTERS) -> None:
        """Issue some quarters of the current stage."""
        sums = [self.sums.get(band, width) for band in range(self.sums.bands)]
        a, b = (self.in_stage(axis).skipping(quarters=first) for axis in self.spec.mma_axes)
        fence()
        sums = [
            wgmma.step(a.skipping(band * wgmma.ROWS), b, width, values, quarters)
            for band, values in enumerate(sums)
        ]
        commit_group()
        for band, values in enumerate(sums):
            self.sums.set(band, values)

    @cute.jit
    def release(self, stage: Int32, ready: Boolean) -> None:
        """Tell every CTA that loads into a stage that this warp has read it."""
        if ready & (self.warpgroup.lane < self.spec.slice_ctas):
            first = k_slice_in_cluster(self.spec) * self.spec.slice_ctas
            peer = first + self.warpgroup.lane if self.spec.slice_ctas > 1 else None
            cute.arch.mbarrier_arrive(self.state.pipeline.empty + stage, peer)


class TaperingMainloop(HopperMainloop):
    """For ragged K, where groups may be only a few steps deep: the last step stops at the group's end."""

    @cute.jit
    def steps(self, coords: OutputCoords, issued: Callable[[], None], width: int) -> None:
        work_tile, step = coords.work_tile, self.spec.tile[2]
        whole = most(work_tile.steps - 1, 0)
        previous = self.whole_steps(whole, width)
        last = self.state.slot
        if work_tile.steps > 0:
            self.loader.wait(self.state)
            depth = work_tile.k.end - self.spec.cut("k").origin(work_tile.k) - whole * step
            for quarter in cutlass.range(ceil_div(depth, step // wgmma.QUARTERS), unroll=1):
                self.accumulate(width, quarter, 1)
                wait_group(1)
                self.release(previous, (quarter == 0) & (whole > 0))
            self.state.advance()
        issued()
        wait_group(0)
        self.release(last, work_tile.steps > 0)


class PromotingMainloop(HopperMainloop):
    """For FP8, which the tensor cores sum in too few bits: each step is added to the sums in fp32."""

    def __init__(self, loader: Loader, warpgroup: EpilogueWarpgroup) -> None:
        super().__init__(loader, warpgroup)
        scales = loader.side_load
        self._scales = scales.reader(warpgroup) if isinstance(scales, StagedScales) else None
        self._starts = cute.make_rmem_tensor(2, Int32)

    @cute.jit
    def steps(self, coords: OutputCoords, issued: Callable[[], None], width: int) -> None:
        self._look_ahead(coords.work_tile.steps > 0)
        for step in cutlass.range(coords.work_tile.steps, unroll=1):
            self._step(coords, width, more=step + 1 < coords.work_tile.steps)
        issued()

    def _step(self, coords: OutputCoords, width: int, more: Boolean) -> None:
        spent, each = None, min(width, product_columns(self.spec))
        smem_tiles = self.loader.stages.smem_tiles
        a, b = (Rows(smem_tiles[axis], self._starts[i]) for i, axis in enumerate(self.spec.mma_axes))
        parts = list(itertools.product(range(self.sums.bands), range(0, width, each)))
        early = self._scales is not None and self._scales.early
        for band, column in parts:
            factors = self._factors(coords, band, range(column, column + each)) if early else []
            fence()
            never = coords.work_tile.group < 0
            product = wgmma.step(a.skipping(band * wgmma.ROWS), b.skipping(column), each, spent, keep=never)
            commit_group()
            factors = factors or self._factors(coords, band, range(column, column + each))
            terms = (
                self._finish_stage(product, more) if (band, column) == parts[-1] else wgmma.finish(product)
            )
            if factors:
                # The compiler would start the next part in other registers, and spill. So that part seems
                # to add to this product, on a condition that is never true.
                spent, terms = terms, [math.prod(y, start=x) for x, y in zip(terms, factors, strict=True)]
            sums = self.sums.get(band, each, column)
            self.sums.set(band, [x + y for x, y in zip(sums, terms, strict=True)], column)

    def _finish_stage(self, product: list[Float32], more: Boolean) -> list[Float32]:
        """Promotion must fit under the other consumer's MMA, so all else goes under this one's own."""
        stage = self.state.slot
        self.state.advance()
        self._look_ahead(more)
        product = wgmma.finish(product)
        self.release(stage, Boolean(True))
        return product

    @cute.jit
    def _look_ahead(self, wanted: Boolean) -> None:
        """Find the current stage's operands, and wait for them if they are `wanted`."""
        starts = [self.in_stage(axis).start for axis in self.spec.mma_axes]
        # In PTX, or the compiler would put off their arithmetic until the next step.
        self._starts[0], self._starts[1] = ptx.asm("", returns=[Int32] * 2, updates=starts)
        if wanted:
            self.loader.wait(self.state)

    def _factors(self, coords: OutputCoords, band: int, columns: range) -> list[Factors]:
        return self._scales.factors(coords, self.state, band * wgmma.ROWS, columns) if self._scales else []


def mainloop_for(spec: Spec) -> type[HopperMainloop]:
    if spec.promoted:
        return PromotingMainloop
    return TaperingMainloop if spec.space.ragged == "k" else HopperMainloop
