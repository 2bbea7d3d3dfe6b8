"""Kernels as arrays of numbers."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ...blackwell.kernel import Blackwell
from ...blackwell.tmem import COLUMNS
from ...device.epilogue.fixup import room_for_partials
from ...device.kernel import Kernel
from ...device.load.gather import gatherers
from ...device.parts import ROW_BYTES
from ...device.spec import BAND, OUTPUT_AXES, Spec
from ...runtime import chips
from .arrays import floats


class Kernels:
    """What the model needs to know of some kernels. Each array has an entry for each."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs = np.array(specs, object)
        kernels, rasters = [chips.kernel_for(spec) for spec in specs], [spec.tiling.raster for spec in specs]
        tiles = {axis: [kernel.smem_tile(axis) for kernel in kernels] for axis in OUTPUT_AXES}
        self.tile = {axis: floats([s.spec.extent(s.axis) for s in tiles[axis]]) for axis in OUTPUT_AXES}
        self.partners = {axis: floats([s.spec.partners(s.axis) for s in tiles[axis]]) for axis in OUTPUT_AXES}
        self.flexible = {
            axis: floats([s.spec.cut(s.axis).granule for s in tiles[axis]]) > 0 for axis in OUTPUT_AXES
        }
        self.box = {
            axis: floats([s.box[1] if s.k_major else s.line for s in tiles[axis]]) for axis in OUTPUT_AXES
        }
        self.line = {axis: floats([s.line_bytes / ROW_BYTES for s in tiles[axis]]) for axis in OUTPUT_AXES}
        self.shrinks = floats([spec.shrink for spec in specs]) > 0
        boxes = {axis: floats([len(s.parts(0)) for s in tiles[axis]]) for axis in OUTPUT_AXES}
        self.boxes = np.where(self.shrinks, 1, boxes["m"]) + boxes["n"]
        self.gatherers = floats([gatherers(spec) for spec in specs])
        self.trims = {axis: floats([s.trims for s in tiles[axis]]) > 0 for axis in OUTPUT_AXES}
        self.k_slices = floats([spec.cluster_k for spec in specs])
        self.ctas = floats([spec.ctas for spec in specs])
        self.swap_ab = floats([spec.swap_ab for spec in specs]) > 0
        self._describe_mmas(kernels)
        self.narrow = floats([spec.mma_tile[1] % 32 for spec in specs]) > 0
        self.pingpong = floats([spec.pingpong for spec in specs]) > 0
        stagings = [kernel.staging for kernel in kernels]
        shapes = [staging.shape for staging in stagings]
        self.transposed = floats([staging.transposed for staging in stagings]) > 0
        self.subtiles = floats([len(shape.subtiles) for shape in shapes])
        self.ranks_at_once = floats(
            [max(1, room_for_partials(shape) // len(shape.elements)) for shape in shapes]
        )
        self.prefetches = floats([kernel.budget.prefetches for kernel in kernels]) > 0
        self.buffers_inputs = floats([kernel.budget.input_buffers for kernel in kernels]) > 0
        self.order = {axis: floats([raster.order == axis for raster in rasters]) > 0 for axis in OUTPUT_AXES}
        self.band = floats([raster.band for raster in rasters])
        self.stages = floats([spec.stages for spec in specs])
        balancing = np.array([spec.scheduler.load_balancing for spec in specs])
        self.heavy_first, self.streams = balancing == "heavy-first", balancing == "stream-k"
        self.dynamic = (balancing == "dynamic") | self.heavy_first
        self.splits = floats([spec.scheduler.equal_splits for spec in specs])
        # The remap helps where neighbouring workers get neighbouring tiles.
        neighbourly = self.streams | ~(self.dynamic | (floats([spec.splits for spec in specs]) > 0))
        self.can_remap = ~self.blackwell & (self.ctas <= 2) & neighbourly & ~self.prefetches

    def _describe_mmas(self, kernels: Sequence[Kernel]) -> None:
        self.blackwell = floats([isinstance(x, Blackwell) for x in kernels]) > 0
        self.mma_rows = floats([x.mma.height if isinstance(x, Blackwell) else BAND for x in kernels])
        self.paired = floats([isinstance(x, Blackwell) and x.mma.paired for x in kernels]) > 0
        # The part of an operand's tile that a CTA holds.
        along = {"m": self.swap_ab, "n": ~self.swap_ab}
        self.held = {axis: floats(1 - (self.paired & along[axis]) / 2) for axis in OUTPUT_AXES}
        self.hidden = floats([_hides_epilogue(x) for x in kernels]) > 0
        alone = [x.spec.pingpong or (x.spec.mma_tile[0] == BAND and not x.helpers) for x in kernels]
        self.alone = floats(alone) > 0

    def __len__(self) -> int:
        return len(self.specs)

    def take(self, indices: Sequence[int]) -> Self:
        def taken(x: Any) -> Any:
            return {axis: each[picks] for axis, each in x.items()} if isinstance(x, dict) else x[picks]

        some, picks = copy.copy(self), np.array(indices)
        vars(some).update({name: taken(x) for name, x in vars(self).items()})
        return some


def _hides_epilogue(kernel: Kernel) -> bool:
    """Whether the next tile's MMAs run beside it. On Blackwell that takes room for two accumulators."""
    if isinstance(kernel, Blackwell):
        return 2 * kernel.mma.bands * kernel.spec.mma_tile[1] + kernel.mma.scale_columns <= COLUMNS
    return kernel.spec.pingpong
