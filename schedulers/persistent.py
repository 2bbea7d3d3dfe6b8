"""Whole tiles, dealt in turn."""

from dataclasses import dataclass
from typing import Literal

import cutlass
import cutlass.cute as cute

from .protocol import Queue, Raster, Scheduler, Space, Work, Worker


@dataclass(frozen=True)
class Persistent(Scheduler):
    """Worker w computes tiles w, w + workers, and so on. `order` and `band` are those of `Raster`."""

    order: Literal["auto", "m", "n"] = "auto"
    band: int = 8

    def __post_init__(self) -> None:
        Raster(self.order, self.band)

    @property
    def raster(self) -> Raster:
        return Raster(self.order, self.band)

    @cute.jit
    def run(self, space: Space, worker: Worker, queue: Queue) -> None:
        for index in cutlass.range(worker.index, space.tiles, worker.count, unroll=1):
            queue.push(Work.whole(space.tile(index)))
