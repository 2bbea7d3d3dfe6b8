"""The inputs of an epilogue's functions: scalars, vectors, full-size matrices and coordinates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Numeric

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose, div, least, most
from .. import ptx
from ..columns import ColumnView
from ..params import FAKE_STRIDED, Strided
from ..parts import Axis, Matrix, Port
from ..spec import BLOCK
from .layout import OutputCoords, Subtile
from .staging import Staging

Views = Callable[[Subtile, int], list[Any]]  # a thread's values in one of a port's views


@dataclass(frozen=True, kw_only=True)
class Coordinate(Port):
    axis: str

    def open(self, argument: None, tile: Any, live: Any) -> Views:
        coords, axis = tile.coords, self.axis

        def values(subtile: Subtile, view: int) -> list[Int32]:
            if axis == "g":
                return [coords.work_tile.group] * len(coords.places(subtile, "m"))
            indices, places = coords.indices(subtile, axis), coords.places(subtile, axis)
            return [self.views[view].column(indices[place], coords.columns) for place in places]

        return values


@dataclass(frozen=True, kw_only=True)
class Guarded(Port):
    """An input from memory, which may have a reason to go unread."""

    fake = FAKE_STRIDED
    dtype: type[Numeric] = Float32
    scales_sums: bool = False
    """Whether it is zero in a group without K, whose scale, made from no values, is often inf or NaN."""
    factor: str = ""
    """The `Scalar` of the same function that multiplies it. Where that is zero, so is this."""


@dataclass(frozen=True, kw_only=True)
class Scalar(Guarded):
    """A float, or else a value in memory for each group."""

    immediate: bool = False

    @property
    def fake(self) -> Any:  # type: ignore[override]
        return Float32(0) if self.immediate else FAKE_STRIDED

    def value(self, argument: Any, coords: OutputCoords) -> Any:
        if self.immediate:
            return argument
        return ptx.load_float(argument.at(coords.work_tile.group), self.dtype, True)

    def open(self, argument: Any, tile: Any, live: Any) -> Views:
        value = self.value(argument, tile.coords)
        if live is not True:
            value = Float32(cutlass.select_(live, value, Float32(0)))
        return lambda subtile, view: [value] * len(tile.coords.warpgroup.shape.result_elements)


@dataclass(frozen=True, kw_only=True)
class Vector(Guarded):
    """A value for each row or for each column, of each group."""

    axis: Axis
    or_blocks: bool = False
    """Whether a vector along n may hold a value for each block. Its row stride then steps through them."""

    def open(self, argument: Any, tile: Any, live: Any) -> Views:
        coords = tile.coords
        vector = coords.spec.d.store.locate(coords.spec, argument, coords.work_tile)
        views = [self._open_view(vector, view, coords, live) for view in self.views]
        return lambda subtile, view: views[view](subtile)

    def _open_view(
        self, vector: Strided, view: ColumnView, coords: OutputCoords, live: Any
    ) -> Callable[[Subtile], list[Any]]:
        shape, axis = coords.warpgroup.shape, self.axis

        def load(place: int, thread_place: Int32) -> Any:
            own = coords.origin(axis) + thread_place + place
            index = view.column(own, coords.columns)
            block = div(index, BLOCK) if self.or_blocks else 0
            address = vector.at(coords.work_tile.group, *((index, 0) if axis == "m" else (block, index)))
            return ptx.load_float(address, self.dtype, coords.holds(axis, own) & live)

        if axis == coords.spec.mma_axes[0]:
            rows = {place for subtile in shape.results for place in coords.places(subtile, axis)}
            loaded = {place: load(place, coords.corner(axis)) for place in sorted(rows)}
            return lambda subtile: [loaded[place] for place in coords.places(subtile, axis)]

        # A thread needs too many columns to hold them. Lanes load one each, and shuffle them later.
        run = min(shape.width, 32)
        lane = coords.warpgroup.lane & (run - 1)
        runs = [load(place, lane) for place in range(0, shape.result_columns, run)]

        def trade(subtile: Subtile) -> list[Any]:
            places = coords.places(subtile, axis)
            wanted = sorted(set(places))
            got = {i: cute.arch.shuffle_sync(runs[i // run], coords.corner(axis) + i % run) for i in wanted}
            return [got[place] for place in places]

        return trade


@dataclass(frozen=True, kw_only=True)
class FullSize(Port):
    """A tensor with an element, or a pair, for each of D's."""

    dtype: type[Numeric] = Float32
    layout: Matrix | None = None
    """That of each view, if its lines are made of aligned 16-byte chunks. Or else it moves by elements."""

    @property
    def packed(self) -> bool:
        """Whether adjacent 16-bit pairs move as words, so that the two views are one matrix."""
        return self.layout is not None and self.layout.bits > self.dtype.width

    @property
    def staged(self) -> list[Matrix]:
        return [] if self.layout is None else [self.layout] * (1 if self.packed else len(self.views))

    @property
    def registers(self) -> int:
        return 4 * len(self.views)

    def matrices(self, tensor: Strided, columns: Int32) -> list[Strided]:
        """Where each of `staged` lies."""
        return [tensor.viewed(view, columns) for view in self.views[: len(self.staged)]]


@dataclass(frozen=True, kw_only=True)
class MatrixInput(FullSize, Guarded):
    def open(self, argument: Strided, tile: Any, live: Any) -> Views:
        coords = tile.coords
        if self.layout is None or not tile.inputs.depth:
            tensor = coords.spec.d.store.locate(coords.spec, argument, coords.work_tile)
            views = [tensor.viewed(view, coords.columns) for view in self.views]
            return lambda subtile, view: self._load(views[view], coords, subtile, live)
        staging = Staging(coords.warpgroup.shape, self.layout)
        taken = [tile.inputs.add(staging, x, live) for x in self.matrices(argument, coords.columns)]
        if not self.packed:
            return lambda subtile, view: taken[view][subtile]
        return lambda subtile, view: [ptx.unpack(word, self.dtype)[view] for word in taken[0][subtile]]

    def _load(self, view: Strided, coords: OutputCoords, subtile: Subtile, live: Any) -> list[Any]:
        return [
            ptx.load_float(at, self.dtype, inside) for at, inside in coords.addresses(subtile, view, live)
        ]


class InputPipeline(Traced):
    """Copies the full-size inputs to shared memory, `depth` subtiles ahead of their use.

    Each warp copies the rows that it will read, 16 bytes to a lane, so no warp waits for another. L2 fetches
    256 bytes for each request, which covers the next subtiles. An earlier prefetch would evict operands.
    """

    def __init__(
        self, coords: OutputCoords, start: Int32, depth: int, wanted: Callable[[Subtile], Boolean]
    ) -> None:
        self.depth = depth
        self._coords = coords
        self._free = start
        self._wanted = wanted
        self._inputs: list[tuple[Staging, Strided, Any, Int32, dict[Subtile, list[Any]]]] = []

    def add(self, staging: Staging, matrix: Strided, live: Any) -> dict[Subtile, list[Any]]:
        """Returns the place in which `advance` leaves each subtile's values."""
        self._inputs.append((staging, matrix, live, self._free, {}))
        self._free += self.depth * staging.bytes
        return self._inputs[-1][-1]

    def start(self) -> None:
        for index in range(self.depth if self._inputs else 0):
            self._request(index)

    def advance(self, subtile: Subtile) -> None:
        if not self._inputs:
            return
        index = self._coords.results.index(subtile)
        cute.arch.cp_async_wait_group(self.depth - 1)
        cute.arch.sync_warp()  # each lane has waited only for its own copies
        for staging, _, _, start, taken in self._inputs:
            taken[subtile] = staging.read(start + index % self.depth * staging.bytes, self._coords.warpgroup)
        cute.arch.sync_warp()  # and now overwrites what others have read
        self._request(index + self.depth)

    def _request(self, index: int) -> None:
        if index < len(self._coords.results):
            subtile = self._coords.results[index]
            for staging, matrix, live, start, _ in self._inputs:
                buffer = start + index % self.depth * staging.bytes
                self._copy(staging, matrix, subtile, buffer, self._wanted(subtile) & live)
        cute.arch.cp_async_commit_group()

    def _copy(
        self, staging: Staging, matrix: Strided, subtile: Subtile, buffer: Int32, live: Boolean
    ) -> None:
        """What lies outside the work tile is not read, and becomes zeros."""
        coords, (minor, major), size = self._coords, staging.axes, staging.size
        warpgroup, rows = coords.warpgroup, staging.shape.result_height // 4
        length, lines = (rows, staging.extents[1]) if staging.transposed else (staging.extents[0], rows)
        per_line = length * size // 16
        line, inner = div(warpgroup.lane, per_line), (warpgroup.lane & (per_line - 1)) * (16 // size)
        inner, outer = (
            (inner + warpgroup.warp_row, line) if staging.transposed else (inner, line + warpgroup.warp_row)
        )
        column, row = coords.start(subtile, minor) + inner, coords.start(subtile, major) + outer
        count = size * least(most(getattr(coords.work_tile, minor).end - column, 0), 16 // size)
        stride = matrix.row if minor == "n" else matrix.column
        source = matrix.at(coords.work_tile.group) + Int64(row) * stride + Int64(column) * size
        for first in range(0, lines, 32 // per_line):
            read = choose(coords.holds(major, row + first) & live, count, 0)
            operands = buffer + staging.offset(inner, outer + first), source + first * stride, read
            takes_part = Boolean(lines * per_line >= 32 or line < lines)
            ptx.asm("@$3 cp.async.cg.shared.global.L2::256B [$0], [$1], 16, $2;", *operands, takes_part)
