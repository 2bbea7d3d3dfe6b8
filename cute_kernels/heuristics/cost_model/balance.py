"""How a scheduler spreads a workload over the SMs."""

import math
from typing import NamedTuple

import numpy as np

from ...device.spec import ROW_BYTES
from ...schedulers import TILE_CHARGE
from ...schedulers.stream_k import LEAST_SHARE
from ..problem import Problem
from .kernels import Array, Kernels
from .rates import Rates
from .sharing import resident, team_size
from .workload import Workload

_L2_BYTES = 25e6  # what each of its halves holds
_QUANTILES = np.array([-1.3, -0.5, 0, 0.5, 1.3])  # of a normal distribution, each as likely


class Balance(NamedTuple):
    """A launch as a body, in which all workers are busy, and a tail. A column is one way that it may go."""

    waves: Array
    body: Array  # the busiest worker's time
    tail: Array
    tail_work: Array  # the part of all work
    busy: Array  # the part of the workers that have any
    peers: Array  # of the tile with the most splits
    staggered: Array  # whether workers go on from one split tile to another
    reread: Array  # bytes that teams at different K load apart


class _Tiles(NamedTuple):
    number: Array
    workers: Array
    mean: Array  # time
    longest: Array
    depth: Array

    @property
    def waves(self) -> Array:
        return self.number / self.workers


def balance(problem: Problem, kernels: Kernels, load: Workload, sm_count: int, rates: Rates) -> Balance:
    count, groups = np.maximum(load.total(1.0), 1e-9), problem.shape.groups
    mean, longest = load.total(load.time) / count + 1e-9, load.time.max(axis=-1, keepdims=True)
    if problem.uneven == "k":
        longest = mean * np.minimum(rates.skew * math.sqrt(groups), groups)
    tiles = _Tiles(count, resident(kernels.ctas, sm_count), mean, longest, load.total(load.depth) / count)
    drift = 1 + (rates.drift if _varied(problem) else rates.wander * (tiles.waves > 6)) * ~kernels.dynamic
    streamed = _streamed(problem, kernels, load, tiles, drift, rates)
    dealt = _dealt(problem, kernels, load, tiles, drift, rates)
    return Balance(*(np.where(kernels.streams, x, y) for x, y in zip(streamed, dealt, strict=True)))


def _dealt(
    problem: Problem, kernels: Kernels, load: Workload, tiles: _Tiles, drift: Array, rates: Rates
) -> Balance:
    """Whole tiles, or equal parts of them."""
    splits = np.minimum(kernels.splits, np.maximum(tiles.depth, 1))
    waves, mean, longest, none = (
        tiles.waves * splits,
        tiles.mean / splits,
        tiles.longest / splits,
        np.zeros(1),
    )
    busy = np.minimum(waves, 1)
    if problem.group_shapes or problem.uneven == "k":
        late = rates.tail if problem.group_shapes else np.minimum(waves / rates.early, 1)
        ending = np.where(waves > 1, waves * mean * drift + late * longest, 0)
        return Balance(tiles.waves, np.maximum(ending, longest), none, none, busy, splits, none, none)
    likely = waves
    if problem.uneven:
        doubt = np.hypot(load.doubt / tiles.workers, rates.scatter * np.sqrt(np.maximum(waves - 1, 0)))
        likely = np.maximum(waves + doubt * _QUANTILES, 1e-9)
    whole = np.maximum(np.ceil(likely - 1e-6) - 1, 0)
    return Balance(tiles.waves, whole * mean * drift, mean, 1 - whole / likely, busy, splits, none, none)


def _streamed(
    problem: Problem, kernels: Kernels, load: Workload, tiles: _Tiles, drift: Array, rates: Rates
) -> Balance:
    """Stream-K's own reckoning."""
    count, workers, mean, longest, depth = tiles
    lopsided = (longest > 1.01 * mean) & (4 * longest > tiles.waves * mean)
    whole = np.where(lopsided, 0, np.floor(tiles.waves + 1e-6))
    rest, cost = np.maximum(count - whole * workers, 0), depth + TILE_CHARGE
    team = team_size(problem, rest, count / max(problem.shape.groups, 1), workers)
    teams = workers // team
    share = np.maximum(rest / team * cost / teams, LEAST_SHARE)
    cuts = (rest > 0) & ((share + LEAST_SHARE <= cost) | lopsided)
    peers = np.where(cuts, np.clip(cost / share * longest / mean, 2, teams + 1), 1)

    staggered = cuts & (_varied(problem) | (teams % np.maximum(rest / team, 1) != 0))
    rows = 2 * np.sqrt(team * kernels.ctas * kernels.tile["m"] * kernels.tile["n"])  # of a team, in a step
    reread = np.maximum(rest / team * depth * rows * ROW_BYTES - load.bytes * rest / count, 0)
    each = mean * (1 + rates.streaming) * np.where(whole > 0, drift, 1)
    tail, busy = np.where(cuts, share / cost, rest > 0) * each, np.where(cuts, 1, np.minimum(tiles.waves, 1))
    reread = reread * staggered * (load.bytes > _L2_BYTES)
    return Balance(tiles.waves, whole * each, tail, rest / count, busy, peers, staggered, reread)


def _varied(problem: Problem) -> bool:
    """Whether groups may differ in shape."""
    return bool(problem.uneven or problem.group_shapes)
