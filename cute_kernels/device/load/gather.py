"""The source of an A that an index tensor picks along its ragged axis. TMA has no such mode on Hopper.

What an index picks is contiguous in memory: a row of a K-major A, or a column of an M-major one. Both are
called *lines* here. Spare warps copy them with `cp.async`, eight lanes to each 128 bytes.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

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
from ..parts import ROW_BYTES, OperandSource, Reading
from ..pipeline import Pipeline, PipelineState
from ..scheduling.queue import WorkTileQueue
from ..spec import Spec
from .loader import AssistedCopy, Stages
from .smem_tile import SmemTile

_LINES_AT_ONCE = 4
_MANY_LINES = 128
_PADDING, _BEYOND = -1, -2  # in place of an index. Both give a line of zeros

_AMONG_EIGHT = "shfl.sync.idx.b32 $0, $1, {}, 0x181f, 0xffffffff;"
_ADDRESS = (  # ptxas makes one instruction of this, and three of a mad.wide
    ".reg .b32 l, h; .reg .b64 a; mov.b64 {l, h}, $3;"
    " mad.lo.cc.u32 l, $1, $2, l; madc.hi.u32 h, $1, $2, h; mov.b64 a, {l, h};"
)
_COPY = " cp.async.cg.shared.global [$0+{}], [a+{}], 16, ${};"


class Lines(NamedTuple):
    """The lines `indices` of a matrix that has `count`, `stride` bytes apart."""

    address: Int64
    stride: Int32
    count: Int32
    indices: cute.Tensor


@dataclass(frozen=True)
class GatherSource(OperandSource):
    """`a[indices]`, or `a[:, indices]` where groups cut K. At launch it takes the indices."""

    index_dtype: type[Numeric]

    @property
    def fake(self) -> cute.Tensor:
        return fake_tensor(self.index_dtype, 1)

    def cannot_implement(self, spec: Spec) -> str | None:
        if spec.b.source == self or spec.a.minor == spec.space.ragged:
            return "only A can be gathered, and what an index picks must be contiguous"
        if spec.a.bytes_of(spec.extent(spec.a.minor)) % ROW_BYTES:
            return f"this gather needs the tile's {spec.a.minor} to span a multiple of {ROW_BYTES} bytes"
        return None

    def assistants(self, spec: Spec) -> int:
        return gatherers(spec)

    def describe(
        self, smem_tile: SmemTile, tensor: cute.Tensor, argument: cute.Tensor, reading: Reading
    ) -> Lines:
        matrix = Strided.of(tensor)
        stride, count = (
            (matrix.row, tensor.shape[0]) if smem_tile.k_major else (matrix.column, tensor.shape[1])
        )
        return Lines(matrix.address, Int32(stride), Int32(count), argument)

    def open(
        self, smem: SmemAllocator, smem_tile: SmemTile, described: Lines, params: Params
    ) -> AssistedCopy:
        return (_RowCopy if smem_tile.k_major else _ColumnCopy)(smem_tile.spec, described, params)


def gatherers(spec: Spec) -> int:
    """The warps that copy lines, four at a turn. A tile of many gets a warpgroup of its own."""
    return 4 if _lines_in_tile(spec) >= _MANY_LINES and spec.fits_another_warpgroup else spec.spare_warps


def _lines_in_tile(spec: Spec) -> int:
    return spec.extent("m" if spec.a.minor == "k" else "k")


class _GatherCopy(AssistedCopy):
    fault: ClassVar[Fault]

    def __init__(self, spec: Spec, lines: Lines, params: Params) -> None:
        self.spec = spec
        self.params = params
        self.lines = lines
        self._round = _LINES_AT_ONCE * gatherers(spec)  # the lines that one instruction of each warp copies
        self.batches = range(0, _lines_in_tile(spec), 8 * self._round)

    @cute.jit
    def run(self, queue: WorkTileQueue, pipeline: Pipeline, stages: Stages, index: Int32) -> None:
        state = PipelineState(pipeline)
        work_tile = queue.pop()
        while work_tile.peers > 0:
            if work_tile.steps > 0:
                self.fill(work_tile, state, stages, _LINES_AT_ONCE * index)
            work_tile = queue.pop()
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def fill(self, work_tile: WorkTile, state: PipelineState, stages: Stages, start: Int32) -> None:
        """Copy this warp's lines, from the tile's `start`-th on, in each step of a work tile."""
        raise NotImplementedError

    def places(self, first: Int32) -> list[Int32]:
        """Where this lane finds an index of each batch. Eight lanes hold those of their own lines."""
        lane = cute.arch.lane_idx()
        return [first + batch + (lane & 7) * self._round + (lane >> 3) for batch in self.batches]

    def read(self, first: Int32) -> list[Numeric]:
        return [self.lines.indices[least(at, self.lines.indices.shape[0] - 1)] for at in self.places(first)]

    def checked(self, indices: list[Numeric], first: Int32, span: Span) -> list[Int32]:
        """What was `read`, with a negative value for every line that is not to be copied."""
        found = []
        for index, at in zip(indices, self.places(first), strict=True):
            wanted = choose(index < self.lines.count, Int32(index), _BEYOND)
            found.append(choose((at >= span.begin) & (at < span.end) & (index >= 0), wanted, _PADDING))
        return found

    @cute.jit
    def fail_if_beyond(self, lowest: Int32, span: Span) -> None:
        """All lanes look for the wrong index: a branch of one would cost the warp its uniform registers."""
        if cute.arch.vote_any_sync(lowest == _BEYOND):
            for at in cutlass.range(span.begin, span.end, unroll=1):
                index = self.lines.indices[at]
                fail_if(index >= self.lines.count, self.params.workspace.report, self.fault, at, index)

    def copy(
        self, indices: Int32, batch: int, start: Int32, source: Int64, tile: Int32, beyond: list[Boolean]
    ) -> None:
        """Copy 16 bytes of a batch's lines to each panel of the tile, or zeros to one that is `beyond` it.

        These warps must keep up with the tensor cores, so each instruction here counts.
        """
        lane, lines = cute.arch.lane_idx(), _lines_in_tile(self.spec)
        targets = [tile + ptx.swizzle((start + i) * ROW_BYTES + 16 * lane, ROW_BYTES) for i in (0, 4)]
        copies = [_COPY.format(i * lines * ROW_BYTES, i * ROW_BYTES, 4 + i) for i in range(len(beyond))]
        firsts = range(batch, lines, self._round)[:8]
        own = [ptx.asm(_AMONG_EIGHT.format(i), indices, returns=[Int32])[0] for i in range(len(firsts))]
        for first, index in zip(firsts, own, strict=True):
            operands = targets[first % 8 // 4] + (first & -8) * ROW_BYTES, index, self.lines.stride, source
            ptx.asm("{" + _ADDRESS + "".join(copies) + "}", *operands, *[(index < 0) | x for x in beyond])

    def along(self, first: Int32, end: Int32) -> tuple[Int64, list[Boolean]]:
        """Where this lane starts in line zero, and whether its part of each panel is beyond the `end`."""
        a = self.spec.a
        own = first + (cute.arch.lane_idx() & 7) * a.elements_in(16)
        panels = range(0, self.spec.extent(a.minor), a.elements_in(ROW_BYTES))
        return self.lines.address + a.bytes_of(Int64(own)), [own + panel >= end for panel in panels]


class _RowCopy(_GatherCopy):
    """A work tile has the same indices in every step."""

    fault = Fault.GATHER

    @cute.jit
    def fill(self, work_tile: WorkTile, state: PipelineState, stages: Stages, start: Int32) -> None:
        first = work_tile.m.begin + start
        indices = self.checked(self.read(first), first, work_tile.m)
        self.fail_if_beyond(functools.reduce(least, indices), work_tile.m)
        for step in cutlass.range(work_tile.steps, unroll=1):
            state.wait_empty()
            self._step(work_tile, step, start, indices, stages.address("m", state.slot))
            cute.arch.cp_async_mbarrier_arrive_noinc(state.full)
            state.advance()

    @cute.jit
    def _step(
        self, work_tile: WorkTile, step: Int32, start: Int32, indices: list[Int32], tile: Int32
    ) -> None:
        source, beyond = self.along(work_tile.k.begin + step * self.spec.tile[2], work_tile.k.end)
        for i in cutlass.range_constexpr(len(indices)):
            if work_tile.m.begin + self.batches[i] < work_tile.m.end:
                self.copy(indices[i], self.batches[i], start, source, tile, beyond)


class _ColumnCopy(_GatherCopy):
    """Each step has indices of its own, which are read a step ahead."""

    fault = Fault.GATHER_COLUMN

    @cute.jit
    def fill(self, work_tile: WorkTile, state: PipelineState, stages: Stages, start: Int32) -> None:
        depth, (source, beyond) = self.spec.tile[2], self.along(*work_tile.m)
        k, lowest = self.spec.cut("k").origin(work_tile.k) + start, Int32(0)
        ahead = self.read(k)
        for _ in cutlass.range(work_tile.steps, unroll=1):
            indices, ahead = self.checked(ahead, k, work_tile.k), self.read(k + depth)
            state.wait_empty()
            for i in cutlass.range_constexpr(len(indices)):
                self.copy(indices[i], self.batches[i], start, source, stages.address("m", state.slot), beyond)
            cute.arch.cp_async_mbarrier_arrive_noinc(state.full)
            state.advance()
            k, lowest = k + depth, functools.reduce(least, indices, lowest)
        self.fail_if_beyond(lowest, work_tile.k)
