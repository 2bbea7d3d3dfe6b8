"""Picks a tile, a cluster, a kernel form and a scheduler, within what the caller has fixed."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from ..device.scheduling.gpc_remap import REMAP_SMS
from ..device.spaces.shrinking import shrunk_height, with_height
from ..device.spec import Spec
from ..runtime.executor import compiled
from ..runtime.inspection import CompiledKernel
from ..runtime.memory_systems import MemorySystem
from ..runtime.targets import Target
from ..schedulers import Scheduler, Tiling
from ..schedulers.checker.limits import MOST_BAND
from ..schedulers.fields import fields_of
from ..schedulers.protocol import checked
from . import cost_model, ranking, tuning
from .candidates import TILING
from .config import FREE, Config
from .grid import GridSize
from .problem import Problem
from .rounding import MANY_ROWS, with_extents

_MAX_PARTIAL_BYTES = 2**34  # also keeps slots within Int32, and a tile's splits within its arrival counter


@dataclass(frozen=True)
class Choice:
    problem: Problem
    spec: Spec
    workers: int
    slots: int
    tiles: int  # the most that it may have, where the kernel needs to know
    remapped: bool  # whether the workers are numbered by where they run
    rows: range  # Ms that would get the same kernel, grid and workspace. The problem's is among them.
    limits: ranking.Limits
    tuned: bool

    def at(self, m: int) -> "Choice":
        """The choice for another M in `rows`."""
        return dataclasses.replace(self, problem=with_extents(self.problem, m=m))

    @property
    def config(self) -> Config:
        """Complete: it alone would lead to this kernel."""
        return completed(dataclasses.replace(self.limits.config, hooks=self.spec.hooks or None), self.spec)

    @cached_property
    def kernel(self) -> CompiledKernel:
        """Its name, code and resources. Asking compiles it, if nothing has."""
        return compiled(self.spec)

    @property
    def reason(self) -> str:
        if self.tuned:
            return "tuned"
        rated = ranking.rate(self.problem, self.limits, cost_model.Kernels([self.spec]))
        return rated.explain(cost_model.resident(self.spec.ctas, self.limits.sm_count))

    @property
    def scheduler(self) -> Scheduler:
        return self.spec.scheduler

    @property
    def tiling(self) -> Tiling:
        """The spec's, or where its tiles shrink, this launch's."""
        spec, shape, tiling = self.spec, self.problem.shape, self.spec.tiling
        if not spec.shrink:
            return tiling
        columns = -(-spec.mapping("n").outputs(shape.n) // tiling.n.size) * shape.groups
        return with_height(
            tiling, shrunk_height(spec.tile[0], spec.cluster[0], shape.m, columns, self.workers)
        )

    @property
    def ctas(self) -> int:
        """Of a launch without launch control. With the GPC-aware CTA remap, it fills the chip."""
        return REMAP_SMS if self.remapped else self.workers * self.spec.ctas

    def launch_control_ctas(self, target: Target) -> int:
        """Of the launch, if claims come by cluster launch control. Zero where they had better not.

        The hardware starts a cluster wherever one fits, so it cannot keep to fewer SMs than it has.
        """
        if self.limits.sm_count < target.sm_count:
            return 0
        return GridSize(self.problem, self.spec, target.sm_count).cancellable_clusters() * self.spec.ctas

    @property
    def quota(self) -> int:
        """The workers that the remap gives each GPC. Zero without the remap."""
        return int(cost_model.gpc_quota(self.workers, self.spec.ctas)) if self.remapped else 0

    @property
    def partial_bytes(self) -> int:
        """Of the fp32 partial sums of split tiles."""
        return self.slots * self.spec.ctas * self.spec.tile[0] * self.spec.tile[1] * 4


def choose(problem: Problem, target: Target, config: Config, scheduler: Scheduler | None) -> Choice:
    """A function of its arguments and the tuning file alone, whatever was chosen before."""
    limits = _limits(problem, target, config, scheduler)
    tuned, rows = tuning.near(target.name, problem) if _is_free(limits) else (None, tuning.EVERY_M)
    if tuned:
        limits = ranking.Limits(target.arch, _sm_count(target, tuned[0]), *tuned, target.memory_system)
    try:
        spec, remapped, wins = ranking.winner(problem, limits)
    except ValueError as error:
        if not tuned:
            raise
        raise ValueError(f'tuning file {tuning.path()}: "{target.name}", "{problem.key}": {error}') from None
    size = GridSize(problem, spec, limits.sm_count)
    rows = size.steady_within(range(max(rows.start, wins.start), min(rows.stop, wins.stop)))
    choice = Choice(
        problem, spec, size.workers, size.slots, size.tiles, remapped, rows, limits, tuned is not None
    )
    if choice.partial_bytes > _MAX_PARTIAL_BYTES:
        raise ValueError(
            f"scheduler {spec.scheduler} needs {choice.partial_bytes / 2**30:.1f} GiB for partial sums, and"
            f" the limit is {_MAX_PARTIAL_BYTES >> 30} GiB: use fewer splits, or StreamK()"
        )
    return choice


def reachable(
    problem: Problem, target: Target, config: Config = FREE, scheduler: Scheduler | None = None
) -> list[Spec]:
    """Every kernel that `choose` can give a problem at any number of rows: M, or the ragged N or K."""
    if problem.group_shapes:
        raise ValueError("a list's kernel depends on all of its shapes, and not on one number of rows")
    depths = [2**power for power in range(32)] if problem.rows_axis == "k" else [problem.shape.k]
    every = [_limits(with_extents(problem, k=k), target, config, scheduler) for k in depths]
    sizes = [problem] if problem.shape.ragged else [with_extents(problem, m=m) for m in (1, MANY_ROWS + 1)]
    lists = (ranking.finalists(each, limits) for each in sizes for limits in dict.fromkeys(every))
    specs = [spec for finalists in lists for spec in finalists.specs]
    if _is_free(every[0]):
        specs += [choose(each, target, FREE, None).spec for each in tuning.tuned_like(target.name, problem)]
    return list(dict.fromkeys(specs))


def candidates(
    problem: Problem, arch: str, sm_count: int, memory_system: MemorySystem | None = None
) -> list[tuple[Config, Scheduler]]:
    """What the default choice is made from, best predicted first."""
    specs = ranking.ranked(problem, ranking.Limits(arch, sm_count, FREE, None, memory_system))
    return [(completed(FREE, spec), spec.scheduler) for spec in specs]


def completed(config: Config, spec: Spec) -> Config:
    """With all that it takes to select this kernel. A given tile shrinks only if asked to."""
    fields = {name: getattr(spec, name) for name in TILING}
    fields["shrink"] = spec.shrink or None
    return dataclasses.replace(config, **fields)


def _limits(problem: Problem, target: Target, config: Config, scheduler: Scheduler | None) -> ranking.Limits:
    _check_scheduler(scheduler, config)
    if not target.has_chip:
        config, scheduler = FREE, None
    elif config.hooks is not None:  # which the problem has
        config = dataclasses.replace(config, hooks=None)
    if scheduler is not None:
        # Splits beyond a tile's steps get no work, yet take slots. Rounding up lets many Ks share a kernel.
        scheduler = _for_depth(scheduler, max(64, 1 << (problem.shape.k // problem.step + 2).bit_length()))
    return ranking.Limits(target.arch, _sm_count(target, config), config, scheduler, target.memory_system)


def _sm_count(target: Target, config: Config) -> int:
    return min(target.sm_count, config.sm_count or target.sm_count)


def _is_free(limits: ranking.Limits) -> bool:
    """Whether the caller has fixed nothing, so that the tuning file applies."""
    return limits.scheduler is None and limits.config == FREE


def _for_depth(scheduler: Scheduler, depth: int) -> Scheduler:
    """A launch passes the tensors of the scheduler that it was given."""
    result = scheduler.for_depth(depth)
    if result is not scheduler and fields_of(result) != fields_of(scheduler):
        raise ValueError(f"{type(scheduler).__name__}.for_depth must keep every tensor field, in its place")
    return result


def _check_scheduler(scheduler: Scheduler | None, config: Config) -> None:
    if scheduler is None:
        return
    checked(scheduler)
    if scheduler.raster.band > MOST_BAND:
        raise ValueError(f"the scheduler's band is {scheduler.raster.band}, and the limit is {MOST_BAND}")
    if config.batch_invariant and not scheduler.batch_invariant:
        raise ValueError(
            f"scheduler {scheduler} cuts K where the batch's size puts the cuts, which config.batch_invariant"
            " forbids: use SplitK(splits) or Persistent()"
        )
