"""The source of quantised weights in their packed layout: plain bulk copies, with no descriptor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.memory import SmemAllocator

from ...schedulers.spaces.tiling import ceil_div, choose, div
from .. import ptx
from ..memory import cache_policy
from ..params import Params, Strided, WorkTile
from ..parts import Reading
from ..spec import Spec
from ..weights.format import CHUNK_DEPTH, STRIP_ROWS, Words
from ..weights.records import PackedFormat, PackedMatrices, load_row
from .loader import Loader
from .smem_tile import SmemTile
from .strip import RowReader, WeightSource
from .tma import TmaCopy

_LINE = 128  # bytes. A run of records starts on one
_SWIZZLED = 1024  # the alignment of the next stage's tile of A


class Unmapped(NamedTuple):
    """Stands for a `Mapped`."""

    start: Strided
    streamed: Boolean

    def policy(self) -> Int64:
        return cache_policy(self.streamed)

    def prefetch(self) -> None:
        """There is no descriptor to fetch."""


@dataclass(frozen=True)
class PackedSource(WeightSource):
    def smem_tile(self, spec: Spec) -> SmemTile:
        return PackedTile(spec)

    def reader(self, loader: Loader, row: Int32, lower: int) -> RowReader:
        return _PackedRow(loader, row, lower)

    def describe(self, smem_tile: Any, tensor: cute.Tensor, argument: None, reading: Reading) -> Any:
        return Unmapped(Strided.of(tensor), Boolean(reading.once))

    def open(self, smem: SmemAllocator, smem_tile: Any, described: Any, params: Params) -> "PackedCopy":
        return PackedCopy(smem_tile, described, params)


class PackedTile(SmemTile):
    """A stage's records: one *run* of them, or one for each half of B if the epilogue pairs those.

    The second half may start within a strip, so its run has room for one more record. No CTA shares a tile.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, "n", spec.extent("n"), sharers=1)
        assert isinstance(spec.b.format, PackedFormat)
        self.format = spec.b.format
        self.runs = self.mapping.inputs // self.mapping.step
        run_bytes = self.rows // self.runs // STRIP_ROWS * self.format.record_bytes
        self.run_stride = -(-run_bytes // _LINE) * _LINE
        size = (self.runs - 1) * (self.run_stride + self.format.record_bytes) + run_bytes
        self.bytes = -(-size // _SWIZZLED) * _SWIZZLED

    @property
    def box(self) -> tuple[int, int]:
        return self.line, STRIP_ROWS

    def parts(self, part: Int32 | int) -> list[tuple[Int32 | int, Int32 | int, Int32 | int]]:
        return [(run * self.rows // self.runs, 0, run * self.run_stride) for run in range(self.runs)]

    def first_row(self, run: int, column: Int32, columns: Int32) -> Int32:
        """The row of the weights at which a run starts, in a tile at `column` of the output's `columns`."""
        return self.mapping.source(run, column, columns)

    def place(self, row: Int32, lower: int, columns: Int32) -> "RowPlace":
        """Of the weights for a `row` of accumulators among a strip's first 8, or for the one 8 `lower`."""
        if self.runs == 1:
            run, offset, skipped = 0, row + 8 * lower, 0
        else:
            run, offset, skipped = lower, self.mapping.output_at(row, self.cut.size), lower * columns
        within = offset + (skipped & (STRIP_ROWS - 1))
        record = run * self.run_stride + div(within, STRIP_ROWS) * self.format.record_bytes
        return RowPlace(record, offset + skipped)


class RowPlace(NamedTuple):
    record: Int32  # its offset in the stage's tile
    row: Int32  # counted from the tile's first row in the matrix, which is a strip's first


class PackedCopy(TmaCopy):
    """Records past the work tile are left out. What lies in their place feeds sums that are never stored."""

    def __init__(self, smem_tile: PackedTile, described: Unmapped, params: Params) -> None:
        super().__init__(smem_tile, described, params.n)  # type: ignore[arg-type]
        self.tile = smem_tile
        rows = params.n * smem_tile.mapping.inputs
        self.matrices = PackedMatrices(smem_tile.format, described.start, rows, params.k)

    def live_bytes(self, work_tile: WorkTile) -> Int32:
        return sum(size for _, size in self._runs(work_tile, Int32(0)))

    def load(self, work_tile: WorkTile, k: Int32, target: Int32, barrier: Int32) -> None:
        copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        for run, (source, size) in enumerate(self._runs(work_tile, k)):
            operands = target + run * self.tile.run_stride, source, size, barrier, self._policy
            ptx.asm(f"@$5 {copy} [$0], [$1], $2, [$3], $4;", *operands, Boolean(size > 0))

    def prefetch(self, work_tile: WorkTile, k: Int32) -> None:
        for source, size in self._runs(work_tile, k):
            text = "@$3 cp.async.bulk.prefetch.L2.global.L2::cache_hint [$0], $1, $2;"
            ptx.asm(text, source, size, self._policy, Boolean(size > 0))

    def _runs(self, work_tile: WorkTile, k: Int32) -> list[tuple[Int64, Int32]]:
        """The address and the bytes of each, in the step at `k`."""
        tile, span, runs = self.tile, work_tile.n, []
        for run in range(tile.runs):
            begin, end = (tile.first_row(run, column, self._columns) for column in span)
            first = div(begin, STRIP_ROWS)
            strips = choose(end > begin, ceil_div(end, STRIP_ROWS) - first, 0)
            source = self.matrices.record(work_tile.group, div(k, CHUNK_DEPTH), first)
            runs.append((source, strips * tile.format.record_bytes))
        return runs


class _PackedRow(RowReader):
    def __init__(self, loader: Loader, row: Int32, lower: int) -> None:
        (self._copy,) = (copy for copy in loader.tma_copies if isinstance(copy, PackedCopy))
        self._loader = loader
        self._place = self._copy.tile.place(row, lower, loader.params.n)

    def tail(self, work_tile: WorkTile) -> Words:
        first = self._copy.tile.first_row(0, work_tile.n.begin, self._loader.params.n)
        return self._copy.matrices.load_tail(work_tile.group, first + self._place.row)

    def load(self, stage: Int32) -> Words:
        record = self._loader.stages.address("n", stage) + self._place.record
        return load_row(self._copy.tile.format, record, self._place.row)
