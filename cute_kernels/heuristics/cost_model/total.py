"""A launch's time: its busiest SM's, against the limits of the whole card."""

from typing import NamedTuple

import numpy as np

from ..problem import Problem
from .arrays import Array, over_kinds, soft_maximum
from .balance import Balance, balance
from .groups import Groups
from .kernels import Kernels
from .rates import Rates
from .sharing import resident
from .workload import Workload, workload


class _Limits(NamedTuple):
    """The time that each of the card's resources alone would take."""

    l2: Array
    memory: Array


class Estimate(NamedTuple):
    time: Array  # by M and kernel
    remapped: Array  # likewise: whether the workers are to be numbered by where they run
    load: Workload
    spread: Balance
    limits: _Limits
    fixup: Array

    def explain(self, workers: int) -> str:
        """For an estimate of one kernel at one M."""
        busiest, fixup = (self.spread.body + self.spread.tail).mean(), self.fixup.item()
        names = "its busiest SM", "L2 traffic", "memory"
        limit = names[np.argmax([busiest, *(x.item() for x in self.limits)])]
        joining = f", and {fixup:.1f} us to join split tiles" if fixup else ""
        waves = self.load.tiles.sum() / workers
        return f"about {self.time.item():.0f} us by the model: {waves:.2f} waves, limited by {limit}{joining}"


def estimate(problem: Problem, groups: Groups, kernels: Kernels, sm_count: int, rates: Rates) -> Estimate:
    load = workload(problem, groups, kernels, sm_count, rates)
    spread = balance(problem, kernels, load, sm_count, rates)
    limits = _limits(kernels, load, spread, sm_count, rates)
    traffic = soft_maximum(rates.traffic_sharpness, limits.l2, limits.memory)
    sharpness = rates.widened_sharpness if problem.widens else rates.sharpness

    def phase(busiest: Array, work: Array) -> Array:
        """The time for a part of the work, of which the busiest SM's share takes `busiest`."""
        return soft_maximum(sharpness, busiest, work * traffic)

    # One at a time, which keeps the temporaries in the CPU's cache.
    ways = [
        phase(body, 1 - tail_work) + phase(tail, tail_work)
        for body, tail, tail_work in zip(*np.broadcast_arrays(*spread[:3]), strict=True)
    ]
    oversize = np.log2(kernels.tile["m"] * kernels.tile["n"] / _largest(load.area))
    oversize = oversize * ~kernels.shrinks
    stores = load.total(load.store + rates.tile) * (kernels.ctas / sm_count)
    cuts_k = problem.shape.ragged == "k"
    awkward = rates.transposing * kernels.transposed if cuts_k else rates.upright * ~kernels.transposed
    shown = (rates.exposed * ~kernels.hidden + awkward) * stores
    last = rates.last_store * kernels.hidden * _largest(load.store)  # which nothing hides
    fixup = _fixup(kernels, spread, rates) + rates.widened_split * problem.widens * (spread.peers > 1)
    time = sum(ways[1:], ways[0]) * ((1 + rates.oversize * oversize) / len(ways)) + shown + last + fixup
    time = (time + rates.lag * spread.lag) * (1 - rates.relief * (1 - spread.busy))
    if problem.gathers:
        forms = rates.gathered_streaming * kernels.streams + rates.gathered_turns * kernels.pingpong
        time = time * (1 + forms + rates.gathered_oversize * oversize)
    if problem.widens:
        time = time * (1 + rates.widened_oversize * oversize)
    time = time + _start(problem, kernels, rates)
    return Estimate(time[0], load.shared.remapped[0], load, spread, limits, fixup)


def _largest(values: Array) -> Array:
    return over_kinds(np.maximum, values) if values.ndim == 3 else values


def _limits(kernels: Kernels, load: Workload, spread: Balance, sm_count: int, rates: Rates) -> _Limits:
    sms = spread.busy * (resident(kernels.ctas, sm_count) * kernels.ctas / sm_count)
    bunched = (spread.busy > rates.sparse) & ~load.shared.remapped
    crowding = bunched * (rates.spread / sms.clip(rates.fewest_busy, 1) - 1).clip(0, np.inf)
    memory = rates.dram * (load.bytes + rates.reread * spread.reread) * (1 + rates.crowded * crowding)
    memory = memory + rates.grain * _largest(load.time) / spread.peers
    steps = load.tiles * (load.depth * kernels.ctas / sm_count)  # of an average SM
    return _Limits(rates.l2 * over_kinds(np.add, steps * load.fetched), memory)


def _fixup(kernels: Kernels, spread: Balance, rates: Rates) -> Array:
    peers, elements = spread.peers, kernels.tile["m"] * kernels.tile["n"]
    subtiles_each, midway = np.ceil(kernels.subtiles / peers), 1 + rates.midway * spread.staggered
    saving = rates.fixup_element * elements * (midway - 1 / peers)
    reading = rates.fixup_read * elements / kernels.subtiles * (peers - 1)
    rounds = rates.fixup_round * np.ceil(peers / kernels.ranks_at_once)
    joining = rates.fixup * midway + saving + subtiles_each * (reading + rounds)
    return (peers > 1) * joining * (1 + rates.narrow_fixup * kernels.narrow)


def _start(problem: Problem, kernels: Kernels, rates: Rates) -> Array:
    scan = (rates.scan + rates.unprefetched * ~kernels.prefetches) * (not problem.space.even)
    launch = rates.launch + scan + rates.cluster * (kernels.ctas > 1) + rates.shrinking * kernels.shrinks
    searches = rates.planning * kernels.streams + rates.probing * kernels.heavy_first
    return launch + rates.ticket * kernels.dynamic + searches
