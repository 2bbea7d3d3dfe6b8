"""Picks a tile, a cluster, a kernel form and a scheduler, within what the caller has fixed."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import chips, model, tuning
from .config import Config
from .device.spec import Axis, Spec
from .problem import Problem
from .schedulers import TILE_CHARGE, Scheduler

if TYPE_CHECKING:
    from .runtime import Target

_CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]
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
    if scheduler is None and config == Config() and (tuned := tuning.lookup(target.name, problem.key)):
        config, scheduler = tuned
        return dataclasses.replace(
            _ranked(problem, target.arch, target.sm_count, config, scheduler)[0], reason="tuned"
        )
    return _ranked(problem, target.arch, target.sm_count, config, scheduler)[0]


def candidates(problem: Problem, arch: str, sm_count: int) -> list[tuple[Config, Scheduler]]:
    """What the default choice is made from, best predicted first."""
    return [(choice.config, choice.scheduler) for choice in _ranked(problem, arch, sm_count, Config(), None)]


def _ranked(
    problem: Problem, arch: str, sm_count: int, config: Config, scheduler: Scheduler | None
) -> list[Choice]:
    sm_count = min(sm_count, config.sm_count or sm_count)
    schedulers = [scheduler] if scheduler else model.schedulers(problem, config)
    specs = [spec for each in schedulers for spec in _specs(problem, arch, sm_count, config, each)]
    rated = []
    for spec in specs:
        tiles = _most_tiles(problem, spec)
        workers = sm_count // spec.ctas if spec.splits else max(1, min(sm_count // spec.ctas, tiles))
        estimate = model.estimate(problem, config, spec, workers)
        fields = {name: getattr(spec, name) for name in ("tile", "cluster", "pingpong", "swap_ab", "stages")}
        slots = spec.scheduler.slots(estimate.workers, tiles)
        choice = Choice(
            problem, spec, dataclasses.replace(config, **fields), estimate.workers, slots, str(estimate)
        )
        rated.append((estimate.rating, choice))
    choices = [choice for _, choice in sorted(rated, key=lambda pair: pair[0])]
    _check_size(problem, choices[0].spec)
    return choices


def _specs(problem: Problem, arch: str, sm_count: int, config: Config, scheduler: Scheduler) -> list[Spec]:
    """The kernels that a config allows: those on the chip's menu, or else any that work."""

    def fitting(config: Config, forms: Iterator[Config]) -> tuple[list[Spec], list[str]]:
        drafts = [_draft(problem, arch, scheduler, form) for form in forms if _agree(form, config)]
        verdicts = [_objection(spec, config.stages, sm_count) for spec in drafts]
        good = [spec for spec, verdict in zip(drafts, verdicts, strict=True) if verdict is None]
        stages = [config.stages or chips.kernel_for(spec).most_stages for spec in good]
        return [dataclasses.replace(s, stages=n) for s, n in zip(good, stages, strict=True)], list(
            filter(None, verdicts)
        )

    menu = list(model.menu(problem, arch))
    tiles = [config.tile] if config.tile else list(dict.fromkeys(form.tile for form in menu))
    clusters = [config.cluster] if config.cluster else _CLUSTERS[:3]
    specs = fitting(config, iter(menu))[0]
    if not specs:
        specs, objections = fitting(config, _forms(tiles, clusters))
    if specs:
        return specs

    relaxed = dataclasses.replace(config, tile=None, cluster=None, stages=None, pingpong=None, swap_ab=None)
    every_tile = [(m, n, problem.step) for m in range(16, 257, 16) for n in range(16, 257, 16)]
    near = sorted(every_tile, key=lambda tile: _distance(tile, config.tile))
    options = (fitting(relaxed, _forms([tile], _CLUSTERS))[0] for tile in (near if config.tile else tiles))
    best = min(
        next(filter(None, options)), key=lambda spec: _distance(spec.cluster, config.cluster or (1, 1))
    )
    given = {
        name: value
        for name, value in vars(config).items()
        if value is not None and getattr(relaxed, name) is None
    }
    nearest = {name: getattr(best, name) for name in dict.fromkeys(("tile", *given))}
    nearest |= {"stages": min(best.stages, max(2, config.stages))} if config.stages else {}
    raise ValueError(
        f"config with {_show(given)} cannot work on {arch}: {objections[0]}. The nearest valid one has {_show(nearest)}"
    )


def _forms(tiles: list[tuple[int, int, int] | None], clusters: list[tuple[int, int]]) -> Iterator[Config]:
    for tile, cluster, swap_ab, pingpong in itertools.product(tiles, clusters, (False, True), (False, True)):
        yield Config(tile, cluster, pingpong=pingpong, swap_ab=swap_ab)


def _agree(form: Config, config: Config) -> bool:
    return all(
        getattr(config, name) in (None, getattr(form, name))
        for name in ("tile", "cluster", "pingpong", "swap_ab")
    )


def _draft(problem: Problem, arch: str, scheduler: Scheduler, form: Config) -> Spec:
    assert form.tile and form.cluster
    parts = problem.a, problem.b, problem.d, problem.geometry, problem.formula, problem.summation
    splits = scheduler.slots(1024, 1024) > 0
    return Spec(
        arch, *parts, form.tile, form.cluster, bool(form.pingpong), bool(form.swap_ab), 2, scheduler, splits
    )


def _objection(spec: Spec, stages: int | None, sm_count: int) -> str | None:
    """The rule that a kernel breaks, if any."""
    kernel, step = chips.kernel_for(spec), 128 // spec.a.size
    if spec.tile[2] != step:
        return f"a tile's k must span 128 bytes, which is {step} elements"
    if spec.cluster not in _CLUSTERS:
        return f"a cluster must be one of {_CLUSTERS}"
    if spec.ctas > sm_count:
        return f"a cluster of {spec.ctas} does not fit on {sm_count} SMs"
    if objection := kernel.objection():
        return objection
    if spec.formula.gated and (spec.swap_ab or spec.tile[1] % 32):
        return "'swiglu' needs the tile's n to be a multiple of 32, without swap_ab"
    if any(slab.k_major and slab.rows % (8 * slab.sharers) for slab in (kernel.slab("m"), kernel.slab("n"))):
        return "each CTA that shares an operand's tile must load a multiple of 8 of its rows"
    if not 2 <= (stages or 2) <= kernel.most_stages:
        return f"stages must be at least 2, and {kernel.most_stages} fit in shared memory"
    return None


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


def _distance(one: tuple[int, ...], other: tuple[int, ...] | None) -> float:
    return sum(abs(math.log(x / y)) for x, y in zip(one, other or one, strict=True))


def _show(fields: dict[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in fields.items())
