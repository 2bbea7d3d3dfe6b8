"""Stores to outputs that differ from group to group, so that no one TMA descriptor can serve them."""

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from .. import ptx
from ..params import Strided, WorkTile
from ..spaces.group_table import table_of
from ..spec import Spec
from .layout import CHUNK, OutputCoords, Subtile
from .store import ThreadStore


class TableStore(ThreadStore):
    """Where a group's lines are made of aligned 16-byte chunks, a thread moves all of its own at once."""

    @staticmethod
    def locate(spec: Spec, argument: Strided, work_tile: WorkTile) -> Strided:
        return table_of(spec).matrix_at(argument.address, work_tile.group)

    def output(self, coords: OutputCoords) -> tuple[Strided, Int32]:
        return table_of(coords.spec).named("out", self.params, coords.work_tile), Int32(0)

    @cute.jit
    def drain(self, coords: OutputCoords, subtile: Subtile, buffer: Int32) -> None:
        (minor, _), size = self.staging.axes, self.staging.spec.d.size
        out, _ = self.output(coords)
        along, across = (out.column, out.row) if minor == "n" else (out.row, out.column)
        line_bytes = Int64(getattr(coords.work_tile, minor).end) * size
        if (along == size) & (((out.address | across | line_bytes) & 15) == 0):
            self._drain_chunks(coords, subtile, buffer, out.address, across)
        else:
            ThreadStore.drain(self, coords, subtile, buffer)

    def _drain_chunks(
        self, coords: OutputCoords, subtile: Subtile, buffer: Int32, out: Int64, stride: Int64
    ) -> None:
        staging = self.staging
        (minor, major), size = staging.axes, staging.spec.d.size
        inner, outer = staging.place_of(self.warpgroup.thread)
        column, row = coords.start(subtile, minor) + inner, coords.start(subtile, major) + outer
        target = out + Int64(row) * stride + Int64(column) * size
        lines = range(0, staging.extents[1], CHUNK // (staging.extents[0] * size))

        self.warpgroup.sync()
        chunks = [ptx.load(buffer + staging.offset(inner, outer + line), Int32, 4) for line in lines]
        for line, words in zip(lines, chunks, strict=True):
            inside = Boolean(coords.holds(minor, column) & coords.holds(major, row + line))
            ptx.asm("@$0 st.global.v4.b32 [$1], {$2, $3, $4, $5};", inside, target + line * stride, *words)
