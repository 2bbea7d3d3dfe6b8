"""Calls an author's hooks from the kernel's warps. Without hooks, none of it leaves any code."""

import functools
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..schedulers import Traced, Work
from ..schedulers.guards import guarded_fields
from ..schedulers.hooks import Point, defining
from . import ptx
from .assertions import require_index
from .params import Dealt, Params, WorkTile
from .scheduling.field_access import WarpFieldAccess
from .spec import Spec

STORED_BYTES = 4  # for each tile, the count of the warpgroups that have stored their part of it


def authored_parts(spec: Spec, params: Params) -> Any:
    """`spec.authored`, with the launch's tensors in their fields."""
    require = functools.partial(require_index, params.workspace.report)
    return guarded_fields(spec.authored, params.fields, require)


def need_records(spec: Spec) -> bool:
    """Whether hooks run in other warps than the scheduler's, which must then pass them its records."""
    return bool(defining(spec.hooks, "after_stores") or defining(spec.hooks, "at"))


def start_next_launch(spec: Spec) -> None:
    """Let it set itself up, unless hooks talk to another kernel, whose SMs it would take."""
    if not (defining(spec.hooks, "before_loads") or defining(spec.hooks, "after_stores")):
        cute.arch.griddepcontrol_launch_dependents()


class HookCalls(Traced):
    """For one warp. Of the warps that reach a point together, only the one that is `chosen` calls hooks."""

    def __init__(self, spec: Spec, params: Params, chosen: Boolean | bool = True) -> None:
        self._spec = spec
        self._params = params
        self._chosen = chosen
        hooks = authored_parts(spec, params)[2] if spec.hooks else ()
        self._before, self._after = defining(hooks, "before_loads"), defining(hooks, "after_stores")
        self.watchers = defining(hooks, "at")
        self.announces = bool(self._after)

    def before_loads(self, work: Work, leads: Boolean) -> None:
        """In each CTA of the cluster, one of whose lanes `leads`."""
        for each in self._before:
            block = work.tile.block
            k = self._spec.cut("k").pieces(block.k, work.k_begin, work.k_count)
            each.before_loads(work.tile._replace(block=block._replace(k=k)), self._worker(leads))

    def at(self, point: Point, dealt: Dealt | None) -> None:
        if self.watchers:
            self._watch(point, dealt)

    @cute.jit
    def after_stores(self, work_tile: WorkTile, counters: Int64, warpgroups: int) -> None:
        """Count in one of a CTA's `warpgroups`, whose stores are done. The tile's last calls the hooks."""
        assert work_tile.dealt is not None
        tile, last = work_tile.dealt.work.tile, work_tile.peers * self._spec.ctas * warpgroups - 1
        text = "mov.b32 $0, 0; @$3 atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;"  # the last wraps it to zero
        counter, first = counters + Int64(tile.position) * STORED_BYTES, cute.arch.lane_idx() == 0
        if cute.arch.shuffle_sync(ptx.asm(text, counter, last, first, returns=[Int32])[0], 0) == last:
            cute.arch.sync_warp()
            for each in self._after:
                each.after_stores(tile, self._worker(first))

    @cute.jit
    def _watch(self, point: Point, dealt: Dealt) -> None:
        if self._chosen:
            for each in self.watchers:
                each.at(point, dealt.turn, dealt.work, self._worker(cute.arch.lane_idx() == 0))

    def _worker(self, leads: Boolean) -> WarpFieldAccess:
        return WarpFieldAccess(leads, self._params.workspace.report)
