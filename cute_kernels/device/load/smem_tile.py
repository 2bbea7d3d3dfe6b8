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
from ..scheduling.queue import Job, layer_in_cluster, place_in_cluster
from ..spec import ROW_BYTES, Axis, Spec


@dataclass(frozen=True)
class Slab(Traced):
    """A stage's `rows` x k elements of the operand on `axis`, of which each of `sharers` CTAs loads a part.

    K-major, a row is one swizzled line, and the parts are runs of rows. Otherwise the slab is a row of
    panels, in each a line is `line` rows at one k, and the parts are runs of k.
    """

    spec: Spec
    axis: Axis
    rows: int
    sharers: int
    trims: bool = False  # whether an operand with fewer rows comes as one box of its own height

    @staticmethod
    def multicast(spec: Spec, axis: Axis) -> "Slab":
        """The whole tile, shared with the CTAs that lie along the other axis."""
        trims = spec.layer_ctas == 1 and spec.halves(axis) == 1 and spec.geometry.trims
        sharers = spec.layer_ctas // spec.partners(axis)
        return Slab(spec, axis, spec.extent(axis), sharers, trims and spec.operand(axis).minor == "k")

    @property
    def k_major(self) -> bool:
        return self.spec.operand(self.axis).minor == "k"

    @property
    def bytes(self) -> int:
        return self.rows * ROW_BYTES

    @property
    def size(self) -> int:
        return self.spec.operand(self.axis).size

    @property
    def run(self) -> int:
        """The most rows that are sure to be neighbours in global memory too."""
        return math.gcd(self.rows, self.spec.cut(self.axis).size)

    @property
    def line(self) -> int:
        """Elements in one swizzled line."""
        return self.spec.tile[2] if self.k_major else math.gcd(self.run, self.spec.tile[2])

    @property
    def box(self) -> tuple[int, int]:
        """A box's line, and its lines. Boxes are short, so that those past a span can be left out."""
        if self.k_major:
            share = math.gcd(self.run, self.rows // self.sharers)
            return self.line, next((rows for rows in (64, 56, 48, 40, 32, 24) if share % rows == 0), share)
        return self.line, self.spec.tile[2] // self.sharers

    def live_rows(self, job: Job) -> Int32:
        """The rows, of each half if the tile is gated, up to the end of the last box that a job needs."""
        span, cut = getattr(job, self.axis), self.spec.cut(self.axis)
        rows = self.box[1] if self.k_major else self.line
        return least(ceil_div(most(span.end - cut.origin(span), 0), rows) * rows, cut.size)

    def parts(self, part: Int32 | int) -> list[tuple[Int32 | int, Int32 | int, Int32 | int]]:
        """The first row, the first k and the byte offset of each box that one sharer loads."""
        line, lines = self.box
        if self.k_major:
            each = self.rows // self.sharers
            firsts = [part * each + row for row in range(0, each, lines)]
            return [(row, 0, row * ROW_BYTES) for row in firsts]
        k = part * lines
        return [(row, k, row * ROW_BYTES + k * line * self.size) for row in range(0, self.rows, line)]

    @property
    def strides(self) -> tuple[int, int, int]:
        """For an MMA's descriptor: the bytes from panel to panel, per 8 lines, and per quarter of k."""
        line_bytes, k = self.line * self.size, self.spec.tile[2]
        if self.k_major:
            return 0, 8 * line_bytes, line_bytes // 4
        return k * line_bytes, 8 * line_bytes, k // 4 * line_bytes

    @cute.jit
    def zero_outside(self, start: Int32, begin: Int32, end: Int32) -> None:
        """Zero every k that is not in `[begin, end)`. One warp runs it."""
        per_chunk, line_bytes = 16 // self.size, self.line * self.size
        for chunk in cutlass.range(cute.arch.lane_idx(), self.bytes // 16, 32, unroll=1):
            address = start + ptx.swizzle(16 * chunk, line_bytes)
            if cutlass.const_expr(self.k_major):
                k = (chunk & 7) * per_chunk
                if (k < begin) | (k + per_chunk > end):
                    _keep_bytes(address, (begin - k) * self.size, (end - k) * self.size)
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


class Feed(Traced):
    """Fills a slab by TMA, with multicast among its sharers. `columns` is the output's N."""

    def __init__(self, slab: Slab, source: Mapped, columns: Int32) -> None:
        self.slab = slab
        self._source = source
        self._columns = columns
        self._policy = source.policy() if slab.sharers == 1 else None

    def begin(self, job: Job) -> None:
        """Get ready for a job's loads. The whole warp calls it."""

    def boxes(
        self, job: Job, k: Int32, part: Int32 | int, first_row: Int32 | int = 0
    ) -> list[tuple[Box, Int32]]:
        """One sharer's boxes of the step at `k`, each with its offset in the slab."""
        slab = self.slab
        span, cut = getattr(job, slab.axis), slab.spec.cut(slab.axis)
        boxes = []
        for row, k_offset, offset in slab.parts(part):
            index = cut.origin(span) + first_row + row
            if slab.spec.halves(slab.axis) == 2:
                index += div(Int32(first_row + row), cut.size) * (self._columns - cut.size)
            place = (k, index, span.end) if slab.k_major else (index, k + k_offset, job.k.end)
            boxes.append((self._source.box(job.group, *place), Int32(offset)))
        return boxes

    def live_bytes(self, job: Job) -> Int32:
        """What `load` brings into each sharer's slab, from all sharers."""
        rows = self._if_trimmed(self._source.trimmed, self.slab.live_rows(job))
        return rows * (self.slab.spec.halves(self.slab.axis) * ROW_BYTES)

    def load(self, job: Job, k: Int32, target: Int32, barrier: Int32) -> None:
        """Load this CTA's part for all sharers."""
        part, mask = self.sharing()
        for box, offset, live in self._wanted(job, k, part):
            box.load(target + offset, barrier, mask, policy=self._policy, live=live)

    def prefetch(self, job: Job, k: Int32) -> None:
        """Bring into L2 what `load` would load, where the slab has no other sharer."""
        for box, _, live in self._wanted(job, k, 0):
            box.prefetch(self._source.policy(), live)

    def _wanted(self, job: Job, k: Int32, part: Int32 | int) -> Iterator[tuple[Box, Int32, Boolean]]:
        """`boxes`, each with whether to load it.

        What lies past the job's span only feeds sums that are never stored. Such boxes are left out, for
        TMA is several times slower at filling a row with zeros than at loading it.
        """
        rows, end = self.slab.spec.cut(self.slab.axis).size, self._if_trimmed(1, self.slab.live_rows(job))
        for (box, offset), (row, _, _) in zip(self.boxes(job, k, part), self.slab.parts(part), strict=True):
            yield box, offset, row - div(Int32(row), rows) * rows < end

    def load_alone(self, job: Job, k: Int32, target: Int32, barrier: Int32) -> None:
        """Load the whole slab, for this CTA only."""
        for part in range(self.slab.sharers):
            for box, offset in self.boxes(job, k, part):
                box.load(target + offset, barrier)

    def _if_trimmed(self, trimmed: Int32 | int, whole: Int32) -> Int32:
        return choose(self._source.trimmed > 0, trimmed, whole) if self.slab.trims else whole

    def sharing(self) -> tuple[Int32 | int, Int16 | None]:
        """Which part of the slab this CTA loads, and the mask of the CTAs that it loads for."""
        spec, axis = self.slab.spec, self.slab.axis
        if self.slab.sharers == 1:
            return 0, None
        place = dict(zip("mn", place_in_cluster(spec), strict=True))
        other: Axis = "n" if axis == "m" else "m"
        first = sum(1 << (i * spec.rank_stride(other)) for i in range(self.slab.sharers))
        rank = layer_in_cluster(spec) * spec.layer_ctas + place[axis] * spec.rank_stride(axis)
        return place[other], Int32(first) << rank
