"""Which workers share a GPC, and so the loads that they make together."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ...device.parts import Axis
from ...device.scheduling.gpc_remap import GPC_SMS, GPCS, REMAP_SMS
from ...device.spec import OUTPUT_AXES
from ...schedulers.stream_k import BUSY_TENTHS, LARGEST_TEAM
from ..problem import Problem
from .arrays import Array, divides, over_kinds
from .groups import Groups
from .kernels import Kernels
from .rates import Rates

# One SM in so many is left over by clusters of over two CTAs: an H100 holds 30 of four, and 39 of three.
_STRANDED_BY_FOURS, _STRANDED = 11, 9
_MOST_CUT = 1024  # tiles, beyond which Stream-K's teams are not looked up
_GCD = np.gcd.outer(*[np.arange(GPC_SMS + 1)] * 2).astype(np.float32)


class Sharing(NamedTuple):
    remapped: Array  # whether the workers are to be numbered by where they run
    saved: dict[Axis, Array]  # the part of each operand's rows that L2 need not send
    thickness: Array  # of a band, in tiles
    m_fastest: Array  # whether M lies across a band


class _Bands(NamedTuple):
    """A raster, in tiles."""

    fast: Array
    slow: Array
    thickness: Array


def resident(ctas: Any, sm_count: int) -> Any:
    """The clusters that run at once, for an int or an array. Each lies in one GPC."""
    stranded = sm_count // _STRANDED_BY_FOURS * (ctas % 4 == 0) + sm_count // _STRANDED * (ctas % 4 > 0)
    sms = sm_count - stranded * (ctas > 2)
    return sms // ctas if isinstance(ctas, int) else np.floor(sms.astype(np.float32) / ctas)


def gpc_quota(workers: Array | int, ctas: Array | int) -> Array:
    """The workers that the remap gives each GPC, not counting the extra ones in the larger GPCs."""
    return np.minimum(np.ceil(workers / GPCS), np.floor(GPC_SMS / ctas))


def team_size(problem: Problem, kernels: Kernels, rest: Array, count: Array, sm_count: int) -> Array:
    """Of Stream-K's teams, for the `rest` of `count` tiles that lie beyond the whole waves."""
    if problem.group_shapes or problem.uneven in ("m", "n"):  # no two depths are known to be equal
        return np.ones(1, np.float32)
    tiles = np.rint(rest.clip(0, 2**31)).astype(int)
    if problem.shape.ragged == "k":  # a team stays within a group
        tiles = np.gcd(tiles, np.rint(count / max(problem.shape.groups, 1)).astype(int))
    ctas = kernels.ctas.astype(int)
    return _teams(sm_count, int(ctas.max())).take(np.minimum(tiles, _MOST_CUT - 1) + (ctas - 1) * _MOST_CUT)


@functools.lru_cache(maxsize=64)
def _teams(sm_count: int, most_ctas: int) -> Array:
    """By the size of a cluster, and by the number of tiles that a team's size must divide."""
    table = np.ones((most_ctas, _MOST_CUT), np.float32)
    for ctas, row in enumerate(table, start=1):
        workers = resident(ctas, sm_count)
        for size in range(2, LARGEST_TEAM + 1):
            if 10 * (workers // size * size) >= BUSY_TENTHS * workers:
                row[::size] = size
    return table


def sharing(
    problem: Problem, kernels: Kernels, groups: Groups, tiles: dict[Axis, Array], sm_count: int, rates: Rates
) -> Sharing:
    """For groups of so many `tiles` along each axis."""
    m, n = tiles["m"], tiles["n"]
    m_fastest = ((m <= n) & ~kernels.order["n"]) | kernels.order["m"]
    fast, slow = np.where(m_fastest, m, n), np.where(m_fastest, n, m)
    # As in `Tiling.place`, the last band takes in a remainder of up to half a band.
    bands = _Bands(fast, slow, np.where(fast <= kernels.band + kernels.band / 2, fast, kernels.band))
    count = over_kinds(np.add, groups.number * m * n)
    quota = _quota(problem, kernels, groups, np.minimum(m, n), count, sm_count, rates)
    remapped = quota > 0
    loads = _loose_loads(kernels, bands)
    if remapped.any():
        tight = _remapped_loads(problem, kernels, count, quota, bands, rates)
        loads = np.where(remapped, tight[0], loads[0]), np.where(remapped, tight[1], loads[1])

    saved: dict[Axis, Array] = {}
    for axis, other, own in zip(OUTPUT_AXES, OUTPUT_AXES[::-1], (loads, loads[::-1]), strict=True):
        multicast = kernels.partners[other] > 1
        unicast = np.where(kernels.k_slices > 1, rates.remapped_k_slices, rates.remapped)
        by_remap = np.where(multicast, rates.remapped_multicast, unicast)
        by_luck = rates.coalesced * (~multicast & (kernels.ctas <= 2))
        saved[axis] = np.where(remapped, by_remap, by_luck) * (1 - np.where(m_fastest, *own))
    return Sharing(remapped, saved, bands.thickness, m_fastest)


def _quota(
    problem: Problem,
    kernels: Kernels,
    groups: Groups,
    breadth: Array,
    count: Array,
    sm_count: int,
    rates: Rates,
) -> Array:
    """The remap takes tenths of a microsecond. It pays if tiles share, or could crowd into a few GPCs."""
    places = np.floor(sm_count / kernels.ctas)
    workers = np.where(kernels.streams, places, np.minimum(count, places))
    shares = over_kinds(np.logical_or, breadth >= rates.sharing_breadth)
    crowds = (problem.space.even & ~kernels.streams) & ((count < rates.full * places) | (count > places))
    # Only a known number of tiles can be spread evenly over the GPCs.
    pays = (shares | crowds) & (workers > (rates.full if groups.guessed else rates.sparse) * places)
    return gpc_quota(workers, kernels.ctas) * (pays & (kernels.can_remap & (sm_count == REMAP_SMS)))


def _loose_loads(kernels: Kernels, bands: _Bands) -> tuple[Array, Array]:
    """The tiles that a GPC loads for each worker, on the fast axis and the slow one, if luck is with it."""
    run = GPC_SMS / kernels.ctas
    across = np.minimum(bands.thickness, run)
    return 1 / np.minimum(bands.slow, run / across), 1 / across


def _remapped_loads(
    problem: Problem, kernels: Kernels, count: Array, quota: Array, bands: _Bands, rates: Rates
) -> tuple[Array, Array]:
    """The same for the worst GPC, whose workers have a run of tiles, or a run for each team."""
    fast, slow, thickness = bands
    places, per_gpc = np.floor(REMAP_SMS / kernels.ctas), quota.clip(1, GPC_SMS)
    teams = kernels.streams & (count < rates.full * places)
    team = np.where(teams, team_size(problem, kernels, count, count, REMAP_SMS), per_gpc)
    run = np.minimum(np.minimum(per_gpc, team), np.ceil(fast * slow))
    across = np.minimum(thickness, run)
    latest_start = across - _GCD.take((run * len(_GCD) + np.rint(across)).astype(int))
    along = run / across
    along = along + rates.stray * (np.ceil((latest_start + run) / across) - along)
    bends = (fast > thickness) & ~divides(run, np.rint(slow * thickness))
    parted = ~(divides(per_gpc, team) | divides(team, per_gpc))
    extra = np.where(teams, np.floor(places / team) * team, count) > GPCS * per_gpc
    more = rates.extra_workers * extra + rates.parted * parted * np.sqrt(run / GPC_SMS)
    return (across * (1 + rates.bend * bends) + more) / run, (along + more) / run
