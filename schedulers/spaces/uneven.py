"""The space of a dense product whose tiles each have their own range of K."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from ..protocol import TILE_CHARGE, Group, Space, Tile, Worker
from .dense import Dense
from .tiling import ceil_div, choose, clamp, div, least, most

TABLE_ENTRIES = 128
_NEVER = 2**30  # in place of the length of a run of equal depths, if they never change


class Uneven(Space):
    """The tiles of a `Dense`, cut to its `k_steps`.

    One scan fills `table`, an Int32 vector of `TABLE_ENTRIES`, with the start of every `stride`-th tile.
    `alike` is the largest power of two that will do, and each run of so many tiles counts as a group.
    """

    def __init__(self, dense: Dense, table: cute.Tensor, worker: Worker) -> None:
        self.tiling = dense.tiling
        self.tiles = dense.tiles
        self._dense = dense
        self._table = table
        self._stride = most(ceil_div(self.tiles, TABLE_ENTRIES), 1)
        self.cost, self.deepest, self.alike = self._scan(worker)
        self._run = most(choose(self.alike == 0, self.tiles, self.alike), 1)
        self.groups = div(self.tiles, self._run)

    @cute.jit
    def tile(self, index: Int32) -> Tile:
        entry = div(Int32(index), self._stride)
        start = self._table[entry]
        for earlier in cutlass.range(entry * self._stride, Int32(index), unroll=1):
            start += self._cut(earlier).depth + TILE_CHARGE
        return self._cut(Int32(index))._replace(start=start)

    @cute.jit
    def find(self, cost: Int32) -> Int32:
        entry = Int32(0)
        for bit in cutlass.range_constexpr(1, TABLE_ENTRIES.bit_length()):
            step = TABLE_ENTRIES >> bit
            entry += choose(self._table[entry + step] <= cost, step, 0)
        index = entry * self._stride
        end = self._table[entry] + self._cut(index).depth + TILE_CHARGE
        while end <= cost:
            index += 1
            end += self._cut(index).depth + TILE_CHARGE
        return index

    def group(self, index: Int32) -> Group:
        return Group(index * self._run, self._run, self._cut(index * self._run).depth)

    def _cut(self, index: Int32) -> Tile:
        tile = self._dense.tile(index)
        first, end = (Int32(clamp(Int64(step), tile.depth)) for step in self._dense.k_steps(tile))
        depth = most(end - first, 0)
        k = self.tiling.k.pieces(tile.block.k, choose(depth > 0, first, 0), depth)
        return tile._replace(block=tile.block._replace(k=k), depth=depth)

    @cute.jit
    def _scan(self, worker: Worker) -> tuple[Int32, Int32, Int32]:
        """Each lane takes a run of entries: it counts from zero, then adds what the earlier lanes counted."""
        run = TABLE_ENTRIES // worker.lanes
        first = worker.lane * run
        cost, deepest, changes, previous = Int32(0), Int32(0), Int32(_NEVER), Int32(0)
        if (first > 0) & (first * self._stride < self.tiles):
            previous = self._cut(first * self._stride - 1).depth
        for entry in cutlass.range(first, first + run, unroll=1):
            self._table[entry] = cost
            begin = entry * self._stride
            for index in cutlass.range(begin, least(begin + self._stride, self.tiles), unroll=1):
                depth = self._cut(index).depth
                changes |= choose(depth != previous, index, 0)
                cost, deepest, previous = cost + depth + TILE_CHARGE, most(deepest, depth), depth

        before, total = worker.scan(cost, "sum")
        for entry in cutlass.range(first, first + run):
            self._table[entry] += before
        worker.sync()
        alike = _NEVER - worker.scan(_NEVER - _lowest_bit(changes), "max")[1]
        alike = choose(alike == _NEVER, 0, _lowest_bit(alike | self.tiles))
        return total, worker.scan(deepest, "max")[1], alike


def _lowest_bit(value: Int32) -> Int32:
    return value & -value
