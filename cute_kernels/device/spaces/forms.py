"""The spaces of `gemm` and `grouped_mm`. Each also checks its sizes, and knows what output is in no group."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Numeric
from cutlass.memory import SmemAllocator

from ...schedulers import Counts, Dense, Grouped, Offsets, Sizes, Space, Span, Tiling, Worker, block_of
from ...schedulers.guards import GuardedSpace, rule
from ...schedulers.spaces.builder import AnySpace, build_space, most_tiles, needs_table
from ...schedulers.spaces.tiling import choose, clamp, div, least, most
from ...schedulers.spaces.uneven import TABLE_ENTRIES
from .. import ptx
from ..assertions import Fault, fail_if, require, require_index
from ..memory import fake_tensor
from ..params import GridShare, Params
from ..parts import Axis, SpaceSpec
from ..resources import Needs
from ..spec import Spec
from .zero_fill import zero_runs

_BOUND = rule("the space has {value} tiles, and its bound() allows {limit}")


@dataclass(frozen=True)
class Uniform(SpaceSpec):
    """One product, or a batch."""

    even = True
    kind: AnySpace = Dense
    batched: bool = False

    @property
    def form(self) -> str:
        return "batched" if self.batched else "dense"

    @property
    def bounded(self) -> bool:
        return not isinstance(self.kind, type)

    @property
    def foreseeable(self) -> bool:
        return isinstance(self.kind, type) and self.kind.count is Dense.count

    def most_tiles(self, rows: int, columns: int) -> int:
        return most_tiles(self.kind, rows, columns)

    def needs(self, spec: Spec) -> Needs:
        return Needs(smem=4 * TABLE_ENTRIES * needs_table(self.kind))

    def allocate(self, smem: SmemAllocator) -> cute.Tensor | None:
        return (
            smem.allocate_tensor(Int32, cute.make_layout(TABLE_ENTRIES)) if needs_table(self.kind) else None
        )

    def build(self, tiling: Tiling, params: Params, table: cute.Tensor | None, worker: Worker) -> Space:
        whole, groups = block_of(params.m, params.n, params.k), params.groups if self.batched else 1
        space = build_space(self.kind, tiling, whole, groups, table, worker)
        if not self.bounded:
            return space
        report, bound = params.workspace.report, params.workspace.tiles
        require((space.tiles >= 0) & (space.tiles <= bound), report, _BOUND, space.tiles, bound)
        return GuardedSpace(space, functools.partial(require_index, report), whole)


def check_offset(offs: cute.Tensor, group: Int32, extent: Int32, report: Int64) -> None:
    end, before = Int64(offs[group]), Int64(offs[most(group - 1, 0)])
    fail_if((end < before) | (end < 0), report, Fault.FALLING_OFFSET, group, end)
    fail_if(end > Int64(extent), report, Fault.LONG_OFFSET, group, end)


def table_entries(groups: int) -> int:
    """A small table is quick to fill, and a large one shortens the search for a tile's group."""
    return 32 if groups <= 32 else 128 if groups <= 1024 else 2048


@dataclass(frozen=True)
class Scanned(SpaceSpec):
    """Groups whose sizes lie in a device tensor of `dtype`, scanned into a table of `entries`."""

    dtype: type[Numeric]
    entries: int

    def needs(self, spec: Spec) -> Needs:
        return Needs(smem=3 * 4 * self.entries)

    @property
    def fake(self) -> Any:
        return fake_tensor(self.dtype, 1)

    def groups(self, sizes: Any, batch: Int32) -> Int32:
        return Int32(cute.size(sizes))

    def allocate(self, smem: SmemAllocator) -> cute.Tensor:
        return smem.allocate_tensor(Int32, cute.make_layout((3, self.entries), stride=(self.entries, 1)))

    def build(self, tiling: Tiling, params: Params, table: cute.Tensor | None, worker: Worker) -> Space:
        sizes = params.sizes  # start them on their way to L2, which is never stale
        group = least(cute.arch.lane_idx() * 16, cute.size(sizes) - 1)
        ptx.asm("prefetch.global.L2 [$0];", Int64((sizes.iterator + group * sizes.stride[0]).toint()))
        cute.arch.griddepcontrol_wait()  # the launch before this one may have written the sizes
        return Grouped(tiling, self.sizes(params), table, worker)

    def sizes(self, params: Params) -> Sizes:
        raise NotImplementedError


@dataclass(frozen=True)
class Ragged(Scanned):
    """Groups that cut one axis at offsets."""

    ragged: Axis = "m"

    @property
    def form(self) -> str:
        return f"ragged_{self.ragged}"

    @property
    def foreseeable(self) -> bool:
        return True

    def typical(self, axis: Axis, extent: Int32, sizes: Any) -> Int32:
        return div(extent, most(Int32(cute.size(sizes)), 1)) if axis == self.ragged else extent

    def covered(self, sizes: Any, extent: Int32, first: Int32, last: Int32) -> Span:
        begin, end = (Int32(clamp(sizes[group], extent)) for group in (most(first - 1, 0), last))
        return Span(choose(first > 0, begin, 0), end)

    def sizes(self, params: Params) -> Sizes:
        return Offsets(params.sizes, self.ragged, block_of(params.m, params.n, params.k))

    def check(self, spec: Spec, params: Params, share: GridShare) -> None:
        extent, report = getattr(params, self.ragged), params.workspace.report
        _for_own_groups(params, share, lambda group: check_offset(params.sizes, group, extent, report))

    def zero_ungrouped(self, spec: Spec, params: Params, share: GridShare) -> None:
        if self.ragged == "k":
            return
        out, end = params.out, _last_edge(self.sizes(params))
        if self.ragged == "m":
            zero_runs(share, Int32(1), lambda _: (out.at(0, end), _rows_bytes(spec, params, end)))
        else:
            zero_runs(share, params.m, lambda row: (out.at(0, row, end), Int64(params.n - end) * spec.d.size))


@dataclass(frozen=True)
class Masked(Scanned):
    """A batch whose products have `counts` live rows."""

    ragged = "m"

    def covered(self, sizes: Any, extent: Int32, first: Int32, last: Int32) -> Span:
        return Span(Int32(0), Int32(clamp(sizes[last], extent)))

    def sizes(self, params: Params) -> Sizes:
        return Counts(params.sizes, block_of(params.m, params.n, params.k))

    def check(self, spec: Spec, params: Params, share: GridShare) -> None:
        def check_count(group: Int32) -> None:
            count = Int64(params.sizes[group])
            outside = (count < 0) | (count > Int64(params.m))
            fail_if(outside, params.workspace.report, Fault.COUNT, group, count)

        _for_own_groups(params, share, check_count)

    def zero_ungrouped(self, spec: Spec, params: Params, share: GridShare) -> None:
        def dead_rows(group: Int32) -> tuple[Int64, Int64]:
            live = self.sizes(params).block(group, Int32(0)).m.end
            return params.out.at(group, live), _rows_bytes(spec, params, live)

        zero_runs(share, params.groups, dead_rows)


def _rows_bytes(spec: Spec, params: Params, first: Int32) -> Int64:
    """The size of the output's rows from `first` on."""
    return Int64(params.m - first) * Int64(params.n) * spec.d.size


@cute.jit
def _for_own_groups(params: Params, share: GridShare, visit: Callable[[Int32], None]) -> None:
    """The shares take runs of 32 groups in turn, a lane each."""
    first, stride = 32 * share.index + cute.arch.lane_idx(), 32 * share.count
    for group in cutlass.range(first, cute.size(params.sizes), stride, unroll=1):
        visit(group)
    cute.arch.sync_warp()


@cute.jit
def _last_edge(sizes: Sizes) -> Int32:
    edge = Int32(0)
    for group in cutlass.range(cute.arch.lane_idx(), sizes.groups, 32, unroll=1):
        edge = sizes.advance(group, edge)
    return most(cute.arch.warp_redux_sync(edge, "max"), 0)
