"""The source of an A whose tiles shrink. The launcher knows their height, so each sharer loads one box."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass.memory import SmemAllocator

from ...schedulers.spaces.tiling import ceil_div, least, most
from ..memory import Box, Mapped
from ..params import Params, WorkTile
from ..parts import Reading
from .smem_tile import SmemTile
from .tma import TmaCopy, TmaSource

_SWIZZLED = 8  # lines after which the swizzle repeats, and another box may start


@dataclass(frozen=True)
class ShrinkingSource(TmaSource):
    def describe(self, smem_tile: SmemTile, tensor: cute.Tensor, argument: None, reading: Reading) -> Mapped:
        spec = smem_tile.spec
        lines = ceil_div(reading.height, _SWIZZLED * spec.cluster[0] * smem_tile.sharers) * _SWIZZLED
        if smem_tile.sharers == 1:  # so that TMA has no zeros to fill in
            lines = least(lines, most(tensor.shape[-2], 1))
        mapped = Mapped.of(spec, tensor, "mk", smem_tile.operand, (smem_tile.line, lines), reading)
        return dataclasses.replace(mapped, trimmed=lines)

    def open(self, smem: SmemAllocator, smem_tile: SmemTile, described: Mapped, params: Params) -> TmaCopy:
        return _ShrinkingCopy(smem_tile, described, params.n)


class _ShrinkingCopy(TmaCopy):
    def live_bytes(self, work_tile: WorkTile) -> Int32:
        return self.mapped.trimmed * (self.smem_tile.sharers * self.smem_tile.sent_row_bytes)

    def wanted(
        self, work_tile: WorkTile, k: Int32, part: Int32 | int
    ) -> Iterator[tuple[Box, Int32, Boolean]]:
        row, span = part * self.mapped.trimmed, work_tile.m
        for first, start in self.smem_tile.panels:
            box = self.mapped.box(work_tile.group, k + first, span.begin + row, span.end)
            yield box, start + row * self.smem_tile.line_bytes, Boolean(True)
