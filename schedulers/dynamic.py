"""Whole tiles, to whoever is free."""

from dataclasses import dataclass
from typing import Literal

import cutlass.cute as cute

from .protocol import Queue, Scheduler, Space, Work, Worker


@dataclass(frozen=True)
class Dynamic(Scheduler):
    """Workers draw tickets for tiles. For tiles of unequal cost, or when another kernel holds some SMs."""

    @property
    def lookahead(self) -> int:
        return 2  # a tile that waits in one worker's queue is lost to the others

    @property
    def load_balancing(self) -> Literal["dynamic"]:
        return "dynamic"

    @cute.jit
    def run(self, space: Space, worker: Worker, queue: Queue) -> None:
        draws = space.tiles + worker.count  # each worker's last ticket is past the end
        index = worker.ticket(draws)
        while index < space.tiles:
            queue.push(Work.whole(space.tile(index)))
            index = worker.ticket(draws)
