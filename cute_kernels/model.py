"""A small model of a kernel's time, from wave fill, traffic and fixup. It rates many kernels at once.

Arrays have a row for each kernel, and a column for each kind of group. Times are in microseconds.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from . import chips
from .config import Config
from .device.spec import GRANULE, ROW_BYTES, Spec
from .problem import Problem
from .schedulers import TILE_CHARGE, Dynamic, SplitK, StreamK
from .schedulers.stream_k import LEAST_SHARE

Array = np.ndarray


@dataclass(frozen=True)
class Rates:
    """Fitted to an H100. Blackwell uses them too, for want of a measurement."""

    launch: float = 1.41
    scan: float = 1.72  # to read and sum the sizes of groups
    ticket: float = 0.475  # to draw the first
    planning: float = 0.937  # for Stream-K to find its share
    cluster: float = 1.21
    mma: float = 1.53e-05  # a step, for each accumulator, on an SM that is not held back by power
    smem: float = 0.000279  # a step, for each row of 128 bytes that moves through shared memory
    lone: float = 1.01  # how much slower one warpgroup feeds the tensor cores than two
    promotion: float = 1.16
    scaling: float = 1.05
    load: float = 0.000348  # a row into one SM
    zero_fill: float = 0.00282  # a row past a tensor's end
    box: float = 0.02  # to issue one TMA load
    gather: float = 0.003  # a row by cp.async
    latency: float = 0.968  # of a load, which the stages must cover
    shallow: float = 0.0747  # what a pipeline of three stages loses
    step: float = 0.0326  # to hand a stage over
    exposed: float = 0.277  # the part of an exposed epilogue that no other limit hides
    sparse: float = 0.024  # what memory loses to SMs that load nothing
    skew: float = 1.27  # the longest group, over the total divided by the root of the number of groups
    tail: float = 0.902  # of the longest tile: how far apart workers end
    store: float = 1.58e-05  # an output element that is not hidden
    tile: float = 0.0741  # between two tiles
    power_mma: float = 1.32e-05  # the whole card's energy, as time on one SM: an accumulator's step
    power_l2: float = 0.000494  # a row from L2
    power_dram: float = 0.0855  # of the time that memory takes
    l2: float = 0.00146  # a row from L2, on one SM, while all others load too
    misaligned: float = 1.6  # for rows that straddle L2's lines
    dram: float = 3.65e-07  # a byte
    drift: float = 0.0595  # what fixed shares of uneven tiles lose
    fixup: float = 0.742
    fixup_element: float = 8.39e-05
    fixup_peer: float = 0.236
    sharpness: float = 4.09  # of the maximum that joins the limits


class Kernels:
    """What the model needs to know of some kernels, as columns."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        def column(value: object) -> Array:
            return np.array(value, dtype=float)[:, None]

        self.specs = specs
        slabs = {axis: [chips.kernel_for(spec).slab(axis) for spec in specs] for axis in ("m", "n")}  # type: ignore[arg-type]
        self.tile = {axis: column([s.spec.extent(s.axis) for s in slabs[axis]]) for axis in "mn"}
        self.partners = {axis: column([s.spec.partners(s.axis) for s in slabs[axis]]) for axis in "mn"}
        self.flexible = {axis: column([s.spec.cut(s.axis).granule for s in slabs[axis]]) > 0 for axis in "mn"}
        self.box = {axis: column([s.box[1] if s.k_major else s.line for s in slabs[axis]]) for axis in "mn"}
        self.line = {axis: column([s.line * s.size / ROW_BYTES for s in slabs[axis]]) for axis in "mn"}
        self.boxes = sum(column([len(s.parts(0)) for s in slabs[axis]]) for axis in "mn")
        self.ctas = self.partners["m"] * self.partners["n"]
        self.swap_ab = column([spec.swap_ab for spec in specs]) > 0
        self.hidden = column([spec.pingpong or spec.arch != "sm_90a" for spec in specs]) > 0
        self.stages = column([spec.stages for spec in specs])
        self.dynamic = column([isinstance(spec.scheduler, Dynamic) for spec in specs]) > 0
        self.streams = column([isinstance(spec.scheduler, StreamK) for spec in specs]) > 0
        self.splits = column(
            [spec.scheduler.splits if isinstance(spec.scheduler, SplitK) else 1 for spec in specs]
        )


class Estimate(NamedTuple):
    """Each has an entry for each kernel."""

    time: Array
    waves: Array
    busiest: Array  # the SM that ends last
    power: Array
    l2: Array
    memory: Array
    fixup: Array

    def explain(self, index: int) -> str:
        time, waves, busiest, power, l2, memory, fixup = (float(x[index]) for x in self)
        limits = {"its busiest SM": busiest, "power": power, "L2 traffic": l2, "memory": memory}
        limit = max(limits, key=limits.__getitem__)
        joining = f", and {fixup:.1f} us to join split tiles" if fixup else ""
        return f"about {time:.0f} us on an H100: {waves:.2f} waves, limited by {limit}{joining}"


class _Axis(NamedTuple):
    tiles: Array  # of clusters
    computed: Array  # rows in a CTA's MMA
    loaded: Array  # rows that reach a CTA
    zeros: Array  # rows past the end, in the last tile


def estimate(
    problem: Problem, config: Config, kernels: Kernels, sm_count: int, rates: Rates = Rates()
) -> Estimate:  # noqa: B008
    count, extents = _groups(problem, config)
    uneven = problem.shape.ragged if problem.shape.groups > 1 and not problem.members else None
    m, n = (_axis(kernels, axis, extents[axis], axis == uneven, problem) for axis in "mn")
    depth = extents["k"] / problem.step + 0.5 if uneven == "k" else np.ceil(extents["k"] / problem.step)
    tiles = count * m.tiles * n.tiles
    area = m.computed * n.computed
    fetched = _fetched_rows(problem, kernels, m, n, rates)
    step = _step_time(problem, kernels, m, n, fetched, rates)

    def total(x: Array) -> Array:
        return (tiles * x).sum(axis=1, keepdims=True)

    store = rates.store * area * problem.d.size / 2 * (1 + _effort(problem))
    each = np.where(kernels.hidden, np.maximum(depth * step, store / 2), depth * step + store + rates.tile)
    workers = sm_count // kernels.ctas
    waves = total(np.ones_like(each)) / workers
    mean = total(each) / np.maximum(waves * workers, 1e-9)
    # Routing is skewed: expect the longest group to hold 1 / sqrt(groups) of all there is.
    longest = (
        mean * min(rates.skew * math.sqrt(problem.shape.groups), problem.shape.groups)
        if uneven == "k"
        else each.max(axis=1, keepdims=True)
    )
    mean_depth = total(depth) / np.maximum(waves * workers, 1e-9)
    varied = bool(uneven or problem.members)
    busiest, peers = _busiest(kernels, waves, mean, longest, mean_depth, varied, rates)
    busiest += kernels.hidden * store.max(
        axis=1, keepdims=True
    )  # the last epilogue has nothing to hide behind

    share = kernels.ctas / sm_count
    idle = np.where(peers > 1, 0, 1 - waves / np.ceil(waves + 1e-9))
    memory = rates.dram * _bytes(problem, count, extents) * (1 + rates.sparse * idle)
    l2 = rates.l2 * total(depth * fetched) * share
    power = (rates.power_mma * total(depth * area) + rates.power_l2 * total(depth * fetched)) * share
    power += rates.power_dram * memory
    elements = kernels.tile["m"] * kernels.tile["n"]
    fixup = (peers > 1) * (
        rates.fixup + rates.fixup_element * elements * (1 - 1 / peers) + rates.fixup_peer * peers
    )
    start = rates.launch + rates.scan * (problem.geometry.smem_bytes > 0) + rates.cluster * (kernels.ctas > 1)
    start += rates.ticket * kernels.dynamic + rates.planning * kernels.streams
    start += rates.exposed * ~kernels.hidden * total(store + rates.tile) * share
    limits = np.stack([busiest, power, l2, memory]) + 1e-9
    peak = limits.max(axis=0)
    time = start + fixup + peak * ((limits / peak) ** rates.sharpness).sum(axis=0) ** (1 / rates.sharpness)
    return Estimate(*(x[:, 0] for x in (time, waves, busiest, power, l2, memory, fixup)))


def _groups(problem: Problem, config: Config) -> tuple[Array, dict[str, Array]]:
    """How many groups there are of each kind, and their extents."""
    if problem.members:
        kinds = collections.Counter(problem.members)
        return np.array([list(kinds.values())], float), dict(
            zip("mnk", np.array(list(kinds), float).T[:, None], strict=True)
        )
    shape = problem.shape
    count, extents = float(shape.groups), {axis: problem.typical(axis, config) for axis in ("m", "n", "k")}
    if shape.ragged in ("m", "n") and shape.groups > 1 and extents[shape.ragged] > 0:
        occupied = -math.expm1(-extents[shape.ragged])  # with few rows, most groups are empty
        count, extents[shape.ragged] = count * occupied, extents[shape.ragged] / occupied
    return np.array([[count]]), {axis: np.array([[extent]], float) for axis, extent in extents.items()}


def _axis(kernels: Kernels, axis: str, extent: Array, uneven: bool, problem: Problem) -> _Axis:
    tile, partners, box = kernels.tile[axis], kernels.partners[axis], kernels.box[axis]
    extent = np.maximum(extent, 1e-3)
    # Sizes that only the device knows are taken to be exponentially distributed.
    tiles = -1 / np.expm1(-tile * partners / extent) if uneven else np.ceil(extent / (tile * partners))
    live = extent / (tiles * partners)
    computed = np.where(kernels.flexible[axis], np.clip(live + GRANULE / 2 / tiles, GRANULE, tile), tile)
    if axis == problem.geometry.ragged:
        return _Axis(tiles, computed, np.clip(live + box / 2, box, tile), np.zeros_like(live))
    return _Axis(
        tiles,
        computed,
        np.where(tiles > 1, tile, np.minimum(np.ceil(extent / box) * box, tile)),
        -extent % box,
    )


def _fetched_rows(problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, rates: Rates) -> Array:
    """Lines of 128 bytes that a CTA asks L2 for in a step. Partners share theirs."""
    rows = np.zeros(1)
    for axis, other, own, matrix in (("m", "n", m, problem.a), ("n", "m", n, problem.b)):
        pitch = getattr(problem.shape, matrix.minor) * matrix.size
        straddles = rates.misaligned if pitch % ROW_BYTES and pitch > ROW_BYTES else 1
        sharers = 1 if axis == "m" and problem.gathers else kernels.partners[other]
        rows = rows + own.loaded / sharers * straddles / np.sqrt(kernels.line[axis])
    return rows


def _step_time(problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, fetched: Array, rates: Rates) -> Array:
    rows = np.where(kernels.swap_ab, n.computed, m.computed)
    columns = np.where(kernels.swap_ab, m.computed, n.computed)
    moved = rows + rows / 64 * columns + m.loaded + n.loaded  # each 64 rows read all the columns again
    multiply = np.maximum(rates.mma * rows * columns, rates.smem * moved) * np.where(
        rows == 64, rates.lone, 1
    )
    if problem.summation != "direct":
        multiply = multiply * rates.promotion * np.where(kernels.hidden, 1.5, 1)
    if problem.summation == "block-scaled":
        multiply = multiply * rates.scaling * np.where(kernels.swap_ab, 2, 1)
    load = rates.load * fetched + rates.zero_fill * (m.zeros / m.tiles**0.25 + n.zeros / n.tiles**0.25)
    issue = np.maximum(rates.box * kernels.boxes, rates.gather * kernels.tile["m"] * problem.gathers)
    slowest = np.maximum(
        np.maximum(multiply + rates.step, load), np.maximum(issue, rates.latency / (kernels.stages - 1))
    )
    return slowest * (1 + rates.shallow / np.maximum(kernels.stages - 2, 0.5) ** 2)


def _busiest(
    kernels: Kernels, waves: Array, mean: Array, longest: Array, depth: Array, varied: bool, rates: Rates
) -> tuple[Array, Array]:
    """The time of the worker that ends last, and how many fragments a split tile has."""
    splits = np.minimum(kernels.splits, np.maximum(depth, 1))
    dealt = np.ceil(waves * splits - 1e-6) * mean / splits
    if varied:
        ragged_end = np.where(waves > 1, waves * mean + rates.tail * longest / splits, longest / splits)
        dealt = np.maximum(ragged_end * np.where(kernels.dynamic, 1, 1 + rates.drift), longest / splits)

    rest = waves % 1
    cost = depth + TILE_CHARGE
    share = np.maximum(rest * cost / 0.95, LEAST_SHARE)  # teams leave some workers idle
    cuts = (rest > 0) & ((share + LEAST_SHARE <= cost) | (longest > 1.5 * mean))
    streamed = (np.floor(waves) + np.where(cuts, share / cost, np.ceil(rest))) * mean
    if varied:
        streamed = streamed * (1 + rates.drift)
    peers = np.where(
        kernels.streams, np.where(cuts, np.maximum(cost / share * longest / (mean + 1e-9), 2), 1), splits
    )
    return np.where(kernels.streams, streamed, dealt), np.minimum(peers, 132)


def _effort(problem: Problem) -> float:
    """The epilogue's work for an element, beyond a plain TMA store's."""
    formula = problem.formula
    activation = {None: 0, "relu": 0.1}.get(getattr(formula.activation, "__name__", formula.activation), 3)
    return activation / (1 + formula.gated) + 0.2 * len(formula.terms) + 2 * (not problem.d.tma)


def _bytes(problem: Problem, count: Array, extents: dict[str, Array]) -> float:
    m, n, k = (extents[axis] for axis in "mnk")
    return float((count * ((m + n) * k * problem.a.size + m * n * problem.d.size)).sum())
