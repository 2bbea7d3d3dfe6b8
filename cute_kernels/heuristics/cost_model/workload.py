"""A problem's tiles, and what each costs one SM."""

import collections
import functools
import math
from typing import NamedTuple

import numpy as np

from ...device.epilogue import activations
from ...device.spec import BLOCK, GRANULE, OUTPUT_AXES, ROW_BYTES, Axis
from ..config import Config
from ..problem import Problem
from .kernels import Array, Kernels
from .rates import Rates
from .sharing import Sharing, sharing

_SECTOR = 32  # bytes


class Workload(NamedTuple):
    tiles: Array  # of clusters
    doubt: Array  # the standard deviation of that number, where only the device knows it
    depth: Array  # of a CTA
    area: Array  # accumulators of a CTA
    fetched: Array  # rows that L2 sends for a CTA in a step
    store: Array  # an epilogue's time
    time: Array  # a whole tile's
    bytes: float  # the least that memory must move
    remapped: Array

    def total(self, each: Array | float) -> Array:
        return (self.tiles * each).sum(axis=-1, keepdims=True)


class _Axis(NamedTuple):
    tiles: Array  # of clusters
    doubt: Array  # their standard deviation in one group
    computed: Array  # rows in a CTA's MMA
    loaded: Array  # rows that reach a CTA
    zeros: Array  # rows past the end, in the last tile


def workload(problem: Problem, config: Config, kernels: Kernels, sm_count: int, rates: Rates) -> Workload:
    count, extents = _groups(problem, config)
    m, n = (_axis(kernels, axis, extents[axis], problem) for axis in OUTPUT_AXES)
    steps = extents["k"] / problem.step
    depth = (steps + 0.5 if problem.uneven == "k" else np.ceil(steps)) / kernels.k_slices
    area = m.computed * n.computed
    shared = sharing(problem, kernels, {"m": m.tiles, "n": n.tiles}, count, sm_count, rates)
    asked, fetched = _traffic(problem, kernels, m, n, shared, rates)
    step = _step_time(problem, kernels, m, n, asked, rates)
    loop, store = (
        depth * step + rates.group * bool(problem.group_shapes),
        _epilogue(problem, kernels, area, rates),
    )
    time = np.where(kernels.hidden, np.maximum(loop, store), loop + store + rates.tile)
    doubt = np.sqrt(count) * (m.doubt * n.tiles + n.doubt * m.tiles)
    operands, output = (extents["m"] + extents["n"]) * extents["k"], extents["m"] * extents["n"]
    traffic = count * (operands * problem.a.size + output * problem.d.size)
    return Workload(
        count * m.tiles * n.tiles,
        doubt,
        depth,
        area,
        fetched,
        store,
        time,
        float(traffic.sum()),
        shared.remapped,
    )


def _groups(problem: Problem, config: Config) -> tuple[Array, dict[str, Array]]:
    """How many groups there are of each kind, and their extents."""
    if problem.group_shapes:
        kinds = collections.Counter(problem.group_shapes)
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
    tile, partners, box = kernels.tile[axis], kernels.partners[axis], kernels.box[axis]
    extent = np.maximum(extent, 1e-3)
    # Sizes that only the device knows are taken to be exponentially distributed.
    tiles = (
        -1 / np.expm1(-tile * partners / extent)
        if axis == problem.uneven
        else np.ceil(extent / (tile * partners))
    )
    doubt = (axis == problem.uneven) * np.sqrt(np.minimum(extent / (tile * partners), 1) / 12)
    live = extent / (tiles * partners)
    computed = np.where(kernels.flexible[axis], np.clip(live + GRANULE / 2 / tiles, GRANULE, tile), tile)
    if axis == problem.geometry.ragged:
        return _Axis(tiles, doubt, computed, np.clip(live + box / 2, box, tile), np.zeros_like(live))
    trimmed = kernels.trims[axis] & (extent < tile)
    loaded = np.where(tiles > 1, tile, np.minimum(np.ceil(extent / box) * box, tile))
    return _Axis(
        tiles, doubt, computed, np.where(trimmed, extent, loaded), np.where(trimmed, 0, -extent % box)
    )


def _traffic(
    problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, shared: Sharing, rates: Rates
) -> tuple[Array, Array]:
    """The rows that a CTA asks for in a step, and those that L2 sends for it. Partners share the asking."""
    asked, sent = np.zeros(1), np.zeros(1)
    for axis, other, own, matrix in zip(
        OUTPUT_AXES, OUTPUT_AXES[::-1], (m, n), (problem.a, problem.b), strict=True
    ):
        pitch = getattr(problem.shape, matrix.minor) * matrix.size
        straddling = (1 - math.gcd(pitch, ROW_BYTES) / ROW_BYTES) * (pitch > ROW_BYTES)
        torn = straddling * (pitch % _SECTOR > 0)
        sharers = 1 if axis == "m" and problem.gathers else kernels.partners[other]
        rows = own.loaded / sharers / np.sqrt(kernels.line[axis])
        asked = asked + rows * (1 + rates.misaligned * straddling + rates.torn * torn)
        sent = sent + rows * (1 - shared.saved[axis]) * (1 + rates.overfetch * straddling)
    return asked, sent


def _step_time(problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, asked: Array, rates: Rates) -> Array:
    zeros = m.zeros / m.tiles**0.25 + n.zeros / n.tiles**0.25  # only the last tile has them
    first_use = (m.loaded / n.tiles + n.loaded / m.tiles) / (m.loaded + n.loaded)
    limits = [
        _multiply_time(problem, kernels, m, n, rates) * (1 + _tied(kernels, m, n, first_use, rates))
        + rates.step,
        np.maximum(rates.load * (m.loaded + n.loaded), rates.request * asked) + rates.zero_fill * zeros,
        rates.box * kernels.boxes,
        rates.gather * m.loaded / kernels.gatherers * problem.gathers,
        (rates.latency + rates.far * first_use) / (kernels.stages - 1),
    ]
    return functools.reduce(np.maximum, limits) * (
        1 + rates.shallow / np.maximum(kernels.stages - 2, 0.5) ** 2
    )


def _tied(kernels: Kernels, m: _Axis, n: _Axis, first_use: Array, rates: Rates) -> Array:
    """What partners lose by waiting for each other's loads of the operand that they do not share."""
    along_m = kernels.partners["m"] > 1
    readers, own = np.where(along_m, n.tiles, m.tiles), np.where(along_m, m.loaded, n.loaded)
    weight = (2 * own / (m.loaded + n.loaded)) ** 2.5 * np.minimum(7 * first_use, 1)
    return rates.tied * weight * (kernels.ctas > kernels.k_slices) * (readers > 1)


def _multiply_time(problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, rates: Rates) -> Array:
    rows = np.where(kernels.swap_ab, n.computed, m.computed)
    columns = np.where(kernels.swap_ab, m.computed, n.computed)
    moved = rows + rows / 64 * columns + m.loaded + n.loaded  # each 64 rows read all the columns again
    multiply = np.maximum(rates.mma * rows * columns, rates.smem * moved)
    multiply = multiply * np.where(rows == 64, rates.lone, np.where(rows == 256, rates.tall, 1))
    multiply = multiply * np.where(kernels.pingpong, rates.turns, 1)
    if problem.summation != "direct":
        multiply = multiply * rates.promotion * np.where(kernels.hidden, 1.5, 1)
    if problem.summation == "block-scaled":
        runs = columns / np.gcd(columns.astype(int), BLOCK)  # of columns, each with a scale of its own
        multiply = multiply * (1 + rates.scale_run * np.clip(runs - 3, 0, 4))
        multiply = multiply * rates.scaling ** np.ceil(rows / 128) * np.where(kernels.swap_ab, 2, 1)
    return multiply


def _epilogue(problem: Problem, kernels: Kernels, area: Array, rates: Rates) -> Array:
    formula = problem.formula
    activation = 0 if formula.activation in (None, activations.relu) else 1.5 / formula.columns.inputs
    effort = 1 + activation + 0.2 * len(formula.terms) + rates.threaded * (not problem.d.tma)
    store = (
        rates.store
        * area
        / kernels.k_slices
        * problem.d.size
        / 2
        * (effort + kernels.narrow * (rates.narrow + rates.thin * ~kernels.transposed))
    )
    exchange = rates.exchange + rates.exchange_element * area * (1 - 1 / kernels.k_slices)
    return store + (kernels.k_slices > 1) * exchange
