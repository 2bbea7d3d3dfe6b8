"""Whole tiles to whoever is free, starting with a group whose tiles would otherwise end last."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from .protocol import Queue, Scheduler, Space, Work, Worker
from .spaces.tiling import choose, div, most

_PROBES = 32  # along the cost axis, so a group with more than this part of the cost is never missed


@dataclass(frozen=True)
class HeavyFirst(Scheduler):
    """Deals the tiles by ticket, from the deepest heavy group's to the last, and then the earlier ones."""

    lookahead = 2
    load_balancing = "heavy-first"

    @cute.jit
    def run(self, space: Space, worker: Worker, queue: Queue) -> None:
        draws = space.tiles + worker.count  # each worker's last ticket is past the end
        ticket, first = worker.ticket(draws), Int32(0)
        if (space.alike != 0) & (space.tiles > worker.count):
            first = _first_heavy_tile(space, worker)
        while ticket < space.tiles:
            wrapped = ticket - (space.tiles - first)
            queue.push(Work.whole(space.tile(choose(wrapped < 0, first + ticket, wrapped))))
            ticket = worker.ticket(draws)


@cute.jit
def _first_heavy_tile(space: Space, worker: Worker) -> Int32:
    """The first of the deepest group that a probe hits. Of equally deep ones, the last group's."""
    depth, group = Int32(0), Int32(0)
    for probe in cutlass.range(worker.lane, _PROBES, worker.lanes, unroll=1):
        tile = space.tile(space.find(probe * div(space.cost, _PROBES)))
        depth, group = most(depth, tile.depth), choose(tile.depth >= depth, tile.group, group)
    deepest = worker.scan(depth, "max")[1]
    return space.group(worker.scan(choose(depth == deepest, group, 0), "max")[1]).first
