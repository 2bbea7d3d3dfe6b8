"""How one operand's tile lies in shared memory, and which TMA boxes put it there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int16, Int32

from ...schedulers import Traced
from ...schedulers.spaces.tiling import ceil_div, choose, div, least, most
from .. import ptx
from ..memory import Box, Mapped
from ..scheduling.queue import WorkTile, k_slice_in_cluster, place_in_cluster
from ..spec import ROW_BYTES, Axis, Matrix, Spec


@dataclass(frozen=True)
class SmemTile(Traced):
    """A stage's `rows` x k elements of the operand on `axis`, of which each of `sharers` CTAs loads a part.

    K-major, a row is one swizzled line, and the parts are runs of rows. Otherwise the tile is a row of
    panels, in each a line is `line` rows at one k, and the parts are runs of k.
    """

    spec: Spec
    axis: Axis
    rows: int
    sharers: int
    trims: bool = False  # whether an operand with fewer rows comes as one box of its own height

    @staticmethod
    def multicast(spec: Spec, axis: Axis) -> "SmemTile":
        """The whole tile, shared with the CTAs that lie along the other axis."""
        trims = spec.slice_ctas == 1 and spec.mapping(axis).inputs == 1 and spec.geometry.trims
        sharers = spec.slice_ctas // spec.partners(axis)
        return SmemTile(spec, axis, spec.extent(axis), sharers, trims and spec.operand(axis).minor == "k")

    def cannot_implement(self) -> str | None:
        if self.k_major and self.rows % (8 * self.sharers):  # the swizzle repeats after 8 lines
            return "each CTA that shares an operand's tile must load a multiple of 8 of its rows"
        return None

    @property
    def operand(self) -> Matrix:
        return self.spec.operand(self.axis)

    @property
    def k_major(self) -> bool:
        return self.operand.minor == "k"

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def row_bytes(self) -> int:
        """What one row takes in one K step."""
        return self.operand.bytes_of(self.spec.tile[2])

    @property
    def run(self) -> int:
        """The most rows that are sure to be neighbours in global memory too."""
        return math.gcd(self.rows, self.spec.cut(self.axis).size)

    @property
    def line(self) -> int:
        """Elements in one swizzled line."""
        return self.spec.tile[2] if self.k_major else math.gcd(self.run, self.operand.elements_in(ROW_BYTES))

    @property
    def line_bytes(self) -> int:
        return self.operand.bytes_of(self.line)

    @property
    def box(self) -> tuple[int, int]:
        """A box's line, and its lines. Boxes are short, so that those past a span can be left out."""
        if self.k_major:
            share = math.gcd(self.run, self.rows // self.sharers)
            return self.line, next((rows for rows in (64, 56, 48, 40, 32, 24) if share % rows == 0), share)
        return self.line, self.spec.tile[2] // self.sharers

    def live_rows(self, work_tile: WorkTile) -> Int32:
        """The rows up to the end of the last box that a work tile needs. Each input has as many."""
        span, cut = getattr(work_tile, self.axis), self.spec.cut(self.axis)
        rows = self.box[1] if self.k_major else self.line
        return least(ceil_div(most(span.end - cut.origin(span), 0), rows) * rows, cut.size)

    def parts(self, part: Int32 | int) -> list[tuple[Int32 | int, Int32 | int, Int32 | int]]:
        """The first row, the first k and the byte offset of each box that one sharer loads."""
        line, lines = self.box
        if self.k_major:
            each = self.rows // self.sharers
            firsts = [part * each + row for row in range(0, each, lines)]
            return [(row, 0, row * self.row_bytes) for row in firsts]
        k = part * lines
        return [(row, k, row * self.row_bytes + k * self.line_bytes) for row in range(0, self.rows, line)]

    @property
    def strides(self) -> tuple[int, int, int]:
        """For an MMA's descriptor: the bytes from panel to panel, per 8 lines, and per quarter of k."""
        line_bytes, k = self.line_bytes, self.spec.tile[2]
        if self.k_major:
            return 0, 8 * line_bytes, line_bytes // 4
        return k * line_bytes, 8 * line_bytes, k // 4 * line_bytes

    @cute.jit
    def zero_outside(self, start: Int32, begin: Int32, end: Int32) -> None:
        """Zero every k that is not in `[begin, end)`. One warp runs it."""
        per_chunk, line_bytes = self.operand.elements_in(16), self.line_bytes
        for chunk in cutlass.range(cute.arch.lane_idx(), self.bytes // 16, 32, unroll=1):
            address = start + ptx.swizzle(16 * chunk, line_bytes)
            if cutlass.const_expr(self.k_major):
                k = (chunk & (line_bytes // 16 - 1)) * per_chunk
                if (k < begin) | (k + per_chunk > end):
                    _keep_bytes(address, self.operand.bytes_of(begin - k), self.operand.bytes_of(end - k))
            else:
                k = div(16 * chunk, line_bytes) & (self.spec.tile[2] - 1)
                if (k < begin) | (k >= end):
                    ptx.store(address, *[Int32(0)] * 4)


def _keep_bytes(address: Int32, begin: Int32, end: Int32) -> None:
    """Zero all of a 16-byte chunk but the bytes `[begin, end)`."""

    def low_bytes(count: Int32) -> Int32:
        bits = 8 * Int32(cutlass.max(count, 0))
        return ~ptx.asm("shl.b32 $0, -1, $1;", bits, returns=[Int32], pure=True)[0]  # shifts clamp at 32

    words = ptx.load(address, Int32, 4)
    ptx.store(address, *(w & low_bytes(end - 4 * i) & ~low_bytes(begin - 4 * i) for i, w in enumerate(words)))


class TmaCopy(Traced):
    """Fills a shared-memory tile by TMA, with multicast among its sharers. `columns` is the output's N."""

    def __init__(self, smem_tile: SmemTile, source: Mapped, columns: Int32) -> None:
        self.smem_tile = smem_tile
        self._source = source
        self._columns = columns
        self._policy = source.policy() if smem_tile.sharers == 1 else None

    def begin(self, work_tile: WorkTile) -> None:
        """Get ready for a work tile's loads. The whole warp calls it."""

    def boxes(
        self, work_tile: WorkTile, k: Int32, part: Int32 | int, first_row: Int32 | int = 0
    ) -> list[tuple[Box, Int32]]:
        """One sharer's boxes of the step at `k`, each with its offset in the shared-memory tile."""
        smem_tile = self.smem_tile
        span, cut = getattr(work_tile, smem_tile.axis), smem_tile.spec.cut(smem_tile.axis)
        mapping, boxes = smem_tile.spec.mapping(smem_tile.axis), []
        for row, k_offset, offset in smem_tile.parts(part):
            index = mapping.loaded(
                cut.origin(span) + first_row + row, first_row + row, cut.size, self._columns
            )
            place = (k, index, span.end) if smem_tile.k_major else (index, k + k_offset, work_tile.k.end)
            boxes.append((self._source.box(work_tile.group, *place), Int32(offset)))
        return boxes

    def live_bytes(self, work_tile: WorkTile) -> Int32:
        """What `load` brings into each sharer's shared-memory tile, from all sharers."""
        smem_tile = self.smem_tile
        rows = self._if_trimmed(self._source.trimmed, smem_tile.live_rows(work_tile))
        return rows * (smem_tile.spec.mapping(smem_tile.axis).inputs * smem_tile.row_bytes)

    def load(self, work_tile: WorkTile, k: Int32, target: Int32, barrier: Int32) -> None:
        """Load this CTA's part for all sharers."""
        part, mask = self.sharing()
        for box, offset, live in self._wanted(work_tile, k, part):
            box.load(target + offset, barrier, mask, policy=self._policy, live=live)

    def prefetch(self, work_tile: WorkTile, k: Int32) -> None:
        """Bring into L2 what `load` would load, where the shared-memory tile has no other sharer."""
        for box, _, live in self._wanted(work_tile, k, 0):
            box.prefetch(self._source.policy(), live)

    def _wanted(
        self, work_tile: WorkTile, k: Int32, part: Int32 | int
    ) -> Iterator[tuple[Box, Int32, Boolean]]:
        """`boxes`, each with whether to load it.

        What lies past the work tile only goes into sums that are never stored. Such boxes are left out, for
        TMA is several times slower at filling a row with zeros than at loading it.
        """
        smem_tile = self.smem_tile
        rows = smem_tile.spec.cut(smem_tile.axis).size
        end = self._if_trimmed(1, smem_tile.live_rows(work_tile))
        for (box, offset), (row, _, _) in zip(
            self.boxes(work_tile, k, part), smem_tile.parts(part), strict=True
        ):
            yield box, offset, row - div(Int32(row), rows) * rows < end

    def load_alone(self, work_tile: WorkTile, k: Int32, target: Int32, barrier: Int32) -> None:
        """Load the whole shared-memory tile, for this CTA only."""
        for part in range(self.smem_tile.sharers):
            for box, offset in self.boxes(work_tile, k, part):
                box.load(target + offset, barrier)

    def _if_trimmed(self, trimmed: Int32 | int, whole: Int32) -> Int32:
        return choose(self._source.trimmed > 0, trimmed, whole) if self.smem_tile.trims else whole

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
