"""How a scheduler spreads a workload over the SMs."""

import math
from typing import NamedTuple

import numpy as np

from ...device.spec import OUTPUT_AXES
from ...schedulers import TILE_CHARGE
from ...schedulers.stream_k import LEAST_SHARE, LOPSIDED
from ..problem import Problem
from .arrays import Array, divides, floats, over_kinds
from .kernels import Kernels
from .rates import Rates
from .sharing import resident, team_size
from .workload import Workload

_QUANTILES = floats([-1.3, -0.5, 0, 0.5, 1.3])[:, None, None]  # of a normal distribution, each as likely
_NONE = floats(0)


class Balance(NamedTuple):
    """A launch as a body, in which all workers are busy, and a tail. The first axis is how it may go."""

    body: Array  # the busiest worker's time
    tail: Array
    tail_work: Array  # the part of all work
    busy: Array  # the part of the workers that have any
    peers: Array  # of the tile with the most splits
    staggered: Array  # whether workers go on from one split tile to another
    reread: Array  # bytes that teams at different K load apart
    lag: Array  # of the last worker behind the mean, where tiles differ in depth


class _Tiles(NamedTuple):
    number: Array
    workers: Array
    waves: Array
    mean: Array  # time
    longest: Array
    depth: Array
    drift: Array  # factor for fixed shares of them


def balance(problem: Problem, kernels: Kernels, load: Workload, sm_count: int, rates: Rates) -> Balance:
    count, groups = over_kinds(np.add, load.tiles) + 1e-12, problem.shape.groups
    mean, longest, depth = load.time, over_kinds(np.maximum, load.time), load.depth
    if len(load.tiles) > 1:
        mean, depth = load.total(mean) / count, load.total(depth) / count
    if problem.uneven == "k":
        longest = mean * np.minimum(rates.skew * math.sqrt(groups), groups)
    workers = resident(kernels.ctas, sm_count)
    waves = count / workers
    drift = rates.drift if _varied(problem) else rates.wander * (waves > rates.many_waves)
    drift = rates.deep_drift if problem.uneven == "k" else drift
    tiles = _Tiles(count, workers, waves, mean, longest, depth, 1 + drift * ~kernels.dynamic)
    streamed = _streamed(problem, kernels, load, tiles, sm_count, rates)
    dealt = _dealt(problem, kernels, load, tiles, rates)
    return Balance(*(np.where(kernels.streams, x, y) for x, y in zip(streamed, dealt, strict=True)))


def _dealt(problem: Problem, kernels: Kernels, load: Workload, tiles: _Tiles, rates: Rates) -> Balance:
    """Whole tiles, or equal parts of them."""
    splits = np.minimum(kernels.splits, np.maximum(tiles.depth, 1))
    waves, mean = tiles.waves * splits, tiles.mean / splits
    busy = waves.clip(0, 1)
    if problem.group_shapes or problem.uneven == "k":
        longest = tiles.longest / splits
        late = rates.tail if problem.group_shapes else (waves / rates.early).clip(0, 1)
        late = late * np.where(kernels.heavy_first, rates.still_late, 1)
        ending = (waves > 1) * (waves * mean * tiles.drift + late * longest)
        ending = np.maximum(ending, np.maximum(longest, rates.last_wave * np.ceil(waves) * mean))
        lag = ending - np.maximum(waves, 1) * mean
        return Balance(ending, _NONE, _NONE, busy, splits, _NONE, _NONE, lag)
    if problem.uneven:
        variance = (load.doubt / tiles.workers) ** 2 + rates.scatter**2 * (waves - busy)
        waves = waves + np.sqrt(variance) * _QUANTILES
    waves = waves.clip(1e-5, np.inf)
    whole = np.ceil(waves - 1e-6) - 1
    return Balance(whole * (mean * tiles.drift), mean, 1 - whole / waves, busy, splits, _NONE, _NONE, _NONE)


def _streamed(
    problem: Problem, kernels: Kernels, load: Workload, tiles: _Tiles, sm_count: int, rates: Rates
) -> Balance:
    """Stream-K's own reckoning."""
    count, workers, waves, mean, longest, depth, drift = tiles
    skew = longest / mean
    lopsided = (skew > rates.unequal) & (LOPSIDED * skew > waves)
    whole = np.floor(waves + 1e-6) * ~lopsided
    rest, cost = (count - whole * workers).clip(0, np.inf), depth + TILE_CHARGE
    team = team_size(problem, kernels, rest, count, sm_count)
    teams, turns, remains = np.floor(workers / team), rest / team, rest > 0
    share = (turns * cost / teams).clip(LEAST_SHARE, np.inf)
    slack = 2 * load.doubt * cost / workers  # where the device may find fewer tiles, count on cuts
    cuts = remains & ((np.maximum(share - slack, LEAST_SHARE) + LEAST_SHARE <= cost) | lopsided)
    spanned = cost / share * skew * (1 - 1e-6)  # rounding must not lift a whole number of shares
    peers = 1 + cuts * np.minimum((spanned - 1).clip(1, np.inf), teams)

    staggered = cuts if _varied(problem) else cuts & ~divides(turns.clip(1, np.inf), teams)
    rows = _team_rows(kernels, load, team)
    tail_work = rest / count
    apart = np.maximum(rest, np.minimum(load.doubt, workers / 2))  # the device seldom finds just whole waves
    reread = (apart * (rows * depth * problem.row_bytes[1] / team - load.bytes / count)).clip(0, np.inf)
    reread = reread * staggered * np.where(load.bytes > rates.l2_bytes, 1, rates.near_reread)
    each = mean * (1 + rates.streaming) * np.where(whole > 0, drift, 1)
    tail, busy = np.where(cuts, share / cost, remains) * each, np.maximum(waves.clip(0, 1), cuts)
    lag = rates.streamed_tile * waves * (problem.uneven == "k")
    return Balance(whole * each, tail, tail_work, busy, peers, staggered, reread, lag)


def _team_rows(kernels: Kernels, load: Workload, team: Array) -> Array:
    """Of both operands, that a team loads. Its tiles lie across a band first."""
    m, n = (kernels.tile[axis] * kernels.partners[axis] for axis in OUTPUT_AXES)
    across = np.minimum(team, over_kinds(np.maximum, load.shared.thickness))
    m_fastest = over_kinds(np.logical_or, load.shared.m_fastest)
    return np.where(m_fastest, m, n) * across + np.where(m_fastest, n, m) * (team / across)


def _varied(problem: Problem) -> bool:
    """Whether groups may differ in shape."""
    return bool(problem.uneven or problem.group_shapes)
