"""Equal shares of the cost, wherever the tile and group boundaries fall."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from .protocol import TILE_CHARGE, Queue, Scheduler, Space, Work, Worker
from .spaces.tiling import ceil_div, choose, div, least, most

LEAST_SHARE = 4  # in K steps: about what a cut costs
LARGEST_TEAM = 32
BUSY_TENTHS = 9  # of the workers, that teams must keep busy
LOPSIDED = 4  # tiles are not dealt whole if one is deeper than a worker's share over this


@dataclass(frozen=True)
class StreamK(Scheduler):
    """Whole waves stay data-parallel, and the rest is cut evenly by cost.

    Workers take their shares in teams. A team's members compute the same K steps of neighbouring tiles
    at the same time, so they share operands in L2, which workers at staggered K offsets would not.
    """

    deterministic: bool = True
    load_balancing = "stream-k"

    def slots(self, workers: int, tiles: int) -> int:
        return 2 * workers

    @property
    def atomic(self) -> bool:
        return not self.deterministic

    @cute.jit
    def run(self, space: Space, worker: Worker, queue: Queue) -> None:
        whole = _whole_tiles(space, worker)
        for index in cutlass.range(worker.index, whole, worker.count, unroll=1):
            queue.push(Work.whole(space.tile(index)))
        if whole < space.tiles:
            _push_share(space, whole, worker, queue)


def _whole_tiles(space: Space, worker: Worker) -> Int32:
    """Whole waves, unless tiles differ in depth by so much that dealing them in turn would not balance."""
    lopsided = (space.alike != 0) & (space.deepest > div(space.cost, LOPSIDED * worker.count))
    return choose(lopsided, 0, div(space.tiles, worker.count) * worker.count)


@cute.jit
def _team_size(space: Space, rest: Int32, worker: Worker) -> Int32:
    """The largest team that gets tiles of equal depth and leaves under a tenth of the workers idle."""
    best = Int32(1)
    for size in cutlass.range(worker.lane + 1, LARGEST_TEAM + 1, worker.lanes, unroll=1):
        divides = (div(rest, size) * size == rest) & (div(space.alike, size) * size == space.alike)
        busy = div(worker.count, size) * size
        best = choose(divides & (10 * busy >= BUSY_TENTHS * worker.count), size, best)
    return worker.scan(best, "max")[1]


@cute.jit
def _push_share(space: Space, first: Int32, worker: Worker, queue: Queue) -> None:
    """Cut the tiles from `first` on. Costs here are one member's: a team's tiles count once."""
    size = _team_size(space, space.tiles - first, worker)
    teams = div(worker.count, size)
    team = div(worker.index, size)
    member = worker.index - team * size
    base = Int32(0)
    if first > 0:
        base = space.tile(first).start
    total = div(space.cost - base, size)
    share = most(ceil_div(total, teams), LEAST_SHARE)
    # Fewer equal tiles than workers, and a cut would save less than it costs: one tile each.
    uncut = space.deepest + TILE_CHARGE
    share = choose((space.alike == 0) & (share + LEAST_SHARE > uncut), most(share, uncut), share)

    low = choose(team < teams, team * share, total)
    high = least(low + share, total)
    index, begin = Int32(0), low
    if low < high:
        index = first + div(space.find(base + low * size) - first, size) * size + member
    while begin < high:
        tile = space.tile(index)
        start = div(tile.start - member * (tile.depth + TILE_CHARGE) - base, size)
        opener, closer = div(start, share), div(start + most(tile.depth, 1) - 1, share)
        if team <= closer:  # or else this share holds only the tile's charge
            steps = least(high - start, tile.depth) - (begin - start)
            slot = 2 * (member * teams + opener)
            end = start + tile.depth + TILE_CHARGE
            final = choose(end < high, 0, choose(end < least((closer + 1) * share, total), 2, 1))
            queue.push(Work(tile, begin - start, steps, slot, team - opener, closer - opener + 1, final))
        index, begin = index + size, start + tile.depth + TILE_CHARGE
