"""The space of groups whose shapes are known only on the device."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..protocol import TILE_CHARGE, Block, Group, Space, Tile, Worker
from .sizes import Sizes
from .tiling import Tiling, ceil_div, choose, div, least, most

_WAYS = 8  # in which a round of a search cuts the table


class Mark(NamedTuple):
    """What lies before a group."""

    edge: Int32
    tiles: Int32
    cost: Int32


class Grouped(Space):
    """Tiles of all groups, one group after another.

    One scan fills `table`, an Int32 tensor of shape (3, entries), with the mark of every `stride`-th group.
    A lookup searches it and walks on from there, so any number of groups fits. `entries` is a power of
    two, and at least the worker's lanes.
    """

    def __init__(self, tiling: Tiling, sizes: Sizes, table: cute.Tensor, worker: Worker) -> None:
        self.tiling = tiling
        self.sizes = sizes
        self.groups = sizes.groups
        self.alike = sizes.alike(tiling)
        self._table = table
        self._entries = table.shape[1]
        self._stride = most(ceil_div(self.groups, self._entries), 1)
        self.tiles, self.cost, self.deepest = self._scan(worker)

    def tile(self, index: Int32) -> Tile:
        index = Int32(index)
        group, mark, block = self._seek("tiles", index)
        depth = self.tiling.k.count(block.k)
        inside = index - mark.tiles
        piece = self.tiling.piece(block, *self.tiling.place(block, inside))
        return Tile(index, group, piece, depth, mark.cost + inside * (depth + TILE_CHARGE))

    def find(self, cost: Int32) -> Int32:
        _, mark, block = self._seek("cost", cost)
        return mark.tiles + div(cost - mark.cost, self.tiling.k.count(block.k) + TILE_CHARGE)

    @cute.jit
    def group(self, index: Int32) -> Group:
        entry = div(index, self._stride)
        mark = self._read(entry)
        for earlier in cutlass.range(entry * self._stride, index, unroll=1):
            mark = self._after(earlier, mark)
        block = self.sizes.block(index, mark.edge)
        return Group(mark.tiles, self.tiling.count(block), self.tiling.k.count(block.k))

    def _read(self, entry: Int32) -> Mark:
        return Mark(*(self._table[field, entry] for field in range(3)))

    def _write(self, entry: Int32, mark: Mark) -> None:
        for field, value in enumerate(mark):
            self._table[field, entry] = value

    def _after(self, group: Int32, mark: Mark) -> Mark:
        block = self.sizes.block(group, mark.edge)
        tiles = self.tiling.count(block)
        cost = tiles * (self.tiling.k.count(block.k) + TILE_CHARGE)
        return Mark(self.sizes.advance(group, mark.edge), mark.tiles + tiles, mark.cost + cost)

    @cute.jit
    def _seek(self, field: str, target: Int32) -> tuple[Int32, Mark, Block]:
        """The group in which a field of the marks passes `target`."""
        row = Mark._fields.index(field)
        entry = self._search(row, target)
        group, mark = entry * self._stride, self._read(entry)
        block, following = self.sizes.block(group, mark.edge), self._after(group, mark)
        while (following[row] <= target) & (group + 1 < self.groups):
            group, mark = group + 1, following
            block, following = self.sizes.block(group, mark.edge), self._after(group, mark)
        return group, mark, block

    def _search(self, row: int, target: Int32) -> Int32:
        """The last entry that has not passed `target`. Each round's reads are under way together."""
        entry, span = Int32(0), self._entries
        while span > 1:
            step = max(span // _WAYS, 1)
            passed = [choose(self._table[row, entry + i] <= target, step, 0) for i in range(step, span, step)]
            entry, span = sum(passed, entry), step
        return entry

    @cute.jit
    def _scan(self, worker: Worker) -> tuple[Int32, Int32, Int32]:
        """Each lane takes a run of entries: it counts from zero, then adds what the earlier lanes counted."""
        run = self._entries // worker.lanes
        first = worker.lane * run

        reach = Int32(0)
        end = least((first + run) * self._stride, self.groups)
        for group in cutlass.range(first * self._stride, end, unroll=1):
            reach = self.sizes.advance(group, reach)
        edge, _ = worker.scan(reach, "max")

        mark, deepest = Mark(edge, Int32(0), Int32(0)), Int32(0)
        for entry in cutlass.range(first, first + run, unroll=1):
            self._write(entry, mark)
            begin = entry * self._stride
            for group in cutlass.range(begin, least(begin + self._stride, self.groups), unroll=1):
                block = self.sizes.block(group, mark.edge)
                deepest = most(deepest, choose(self.tiling.count(block) > 0, self.tiling.k.count(block.k), 0))
                mark = self._after(group, mark)

        tiles_before, tiles = worker.scan(mark.tiles, "sum")
        cost_before, cost = worker.scan(mark.cost, "sum")
        for entry in cutlass.range(first, first + run):
            own = self._read(entry)
            self._write(entry, Mark(own.edge, own.tiles + tiles_before, own.cost + cost_before))
        worker.sync()
        return tiles, cost, worker.scan(deepest, "max")[1]
