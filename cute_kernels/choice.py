"""Picks a tile, a cluster, a kernel form and a scheduler, within what the caller has fixed."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from . import menu, model, tuning
from .config import Config
from .device.spec import Axis, Spec
from .problem import Problem
from .schedulers import TILE_CHARGE, Dynamic, Persistent, Scheduler, StreamK

if TYPE_CHECKING:
    from .runtime import Target

_MAX_COST = 2**31 - 2**16


@dataclass(frozen=True)
class Choice:
    problem: Problem
    spec: Spec
    config: Config  # complete: it alone would lead to this kernel
    workers: int
    slots: int
    reason: str

    @property
    def scheduler(self) -> Scheduler:
        return self.spec.scheduler


def choose(problem: Problem, target: "Target", config: Config, scheduler: Scheduler | None) -> Choice:
    _check_scheduler(scheduler, config)
    tuned = tuning.lookup(target.name, problem.key) if scheduler is None and config == Config() else None
    choice = next(_ranked(problem, target.arch, target.sm_count, *(tuned or (config, scheduler))))
    _check_size(problem, choice.spec)
    return dataclasses.replace(choice, reason="tuned") if tuned else choice


def candidates(problem: Problem, arch: str, sm_count: int) -> list[tuple[Config, Scheduler]]:
    """What the default choice is made from, best predicted first."""
    return [(choice.config, choice.scheduler) for choice in _ranked(problem, arch, sm_count, Config(), None)]


def _ranked(
    problem: Problem, arch: str, sm_count: int, config: Config, scheduler: Scheduler | None
) -> Iterator[Choice]:
    sm_count = min(sm_count, config.sm_count or sm_count)
    schedulers = (scheduler,) if scheduler else _schedulers(problem, config)
    kernels = _kernels(tuple(menu.offer(problem, arch, sm_count, config, each) for each in schedulers))
    estimate = model.estimate(problem, config, kernels, sm_count)
    for index in np.argsort(estimate.time, kind="stable"):
        spec = kernels.specs[index]
        tiles, workers = _most_tiles(problem, spec), sm_count // spec.ctas
        if not spec.splits:
            workers = max(1, min(workers, tiles))
        fields = {name: getattr(spec, name) for name in ("tile", "cluster", "pingpong", "swap_ab", "stages")}
        slots = spec.scheduler.slots(workers, tiles)
        yield Choice(
            problem, spec, dataclasses.replace(config, **fields), workers, slots, estimate.explain(index)
        )


def _schedulers(problem: Problem, config: Config) -> tuple[Scheduler, ...]:
    """Tickets pay only where tiles differ in cost."""
    whole = (Persistent(), Dynamic()) if problem.geometry.ragged or problem.members else (Persistent(),)
    return whole if config.batch_invariant else (*whole, StreamK())


@functools.lru_cache(maxsize=256)
def _kernels(offers: tuple[menu.Offer, ...]) -> model.Kernels:
    return model.Kernels([spec for offer in offers for spec in offer.specs])


def _most_tiles(problem: Problem, spec: Spec) -> int:
    """An upper bound, whatever the sizes on the device."""
    shape, tiling = problem.shape, spec.tiling
    if problem.members and shape.ragged is None:
        rows, columns = tiling.m.size, tiling.n.size * spec.halves("n")
        return sum(-(-m // rows) * -(-n // columns) for m, n, _ in problem.members)

    def count(axis: Axis) -> int:
        extent, cut = getattr(shape, axis) // spec.halves(axis), getattr(tiling, axis)
        if axis != shape.ragged:
            return -(-extent // cut.size)
        return min(extent, (extent + min(extent, shape.groups) * (cut.size + cut.align - 2)) // cut.size)

    return count("m") * count("n") * (shape.groups if shape.batched else 1)


def _check_size(problem: Problem, spec: Spec) -> None:
    shape = problem.shape
    depth = -(-shape.k // spec.tile[2])
    if shape.ragged == "k":
        depth = depth // max(shape.groups, 1) + 3
    cost = _most_tiles(problem, spec) * max(depth + TILE_CHARGE, getattr(spec.scheduler, "splits", 1))
    if cost > _MAX_COST:
        raise ValueError(
            f"the product has {cost} K steps of {spec.tile} tiles, and the limit is {_MAX_COST}: split it"
        )


def _check_scheduler(scheduler: object, config: Config) -> None:
    if scheduler is None:
        return
    if not isinstance(scheduler, Scheduler):
        raise TypeError(f"scheduler must be an instance of a Scheduler, such as StreamK(), not {scheduler!r}")
    if not getattr(getattr(scheduler, "__dataclass_params__", None), "frozen", False):
        raise TypeError(f"scheduler {type(scheduler).__name__} must be declared with @dataclass(frozen=True)")
    if config.batch_invariant and not scheduler.batch_invariant:
        raise ValueError(
            f"scheduler {scheduler} cuts K where the batch's size puts the cuts, which config.batch_invariant"
            " forbids: use SplitK(splits) or Persistent()"
        )
