"""Kernels as columns of numbers."""

from collections.abc import Sequence

import numpy as np

from ...device.epilogue.fixup import room_for_partials
from ...device.geometry.gather import gatherers
from ...device.spec import OUTPUT_AXES, ROW_BYTES, Spec
from ...runtime import chips
from ...schedulers import Dynamic, Persistent, SplitK, StreamK

Array = np.ndarray


class Kernels:
    """What the model needs to know of some kernels."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        def column(value: object) -> Array:
            return np.array(value, dtype=float)[:, None]

        self.specs = specs
        kernels, rasters = [chips.kernel_for(spec) for spec in specs], [spec.tiling.raster for spec in specs]
        tiles = {axis: [kernel.smem_tile(axis) for kernel in kernels] for axis in OUTPUT_AXES}
        self.tile = {axis: column([s.spec.extent(s.axis) for s in tiles[axis]]) for axis in OUTPUT_AXES}
        self.partners = {axis: column([s.spec.partners(s.axis) for s in tiles[axis]]) for axis in OUTPUT_AXES}
        self.flexible = {
            axis: column([s.spec.cut(s.axis).granule for s in tiles[axis]]) > 0 for axis in OUTPUT_AXES
        }
        self.box = {
            axis: column([s.box[1] if s.k_major else s.line for s in tiles[axis]]) for axis in OUTPUT_AXES
        }
        self.line = {axis: column([s.line_bytes / ROW_BYTES for s in tiles[axis]]) for axis in OUTPUT_AXES}
        self.boxes = column([len(a.parts(0) + b.parts(0)) for a, b in zip(*tiles.values(), strict=True)])
        self.gatherers = column([gatherers(spec) for spec in specs])
        self.trims = {axis: column([s.trims for s in tiles[axis]]) > 0 for axis in OUTPUT_AXES}
        self.k_slices = column([spec.cluster_k for spec in specs])
        self.ctas = column([spec.ctas for spec in specs])
        self.swap_ab = column([spec.swap_ab for spec in specs]) > 0
        self.hidden = column([spec.pingpong or spec.arch != "sm_90a" for spec in specs]) > 0
        self.narrow = column([spec.mma_tile[1] % 32 for spec in specs]) > 0
        self.pingpong = column([spec.pingpong for spec in specs]) > 0
        stagings = [kernel.staging for kernel in kernels]
        shapes = [staging.shape for staging in stagings]
        self.transposed = column([staging.transposed for staging in stagings]) > 0
        self.subtiles = column([len(shape.subtiles) for shape in shapes])
        self.ranks_at_once = column(
            [max(1, room_for_partials(shape) // len(shape.elements)) for shape in shapes]
        )
        self.prefetches = column([kernel.budget.prefetches for kernel in kernels]) > 0
        self.order = np.array([raster.order for raster in rasters])[:, None]
        self.band = column([raster.band for raster in rasters])
        self.stages = column([spec.stages for spec in specs])
        self.dynamic = column([isinstance(spec.scheduler, Dynamic) for spec in specs]) > 0
        self.streams = column([isinstance(spec.scheduler, StreamK) for spec in specs]) > 0
        self.can_remap = column([_can_remap(spec) for spec in specs]) * ~self.prefetches > 0
        self.splits = column(
            [spec.scheduler.splits if isinstance(spec.scheduler, SplitK) else 1 for spec in specs]
        )


def _can_remap(spec: Spec) -> bool:
    """Whether the kernel can remap its CTAs, and its scheduler gives neighbours neighbouring tiles."""
    return spec.arch == "sm_90a" and spec.ctas <= 2 and type(spec.scheduler) in (Persistent, StreamK)
