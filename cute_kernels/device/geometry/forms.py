"""The geometries of the public calls. Each builds its space, and knows which output belongs to no group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Numeric
from cutlass.memory import SmemAllocator

from ...schedulers import (
    Counts,
    Dense,
    Grouped,
    Offsets,
    Sizes,
    Space,
    Tiling,
    Traced,
    Worker,
    block_of,
)
from ...schedulers.spaces.tiling import div, least, most
from .. import ptx
from ..assertions import Fault, fail_if
from ..epilogue.store import Store
from ..load.loader import Loader
from ..load.smem_tile import SmemTile, TmaCopy
from ..memory import Mapped, Strided, fake_tensor
from ..params import Params
from ..resources import Needs
from ..scheduling.queue import WorkTile
from ..spec import Axis, Spec
from .zero_fill import zero_runs


class Geometry(Traced):
    """The device's side of a call form."""

    key: ClassVar[str]  # its name in a tuning file, if each group has a shape of its own

    @property
    def ragged(self) -> Axis | None:
        """The axis on which a group may end before its tensors do."""
        return None

    @property
    def even(self) -> bool:
        """Whether all groups have one shape."""
        return False

    def needs(self, spec: Spec) -> Needs:
        return Needs()

    @property
    def trims(self) -> bool:
        """Whether an operand's boxes may follow its number of rows at launch."""
        return self.ragged != "k"

    @property
    def loader(self) -> type[Loader] | None:
        """Its own way to fill the stages, if it needs one."""
        return None

    @property
    def store(self) -> type[Store] | None:
        """Its own way to write the output, if it needs one."""
        return None

    def tma_copy(self, smem: SmemAllocator, smem_tile: SmemTile, source: Mapped, params: Params) -> TmaCopy:
        return TmaCopy(smem_tile, source, params.n)

    def columns(self, spec: Spec, params: Params, work_tile: WorkTile) -> Int32:
        """The N of the output that a work tile belongs to."""
        return params.n

    def matrix(self, argument: Strided, work_tile: WorkTile) -> Strided:
        """Where a work tile finds its C, its bias, or scales that vary within a group."""
        return argument

    def fake_sizes(self) -> Any:
        """An argument like the one that describes its groups at launch."""
        return None

    def typical(self, axis: Axis, extent: Int32, sizes: Any) -> Int32:
        """A group's mean extent on an axis, given the output's. Runs in the launcher."""
        return extent

    def complete(self, params: Params, a: cute.Tensor) -> Params:
        """Adjust what the kernel is passed. Runs in the launcher."""
        return params

    def allocate(self, smem: SmemAllocator) -> cute.Tensor | None:
        """Shared memory for `space`."""
        return None

    def space(self, tiling: Tiling, params: Params, table: cute.Tensor | None, worker: Worker) -> Space:
        raise NotImplementedError

    def check(self, spec: Spec, params: Params) -> None:
        """Assert that this CTA's share of the sizes is valid. One warp runs it, and nobody waits for that.

        So the rest of the kernel must stay inside its tensors, whatever the sizes are.
        """

    def zero_ungrouped(self, spec: Spec, params: Params) -> None:
        """Zero this CTA's share of what belongs to no group, in a contiguous output. One warp runs it."""


@dataclass(frozen=True)
class Uniform(Geometry):
    """One product, or a batch."""

    kind: type[Dense] = Dense
    batched: bool = False

    @property
    def even(self) -> bool:
        return True

    def space(self, tiling: Tiling, params: Params, table: cute.Tensor | None, worker: Worker) -> Space:
        return self.kind(tiling, block_of(params.m, params.n, params.k), params.groups if self.batched else 1)


def table_entries(groups: int) -> int:
    """A small table is quick to fill, and a large one keeps the walks short."""
    return 32 if groups <= 32 else 128 if groups <= 1024 else 2048


@dataclass(frozen=True)
class Scanned(Geometry):
    """Groups whose sizes lie in a device tensor of `dtype`, scanned into a table of `entries`."""

    dtype: type[Numeric]
    entries: int

    def needs(self, spec: Spec) -> Needs:
        return Needs(smem=3 * 4 * self.entries)

    def fake_sizes(self) -> Any:
        return fake_tensor(self.dtype, 1)

    def allocate(self, smem: SmemAllocator) -> cute.Tensor:
        return smem.allocate_tensor(Int32, cute.make_layout((3, self.entries), stride=(self.entries, 1)))

    def space(self, tiling: Tiling, params: Params, table: cute.Tensor | None, worker: Worker) -> Space:
        self.prefetch(params)
        cute.arch.griddepcontrol_wait()  # the launch before this one may have written the sizes
        return Grouped(tiling, self.sizes(params), table, worker)

    def prefetch(self, params: Params) -> None:
        """Start the sizes on their way to L2, which is never stale."""
        sizes = params.sizes
        group = least(cute.arch.lane_idx() * 16, cute.size(sizes) - 1)
        ptx.asm("prefetch.global.L2 [$0];", Int64((sizes.iterator + group * sizes.stride[0]).toint()))

    def sizes(self, params: Params) -> Sizes:
        raise NotImplementedError


@dataclass(frozen=True)
class Ragged(Scanned):
    """Groups that cut one axis at offsets."""

    axis: Axis

    @property
    def ragged(self) -> Axis:
        return self.axis

    def typical(self, axis: Axis, extent: Int32, sizes: Any) -> Int32:
        return div(extent, most(Int32(cute.size(sizes)), 1)) if axis == self.axis else extent

    def sizes(self, params: Params) -> Sizes:
        return Offsets(params.sizes, self.axis, block_of(params.m, params.n, params.k))

    def check(self, spec: Spec, params: Params) -> None:
        def check_offset(group: Int32) -> None:
            end, before = Int64(params.sizes[group]), Int64(params.sizes[most(group - 1, 0)])
            report = params.workspace.report
            fail_if((end < before) | (end < 0), report, Fault.FALLING_OFFSET, group, end)
            fail_if(end > Int64(getattr(params, self.axis)), report, Fault.LONG_OFFSET, group, end)

        _for_own_groups(params, check_offset)

    def zero_ungrouped(self, spec: Spec, params: Params) -> None:
        if self.axis == "k":
            return
        out, end = params.out, _last_edge(self.sizes(params))
        if self.axis == "m":
            zero_runs(
                Int32(1), lambda _: (out.at(0, end), Int64(params.m - end) * Int64(params.n) * spec.d.size)
            )
        else:
            zero_runs(params.m, lambda row: (out.at(0, row, end), Int64(params.n - end) * spec.d.size))


@dataclass(frozen=True)
class Masked(Scanned):
    """A batch whose products have `counts` live rows."""

    @property
    def ragged(self) -> Axis:
        return "m"

    def sizes(self, params: Params) -> Sizes:
        return Counts(params.sizes, block_of(params.m, params.n, params.k))

    def check(self, spec: Spec, params: Params) -> None:
        def check_count(group: Int32) -> None:
            count = Int64(params.sizes[group])
            outside = (count < 0) | (count > Int64(params.m))
            fail_if(outside, params.workspace.report, Fault.COUNT, group, count)

        _for_own_groups(params, check_count)

    def zero_ungrouped(self, spec: Spec, params: Params) -> None:
        def dead_rows(group: Int32) -> tuple[Int64, Int64]:
            live = self.sizes(params).block(group, Int32(0)).m.end
            return params.out.at(group, live), Int64(params.m - live) * Int64(params.n) * spec.d.size

        zero_runs(params.groups, dead_rows)


@cute.jit
def _for_own_groups(params: Params, visit: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
    """The CTAs take runs of 32 groups in turn, a lane each."""
    first, stride = 32 * cute.arch.block_idx()[0] + cute.arch.lane_idx(), 32 * cute.arch.grid_dim()[0]
    for group in cutlass.range(first, cute.size(params.sizes), stride, unroll=1):
        visit(group)
    cute.arch.sync_warp()


@cute.jit
def _last_edge(sizes: Sizes) -> Int32:
    edge = Int32(0)
    for group in cutlass.range(cute.arch.lane_idx(), sizes.groups, 32, unroll=1):
        edge = sizes.advance(group, edge)
    return most(cute.arch.warp_redux_sync(edge, "max"), 0)
