"""A chosen kernel's workers and slots, and the values of M over which they stay the same."""

import bisect
import contextlib
import itertools
from collections.abc import Iterable

from ..device.parts import Axis
from ..device.spec import Spec
from ..schedulers import TILE_CHARGE, Cut
from ..schedulers.checker.limits import MOST_COST
from ..schedulers.hooks import defining
from .cost_model import resident
from .problem import Problem

_MOST_COMPARED = 128  # rows of tiles, for one range of M
_MOST_CLUSTERS = 2**24  # beyond which each stands for several claims


class GridSize:
    """Of one kernel on a problem. It counts tiles by upper bounds, whatever the sizes on the device."""

    def __init__(self, problem: Problem, spec: Spec, sm_count: int) -> None:
        shape = self._shape = problem.shape
        self._spec, self._step, self._resident = spec, problem.step, resident(spec.ctas, sm_count)
        self._cuts = {"m": spec.cut("m", spec.cluster[0]), "n": spec.cut("n", spec.cluster[1])}
        if spec.shrink:
            self._cuts["m"] = Cut(self._cuts["m"].size // 2)
        self._batch = 1
        self._counts_tiles = spec.space.bounded or bool(defining(spec.hooks, "after_stores"))
        if problem.group_shapes and shape.ragged is None:  # all of a list's tiles count as one row
            rows, columns = self._cuts["m"].size, self._cuts["n"].size * spec.mapping("n").inputs
            tiles = [-(-m // rows) * -(-n // columns) for m, n, _ in problem.group_shapes]
            self._rows, self._row_tiles = 1, sum(tiles)
            self._row_cost = self._cost(tiles, (k for _, _, k in problem.group_shapes))
        else:
            self._rows = self._count("m", shape.m)
            self._row_tiles = self._count("n", spec.mapping("n").outputs(shape.n))
            self._batch = max(shape.groups, 1) if shape.batched else 1
            self._row_tiles *= self._batch
            k = shape.k // max(shape.groups, 1) + 3 * problem.step if shape.ragged == "k" else shape.k
            self._row_cost = self._cost([self._row_tiles], [k])
        if (cost := self._rows * self._row_cost) > MOST_COST:
            raise ValueError(
                f"the product has {cost} K steps of {spec.tile} tiles, and the limit is {MOST_COST}: split it"
            )
        self.workers, self.slots, self.tiles = self._sized(self._rows)

    def steady_within(self, ms: range) -> range:
        """The Ms of `ms`, around the problem's, that have the same workers and slots, and are not too large.

        Each number of tiles is tried, as a scheduler's slots may fall as well as rise.
        """
        if len(ms) == 1:
            return ms

        def rows_at(m: int) -> int:
            return self._count("m", m)

        def alike(rows: int) -> bool:
            with contextlib.suppress(Exception):  # a scheduler may refuse a size that this call does not have
                return rows * self._row_cost <= MOST_COST and self._sized(rows) == own
            return False

        own, first = self._sized(self._rows), self._rows // _MOST_COMPARED * _MOST_COMPARED
        fewer = range(self._rows - 1, max(rows_at(ms[0]), first, 1) - 1, -1)
        more = range(self._rows + 1, min(rows_at(ms[-1]) + 1, first + _MOST_COMPARED))
        fewest = min(itertools.takewhile(alike, fewer), default=self._rows)
        most = max(itertools.takewhile(alike, more), default=self._rows)
        return ms[bisect.bisect_left(ms, fewest, key=rows_at) : bisect.bisect_right(ms, most, key=rows_at)]

    def cancellable_clusters(self) -> int:
        """One for each possible record. Zero if most might stand for none, as each takes a request."""
        axis = self._shape.ragged
        if axis in self._cuts:
            extent = getattr(self._shape, axis)
            if self._count(axis, extent) > 2 * -(-extent // self._cuts[axis].size):
                return 0
        records = self._rows * self._row_tiles * self._spec.scheduler.equal_splits
        return max(self.workers, min(records, _MOST_CLUSTERS))

    def _sized(self, rows: int) -> tuple[int, int, int]:
        """The workers, the slots, and the tiles if the kernel is to be told."""
        tiles = self._spec.space.most_tiles(rows, self._row_tiles // self._batch) * self._batch
        workers = self._resident if self._spec.splits else max(1, min(self._resident, tiles))
        return workers, self._spec.scheduler.slots(workers, tiles), tiles * self._counts_tiles

    def _count(self, axis: Axis, extent: int) -> int:
        cut = self._cuts[axis]
        if axis != self._shape.ragged:
            return -(-extent // cut.size)
        return min(
            extent, (extent + min(extent, self._shape.groups) * (cut.size + cut.align - 2)) // cut.size
        )

    def _cost(self, tiles: Iterable[int], ks: Iterable[int]) -> int:
        step, splits = self._step, self._spec.scheduler.equal_splits
        return sum(x * max(-(-k // step) + TILE_CHARGE, splits) for x, k in zip(tiles, ks, strict=True))
