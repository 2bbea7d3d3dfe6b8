"""Picks a tile, a cluster, a kernel form and a scheduler, within what the caller has fixed."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..device.scheduling.gpc_remap import REMAP_SMS
from ..device.spec import Axis, Spec
from ..runtime.targets import Target
from ..schedulers import TILE_CHARGE, Dynamic, Persistent, Scheduler, SplitK, StreamK
from ..schedulers.checker.limits import MOST_BAND, MOST_COST
from ..schedulers.protocol import checked
from . import cost_model, tuning
from .candidates import FORM, CandidateSet, allowed_by
from .config import Config
from .problem import Problem

_MAX_PARTIAL_BYTES = 2**34  # also keeps slots within Int32, and a tile's splits within its arrival counter
_SHORTLIST_LENGTH = 10
# Rows that a batch may have, and again those that it most often has.
_USUAL_ROWS = [48, 96, 192, *range(128, 2560, 128), *range(2560, 4096, 512), 6144, 16384, 32768]
_USUAL_ROWS += [1, 8, 16, 32, *[64, 128, 256, 384] * 2, 512, 1024, 1536, 2048, 4096, 4096, 8192]


@dataclass(frozen=True)
class Choice:
    problem: Problem
    spec: Spec
    config: Config  # complete: it alone would lead to this kernel
    workers: int
    slots: int
    remapped: bool  # whether the workers are numbered by where they run
    rows: range  # Ms that would get the same kernel, grid and workspace. The problem's is among them.
    sm_count: int
    tuned: bool = False

    def at(self, m: int) -> "Choice":
        """The choice for another M in `rows`."""
        return dataclasses.replace(self, problem=_with_m(self.problem, m))

    @property
    def reason(self) -> str:
        if self.tuned:
            return "tuned"
        kernels = cost_model.Kernels([self.spec])
        return cost_model.estimate(self.problem, self.config, kernels, self.sm_count).explain(0)

    @property
    def scheduler(self) -> Scheduler:
        return self.spec.scheduler

    @property
    def ctas(self) -> int:
        """Of the launch. With the GPC-aware CTA remap, it fills the chip."""
        return REMAP_SMS if self.remapped else self.workers * self.spec.ctas

    @property
    def quota(self) -> int:
        """The workers that the remap gives each GPC. Zero without the remap."""
        return int(cost_model.gpc_quota(self.workers, self.spec.ctas)) if self.remapped else 0

    @property
    def partial_bytes(self) -> int:
        """Of the fp32 partial sums of split tiles."""
        return self.slots * self.spec.ctas * self.spec.tile[0] * self.spec.tile[1] * 4


def choose(problem: Problem, target: Target, config: Config, scheduler: Scheduler | None) -> Choice:
    _check_scheduler(scheduler, config)
    if not target.has_chip:
        config, scheduler = Config(), None
    if type(scheduler) is SplitK:
        scheduler = _without_idle_splits(scheduler, problem)
    tuned = tuning.lookup(target.name, problem.key) if scheduler is None and config == Config() else None
    try:
        choice = next(_ranked(problem, target.arch, target.sm_count, *(tuned or (config, scheduler))))
    except ValueError as error:
        if not tuned:
            raise
        raise ValueError(f'tuning file {tuning.path()}: "{target.name}", "{problem.key}": {error}') from None
    _check_size(problem, choice.spec)
    _check_workspace(choice)
    return dataclasses.replace(choice, tuned=True) if tuned else choice


def candidates(problem: Problem, arch: str, sm_count: int) -> list[tuple[Config, Scheduler]]:
    """What the default choice is made from, best predicted first."""
    return [
        (choice.config, choice.scheduler)
        for choice in _ranked(problem, arch, sm_count, Config(), None, everything=True)
    ]


def _ranked(
    problem: Problem,
    arch: str,
    sm_count: int,
    config: Config,
    scheduler: Scheduler | None,
    everything: bool = False,
) -> Iterator[Choice]:
    sm_count = min(sm_count, config.sm_count or sm_count)
    sets = (allowed_by(problem, arch, sm_count, *each) for each in _freedoms(config, scheduler))
    kernels = _kernels(tuple(sets))
    estimate = cost_model.estimate(problem, config, kernels, sm_count)
    order = np.argsort(estimate.time, kind="stable")
    if (
        len(order) > _SHORTLIST_LENGTH
        and problem.shape.ragged in (None, "m")
        and not (problem.group_shapes or everything)
    ):
        order = order[np.isin(order, _shortlist(_whatever_m(problem), kernels, sm_count))]
    for index in order:
        spec = kernels.specs[index]
        tiles, workers = _most_tiles(problem, spec), int(cost_model.resident(spec.ctas, sm_count))
        if not spec.splits:
            workers = max(1, min(workers, tiles))
        fields = {name: getattr(spec, name) for name in FORM}
        slots = spec.scheduler.slots(workers, tiles)
        complete = dataclasses.replace(config, stages=spec.stages, **fields)
        remapped = bool(estimate.remapped[index])
        rows = range(problem.shape.m, problem.shape.m + 1)
        yield Choice(problem, spec, complete, workers, slots, remapped, rows, sm_count)


def _with_m(problem: Problem, m: int) -> Problem:
    return dataclasses.replace(problem, shape=dataclasses.replace(problem.shape, m=m))


def _without_idle_splits(scheduler: SplitK, problem: Problem) -> SplitK:
    """Splits beyond a tile's steps get no work, yet take slots. Rounding up lets many Ks share a kernel."""
    most_steps = problem.shape.k // problem.step + 2
    return SplitK(min(scheduler.splits, max(64, 1 << most_steps.bit_length())))


def _whatever_m(problem: Problem) -> Problem:
    """A problem without its M, and with only the size and the alignment of its K."""
    shape = problem.shape
    k = (1 << round(math.log2(max(shape.k, 1)))) + 8 * (shape.k % problem.step > 0)
    return dataclasses.replace(problem, shape=dataclasses.replace(shape, m=0, k=k))


@functools.lru_cache(maxsize=4096)
def _shortlist(problem: Problem, kernels: cost_model.Kernels, sm_count: int) -> list[int]:
    """The few kernels that together serve every M best, so that a changing batch soon stops compiling."""
    shape = problem.shape
    sizes = [2, 8, *(max(1, m * shape.groups // 4) for m in _USUAL_ROWS)] if shape.ragged else _USUAL_ROWS
    problems = (dataclasses.replace(problem, shape=dataclasses.replace(shape, m=m)) for m in sizes)
    times = np.array([cost_model.estimate(each, Config(), kernels, sm_count).time for each in problems])
    losses = np.log(times / times.min(axis=1, keepdims=True)) ** 2  # one large loss is worse than two small
    chosen: list[int] = []
    for turn in range(5 * _SHORTLIST_LENGTH):  # greedily, and then over again with each given the others
        if turn >= _SHORTLIST_LENGTH:
            chosen.pop(0)
        best = losses[:, chosen].min(axis=1, initial=np.inf, keepdims=True)
        chosen.append(int(np.minimum(losses, best).sum(axis=0).argmin()))
    return chosen


def _freedoms(config: Config, scheduler: Scheduler | None) -> list[tuple[Config, Scheduler]]:
    """What to choose among. A cluster cuts K only if asked to, or if all of that choice is left to us."""
    uncut = dataclasses.replace(config, cluster_k=config.cluster_k or 1)
    if scheduler is not None:
        return [(uncut, scheduler)]
    if config.batch_invariant:
        return [(uncut, Persistent()), (uncut, Dynamic())]
    return [(uncut if config.cluster else config, Persistent()), (uncut, Dynamic()), (uncut, StreamK())]


@functools.lru_cache(maxsize=256)
def _kernels(sets: tuple[CandidateSet, ...]) -> cost_model.Kernels:
    return cost_model.Kernels([spec for allowed_by in sets for spec in allowed_by.specs])


def _most_tiles(problem: Problem, spec: Spec) -> int:
    """An upper bound, whatever the sizes on the device."""
    shape, tiling = problem.shape, spec.tiling
    if _listed(problem):
        return sum(_group_tiles(problem, spec))

    def count(axis: Axis) -> int:
        extent, cut = spec.mapping(axis).outputs(getattr(shape, axis)), getattr(tiling, axis)
        if axis != shape.ragged:
            return -(-extent // cut.size)
        return min(extent, (extent + min(extent, shape.groups) * (cut.size + cut.align - 2)) // cut.size)

    return count("m") * count("n") * (shape.groups if shape.batched else 1)


def _listed(problem: Problem) -> bool:
    """Whether the host knows each group's shape."""
    return bool(problem.group_shapes) and problem.shape.ragged is None


def _group_tiles(problem: Problem, spec: Spec) -> list[int]:
    rows, columns = spec.tiling.m.size, spec.tiling.n.size * spec.mapping("n").inputs
    return [-(-m // rows) * -(-n // columns) for m, n, _ in problem.group_shapes]


def _check_size(problem: Problem, spec: Spec) -> None:
    def each(k: int) -> int:
        return max(-(-k // problem.step) + TILE_CHARGE, getattr(spec.scheduler, "splits", 1))

    shape = problem.shape
    if _listed(problem):
        group_shapes = zip(_group_tiles(problem, spec), problem.group_shapes, strict=True)
        cost = sum(tiles * each(k) for tiles, (_, _, k) in group_shapes)
    else:
        k = shape.k // max(shape.groups, 1) + 3 * problem.step if shape.ragged == "k" else shape.k
        cost = _most_tiles(problem, spec) * each(k)
    if cost > MOST_COST:
        raise ValueError(
            f"the product has {cost} K steps of {spec.tile} tiles, and the limit is {MOST_COST}: split it"
        )


def _check_workspace(choice: Choice) -> None:
    size = choice.partial_bytes
    if size > _MAX_PARTIAL_BYTES:
        raise ValueError(
            f"scheduler {choice.scheduler} needs {size / 2**30:.1f} GiB for partial sums, and the limit is"
            f" {_MAX_PARTIAL_BYTES >> 30} GiB: use fewer splits, or StreamK()"
        )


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
