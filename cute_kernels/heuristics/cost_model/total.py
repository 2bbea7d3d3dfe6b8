"""A launch's time: its busiest SM's, against the limits of the whole card."""

from typing import NamedTuple

import numpy as np

from ..config import Config
from ..problem import Problem
from .balance import Balance, balance
from .kernels import Array, Kernels
from .rates import H100, Rates
from .sharing import resident
from .workload import Workload, workload


class Estimate(NamedTuple):
    """Each has an entry for each kernel."""

    time: Array
    waves: Array
    busiest: Array  # the SM that ends last
    power: Array
    l2: Array
    memory: Array
    fixup: Array
    remapped: Array  # whether the workers are to be numbered by where they run

    def explain(self, index: int) -> str:
        time, waves, busiest, power, l2, memory, fixup, _ = (float(x[index]) for x in self)
        limits = {"its busiest SM": busiest, "power": power, "L2 traffic": l2, "memory": memory}
        limit = max(limits, key=limits.__getitem__)
        joining = f", and {fixup:.1f} us to join split tiles" if fixup else ""
        return f"about {time:.0f} us on an H100: {waves:.2f} waves, limited by {limit}{joining}"


class _Limits(NamedTuple):
    """The time that each of the card's resources alone would take."""

    power: Array
    l2: Array
    memory: Array

    def against(self, busiest: Array, work: Array, rates: Rates) -> Array:
        """The time for a part of the work, of which the busiest SM's share takes `busiest`."""
        traffic = work * _soft_maximum(rates.traffic_sharpness, self.l2, self.memory)
        flow = _soft_maximum(rates.sharpness, busiest, traffic)
        return _soft_maximum(rates.power_sharpness, flow, work * self.power)


def estimate(
    problem: Problem, config: Config, kernels: Kernels, sm_count: int, rates: Rates = H100
) -> Estimate:
    load = workload(problem, config, kernels, sm_count, rates)
    spread = balance(problem, kernels, load, sm_count, rates)
    limits = _limits(kernels, load, spread, sm_count, rates)
    body = limits.against(spread.body, 1 - spread.tail_work, rates)
    tail = limits.against(spread.tail, spread.tail_work, rates)
    time, busiest = (x.mean(axis=-1, keepdims=True) for x in (body + tail, spread.body + spread.tail))

    oversize = np.log2(kernels.tile["m"] * kernels.tile["n"] / load.area.max(axis=-1, keepdims=True))
    stores = load.total(load.store + rates.tile) * kernels.ctas / sm_count
    last = load.store.max(axis=-1, keepdims=True)  # which nothing hides
    shown = (
        np.where(kernels.hidden, last, rates.exposed * stores) + rates.upright * ~kernels.transposed * stores
    )
    fixup = _fixup(kernels, spread, rates)
    time = time * (1 + rates.oversize * oversize) + shown + fixup + _start(problem, kernels, load, rates)
    return Estimate(*(x[..., 0] for x in (time, spread.waves, busiest, *limits, fixup, load.remapped)))


def _limits(kernels: Kernels, load: Workload, spread: Balance, sm_count: int, rates: Rates) -> _Limits:
    sms = spread.busy * resident(kernels.ctas, sm_count) * kernels.ctas / sm_count
    # Up to half of the places, two launches' clusters take turns in them, and so stay spread over the GPCs.
    crowding = (spread.busy > 0.5) * ~load.remapped * np.maximum(rates.spread / np.maximum(sms, 0.4) - 1, 0)
    memory = rates.dram * (load.bytes + rates.reread * spread.reread) * (1 + rates.crowded * crowding)
    memory = memory + rates.grain * load.time.max(axis=-1, keepdims=True) / spread.peers
    fetched, multiplied = (
        load.total(load.depth * x) * kernels.ctas / sm_count for x in (load.fetched, load.area)
    )
    power = rates.power_mma * multiplied + rates.power_l2 * fetched + rates.power_dram * memory
    return _Limits(power, rates.l2 * fetched, memory)


def _fixup(kernels: Kernels, spread: Balance, rates: Rates) -> Array:
    peers, elements = spread.peers, kernels.tile["m"] * kernels.tile["n"]
    subtiles_each = np.ceil(kernels.subtiles / peers)
    saving = rates.fixup_element * elements * (1 - 1 / peers + rates.midway * spread.staggered)
    reading = rates.fixup_read * elements * subtiles_each / kernels.subtiles * (peers - 1)
    rounds = rates.fixup_round * subtiles_each * np.ceil(peers / kernels.ranks_at_once)
    return (peers > 1) * (rates.fixup * (1 + rates.midway * spread.staggered) + saving + reading + rounds)


def _start(problem: Problem, kernels: Kernels, load: Workload, rates: Rates) -> Array:
    scan = (rates.scan + rates.unprefetched * ~kernels.prefetches) * (not problem.geometry.even)
    launch = rates.launch + scan + rates.cluster * (kernels.ctas > 1) + rates.remap * load.remapped
    return launch + rates.ticket * kernels.dynamic + rates.planning * kernels.streams


def _soft_maximum(sharpness: float, *values: Array) -> Array:
    stack = np.stack(np.broadcast_arrays(*values)).clip(1e-9)
    peak = stack.max(axis=0)
    return peak * ((stack / peak) ** sharpness).sum(axis=0) ** (1 / sharpness)
