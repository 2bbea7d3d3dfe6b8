"""The usual source of an operand: one TMA descriptor, made at launch."""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int16, Int32
from cutlass.memory import SmemAllocator

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose, div
from ..memory import Box, Mapped
from ..params import Params, WorkTile
from ..parts import Axis, OperandSource, Reading
from ..scheduling.queue import k_slice_in_cluster, place_in_cluster
from .smem_tile import SmemTile


@dataclass(frozen=True)
class TmaSource(OperandSource):
    interleaves = True

    def describe(self, smem_tile: SmemTile, tensor: cute.Tensor, argument: None, reading: Reading) -> Mapped:
        axes, trim_below = "mk" if smem_tile.axis == "m" else "kn", smem_tile.rows * smem_tile.trims
        return Mapped.of(smem_tile.spec, tensor, axes, smem_tile.operand, smem_tile.box, reading, trim_below)

    def open(self, smem: SmemAllocator, smem_tile: SmemTile, described: Mapped, params: Params) -> "TmaCopy":
        return TmaCopy(smem_tile, described, params.n)


@dataclass(frozen=True)
class UnpackingSource(TmaSource):
    """For 4-bit elements that an MMA takes beside 8-bit ones: TMA leaves a gap after each 16 of them."""

    unpacks = True


class TmaCopy(Traced):
    """Fills a shared-memory tile by TMA, with multicast among its sharers. `columns` is the output's N."""

    def __init__(self, smem_tile: SmemTile, mapped: Mapped, columns: Int32) -> None:
        self.smem_tile = smem_tile
        self.mapped = mapped
        self._columns = columns
        self._policy = mapped.policy() if smem_tile.sharers == 1 else None

    def start(self) -> None:
        """Get ready for the launch, perhaps before the previous one has ended. The whole warp calls it."""
        with cute.arch.elect_one():
            self.mapped.prefetch()

    def begin(self, work_tile: WorkTile) -> None:
        """Get ready for a work tile's loads. The whole warp calls it."""

    def settle(self) -> None:
        """Wait for what `begin` has started. Both operands begin first, so that their waits overlap."""

    def boxes(
        self, work_tile: WorkTile, k: Int32, part: Int32 | int, first_row: Int32 | int = 0
    ) -> list[tuple[Box, Int32]]:
        """One sharer's boxes of the step at `k`, each with its offset in the shared-memory tile."""
        smem_tile, cut, boxes = self.smem_tile, self.smem_tile.cut, []
        span = getattr(work_tile, smem_tile.axis)
        for row, k_offset, offset in smem_tile.parts(part):
            index = cut.origin(span) + first_row + row
            index = smem_tile.mapping.loaded(index, first_row + row, cut.size, self._columns)
            depth = div(k + k_offset, smem_tile.held.per_holder)
            place = (depth, index, span.end) if smem_tile.k_major else (index, depth, work_tile.k.end)
            boxes.append((self.mapped.box(work_tile.group, *place), Int32(offset)))
        return boxes

    def live_bytes(self, work_tile: WorkTile) -> Int32:
        """What `load` brings into each sharer's shared-memory tile, from all sharers."""
        smem_tile = self.smem_tile
        rows = self._if_trimmed(self.mapped.trimmed, smem_tile.live_rows(work_tile))
        return rows * (smem_tile.mapping.inputs * smem_tile.sent_row_bytes)

    def load(self, work_tile: WorkTile, k: Int32, target: Int32, barrier: Int32) -> None:
        """Load this CTA's part for all sharers."""
        part, mask = self.sharing()
        for box, offset, live in self.wanted(work_tile, k, part):
            box.load(target + offset, barrier, mask, policy=self._policy, live=live)

    def prefetch(self, work_tile: WorkTile, k: Int32) -> None:
        """Bring into L2 what `load` would load, where the shared-memory tile has no other sharer."""
        for box, _, live in self.wanted(work_tile, k, 0):
            box.prefetch(self.mapped.policy(), live)

    def wanted(
        self, work_tile: WorkTile, k: Int32, part: Int32 | int
    ) -> Iterator[tuple[Box, Int32, Boolean]]:
        """`boxes`, each with whether to load it.

        What lies past the work tile only goes into sums that are never stored. Such boxes are left out, for
        TMA is several times slower at filling a row with zeros than at loading it.
        """
        rows, end = self.smem_tile.cut.size, self._if_trimmed(1, self.smem_tile.live_rows(work_tile))
        boxes = self.boxes(work_tile, k, part)
        for (box, offset), (row, _, _) in zip(boxes, self.smem_tile.parts(part), strict=True):
            yield box, offset, self.smem_tile.mapping.output_at(Int32(row), rows) < end

    def load_alone(self, work_tile: WorkTile, k: Int32, target: Int32, barrier: Int32) -> None:
        """Load the whole shared-memory tile, for this CTA only."""
        for part in range(self.smem_tile.sharers):
            for box, offset in self.boxes(work_tile, k, part):
                box.load(target + offset, barrier)

    def addressable(self, work_tile: WorkTile) -> Boolean:
        """Whether TMA can load a work tile's group. Asked only if a source `falls_back`."""
        raise NotImplementedError

    def copy_elements(self, work_tile: WorkTile, k: Int32, target: Int32) -> None:
        """Where it cannot, fill the whole shared-memory tile with ordinary loads. The whole warp calls it."""
        raise NotImplementedError

    def _if_trimmed(self, trimmed: Int32 | int, whole: Int32) -> Int32:
        return choose(self.mapped.trimmed > 0, trimmed, whole) if self.smem_tile.trims else whole

    def sharing(self) -> tuple[Int32 | int, Int16 | None]:
        """Which part of the shared-memory tile this CTA loads, and the mask of the CTAs that it loads for."""
        spec, axis = self.smem_tile.spec, self.smem_tile.axis
        if self.smem_tile.sharers == 1:
            return 0, None
        place = dict(zip("mn", place_in_cluster(spec), strict=True))
        other: Axis = "n" if axis == "m" else "m"
        first = sum(1 << (i * spec.rank_stride(other)) for i in range(self.smem_tile.sharers))
        rank = k_slice_in_cluster(spec) * spec.slice_ctas + place[axis] * spec.rank_stride(axis)
        return place[other], Int32(first) << rank
