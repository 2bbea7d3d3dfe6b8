"""Finds the kernel that the cost model rates best, and remembers it for many values of M at once."""

import contextlib
import dataclasses
import functools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..device.spec import Spec
from ..runtime.fingerprint import describe
from ..runtime.memory_systems import MemorySystem
from ..schedulers import Dynamic, HeavyFirst, Persistent, Scheduler, StreamK
from ..schedulers.checker.count import count_tiles
from ..schedulers.spaces.builder import AnySpace, most_tiles
from . import rounding
from .candidates import LARGEST_CLUSTER, TILING, allowed_by
from .config import Config
from .cost_model import Estimate, Kernels, Rates, estimate, groups_of, rates_for
from .problem import Problem
from .shortlist import shortlist

_LARGEST_SPLIT_TILE = 256 * 192  # two for each SM keep the workspace of our own choice within 64 MiB
_MARKS_AT_ONCE = 132  # of M. Rating a shortlist at so many takes little longer than at one.


class Limits(NamedTuple):
    """What the chip and the caller have fixed."""

    arch: str
    sm_count: int
    config: Config
    scheduler: Scheduler | None = None
    memory_system: MemorySystem | None = None

    @property
    def rates(self) -> Rates:
        return rates_for(self.arch, self.memory_system)


class Winner(NamedTuple):
    spec: Spec
    remapped: bool
    rows: range  # the Ms at which it wins


def winner(problem: Problem, limits: Limits) -> Winner:
    m = problem.shape.m
    if problem.group_shapes:
        return _winners(problem, limits, kernels_for(problem, limits), [m - 1, m])[0]
    marks = rounding.marks_of_m(problem)
    count = _MARKS_AT_ONCE if problem.rows_axis == "m" else 1
    shared = rounding.shortlist_range(problem)
    start, stop = bisect_left(marks, shared.start), bisect_right(marks, shared.stop - 1)
    first = start + (bisect_left(marks, m) - start) // count * count
    count = min(count, stop - first)
    # What a scheduler or a space answers may follow a value that has changed since, so the key covers it.
    answers = _may_split(limits.scheduler), limits.config.space and describe(limits.config.space)
    winners = _remembered(rounding.without_m(problem), limits, first, count, answers)
    return winners[bisect_right(winners, m, key=lambda each: each.rows.start) - 1]


def finalists(problem: Problem, limits: Limits) -> Kernels:
    """The kernels among which the winner is, at this number of rows and at most others."""
    return shortlist(
        rounding.without_rows(problem), kernels_for(problem, limits), limits.sm_count, limits.rates
    )


def ranked(problem: Problem, limits: Limits) -> list[Spec]:
    """All candidates, and not only the shortlist, best predicted first."""
    kernels = kernels_for(problem, limits)
    return list(kernels.specs[np.argsort(rate(problem, limits, kernels).time[0], kind="stable")])


def rate(problem: Problem, limits: Limits, kernels: Kernels, rows: Sequence[int] = ()) -> Estimate:
    """At the problem's M, or at each of `rows`."""
    groups = groups_of(problem, limits.config, rows)
    if space := limits.config.space:
        shape, columns = rounding.with_rough_k(problem).shape, problem.epilogue.formula.columns
        tiles = tuple((x.tiling.m.size, x.tiling.n.size, problem.step) for x in kernels.specs)
        kept = _kept_by(space, rows or [shape.m], columns.outputs(shape.n), shape.k, tiles)
        groups = groups._replace(number=groups.number * kept, guessed=True)
    return estimate(problem, groups, kernels, limits.sm_count, limits.rates)


@functools.lru_cache(maxsize=4096)
def _remembered(problem: Problem, limits: Limits, first: int, count: int, answers: Any) -> list[Winner]:
    marks = rounding.marks_of_m(problem)
    kernels = finalists(rounding.with_extents(problem, m=marks[first]), limits)
    return _winners(
        problem, limits, kernels, [marks[first - 1] if first else -1, *marks[first : first + count]]
    )


def _winners(problem: Problem, limits: Limits, kernels: Kernels, marks: list[int]) -> list[Winner]:
    """In order, for the Ms above the first mark and up to the last. Each M is rated as the next mark."""
    rated = rate(problem, limits, kernels, marks[1:])
    best = rated.time.argmin(axis=1)
    remapped = rated.remapped[np.arange(len(best)), best]
    starts = [0, *(np.flatnonzero((best[1:] != best[:-1]) | (remapped[1:] != remapped[:-1])) + 1).tolist()]
    return [
        Winner(kernels.specs[best[start]], bool(remapped[start]), range(marks[start] + 1, marks[end] + 1))
        for start, end in zip(starts, [*starts[1:], len(best)], strict=True)
    ]


def kernels_for(problem: Problem, limits: Limits) -> Kernels:
    """All candidates. They depend on no extent but K's alignment, so they are made once."""
    arch, sm_count, config, scheduler, _ = limits
    parts = problem.space, problem.a, problem.b, problem.epilogue, problem.hooks
    wishes = tuple((name, getattr(config, name)) for name in (*TILING, "batch_invariant"))
    most_ctas, splits = min(sm_count, LARGEST_CLUSTER), _may_split(scheduler)
    return _kernels(arch, most_ctas, parts, wishes, scheduler, splits, problem.misaligned)


@functools.lru_cache(maxsize=256)
def _kernels(
    arch: str,
    most_ctas: int,
    parts: Any,
    wishes: Any,
    given: Scheduler | None,
    splits: bool,
    misaligned: bool,
) -> Kernels:
    (space, a, b, epilogue, hooks), specs = parts, []
    for config, scheduler in _freedoms(Config(**dict(wishes)), given, cuts_k=space.ragged == "k"):
        untiled = (0, 0, 0), (1, 1), False, False, 2
        template = Spec(arch, space, scheduler, a, b, epilogue, *untiled, _may_split(scheduler), hooks=hooks)
        specs += allowed_by(template, config, most_ctas, misaligned)
    if given is None:
        specs = [x for x in specs if not x.splits or x.tile[0] * x.tile[1] <= _LARGEST_SPLIT_TILE] or specs
    return Kernels(specs)


def _may_split(scheduler: Scheduler | None) -> bool:
    """The answer may follow a value that changes, so the caches' keys hold it."""
    return scheduler is not None and scheduler.slots(1024, 1024) > 0


def _freedoms(config: Config, scheduler: Scheduler | None, cuts_k: bool) -> list[tuple[Config, Scheduler]]:
    """What to choose among. `cluster_k` and `shrink` come only if asked for, or if we have a free hand."""
    uncut = dataclasses.replace(config, cluster_k=config.cluster_k or 1, shrink=bool(config.shrink))
    if scheduler is not None:
        return [(uncut, scheduler)]
    dynamic: list[tuple[Config, Scheduler]] = [(uncut, Dynamic()), *[(uncut, HeavyFirst())] * cuts_k]
    if config.batch_invariant:
        return [(uncut, Persistent()), *dynamic]
    free = dataclasses.replace(config, shrink=uncut.shrink) if config.tile else config
    return [(uncut if config.cluster else free, Persistent()), *dynamic, (uncut, StreamK())]


def _kept_by(space: AnySpace, rows: Sequence[int], n: int, k: int, tiles: tuple[Any, ...]) -> np.ndarray:
    """By M and tile, the part of the tiles that a space keeps. One that the host cannot count keeps all."""
    cases = np.array([(m, n, k, *tile) for m in rows for tile in tiles])
    grids = -(-cases[:, :2] // cases[:, 3:5])
    kept, every = np.ones(len(cases), np.float32), grids.prod(axis=1)
    with contextlib.suppress(Exception):
        if isinstance(space, type):
            counts = count_tiles(space, cases[every > 0])
        else:
            counts = np.array([most_tiles(space, *grid) for grid in grids[every > 0].tolist()])
        kept[every > 0] = (counts / every[every > 0]).clip(0, 1)
    return kept.reshape(len(rows), -1)
