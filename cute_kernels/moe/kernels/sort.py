"""A stable counting sort of the pairs by expert, whose time grows with the pairs plus the experts.

Each CTA takes a *chunk* of the pairs, and each of its warps a run of those. A first launch counts the ids in
each chunk. The second adds up those counts, and places its own pairs. With few pairs, each CTA counts all by
itself, in one launch. The counters lie in shared memory, so of very many experts a CTA takes only a *window*.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from ...device import ptx
from ...device.naming import named
from ...device.scan import warp_scan
from ...schedulers import Traced
from ...schedulers.spaces.tiling import ceil_div, choose, div, least, most
from . import WARP, by_pair

_BATCH = 2  # ids that a thread loads at once
_IN_FLIGHT = 8  # counts of other chunks that it loads at once
_MOST_CHUNKS = 64
_FEW, _SHORT_CHUNK = 4096, 256  # pairs
_WINDOW = 16384
_COUNTERS = 3 * (_WINDOW + 1)  # that a CTA may have


def counts_shape(pairs: int, experts: int) -> tuple[int, int]:
    """Of the scratch matrix in which the first launch leaves its counts, with a row for each chunk."""
    chunks = min(-(-pairs // max(WARP * WARP * _BATCH, experts)), _MOST_CHUNKS)
    return chunks * (pairs > _FEW), (experts // _WINDOW + 1) * (min(experts + 1, _WINDOW) + 1)


@cute.jit
def sort(
    top_k: Constexpr[int],
    ids: cute.Tensor,
    counts: cute.Tensor,
    offs: cute.Tensor,
    tokens: cute.Tensor,
    pairs: cute.Tensor,
    rows: cute.Tensor,
    stream: Any,
) -> None:
    """`pairs` may be empty."""
    experts, size, counted = Int32(offs.shape[0]), Int32(tokens.shape[0]), counts.shape[0] > 0
    bins, chunks = _bins(experts), choose(counted, counts.shape[0], ceil_div(size, _SHORT_CHUNK))
    wanted = ceil_div(ceil_div(size, chunks), WARP * _BATCH)
    owners = least(least(wanted, WARP), div(_COUNTERS, bins) - 2)  # the warps that have pairs
    warps = least(most(owners, 4 + div(choose(counted, chunks * bins, size), WARP * _IN_FLIGHT)), WARP)
    options = dict(
        grid=(chunks, div(experts, _WINDOW) + 1, 1),
        block=(warps * WARP, 1, 1),
        max_number_threads=(WARP * WARP, 1, 1),
        use_pdl=True,
        stream=stream,
    )
    if counted:
        named(count_by_expert)(by_pair(ids), counts, experts, owners).launch(smem=4 * bins, **options)
    kernel = named(sort_by_expert)(top_k, by_pair(ids), counts, offs, tokens, pairs, by_pair(rows), owners)
    kernel.launch(smem=4 * ((owners + 2) * bins + WARP), **options)


def _bins(experts: Int32) -> Int32:
    """The first counts all ids below a window. Foreign ids count as one more expert."""
    return least(experts + 1, _WINDOW) + 1


class _Chunk(Traced):
    """A CTA's pairs, and rows of counters in shared memory with one for each bin of its window."""

    def __init__(self, ids: cute.Tensor, experts: Int32, owners: Int32) -> None:
        self.ids, self.experts, self.bins = ids, experts, _bins(experts)
        self.index, window, _ = cute.arch.block_idx()
        self.thread, self.threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        self.warp, self.owners = div(self.thread, WARP), owners
        self.below = window * _WINDOW - 1  # from a bin to its expert
        self.column = window * self.bins  # of its counts in global memory
        run = ceil_div(Int32(ids.shape[0]), cute.arch.grid_dim()[0] * owners * WARP * _BATCH) * WARP * _BATCH
        begin = cutlass.min(Int64(self.index * owners + self.warp) * run, Int64(ids.shape[0]))
        self.size, self.begin = owners * run, Int32(begin)
        self.end = self.begin + least(choose(self.warp < owners, run, 0), ids.shape[0] - self.begin)
        self._start = ptx.address_of(cute.arch.get_dyn_smem(Int32))

    def address(self, row: Int32 | int, bin: Int32) -> Int32:
        return self._start + 4 * (row * self.bins + bin)

    def get(self, row: Int32 | int, bin: Int32) -> Int32:
        return ptx.load(self.address(row, bin), Int32)[0]

    def set(self, row: Int32 | int, bin: Int32, value: Int32, live: Any = True) -> None:
        ptx.asm("@$2 st.shared.b32 [$0], $1;", self.address(row, bin), value, cutlass.Boolean(live))

    def add(self, row: Int32 | int, bin: Int32, value: Int32, live: Any) -> None:
        ptx.asm("@$2 red.shared.add.s32 [$0], $1;", self.address(row, bin), value, live)

    def batch(self, first: Int32) -> list[tuple[Int32, Int32]]:
        """This lane's next pairs in the warp's run."""
        return self.binned([first + i * WARP + cute.arch.lane_idx() for i in range(_BATCH)], self.end)

    def binned(self, pairs: list[Int32], end: Int32) -> list[tuple[Int32, Int32]]:
        """Each with its bin, which is -1 past the `end` or above the window."""
        ids, found = [Int64(self.ids[least(pair, end - 1)]) for pair in pairs], []
        for pair, x in zip(pairs, ids, strict=True):
            bin = most(choose((x >= 0) & (x < self.experts), Int32(x), self.experts) - self.below, 0)
            found.append((pair, choose((pair < end) & (bin < self.bins), bin, -1)))
        return found

    @cute.jit
    def count(self, rows: Int32, own: Int32) -> None:
        """Zero so many `rows` of counters, and count this warp's ids in its `own`."""
        for counter in cutlass.range(self.thread, rows * self.bins, self.threads, unroll=1):
            self.set(0, counter, Int32(0))
        cute.arch.sync_threads()
        ptx.follow_previous_launch()
        for first in cutlass.range(self.begin, self.end, WARP * _BATCH, unroll=1):
            for _, bin in self.batch(first):
                self.add(own, bin, Int32(1), bin >= 0)


@cute.kernel
def count_by_expert(ids: cute.Tensor, counts: cute.Tensor, experts: Int32, owners: Int32) -> None:
    chunk = _Chunk(ids, experts, owners)
    chunk.count(Int32(1), Int32(0))
    cute.arch.sync_threads()
    for bin in cutlass.range(chunk.thread, chunk.bins, chunk.threads, unroll=1):
        counts[chunk.index, chunk.column + bin] = chunk.get(0, bin)


# Rows of counters: for all chunks, for the earlier ones, and for each warp.
_TOTALS, _STARTS, _WARPS = 0, 1, 2


@cute.kernel
def sort_by_expert(
    top_k: Constexpr[int],
    ids: cute.Tensor,
    counts: cute.Tensor,
    offs: cute.Tensor,
    tokens: cute.Tensor,
    pairs: cute.Tensor,
    rows: cute.Tensor,
    owners: Int32,
) -> None:
    chunk = _Chunk(ids, Int32(offs.shape[0]), owners)
    chunk.count(_WARPS + owners, _WARPS + chunk.warp)
    if counts.shape[0] > 0:
        _add_other_chunks(chunk, counts)
    elif cute.arch.grid_dim()[0] > 1:
        _count_other_chunks(chunk)
    cute.arch.sync_threads()
    _scan(chunk, offs)
    cute.arch.sync_threads()
    for first in cutlass.range(chunk.begin, chunk.end, WARP * _BATCH, unroll=1):
        for pair, bin in chunk.batch(first):
            row, local = _next_row(chunk, most(bin, 0)), bin + chunk.below < chunk.experts
            if bin > 0:
                if row < pairs.shape[0]:
                    pairs[row] = pair
                tokens[row] = choose(local, div(pair, top_k), -1)
                rows[pair] = choose(local, row, -1)


@cute.jit
def _count_other_chunks(chunk: _Chunk) -> None:
    size = Int32(chunk.ids.shape[0])
    for first in cutlass.range(chunk.thread, size, _IN_FLIGHT * chunk.threads, unroll=1):
        for pair, bin in chunk.binned([first + i * chunk.threads for i in range(_IN_FLIGHT)], size):
            earlier, later = pair < chunk.index * chunk.size, pair >= (chunk.index + 1) * chunk.size
            chunk.add(_TOTALS, bin, Int32(1), (earlier | later) & (bin >= 0))
            chunk.add(_STARTS, bin, Int32(1), earlier & (bin >= 0))


@cute.jit
def _add_other_chunks(chunk: _Chunk, counts: cute.Tensor) -> None:
    size = counts.shape[0] * chunk.bins
    for first in cutlass.range(chunk.thread, size, _IN_FLIGHT * chunk.threads, unroll=1):
        items = [first + i * chunk.threads for i in range(_IN_FLIGHT)]
        others = [div(item, chunk.bins) for item in items]
        bins = [item - other * chunk.bins for item, other in zip(items, others, strict=True)]
        values = [
            counts[least(x, counts.shape[0] - 1), chunk.column + y] for x, y in zip(others, bins, strict=True)
        ]
        for item, other, bin, value in zip(items, others, bins, values, strict=True):
            chunk.add(_TOTALS, bin, value, (item < size) & (other != chunk.index))
            chunk.add(_STARTS, bin, value, other < chunk.index)


@cute.jit
def _scan(chunk: _Chunk, offs: cute.Tensor) -> None:
    """Make `_STARTS` the chunk's first row in each bin, and a warp's counter its distance from there."""
    each, own = ceil_div(chunk.bins, chunk.threads), Int32(0)
    begin, end = chunk.thread * each, least((chunk.thread + 1) * each, chunk.bins)
    for bin in cutlass.range(begin, end, unroll=1):
        before = Int32(0)
        for first in cutlass.range(0, chunk.owners, _IN_FLIGHT, unroll=1):
            warps = [first + i for i in range(_IN_FLIGHT)]
            counts = [chunk.get(_WARPS + least(warp, chunk.owners - 1), bin) for warp in warps]
            for warp, count in zip(warps, counts, strict=True):
                chunk.set(_WARPS + warp, bin, before, warp < chunk.owners)
                before += choose(warp < chunk.owners, count, 0)
        total = chunk.get(_TOTALS, bin) + before
        chunk.set(_TOTALS, bin, total)
        own += total
    row = _sum_of_earlier_threads(chunk, own)
    for bin in cutlass.range(begin, end, unroll=1):
        chunk.set(_STARTS, bin, chunk.get(_STARTS, bin) + row)
        row += chunk.get(_TOTALS, bin)
        if (chunk.index == 0) & (bin > 0) & (bin + chunk.below < chunk.experts):
            offs[bin + chunk.below] = row


def _sum_of_earlier_threads(chunk: _Chunk, own: Int32) -> Int32:
    lane, spare = cute.arch.lane_idx(), _WARPS + chunk.owners
    cute.arch.sync_warp()
    running = warp_scan(own)
    chunk.set(spare, chunk.warp, running, lane == WARP - 1)
    cute.arch.sync_threads()
    earlier = choose(lane < chunk.warp, chunk.get(spare, least(lane, chunk.warp)), 0)
    return cute.arch.warp_redux_sync(earlier, "add") + running - own


@cute.jit
def _next_row(chunk: _Chunk, bin: Int32) -> Int32:
    """Lanes with the same bin take its rows in their order. Voting on each bit is faster than `match`."""
    alike, bit = Uint32(0xFFFFFFFF), Int32(1)
    while bit < chunk.bins:
        for _ in cutlass.range_constexpr(4):
            ayes = Uint32(cute.arch.vote_ballot_sync((bin & bit) != 0))
            alike, bit = alike & (ayes ^ Uint32(choose((bin & bit) != 0, 0, -1))), 2 * bit
    rank, taken = (
        Int32(cute.arch.popc(alike & Uint32(cute.arch.lanemask_lt()))),
        chunk.get(_WARPS + chunk.warp, bin),
    )
    cute.arch.sync_warp()
    chunk.set(_WARPS + chunk.warp, bin, taken + Int32(cute.arch.popc(alike)), rank == 0)
    cute.arch.sync_warp()
    return chunk.get(_STARTS, bin) + taken + rank
