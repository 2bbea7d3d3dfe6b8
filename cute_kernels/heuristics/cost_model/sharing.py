"""Which workers share a GPC, and so the loads that they make together."""

from typing import NamedTuple

import numpy as np

from ...device.scheduling.gpc_remap import GPC_SMS, GPCS, REMAP_SMS
from ...device.spec import OUTPUT_AXES, Axis
from ...schedulers.stream_k import LARGEST_TEAM
from ..problem import Problem
from .kernels import Array, Kernels
from .rates import Rates


class Sharing(NamedTuple):
    remapped: Array  # whether the workers are to be numbered by where they run
    saved: dict[Axis, Array]  # the part of each operand's rows that L2 need not send


class _Bands(NamedTuple):
    """A raster, in tiles."""

    fast: Array
    slow: Array
    thickness: Array


def resident(ctas: Array | int, sm_count: int) -> Array:
    """The clusters that run at once. Each lies in one GPC, so those of more than two leave SMs over."""
    return np.where(np.greater(ctas, 2), sm_count - sm_count // 9, sm_count) // ctas


def gpc_quota(workers: Array | int, ctas: Array | int) -> Array:
    """The workers that the remap gives each GPC, not counting the extra ones in the larger GPCs."""
    return np.minimum(np.ceil(workers / GPCS), GPC_SMS // ctas)


def team_size(problem: Problem, rest: Array, per_group: Array, workers: Array) -> Array:
    """Of Stream-K's teams, for `rest` tiles beyond the whole waves."""
    if problem.group_shapes:
        return np.ones_like(rest)
    sizes = np.arange(1, LARGEST_TEAM + 1)
    fits = (np.rint(rest) % sizes == 0) & (10 * (workers // sizes * sizes) >= 9 * workers)
    if problem.shape.ragged == "k":
        fits &= np.rint(per_group) % sizes == 0
    elif problem.uneven:
        fits = sizes == 1  # the number of tiles is only a guess
    return np.broadcast_to((fits * sizes).max(axis=-1, keepdims=True), rest.shape)


def sharing(
    problem: Problem, kernels: Kernels, tiles: dict[Axis, Array], groups: Array, sm_count: int, rates: Rates
) -> Sharing:
    """For `groups` of each kind, each of so many `tiles` along each axis."""
    count = (groups * tiles["m"] * tiles["n"]).sum(axis=-1, keepdims=True)
    quota = _quota(problem, kernels, tiles, count, sm_count)
    m_fastest = np.where(kernels.order == "auto", tiles["m"] <= tiles["n"], kernels.order == "m")
    fast, slow = np.where(m_fastest, tiles["m"], tiles["n"]), np.where(m_fastest, tiles["n"], tiles["m"])
    bands = _Bands(fast, slow, np.where(fast <= 1.5 * kernels.band, fast, kernels.band))
    remapped, loose = (
        _remapped_loads(problem, kernels, count, quota, bands, rates),
        _loose_loads(kernels, bands),
    )

    saved: dict[Axis, Array] = {}
    for axis, other, is_fast in zip(OUTPUT_AXES, OUTPUT_AXES[::-1], (m_fastest, ~m_fastest), strict=True):
        multicast = kernels.partners[other] > 1
        chance = np.where(kernels.k_slices > 1, rates.remapped_k_slices, rates.remapped)
        saved[axis] = np.where(
            quota > 0,
            np.where(multicast, rates.remapped_multicast, chance) * (1 - np.where(is_fast, *remapped)),
            rates.coalesced * (~multicast & (kernels.ctas <= 2)) * (1 - np.where(is_fast, *loose)),
        )
    return Sharing(quota > 0, saved)


def _quota(
    problem: Problem, kernels: Kernels, tiles: dict[Axis, Array], count: Array, sm_count: int
) -> Array:
    """The remap takes tenths of a microsecond. It pays if tiles share, or could crowd into a few GPCs."""
    places = sm_count // kernels.ctas
    workers = np.where(kernels.streams, places, np.minimum(count, places))
    shares = (np.minimum(tiles["m"], tiles["n"]) >= 1.5).any(axis=-1, keepdims=True)
    crowds = problem.geometry.even & ~kernels.streams & ((count < 0.9 * places) | (count > places))
    # Only a known number of tiles can be spread evenly over the GPCs.
    pays = (shares | crowds) & (workers > (0.9 if problem.uneven else 0.5) * places)
    return gpc_quota(workers, kernels.ctas) * (pays & kernels.can_remap & (sm_count == REMAP_SMS))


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
    places, per_gpc = REMAP_SMS // kernels.ctas, np.maximum(quota, 1)
    teams = kernels.streams & (count < 0.9 * places)
    team = np.where(teams, team_size(problem, count, count / max(problem.shape.groups, 1), places), per_gpc)
    run = np.minimum(np.minimum(per_gpc, team), np.ceil(fast * slow))
    across = np.minimum(thickness, run)
    latest_start = across - np.gcd(*(np.rint(x).astype(int) for x in (run, across)))
    along = run / across + rates.stray * (np.ceil((latest_start + run) / across) - run / across)
    bends = (fast > thickness) & (np.rint(slow * thickness) % run != 0)
    parted = (team % per_gpc != 0) & (per_gpc % team != 0)
    extra = np.where(teams, places // team * team, count) > GPCS * per_gpc
    more = rates.extra_workers * extra + rates.parted * parted * np.sqrt(run / GPC_SMS)
    return (across * (1 + rates.bend * bends) + more) / run, (along + more) / run
