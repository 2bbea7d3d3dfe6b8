"""Every tile's K cut into the same number of parts."""

from dataclasses import dataclass, replace
from typing import Self

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from .protocol import Queue, Scheduler, Space, Work, Worker, require_positive
from .spaces.tiling import div, least, most


@dataclass(frozen=True)
class SplitK(Scheduler):
    """Cuts K into `splits` nearly equal parts, or into single steps if it has fewer."""

    splits: int
    batch_invariant = True

    def __post_init__(self) -> None:
        require_positive("splits", self.splits, example=2)

    def slots(self, workers: int, tiles: int) -> int:
        return tiles * self.splits if self.splits > 1 else 0

    @property
    def equal_splits(self) -> int:
        return self.splits

    def for_depth(self, depth: int) -> Self:
        return replace(self, splits=depth) if depth < self.splits else self

    @cute.jit
    def run(self, space: Space, worker: Worker, queue: Queue) -> None:
        for item in cutlass.range(worker.index, space.tiles * self.splits, worker.count, unroll=1):
            index = div(item, self.splits)
            rank = item - index * self.splits
            tile = space.tile(index)
            peers = most(least(tile.depth, self.splits), 1)
            each = div(tile.depth, peers)
            spare = tile.depth - each * peers
            if rank < peers:
                begin = rank * each + least(rank, spare)
                end = (rank + 1) * each + least(rank + 1, spare)
                final = Int32(space.tiles * self.splits <= worker.count)
                queue.push(Work(tile, begin, end - begin, index * self.splits, rank, peers, final))
