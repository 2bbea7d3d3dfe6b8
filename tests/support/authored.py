"""Schedulers, spaces and hooks with data, as a kernel author would write them."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch

from cute_kernels.schedulers import Dense, Hooks, Scheduler, SpaceBuilder, Work, mutable


@dataclass(frozen=True)
class InOrder(Scheduler):
    order: torch.Tensor

    @cute.jit
    def run(self, space, worker, queue):
        for i in cutlass.range(worker.index, space.tiles, worker.count):
            queue.push(Work.whole(space.tile(self.order[i])))


@dataclass(frozen=True)
class Miscounts(Scheduler):
    error: int

    @cute.jit
    def run(self, space, worker, queue):
        draws = space.tiles + worker.count + self.error
        index = worker.ticket(draws)
        while index < space.tiles:
            queue.push(Work.whole(space.tile(index)))
            index = worker.ticket(draws)


class Listed(Dense):
    """Each entry is a tile's row and column, and its first and last K step."""

    def __init__(self, entries, *product):
        self.entries = entries
        super().__init__(*product)

    def count(self):
        return self.entries.shape[0]

    def place(self, index):
        return self.entries[index, 0], self.entries[index, 1]

    def k_steps(self, tile):
        index = tile.position - tile.group * self.count()
        return self.entries[index, 2], self.entries[index, 3]


@dataclass(frozen=True)
class Sparse(SpaceBuilder):
    entries: torch.Tensor
    spare: int = 0

    def build(self, tiling, block, groups):
        return Listed(self.entries, tiling, block, groups)

    def bound(self, rows, columns):
        return len(self.entries) + self.spare


@dataclass(frozen=True)
class Waiting(Hooks):
    flags: torch.Tensor
    seconds: float = 10.0

    def before_loads(self, tile, worker):
        worker.wait(self.flags, tile.group, 2, self.seconds)


@dataclass(frozen=True)
class Counting(Hooks):
    """For each tile by its position: its calls, and its elements."""

    counts: torch.Tensor = mutable()

    def after_stores(self, tile, worker):
        m, n, _ = tile.block
        worker.signal(self.counts, (tile.position, 0))
        worker.signal(self.counts, (tile.position, 1), (m.end - m.begin) * (n.end - n.begin))


@dataclass(frozen=True)
class CountTiles(Hooks):
    count: torch.Tensor = mutable()

    def after_stores(self, tile, worker):
        worker.signal(self.count, 0)
