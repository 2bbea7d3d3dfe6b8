"""The source of an A whose rows are picked by an index tensor. TMA has no such mode on Hopper."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Numeric
from cutlass.memory import SmemAllocator

from ...schedulers import Span
from ...schedulers.spaces.tiling import choose, least
from .. import ptx
from ..assertions import Fault, fail_if
from ..memory import fake_tensor
from ..params import Params, Strided, WorkTile
from ..parts import ROW_BYTES, OperandSource
from ..pipeline import Pipeline, PipelineState
from ..scheduling.queue import WorkTileQueue
from ..spec import Spec
from .loader import AssistedCopy, Stages
from .smem_tile import SmemTile

_ROWS_AT_ONCE = 4  # eight lanes copy one row's 128 bytes
_PADDING, _BEYOND = -1, -2  # in place of an index. Both give a row of zeros


class Rows(NamedTuple):
    """The rows `indices` of a matrix that has `count`."""

    matrix: Strided
    count: Int32
    indices: cute.Tensor


@dataclass(frozen=True)
class GatherSource(OperandSource):
    """`a[indices]`. At launch it takes the indices."""

    index_dtype: type[Numeric]

    @property
    def fake(self) -> cute.Tensor:
        return fake_tensor(self.index_dtype, 1)

    def cannot_implement(self, spec: Spec) -> str | None:
        if spec.b.source == self or spec.a.minor != "k" or spec.a.bytes_of(spec.tile[2]) != ROW_BYTES:
            return f"only the rows of a K-major A can be gathered, {ROW_BYTES} bytes at a time"
        if spec.space.ragged == "k":
            return "a gather copies whole 16-byte chunks, so groups may not cut K"
        return None

    def assistants(self, spec: Spec) -> int:
        return gatherers(spec)

    def describe(
        self, smem_tile: SmemTile, tensor: cute.Tensor, argument: cute.Tensor, streamed: Boolean
    ) -> Rows:
        return Rows(Strided.of(tensor), Int32(tensor.shape[0]), argument)

    def open(self, smem: SmemAllocator, smem_tile: SmemTile, described: Rows, params: Params) -> AssistedCopy:
        return GatherCopy(smem_tile.spec, described, params)


def gatherers(spec: Spec) -> int:
    """The warps that copy rows. They take batches of 32 in turn."""
    return spec.spare_warps if spec.tile[0] % (32 * spec.spare_warps) == 0 else 1


class GatherCopy(AssistedCopy):
    """Copies rows in whole 16-byte chunks."""

    def __init__(self, spec: Spec, rows: Rows, params: Params) -> None:
        self.spec = spec
        self.params = params
        self._rows = rows
        self._warps = gatherers(spec)

    @cute.jit
    def run(self, queue: WorkTileQueue, pipeline: Pipeline, stages: Stages, index: Int32) -> None:
        state = PipelineState(pipeline)
        work_tile = queue.pop()
        while work_tile.peers > 0:
            indices = self._indices(work_tile.m, 32 * index)
            if functools.reduce(least, indices) == _BEYOND:
                self._fail(work_tile.m)
            for step in cutlass.range(work_tile.steps, unroll=1):
                state.wait_empty()
                k = work_tile.k.begin + step * self.spec.tile[2]
                self._copy(work_tile, 32 * index, indices, k, stages.address("m", state.slot))
                cute.arch.cp_async_mbarrier_arrive_noinc(state.full)
                state.advance()
            work_tile = queue.pop()
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def _indices(self, rows: Span, start: Int32) -> list[Int32]:
        """An index for each batch of 32 rows. Eight lanes hold those of the rows that they copy."""
        lane, indices = cute.arch.lane_idx(), []
        for first in range(0, self.spec.tile[0], 32 * self._warps):
            row = rows.begin + start + first + (lane & 7) * _ROWS_AT_ONCE + (lane >> 3)
            index = self._rows.indices[least(row, self.params.m - 1)]
            wanted = choose(index < self._rows.count, Int32(index), _BEYOND)
            indices.append(choose((row < rows.end) & (index >= 0), wanted, _PADDING))
        return indices

    @cute.jit
    def _fail(self, rows: Span) -> None:
        """Reads the indices again to find the wrong one, for this warp has no registers to keep them in."""
        for row in cutlass.range(rows.begin, rows.end, unroll=1):
            index = self._rows.indices[row]
            fail_if(index >= self._rows.count, self.params.workspace.report, Fault.GATHER, row, index)

    @cute.jit
    def _copy(self, work_tile: WorkTile, start: Int32, indices: list[Int32], k: Int32, target: Int32) -> None:
        a = self.spec.a
        k += (cute.arch.lane_idx() & 7) * a.elements_in(16)
        column = self._rows.matrix.address + a.bytes_of(Int64(k))
        for batch in cutlass.range_constexpr(len(indices)):
            first = 32 * self._warps * batch
            if work_tile.m.begin + start + first < work_tile.m.end:
                rows = min(32, self.spec.tile[0] - first)
                beyond = k >= work_tile.k.end
                self._copy_rows(indices[batch], rows, column, beyond, target + (start + first) * ROW_BYTES)

    def _copy_rows(self, indices: Int32, rows: int, column: Int64, beyond: Boolean, target: Int32) -> None:
        """A warp or two must keep up with the tensor cores, so each instruction here counts."""
        lane, stride = cute.arch.lane_idx(), Int32(self._rows.matrix.row)
        targets = [target + ptx.swizzle(row * ROW_BYTES + 16 * lane, ROW_BYTES) for row in (0, _ROWS_AT_ONCE)]
        among_eight = "shfl.sync.idx.b32 $0, $1, {}, 0x181f, 0xffffffff;"
        sources = [
            ptx.asm(among_eight.format(i), indices, returns=[Int32])[0] for i in range(rows // _ROWS_AT_ONCE)
        ]
        for i, index in enumerate(sources):
            text = "{.reg .b64 a; mad.wide.u32 a, $1, $2, $3; cp.async.cg.shared.global [$0], [a], 16, $4;}"
            chunk = targets[i % 2] + i // 2 * 8 * ROW_BYTES
            ptx.asm(text, chunk, index, stride, column, (index < 0) | beyond)
