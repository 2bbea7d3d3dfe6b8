"""Which elements of a tile each thread of an epilogue warpgroup holds."""

from functools import cached_property
from typing import NamedTuple, Protocol

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ...schedulers import Traced
from ..params import WorkTile
from ..parts import Axis
from ..scheduling.queue import k_slice_in_cluster
from ..spec import Spec

THREADS = 128
CHUNK = 16 * THREADS  # bytes that a warpgroup moves with one instruction


class Subtile(NamedTuple):
    """The unit of the epilogue, by its first row and column among the warpgroup's accumulators."""

    row: int
    column: int


class Accumulator(Protocol):
    def read(self, subtile: Subtile) -> list[Float32]:
        """This thread's values, in the order of `AccumulatorShape.elements`."""


class AccumulatorShape(Traced):
    """A warpgroup's `rows` x `columns` accumulators, in subtiles of `height` x `width`.

    Each warp has a quarter of a subtile's rows, in strips of 16. Of each 16 x 8 block of a strip a thread
    has two neighbouring columns in two rows that are 8 apart: the layout of WGMMA and of `stmatrix`.
    """

    def __init__(self, spec: Spec, rows: int, height: int, width: int) -> None:
        self.spec = spec
        self.rows, self.columns = rows, spec.mma_tile[1]
        self.height, self.width = height, width
        self.strips = height // 64
        self.subtiles = [Subtile(i, j) for i in range(0, rows, height) for j in range(0, self.columns, width)]
        # Where a column of the output has several inputs, the output's subtiles are the first input's.
        self._input_columns = spec.cut(spec.mma_axes[1]).size
        self.results = [subtile for subtile in self.subtiles if subtile.column < self._input_columns]

    def result_of(self, subtile: Subtile) -> int:
        """The index of the result that a subtile goes into."""
        return self.results.index(Subtile(subtile.row, subtile.column % self._input_columns))

    def owner(self, subtile: Subtile) -> int:
        """Which of the cluster's split-K slices finishes a subtile."""
        return self.result_of(subtile) * self.spec.cluster_k // len(self.results)

    @cached_property
    def elements(self) -> list[tuple[int, int]]:
        """The row and column of each of a thread's values in a subtile, counted from its first."""
        return [
            (16 * strip + row, block + column)
            for strip in range(self.strips)
            for block in range(0, self.width, 8)
            for row in (0, 8)
            for column in (0, 1)
        ]


class EpilogueWarpgroup(Traced):
    """An epilogue warpgroup: the `part`-th of those that share a tile's rows, with a named barrier."""

    def __init__(self, shape: AccumulatorShape, part: Int32 | int, barrier: Int32 | int) -> None:
        self.shape = shape
        self.part = Int32(part)
        self.barrier = Int32(barrier)
        self.thread = cute.arch.thread_idx()[0] & (THREADS - 1)
        self.warp = cute.arch.make_warp_uniform(self.thread >> 5)
        self.lane = self.thread & 31

    @property
    def warp_row(self) -> Int32:
        """The warp's first row in a subtile."""
        return self.warp * (self.shape.height // 4)

    @property
    def corner(self) -> tuple[Int32, Int32]:
        """The row and column of the thread's first value in a subtile."""
        return self.warp_row + (self.lane >> 2), 2 * (self.lane & 3)

    def sync(self) -> None:
        cute.arch.barrier(barrier_id=self.barrier, number_of_threads=THREADS)


class OutputCoords(Traced):
    """Where a warpgroup's accumulators lie in one work tile's output, which has `columns` columns."""

    def __init__(self, warpgroup: EpilogueWarpgroup, work_tile: WorkTile, columns: Int32) -> None:
        self.spec = warpgroup.shape.spec
        self.results = warpgroup.shape.results
        self.warpgroup = warpgroup
        self.work_tile = work_tile
        self._columns = columns

    def origin(self, axis: Axis) -> Int32:
        """The output index of the warpgroup's first row or column."""
        origin = self.spec.cut(axis).origin(getattr(self.work_tile, axis))
        if axis != self.spec.mma_axes[0]:
            return origin
        return origin + self.warpgroup.part * self.warpgroup.shape.rows

    def start(self, subtile: Subtile, axis: Axis) -> Int32:
        """The output index at which a subtile starts. Each input's subtiles start at the origin."""
        return self.origin(axis) + subtile[self.spec.mma_axes.index(axis)] % self.spec.cut(axis).size

    def offsets(self, subtile: Subtile, axis: Axis) -> list[int]:
        """Each value's place on an axis among the accumulators, less the thread's corner."""
        side = self.spec.mma_axes.index(axis)
        return [subtile[side] + element[side] for element in self.warpgroup.shape.elements]

    def corner(self, axis: Axis) -> Int32:
        return self.warpgroup.corner[self.spec.mma_axes.index(axis)]

    def locate(self, axis: Axis, offset: int, thread_offset: Int32 | int) -> tuple[Int32, Boolean]:
        """A place's index in the product before its activation, and whether it belongs to the work tile."""
        which, offset = divmod(offset, self.spec.cut(axis).size)
        index = self.origin(axis) + thread_offset + offset
        return self.spec.mapping(axis).source(which, index, self._columns), self.holds(axis, index)

    def holds(self, axis: Axis, index: Int32) -> Boolean:
        span = getattr(self.work_tile, axis)
        aligned = self.spec.cut(axis).align > 1  # so that the tile may start before its span
        return (index < span.end) & (index >= span.begin) if aligned else index < span.end

    def among(self, subtile: Subtile, chosen: Int32) -> Boolean:
        """Whether the result that a subtile goes into is in a set with a bit for each, modulo 16."""
        return (chosen & (1 << self.warpgroup.shape.result_of(subtile) % 16)) != 0

    def touches(self, subtile: Subtile) -> Boolean:
        """Whether any of a subtile belongs to the work tile."""
        m, n = self.work_tile.m, self.work_tile.n
        return (self.start(subtile, "m") < m.end) & (self.start(subtile, "n") < n.end)

    def live(self, subtile: Subtile) -> Boolean:
        """Whether this CTA has anything of a subtile to finish."""
        return self.touches(subtile) & (k_slice_in_cluster(self.spec) == self.warpgroup.shape.owner(subtile))
