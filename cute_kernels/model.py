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
from .device import activations
from .device.block_scales import BLOCK
from .device.gather import gatherers
from .device.spec import GRANULE, OUTPUT_AXES, ROW_BYTES, Axis, Spec
from .problem import Problem
from .schedulers import TILE_CHARGE, Dynamic, SplitK, StreamK
from .schedulers.stream_k import LARGEST_TEAM, LEAST_SHARE

Array = np.ndarray

_L2_BYTES = 25e6  # what each of its halves holds


@dataclass(frozen=True)
class Rates:
    """Fitted to an H100 so as to rank kernels well. Blackwell uses them too, for want of a measurement."""

    # Once for a launch
    launch: float = 0.519
    scan: float = 0.733  # to read and sum the sizes of groups
    ticket: float = 0.735  # to draw the first
    planning: float = 0.918  # for Stream-K to find its share
    cluster: float = 1.05
    # One K step on one SM. A row is 128 bytes of an operand.
    mma: float = 1.36e-05  # an accumulator, if power holds nothing back
    smem: float = 0.000241  # a row that moves through shared memory
    step: float = 0.0449  # to hand a stage over
    lone: float = 1.17  # factor for one warpgroup instead of two
    tall: float = 1.11  # factor for two bands of rows in each of two warpgroups
    promotion: float = 1.21  # factor for FP8
    scaling: float = 1.05  # factor for block scales, for each band of rows
    scale_run: float = 0.06  # the part that each scale of B beyond three adds
    load: float = 0.000222  # a row that arrives
    zero_fill: float = 0.00343  # a row past a tensor's end
    box: float = 0.02  # to issue one TMA load
    gather: float = 0.0065  # a row by cp.async, from one warp
    latency: float = 0.555  # of a load, which the stages must cover
    shallow: float = 0.187  # the part that a pipeline of three stages loses
    # One tile
    store: float = 3.88e-05  # an output element
    narrow: float = 1.56  # the part that subtiles of 16 columns add to it
    threaded: float = 3.54  # the part that ordinary stores add
    tile: float = 0.0349  # between two tiles
    member: float = 0.0771  # to make descriptors for a member of a list
    exposed: float = 0.0218  # the part of an exposed epilogue that no other limit hides
    # Balance
    skew: float = 1.15  # the deepest group, over the mean times the root of the number of groups
    tail: float = 0.546  # how far apart workers end, in longest tiles
    drift: float = 0.0218  # the part that fixed shares of uneven tiles lose
    wander: float = 0.008  # and of equal tiles, over many waves, as workers fall out of step
    streaming: float = 0.0937  # the part that the fixup's code costs whole tiles
    # The whole card, as time on one SM
    power_mma: float = 4.29e-06  # an accumulator's step
    power_l2: float = 0.000189  # a row from L2
    power_dram: float = 0.673  # the part of memory's time
    l2: float = 0.00155  # a row from L2
    unshared: float = 0.135  # the part of a multicast's saving that does not show
    coalesced: float = 0.171  # the part saved on rows that all SMs load at once
    misaligned: float = 1.84  # factor for rows that straddle L2's lines
    dram: float = 3.05e-07  # a byte
    sparse: float = 0.0262  # the part that memory loses to SMs that load nothing
    grain: float = 0.0184  # of a tile: what memory loses while the last ones end
    oversize: float = 0.013  # the part lost for each doubling of a ragged tile beyond its rows
    staggered: float = 0.677  # the part of their loads that teams at different K miss in L2
    crowded: float = 0.4  # the part of a GPC's limit that shows, where CTAs may bunch in a few
    solo: float = 0.5  # of a tile's time on its own: the least that memory's last wave takes
    # Joining a cluster's layers
    exchange: float = 0.3
    exchange_element: float = 0.00012
    # Joining a split tile
    fixup: float = 1.11
    fixup_element: float = 0.000143
    fixup_peer: float = 0.192
    fixup_read: float = 3.71e-06  # an element of each peer
    sharpness: float = 2.9  # of the maximum that joins the limits


H100 = Rates()


class Kernels:
    """What the model needs to know of some kernels, as columns."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        def column(value: object) -> Array:
            return np.array(value, dtype=float)[:, None]

        self.specs = specs
        slabs = {axis: [chips.kernel_for(spec).slab(axis) for spec in specs] for axis in OUTPUT_AXES}
        self.tile = {axis: column([s.spec.extent(s.axis) for s in slabs[axis]]) for axis in OUTPUT_AXES}
        self.partners = {axis: column([s.spec.partners(s.axis) for s in slabs[axis]]) for axis in OUTPUT_AXES}
        self.flexible = {
            axis: column([s.spec.cut(s.axis).granule for s in slabs[axis]]) > 0 for axis in OUTPUT_AXES
        }
        self.box = {
            axis: column([s.box[1] if s.k_major else s.line for s in slabs[axis]]) for axis in OUTPUT_AXES
        }
        self.line = {axis: column([s.line * s.size / ROW_BYTES for s in slabs[axis]]) for axis in OUTPUT_AXES}
        self.boxes = column([len(a.parts(0) + b.parts(0)) for a, b in zip(*slabs.values(), strict=True)])
        self.gatherers = column([gatherers(spec) for spec in specs])
        self.trims = {axis: column([s.trims for s in slabs[axis]]) > 0 for axis in OUTPUT_AXES}
        self.layers = column([spec.layers for spec in specs])
        self.ctas = column([spec.ctas for spec in specs])
        self.swap_ab = column([spec.swap_ab for spec in specs]) > 0
        self.hidden = column([spec.pingpong or spec.arch != "sm_90a" for spec in specs]) > 0
        self.narrow = column([spec.mma_tile[1] % 32 for spec in specs]) > 0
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


class _Workload(NamedTuple):
    tiles: Array  # of clusters
    depth: Array
    area: Array  # accumulators of a CTA
    fetched: Array  # rows that a CTA asks L2 for in a step
    store: Array  # an epilogue's time
    time: Array  # a whole tile's
    bytes: float  # the least that memory must move

    def total(self, each: Array | float) -> Array:
        return (self.tiles * each).sum(axis=-1, keepdims=True)


class _Balance(NamedTuple):
    waves: Array
    busiest: Array  # the time of the worker that ends last
    peers: Array  # of the tile with the most fragments
    idle: Array  # the part of the SMs' time without a tile
    reread: Array  # bytes that teams at different K load apart


class _Axis(NamedTuple):
    tiles: Array  # of clusters
    computed: Array  # rows in a CTA's MMA
    loaded: Array  # rows that reach a CTA
    zeros: Array  # rows past the end, in the last tile


def resident(ctas: Array | int, sm_count: int) -> Array:
    """The clusters that run at once. Each lies in one GPC, so those of more than two leave SMs over."""
    return np.where(np.greater(ctas, 2), sm_count - sm_count // 9, sm_count) // ctas


def estimate(
    problem: Problem, config: Config, kernels: Kernels, sm_count: int, rates: Rates = H100
) -> Estimate:
    load = _workload(problem, config, kernels, rates)
    balance = _balance(problem, kernels, load, resident(kernels.ctas, sm_count), rates)
    share = kernels.ctas / sm_count
    busiest = balance.busiest + kernels.hidden * load.store.max(
        axis=-1, keepdims=True
    )  # nothing hides the last

    memory = rates.dram * (load.bytes + rates.staggered * balance.reread) * (1 + rates.sparse * balance.idle)
    memory = memory + rates.grain * load.time.max(axis=-1, keepdims=True) / balance.peers
    fetched = load.total(load.depth * load.fetched) * share
    power = rates.power_mma * load.total(load.depth * load.area) * share + rates.power_l2 * fetched
    limits = (
        np.stack(np.broadcast_arrays(busiest, power + rates.power_dram * memory, rates.l2 * fetched, memory))
        + 1e-9
    )
    peak = limits.max(axis=0)
    time = peak * ((limits / peak) ** rates.sharpness).sum(axis=0) ** (1 / rates.sharpness)

    time = time * 1 + time * rates.oversize * np.log2(
        kernels.tile["m"] * kernels.tile["n"] / load.area.max(axis=-1, keepdims=True)
    )

    peers, elements = balance.peers, kernels.tile["m"] * kernels.tile["n"]
    fixup = rates.fixup + rates.fixup_element * elements * (1 - 1 / peers)
    fixup = (peers > 1) * (fixup + (rates.fixup_peer + rates.fixup_read * elements) * peers)
    time = time + fixup + rates.exposed * ~kernels.hidden * load.total(load.store + rates.tile) * share
    time = (
        time
        + rates.launch
        + rates.scan * (problem.geometry.smem_bytes > 0)
        + rates.cluster * (kernels.ctas > 1)
    )
    time = time + rates.ticket * kernels.dynamic + rates.planning * kernels.streams
    return Estimate(*(x[..., 0] for x in (time, balance.waves, *limits, fixup)))


def _workload(problem: Problem, config: Config, kernels: Kernels, rates: Rates) -> _Workload:
    count, extents = _groups(problem, config)
    m, n = (_axis(kernels, axis, extents[axis], problem) for axis in OUTPUT_AXES)
    steps = extents["k"] / problem.step
    depth = steps + 0.5 if _uneven(problem) == "k" else np.ceil(steps)
    depth = depth / kernels.layers
    area = m.computed * n.computed
    effort = 1 + _effort(problem, rates) + rates.narrow * kernels.narrow
    store = rates.store * area * problem.d.size / 2 * effort / kernels.layers
    store = store + (kernels.layers > 1) * (
        rates.exchange + rates.exchange_element * area * (1 - 1 / kernels.layers)
    )
    loop = depth * _step_time(problem, kernels, m, n, rates) + rates.member * bool(problem.members)
    time = np.where(kernels.hidden, np.maximum(loop, store), loop + store + rates.tile)
    fetched = _fetched_rows(problem, kernels, m, n, rates)
    traffic = (extents["m"] + extents["n"]) * extents["k"] * problem.a.size + extents["m"] * extents[
        "n"
    ] * problem.d.size
    return _Workload(
        count * m.tiles * n.tiles, depth, area, fetched, store, time, float((count * traffic).sum())
    )


def _uneven(problem: Problem) -> str | None:
    """The axis whose groups have sizes that only the device knows."""
    return problem.shape.ragged if problem.shape.groups > 1 and not problem.members else None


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


def _axis(kernels: Kernels, axis: Axis, extent: Array, problem: Problem) -> _Axis:
    uneven = axis == _uneven(problem)
    tile, partners, box = kernels.tile[axis], kernels.partners[axis], kernels.box[axis]
    extent = np.maximum(extent, 1e-3)
    # Sizes that only the device knows are taken to be exponentially distributed.
    tiles = -1 / np.expm1(-tile * partners / extent) if uneven else np.ceil(extent / (tile * partners))
    live = extent / (tiles * partners)
    computed = np.where(kernels.flexible[axis], np.clip(live + GRANULE / 2 / tiles, GRANULE, tile), tile)
    if axis == problem.geometry.ragged:
        return _Axis(tiles, computed, np.clip(live + box / 2, box, tile), np.zeros_like(live))
    trimmed = kernels.trims[axis] & (extent < tile)
    loaded = np.where(tiles > 1, tile, np.minimum(np.ceil(extent / box) * box, tile))
    return _Axis(tiles, computed, np.where(trimmed, extent, loaded), np.where(trimmed, 0, -extent % box))


def _fetched_rows(problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, rates: Rates) -> Array:
    """Partners share their rows."""
    rows = np.zeros(1)
    for axis, other, own, matrix in zip(
        OUTPUT_AXES, OUTPUT_AXES[::-1], (m, n), (problem.a, problem.b), strict=True
    ):
        pitch = getattr(problem.shape, matrix.minor) * matrix.size
        straddles = rates.misaligned if pitch % ROW_BYTES and pitch > ROW_BYTES else 1
        sharers = 1 if axis == "m" and problem.gathers else kernels.partners[other]
        part = 1 / sharers + rates.unshared * (1 - 1 / sharers)
        part = part * (1 - rates.coalesced * (problem.shape.groups == 1) / np.sqrt(own.tiles))
        rows = rows + own.loaded * part * straddles / np.sqrt(kernels.line[axis])
    return rows


def _step_time(problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, rates: Rates) -> Array:
    rows = np.where(kernels.swap_ab, n.computed, m.computed)
    columns = np.where(kernels.swap_ab, m.computed, n.computed)
    moved = rows + rows / 64 * columns + m.loaded + n.loaded  # each 64 rows read all the columns again
    multiply = np.maximum(rates.mma * rows * columns, rates.smem * moved)
    multiply = multiply * np.where(rows == 64, rates.lone, np.where(rows == 256, rates.tall, 1))
    if problem.summation != "direct":
        multiply = multiply * rates.promotion * np.where(kernels.hidden, 1.5, 1)
    if problem.summation == "block-scaled":
        runs = columns / np.gcd(columns.astype(int), BLOCK)  # of columns, each with a scale of its own
        multiply = multiply * (1 + rates.scale_run * np.clip(runs - 3, 0, 4))
        multiply = multiply * rates.scaling ** np.ceil(rows / 128) * np.where(kernels.swap_ab, 2, 1)
    zeros = m.zeros / m.tiles**0.25 + n.zeros / n.tiles**0.25  # only the last tile has them
    load = rates.load * (m.loaded + n.loaded) + rates.zero_fill * zeros
    issue = np.maximum(
        rates.box * kernels.boxes, rates.gather * m.loaded / kernels.gatherers * problem.gathers
    )
    latency = rates.latency / (kernels.stages - 1)
    slowest = np.maximum(np.maximum(multiply + rates.step, load), np.maximum(issue, latency))
    return slowest * (1 + rates.shallow / np.maximum(kernels.stages - 2, 0.5) ** 2)


def _balance(problem: Problem, kernels: Kernels, load: _Workload, workers: Array, rates: Rates) -> _Balance:
    tiles = np.maximum(load.total(1.0), 1e-9)
    waves, mean, depth = tiles / workers, load.total(load.time) / tiles + 1e-9, load.total(load.depth) / tiles
    longest, groups = load.time.max(axis=-1, keepdims=True), problem.shape.groups
    if _uneven(problem) == "k":
        longest = mean * np.minimum(rates.skew * math.sqrt(groups), groups)
    varied = bool(_uneven(problem) or problem.members)
    drift = 1 + (rates.drift if varied else rates.wander * (waves > 6)) * ~kernels.dynamic

    splits = np.minimum(kernels.splits, np.maximum(depth, 1))
    dealt = np.ceil(waves * splits - 1e-6) * mean / splits * drift
    if varied:
        tail = 1 if _uneven(problem) == "k" else rates.tail  # the deepest group may well come last
        ending = waves * mean * drift + tail * longest / splits
        dealt = np.maximum(np.where(waves * splits > 1, ending, 0), longest / splits)

    # What follows is Stream-K's own reckoning.
    lopsided = (longest > 1.01 * mean) & (4 * longest > waves * mean)
    whole = np.where(lopsided, 0, np.floor(waves + 1e-6))
    rest, cost = np.maximum(tiles - whole * workers, 0), depth + TILE_CHARGE
    team = _team_size(problem, rest, tiles / max(groups, 1), workers)
    teams = workers // team
    share = np.maximum(rest / team * cost / teams, LEAST_SHARE)
    cuts = (rest > 0) & ((share + LEAST_SHARE <= cost) | lopsided)
    streamed = (whole + np.where(cuts, share / cost, rest > 0)) * mean * (1 + rates.streaming)
    streamed = streamed * np.where(whole > 0, drift, 1)
    peers = np.where(cuts, np.clip(cost / share * longest / mean, 2, teams + 1), 1)

    staggered = kernels.streams & cuts & (varied | (teams % np.maximum(rest / team, 1) != 0))
    rows = 2 * np.sqrt(team * kernels.ctas * kernels.tile["m"] * kernels.tile["n"])  # of a team, in a step
    reread = staggered * np.maximum(rest / team * depth * rows * ROW_BYTES - load.bytes * rest / tiles, 0)
    peers = np.where(kernels.streams, peers, splits)
    idle = np.where(peers > 1, 0, 1 - np.minimum(waves, 1))
    return _Balance(
        waves, np.where(kernels.streams, streamed, dealt), peers, idle, reread * (load.bytes > _L2_BYTES)
    )


def _team_size(problem: Problem, rest: Array, per_group: Array, workers: Array) -> Array:
    if problem.members:
        return np.ones_like(rest)
    sizes = np.arange(1, LARGEST_TEAM + 1)
    fits = (np.rint(rest) % sizes == 0) & (10 * (workers // sizes * sizes) >= 9 * workers)
    if problem.shape.ragged == "k":
        fits &= np.rint(per_group) % sizes == 0
    elif _uneven(problem):
        fits = sizes == 1  # the number of tiles is only a guess
    return np.broadcast_to((fits * sizes).max(axis=-1, keepdims=True), rest.shape)


def _effort(problem: Problem, rates: Rates) -> float:
    """The epilogue's work for an element, beyond a plain TMA store's."""
    formula = problem.formula
    activation = 0 if formula.activation in (None, activations.relu) else 1.5
    return activation / (1 + formula.gated) + 0.2 * len(formula.terms) + rates.threaded * (not problem.d.tma)
