"""Loads for a left operand whose rows are picked by an index tensor. TMA has no such mode on Hopper."""

import dataclasses
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Numeric

from ..schedulers.tiling import choose, least, most
from . import ptx
from .geometry import Ragged
from .loader import Loader
from .memory import Rows, Strided, fake_tensor
from .params import Params
from .queue import Job, JobQueue
from .ring import Cursor
from .spec import ROW_BYTES, Axis

_ROWS_AT_ONCE = 4  # eight lanes copy one row's 128 bytes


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


class GatherLoader(Loader):
    """B comes by TMA, and a second warp copies the rows of A with `cp.async`."""

    assistants = 1
    mapped = ("n",)

    @cute.jit
    def assist(self, queue: JobQueue) -> None:
        """Copies run `lag` steps ahead of the word that a stage is full; one more could deadlock."""
        lag = self.spec.stages - 2
        issuing, landing = Cursor(self.ring), Cursor(self.ring)
        job = queue.pop()
        while job.peers > 0:
            indices = self._indices(job)
            for step in cutlass.range(job.steps, unroll=1):
                issuing.wait_empty()
                self._copy(indices, job.k.begin + step * self.spec.tile[2], job.k.end, issuing.slot)
                issuing.advance()
                if step >= lag:
                    self._publish(landing, lag)
            for pending in cutlass.range_constexpr(lag - 1, -1, -1):
                if pending < job.steps:
                    self._publish(landing, pending)
            job = queue.pop()

    def _indices(self, job: Job) -> list[Int32]:
        """Lane i holds the source of rows i, i + 32 and so on: -1 for a row that reads as zeros."""
        source: Rows = self.params.a
        indices = []
        for first in range(0, self.spec.tile[0], 32):
            row = job.m.begin + first + cute.arch.lane_idx()
            index = source.indices[least(row, self.params.m - 1)]
            indices.append(
                choose((row < job.m.end) & (index >= 0) & (index < source.count), Int32(index), -1)
            )
        return indices

    def _copy(self, indices: list[Int32], k: Int32, end: Int32, stage: Int32) -> None:
        lane, size = cute.arch.lane_idx(), self.spec.a.size
        k += (lane & 7) * (16 // size)
        live_bytes = least(most(end - k, 0), 16 // size) * size
        column = self.params.a.matrix.address + Int64(choose(k < end, k, 0)) * size
        slab = self.stages.address("m", stage)
        for first in range(0, self.spec.tile[0], _ROWS_AT_ONCE):
            index = cute.arch.shuffle_sync(indices[first // 32], first % 32 + (lane >> 3))
            target = (
                slab + first // 8 * 8 * ROW_BYTES + ptx.swizzle(first % 8 * ROW_BYTES + 16 * lane, ROW_BYTES)
            )
            source = column + Int64(cutlass.Uint32(most(index, 0))) * self.params.a.matrix.row
            text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"  # what it does not read, it zeroes
            ptx.asm(text, target, source, choose(index >= 0, live_bytes, 0))
        cute.arch.cp_async_commit_group()

    def _publish(self, landing: Cursor, pending: int) -> None:
        """Wait until all but `pending` steps have landed, and say that the oldest is there."""
        cute.arch.cp_async_wait_group(pending)
        cute.arch.fence_proxy("async.shared", space="cta")  # the MMA reads through the async proxy
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(landing.full)
        landing.advance()
