"""Loads for a left operand whose rows are picked by an index tensor. TMA has no such mode on Hopper."""

import dataclasses
import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Numeric

from ...schedulers import Span
from ...schedulers.spaces.tiling import choose, least
from .. import ptx
from ..assertions import Fault, fail_if
from ..load.loader import Loader
from ..memory import Rows, Strided, fake_tensor
from ..params import Params
from ..pipeline import PipelineState
from ..scheduling.queue import WorkTile, WorkTileQueue
from ..spec import ROW_BYTES, Axis, Spec
from .forms import Ragged

_ROWS_AT_ONCE = 4  # eight lanes copy one row's 128 bytes
_PADDING, _BEYOND = -1, -2  # in place of an index. Both give a row of zeros


@dataclasses.dataclass(frozen=True)
class Gathered(Ragged):
    """Offsets that cut the rows of `a[indices]`. At launch its sizes are the pair (offsets, indices)."""

    index_dtype: type[Numeric]

    @property
    def loader(self) -> type[Loader]:
        return GatherLoader

    def fake_sizes(self) -> Any:
        return super().fake_sizes(), fake_tensor(self.index_dtype, 1)

    def typical(self, axis: Axis, extent: Int32, sizes: Any) -> Int32:
        return super().typical(axis, extent, sizes[0])

    def complete(self, params: Params, a: cute.Tensor) -> Params:
        offsets, indices = params.sizes
        return dataclasses.replace(params, a=Rows(Strided.of(a), Int32(a.shape[0]), indices), sizes=offsets)


def gatherers(spec: Spec) -> int:
    """The warps that copy rows. They take batches of 32 in turn."""
    return spec.spare_warps if spec.tile[0] % (32 * spec.spare_warps) == 0 else 1


class GatherLoader(Loader):
    """B comes by TMA, and the spare warps copy the rows of A with `cp.async`, in whole 16-byte chunks."""

    mapped = ("n",)

    @property
    def assistants(self) -> int:
        return gatherers(self.spec)

    @cute.jit
    def assist(self, queue: WorkTileQueue, index: Int32) -> None:
        state = PipelineState(self.pipeline)
        work_tile = queue.pop()
        while work_tile.peers > 0:
            indices = self._indices(work_tile.m, 32 * index)
            if functools.reduce(least, indices) == _BEYOND:
                self._fail(work_tile.m)
            for step in cutlass.range(work_tile.steps, unroll=1):
                state.wait_empty()
                self._copy(
                    work_tile, 32 * index, indices, work_tile.k.begin + step * self.spec.tile[2], state.slot
                )
                cute.arch.cp_async_mbarrier_arrive_noinc(state.full)
                state.advance()
            work_tile = queue.pop()
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def wait(self, state: PipelineState) -> None:
        """The reader fences. In the writer, the fence would wait for the later stages' copies too."""
        state.wait_full()
        cute.arch.fence_proxy("async.shared", space="cta")  # the MMA reads through the async proxy

    def _indices(self, rows: Span, start: Int32) -> list[Int32]:
        """The sources of 32 rows each. Eight lanes hold those that they copy."""
        source: Rows = self.params.a
        lane, indices = cute.arch.lane_idx(), []
        for first in range(0, self.spec.tile[0], 32 * self.assistants):
            row = rows.begin + start + first + (lane & 7) * _ROWS_AT_ONCE + (lane >> 3)
            index = source.indices[least(row, self.params.m - 1)]
            wanted = choose(index < source.count, Int32(index), _BEYOND)
            indices.append(choose((row < rows.end) & (index >= 0), wanted, _PADDING))
        return indices

    @cute.jit
    def _fail(self, rows: Span) -> None:
        """Reads the indices again to find the wrong one, for this warp has no registers to keep them in."""
        source: Rows = self.params.a
        for row in cutlass.range(rows.begin, rows.end, unroll=1):
            index = source.indices[row]
            fail_if(index >= source.count, self.params.workspace.report, Fault.GATHER, row, index)

    @cute.jit
    def _copy(self, work_tile: WorkTile, start: Int32, indices: list[Int32], k: Int32, stage: Int32) -> None:
        a, smem_tile = self.spec.a, self.stages.address("m", stage)
        k += (cute.arch.lane_idx() & 7) * a.elements_in(16)
        column = self.params.a.matrix.address + a.bytes_of(Int64(k))
        for batch in cutlass.range_constexpr(len(indices)):
            first = 32 * self.assistants * batch
            if work_tile.m.begin + start + first < work_tile.m.end:
                rows = min(32, self.spec.tile[0] - first)
                self._copy_rows(
                    indices[batch],
                    rows,
                    column,
                    k >= work_tile.k.end,
                    smem_tile + (start + first) * ROW_BYTES,
                )

    def _copy_rows(self, indices: Int32, rows: int, column: Int64, beyond: Boolean, target: Int32) -> None:
        """A warp or two must keep up with the tensor cores, so each instruction here counts."""
        lane, stride = cute.arch.lane_idx(), Int32(self.params.a.matrix.row)
        targets = [target + ptx.swizzle(row * ROW_BYTES + 16 * lane, ROW_BYTES) for row in (0, _ROWS_AT_ONCE)]
        among_eight = "shfl.sync.idx.b32 $0, $1, {}, 0x181f, 0xffffffff;"
        sources = [
            ptx.asm(among_eight.format(i), indices, returns=[Int32])[0] for i in range(rows // _ROWS_AT_ONCE)
        ]
        for i, index in enumerate(sources):
            text = "{.reg .b64 a; mad.wide.u32 a, $1, $2, $3; cp.async.cg.shared.global [$0], [a], 16, $4;}"
            ptx.asm(
                text, targets[i % 2] + i // 2 * 8 * ROW_BYTES, index, stride, column, (index < 0) | beyond
            )
