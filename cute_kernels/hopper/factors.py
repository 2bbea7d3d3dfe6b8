"""How a consumer finds, among a stage's block scales, the factors of each of its sums."""

import math
from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..device import ptx
from ..device.epilogue.layout import EpilogueWarpgroup, OutputCoords
from ..device.pipeline import PipelineState
from ..device.spec import BLOCK, GRANULE
from ..schedulers import Traced
from ..schedulers.spaces.tiling import div

Factors = tuple[Float32, ...]


class ScaleReader(Traced):
    """For a scale of B for each granule. `stage` gives the address of the current stage's scales."""

    early = False  # whether to read them before the MMAs are issued, and not while those run

    def __init__(self, warpgroup: EpilogueWarpgroup, stage: Callable[[PipelineState], Int32]) -> None:
        self._spec = spec = warpgroup.shape.spec
        self._stage = stage
        first = dict(zip(spec.mma_axes, (warpgroup.part * warpgroup.shape.rows, Int32(0)), strict=True))
        self._a = _kept(4 * (first["m"] + warpgroup.corner[spec.mma_axes.index("m")]))
        self._b = 4 * (spec.tile[0] + div(first["n"], GRANULE))

    def factors(self, coords: OutputCoords, state: PipelineState, row: int, columns: range) -> list[Factors]:
        """Those of each of a thread's sums in some `columns` of the band at `row`."""
        spec, shape, start = self._spec, coords.warpgroup.shape, self._stage(state)
        # Tiles start at multiples of their size, so this many neighbours along n are sure to share a block.
        run = math.gcd(BLOCK, shape.rows if spec.swap_ab else spec.cut("n").size)
        keys = [
            (m, n - n % run)
            for subtile in shape.subtiles
            if subtile.row == row
            for m, n in zip(coords.offsets(subtile, "m"), coords.offsets(subtile, "n"), strict=True)
        ][columns.start // 2 : columns.stop // 2]
        a_start, b_start = start + self._a, start + self._b
        cute.arch.sync_warp()  # or ptxas would put the loads, and the wait for them, between two MMAs
        a = {m: ptx.load(a_start + 4 * m, Float32)[0] for m in sorted({m for m, _ in keys})}
        b = {n: ptx.load(b_start + 4 * n // GRANULE, Float32)[0] for n in sorted({n for _, n in keys})}
        cute.arch.sync_warp()  # one lane releases the stage for all
        products = {(m, n): (a[m] * b[n],) for m, n in sorted(set(keys))}
        return [products[key] for key in keys]


class ColumnScaleReader(ScaleReader):
    """For a scale of B for each column."""

    early = True  # so many loads would outlast the MMAs

    def __init__(self, warpgroup: EpilogueWarpgroup, stage: Callable[[PipelineState], Int32]) -> None:
        super().__init__(warpgroup, stage)
        self._b = _kept(4 * (self._spec.tile[0] + warpgroup.corner[1]))

    def factors(self, coords: OutputCoords, state: PipelineState, row: int, columns: range) -> list[Factors]:
        """Apart, for their products would take a register for each sum."""
        a_start, b_start = (self._stage(state) + offset for offset in (self._a, self._b))
        a = [ptx.load(a_start + 4 * (row + lower), Float32)[0] for lower in (0, 8)]
        b = [ptx.load(b_start + 4 * column, Float32, 2) for column in columns[::8]]
        cute.arch.sync_warp()  # one lane releases the stage for all
        return [(x, y) for pair in b for x in a for y in pair]


def _kept(value: Int32) -> Int32:
    """Through a shuffle, so that ptxas holds it in a register and does not work it out in each K step."""
    return cute.arch.shuffle_sync_bfly(value, 0)
