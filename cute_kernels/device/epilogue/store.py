"""Takes a subtile from registers through shared memory to the output: by TMA, or else by ordinary stores."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int16, Int32, Int64

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose, div
from .. import ptx
from ..params import Params, Strided, WorkTile
from ..parts import Axis
from ..spec import Spec
from .layout import THREADS, AccumulatorShape, EpilogueWarpgroup, OutputCoords, Subtile


class Staging(Traced):
    """One subtile in shared memory: panels of swizzled lines along the output's minor axis."""

    def __init__(self, shape: AccumulatorShape) -> None:
        self.spec = spec = shape.spec
        self.shape = shape
        self.transposed = spec.d.minor == spec.mma_axes[0]  # whether lines run along the accumulator's rows
        self.axes: tuple[Axis, Axis] = ("m", "n") if spec.d.minor == "m" else ("n", "m")  # minor, then major
        self.extents = (shape.height, shape.width) if self.transposed else (shape.width, shape.height)
        self.box = min(self.extents[0], 128 // spec.d.size), self.extents[1]  # a panel's line, and its lines
        self.bytes = shape.height * shape.width * spec.d.size

    def offset(self, inner: Int32, outer: Int32) -> Int32:
        (line, lines), size = self.box, self.spec.d.size
        panel = div(inner, line) if self.extents[0] > line else 0
        return ptx.swizzle(((panel * lines + outer) * line + (inner & (line - 1))) * size, line * size)

    def place_of(self, chunk: Int32) -> tuple[Int32, Int32]:
        """Where the subtile's `chunk`-th 16 bytes start, on the minor axis and on the major one."""
        per_chunk = self.spec.d.elements_in(16)
        per_line = self.extents[0] // per_chunk
        return (chunk & (per_line - 1)) * per_chunk, div(chunk, per_line)

    def write(self, buffer: Int32, warpgroup: EpilogueWarpgroup, values: list[Float32]) -> None:
        if self.spec.d.dtype is Float32:
            self._write_words(buffer, warpgroup, values)
        else:
            self._write_matrices(buffer, warpgroup, values)

    def _write_words(self, buffer: Int32, warpgroup: EpilogueWarpgroup, values: list[Float32]) -> None:
        (row, column), run = warpgroup.corner, 1 if self.transposed else 2
        for i in range(0, len(values), run):
            place = row + self.shape.elements[i][0], column + self.shape.elements[i][1]
            inner, outer = place if self.transposed else place[::-1]
            ptx.store(buffer + self.offset(inner, outer), *values[i : i + run])

    def _write_matrices(self, buffer: Int32, warpgroup: EpilogueWarpgroup, values: list[Float32]) -> None:
        """Four 8 x 8 matrices at a time. Each lane names one line of one of them."""
        lane, trans = warpgroup.lane, ".trans" if self.transposed else ""
        line, row, column = lane & 7, warpgroup.warp_row + (lane & 8), (lane >> 4) * 8
        inner, outer = (row, column + line) if self.transposed else (column, row + line)
        text = f"stmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 [$0], {ptx.registers(1, 4)};"
        for i in range(0, len(values), 8):
            along, across = self.shape.elements[i][:: 1 if self.transposed else -1]
            pairs = [ptx.pack(values[j], values[j + 1], self.spec.d.dtype) for j in range(i, i + 8, 2)]
            ptx.asm(text, buffer + self.offset(inner + along, outer + across), *pairs)


class Store(Traced):
    """Cycles through `buffers` staging buffers from `start` on. Two suffice, with one barrier a subtile."""

    mapped = False  # whether the launcher is to describe the output to TMA

    @staticmethod
    def locate(spec: Spec, argument: Strided, work_tile: WorkTile) -> Strided:
        """Where a work tile finds a term's tensor that is indexed as the output is, given the launch's."""
        return argument

    def __init__(
        self, staging: Staging, params: Params, warpgroup: EpilogueWarpgroup, start: Int32, buffers: int
    ) -> None:
        self.staging = staging
        self.params = params
        self.warpgroup = warpgroup
        self.buffers = buffers
        self._start = start
        self._turn = cute.make_rmem_tensor(1, Int32)
        self._turn.fill(0)

    def put(self, coords: OutputCoords, subtile: Subtile, values: list[Float32]) -> None:
        turn = self._turn[0]
        buffer = self._start + turn * self.staging.bytes
        self.staging.write(buffer, self.warpgroup, values)
        self.drain(coords, subtile, buffer)
        self._turn[0] = choose(turn == self.buffers - 1, 0, turn + 1)

    def drain(self, coords: OutputCoords, subtile: Subtile, buffer: Int32) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Wait until this thread's part is in global memory, as if it had stored it itself."""

    def close(self) -> None:
        """Wait until the buffers are no longer being read."""


class TmaStore(Store):
    mapped = True

    @cute.jit
    def drain(self, coords: OutputCoords, subtile: Subtile, buffer: Int32) -> None:
        cute.arch.fence_proxy("async.shared", space="cta")  # TMA reads through the async proxy
        if self.warpgroup.warp == 0:
            cute.arch.cp_async_bulk_wait_group(self.buffers - 2, read=True)  # frees the next buffer
        self.warpgroup.sync()
        if self.warpgroup.warp == 0:
            self._issue(coords, subtile, buffer)

    def flush(self) -> None:
        cute.arch.cp_async_bulk_wait_group(0)
        ptx.asm("fence.proxy.async;")

    def close(self) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _issue(self, coords: OutputCoords, subtile: Subtile, buffer: Int32) -> None:
        staging, work_tile = self.staging, coords.work_tile
        inner, outer = (coords.start(subtile, axis) for axis in staging.axes)
        (line, lines), outer_end = staging.box, getattr(work_tile, staging.axes[1]).end
        with cute.arch.elect_one():
            for first in range(0, staging.extents[0], line):
                box = self.params.d.box(work_tile.group, inner + first, outer, outer_end)
                box.store(buffer + first * lines * staging.spec.d.size)
            cute.arch.cp_async_bulk_commit_group()


class ThreadStore(Store):
    """For any strides and alignment: 16 bytes at a time where those allow it, and else element by element."""

    def output(self, coords: OutputCoords) -> tuple[Strided, Int32]:
        """The tensor that a work tile writes to, and its index in that tensor's batch."""
        return self.params.out, coords.work_tile.group

    @cute.jit
    def drain(self, coords: OutputCoords, subtile: Subtile, buffer: Int32) -> None:
        self.warpgroup.sync()
        for chunk in cutlass.range(self.warpgroup.thread, self.staging.bytes // 16, THREADS, unroll=1):
            inner, outer = self.staging.place_of(chunk)
            source = buffer + self.staging.offset(inner, outer)
            minor, major = self.staging.axes
            inner, outer = coords.start(subtile, minor) + inner, coords.start(subtile, major) + outer
            self._copy_chunk(coords, source, inner, outer)

    @cute.jit
    def _copy_chunk(self, coords: OutputCoords, source: Int32, inner: Int32, outer: Int32) -> None:
        (minor, major), size = self.staging.axes, self.staging.spec.d.size
        out, group = self.output(coords)
        target = out.at(group, outer, inner) if minor == "n" else out.at(group, inner, outer)
        stride = out.column if minor == "n" else out.row
        whole = coords.holds(minor, inner) & coords.holds(minor, inner + 16 // size - 1)
        if coords.holds(major, outer):
            if whole & (stride == size) & ((target & 15) == 0):
                ptx.store(target, *ptx.load(source, Int32, 4))
            else:
                for i in cutlass.range(16 // size, unroll=1):
                    if coords.holds(minor, inner + i):
                        ptx.store(target + Int64(i) * stride, *ptx.load(source + i * size, _UNITS[size]))


_UNITS = {2: Int16, 4: Int32}
