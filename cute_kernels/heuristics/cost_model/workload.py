"""A problem's tiles, and what each costs one SM."""

import functools
from typing import NamedTuple

import numpy as np

from ...device.epilogue.reads import FullSize
from ...device.epilogue.reductions import Reduction
from ...device.formats import ColumnScaled
from ...device.parts import ROW_BYTES, Axis, Port
from ...device.spaces.shrinking import shrunk_height
from ...device.spec import BLOCK, GRANULE, OUTPUT_AXES
from ..problem import Problem
from .arrays import Array, floats, over_kinds, power, soft_maximum
from .groups import Groups
from .kernels import Kernels
from .rates import Rates
from .sharing import Sharing, resident, sharing
from .widening import TMEM_LANES, widening_time

_SECTOR = 32  # bytes
_MMA_ROWS = 64  # of one warpgroup's instruction
_NONE = floats(0)


class Workload(NamedTuple):
    tiles: Array  # of clusters
    doubt: Array  # the standard deviation of that number, where only the device knows it
    depth: Array  # of a CTA
    area: Array  # accumulators of a CTA
    fetched: Array  # rows that L2 sends for a CTA in a step
    store: Array  # an epilogue's time
    time: Array  # a whole tile's
    bytes: Array  # the least that memory must move
    shared: Sharing

    def total(self, each: Array) -> Array:
        return over_kinds(np.add, self.tiles * each)


class _Axis(NamedTuple):
    tiles: Array  # of clusters
    doubt: Array  # their standard deviation in one group
    computed: Array  # rows in a CTA's MMA
    loaded: Array  # rows that reach a CTA
    zeros: Array  # rows past the end, in the last tile
    cut: Array = _NONE  # whether that end lies within the lines of its boxes


def workload(problem: Problem, groups: Groups, kernels: Kernels, sm_count: int, rates: Rates) -> Workload:
    m, n = (_axis(kernels, axis, groups, problem) for axis in OUTPUT_AXES)
    if kernels.shrinks.any():
        m = _shrunk(kernels, groups, m, n, sm_count)
    if problem.widens:
        m, n = _in_rows(m, problem.row_bytes[0]), _in_rows(n, problem.row_bytes[1])._replace(zeros=_NONE)
    steps = groups.extent["k"] / problem.step
    if problem.uneven == "k":  # a group's last step is half full
        depth = (steps + 0.5) / kernels.k_slices
    else:
        depth = groups.tiles("k", floats([problem.step])) / kernels.k_slices
    area = m.computed * n.computed
    shared = sharing(problem, kernels, groups, {"m": m.tiles, "n": n.tiles}, sm_count, rates)
    asked, arrived, fetched = _traffic(problem, kernels, groups, (m, n), shared, rates)
    fetched = fetched + area * (rates.field_l2 * _field_bytes(problem) / ROW_BYTES) / np.maximum(depth, 1)
    loop = depth * _step_time(problem, kernels, m, n, asked, arrived, rates)
    loop = loop + rates.widened_tile * problem.widens
    store = _epilogue(problem, kernels, area, rates)
    time = np.where(kernels.hidden, np.maximum(loop, store), loop + store + rates.tile)
    doubt = np.sqrt(groups.number) * (m.doubt * n.tiles + n.doubt * m.tiles) if problem.uneven else m.doubt
    rows, columns, k = groups.extent.values()
    narrowing = problem.row_bytes[1] / problem.row_bytes[0]
    missed = rows + columns * narrowing
    if problem.gathers:
        again = rates.refetched * (1 - 1 / m.tiles) * (m.loaded / (2 * _MMA_ROWS)) ** 2
        missed = rows * rates.gathered_dram + columns * narrowing * (1 + again)
    each = missed * k * problem.a.bits / 8 + rows * columns * _element_bytes(problem)
    tiles, least_bytes = groups.number * m.tiles * n.tiles, over_kinds(np.add, groups.number * each)
    return Workload(tiles, doubt, depth, area, fetched, store, time, least_bytes, shared)


def _axis(kernels: Kernels, axis: Axis, groups: Groups, problem: Problem) -> _Axis:
    tile, partners, box = kernels.tile[axis], kernels.partners[axis], kernels.box[axis]
    extent = groups.extent[axis]
    if axis == problem.uneven:
        # Sizes that only the device knows are taken to be exponentially distributed, and their last tiles'
        # fill to be uniform. The mean of ceil(size / x) is 1 / (1 - exp(-x / extent)).
        ratio = tile * partners / extent
        tiles, doubt = (1 + 1 / np.tanh(ratio / 2)) / 2, np.sqrt((1 / ratio).clip(0, 1) / 12)
    else:
        tiles, doubt = groups.tiles(axis, tile * partners), _NONE
    if axis == problem.space.ragged:
        live = extent / (tiles * partners)
        narrowed = np.minimum((live + GRANULE / 2 / tiles).clip(GRANULE, np.inf), tile)
        computed = np.where(kernels.flexible[axis], narrowed, tile)
        return _Axis(tiles, doubt, computed, np.minimum(np.maximum(live + box / 2, box), tile), _NONE)
    trimmed, boxed = kernels.trims[axis] & (extent < tile), np.ceil(extent / box) * box
    loaded = np.where(trimmed, extent, np.minimum(boxed, tile))
    zeros, along_lines = (boxed - extent) * ~trimmed, (problem.a if axis == "m" else problem.b).minor == axis
    return _Axis(tiles, doubt, tile, loaded, zeros, floats(zeros > 0) if along_lines else _NONE)


def _shrunk(kernels: Kernels, groups: Groups, m: _Axis, n: _Axis, sm_count: int) -> _Axis:
    """M, for the kernels whose tiles shrink. The tallest of a product's decide its time."""
    own, extent = kernels.shrinks, groups.extent["m"]
    tile, partners, ctas = (x[own] for x in (kernels.tile["m"], kernels.partners["m"], kernels.ctas))
    columns = (groups.number * n.tiles)[..., own]
    height = shrunk_height(tile, partners, extent, columns, resident(ctas, sm_count), np.maximum)
    tiles, computed, loaded = (np.array(x) for x in np.broadcast_arrays(m.tiles, m.computed, m.loaded))
    tiles[..., own] = np.ceil(extent / height)
    computed[..., own] = np.maximum(height / partners, np.ceil(tile / (2 * GRANULE)) * GRANULE)
    loaded[..., own] = np.minimum(height / partners, extent)
    return m._replace(tiles=tiles, computed=computed, loaded=loaded, zeros=m.zeros * ~own)


def _in_rows(axis: _Axis, row_bytes: float) -> _Axis:
    """With its loads counted in the rows of 128 bytes that the rates are for."""
    return axis._replace(
        loaded=axis.loaded * (row_bytes / ROW_BYTES), zeros=axis.zeros * (row_bytes / ROW_BYTES)
    )


def _traffic(
    problem: Problem, kernels: Kernels, groups: Groups, axes: tuple[_Axis, ...], shared: Sharing, rates: Rates
) -> tuple[Array, Array, Array]:
    """The rows that a CTA asks for in a step, that reach it, and that L2 sends. Partners share the asking."""
    asked, arrived, sent = [], [], []
    in_step = not (problem.gathers or (problem.epilogue.loaded and problem.uneven))  # enough to share loads
    kept = in_step * (rates.uneven_sharing if problem.uneven else 1)
    for axis, other, own, matrix in zip(
        OUTPUT_AXES, OUTPUT_AXES[::-1], axes, (problem.a, problem.b), strict=True
    ):
        pitch = matrix.bytes_of(groups.whole[matrix.minor]) * (axis == "m" or not problem.widens)
        alignment = np.gcd(pitch, ROW_BYTES)
        straddling = floats(1 - alignment / np.clip(pitch, alignment, ROW_BYTES))
        torn = straddling * (pitch % _SECTOR > 0)
        gathered = axis == "m" and problem.gathers
        rows = own.loaded / (
            (1 if gathered else kernels.partners[other]) * power(kernels.line[axis], rates.short_lines)
        )
        asked.append(rows * (1 + rates.misaligned * straddling + rates.torn * torn))
        held = own.loaded * kernels.held[axis]
        arrived.append(held * (1 + rates.misaligned_load * straddling + rates.torn_load * torn))
        saved = shared.saved[axis] * kept * (1 - rates.apart * straddling)
        unshared = rates.gathered_l2 if gathered else 1 - saved
        sent.append(rows * (1 + rates.overfetch * straddling + rates.torn_l2 * torn) * unshared)
    return asked[0] + asked[1], arrived[0] + arrived[1], sent[0] + sent[1]


def _step_time(
    problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, asked: Array, arrived: Array, rates: Rates
) -> Array:
    loaded = m.loaded + n.loaded
    held = m.loaded * kernels.held["m"] + n.loaded * kernels.held["n"]
    filling = sum(
        (rates.zero_fill * x.zeros + rates.cut_line * problem.step * x.cut)
        * power(x.tiles, -rates.zero_fill_decay)
        for x in (n, m)
        if x.zeros.any()
    )
    first_use = (m.loaded / n.tiles + n.loaded / m.tiles) / loaded
    multiply = _multiply_time(problem, kernels, m, n, held, rates)
    limits = [
        rates.box * kernels.boxes,
        multiply * (1 + _tied(kernels, m, n, loaded, first_use, rates)) + rates.step,
        np.maximum(rates.load * arrived, rates.request * asked) + filling,
    ]
    waiting = (rates.latency + rates.far * first_use) / (kernels.stages - 1)
    lost = rates.shallow / np.maximum(kernels.stages - 2, 1 / 2) ** 2
    if problem.gathers:
        each = m.loaded / kernels.gatherers
        limits.append(rates.gather * each)
        lost = lost + rates.gather_lag * each / np.maximum(kernels.stages - 2, 1 / 2)
    step = soft_maximum(rates.stall_sharpness, functools.reduce(np.maximum, limits), waiting)
    return step * (1 + lost) + rates.cut_step * (problem.shape.ragged == "k")


def _tied(kernels: Kernels, m: _Axis, n: _Axis, loaded: Array, first_use: Array, rates: Rates) -> Array:
    """What partners lose by waiting for each other's loads of the operand that they do not share."""
    along_m = kernels.partners["m"] > 1
    has_readers = (along_m & (n.tiles > 1)) | (~along_m & (m.tiles > 1))
    own = np.where(along_m, m.loaded, n.loaded)
    weight = power(2 * own / loaded, rates.tied_power) * (rates.tied_misses * first_use).clip(0, 1)
    return rates.tied * (kernels.ctas > kernels.k_slices) * weight * has_readers


def _multiply_time(
    problem: Problem, kernels: Kernels, m: _Axis, n: _Axis, held: Array, rates: Rates
) -> Array:
    if problem.widens:
        return widening_time(problem, kernels, m.computed, rates)
    rows = np.where(kernels.swap_ab, kernels.tile["n"], kernels.tile["m"])  # the MMA's, which never narrow
    columns = np.where(kernels.swap_ab, m.computed, n.computed)
    bands = rows / kernels.mma_rows
    # Each instruction reads all the columns again, of which each CTA of a pair has half.
    moved = rows + bands * np.where(kernels.paired, columns / 2, columns) + held
    occupied = np.where(kernels.blackwell, bands * TMEM_LANES, rows)
    factor = np.where(rows == 4 * _MMA_ROWS, rates.tall, 1) * np.where(kernels.pingpong, rates.turns, 1)
    if problem.a.format.promoted:
        slowed = np.where(kernels.blackwell, problem.a.format.scaled, kernels.hidden)
        factor = factor * rates.promotion * np.where(slowed, rates.hidden_promotion, 1)
    time = np.maximum(rates.mma * occupied * columns, rates.smem * moved) * factor
    if not problem.a.format.scaled:
        return time
    time = time * np.where(kernels.swap_ab, rates.swapped_scales, 1)
    if isinstance(problem.b.format, ColumnScaled):
        return time + rates.column_scales
    aligned = columns.astype(np.int32) | BLOCK
    runs = columns / floats(aligned & -aligned)  # of columns, each with a scale of its own
    return time * (1 + rates.scale_run * (runs - rates.free_scales).clip(0, rates.costly_scales))


def _epilogue(problem: Problem, kernels: Kernels, area: Array, rates: Rates) -> Array:
    formula, inputs = problem.epilogue.formula, problem.epilogue.formula.columns.inputs
    functions = (
        rates.activation * sum(not link.light for link in formula.links) if inputs == 1 else rates.gate
    )
    terms = functions + rates.term * sum(bool(link.ports) for link in formula.links)
    terms += rates.threaded * (not problem.d.store.by_tma)
    narrow = kernels.narrow * (rates.narrow + rates.thin * ~kernels.transposed)
    effort = (formula.result / inputs + terms + narrow) * (problem.d.size / 2)
    effort = sum((_port_effort(port, kernels, rates) / inputs for port in formula.ports), effort)
    store = rates.store * effort / kernels.k_slices
    exchange = rates.exchange_element * (1 - 1 / kernels.k_slices)
    loaded = len(problem.epilogue.loaded) / inputs
    return area * (store + exchange) + (
        rates.waiting * loaded * kernels.subtiles * ~kernels.hidden if loaded else 0
    )


def _port_effort(port: Port, kernels: Kernels, rates: Rates) -> Array:
    """Beside the storing of a 16-bit D. To move a tensor by elements costs what ordinary stores do."""
    if isinstance(port, Reduction):
        across_lanes = np.where(kernels.swap_ab, "n" not in port.kept, "m" not in port.kept)
        return (rates.activation if port.op == "logsumexp" else 2 * rates.term) * floats(1 + across_lanes)
    if not isinstance(port, FullSize):
        return floats(0)
    staged = np.logical_and(port.layout is not None, port.writes | kernels.buffers_inputs)
    each = np.where(staged, floats(port.dtype.width / 16), 1 + rates.threaded)
    return each * len(port.views)


def _element_bytes(problem: Problem) -> float:
    """What the epilogue moves to and from memory for each of the product's elements."""
    formula = problem.epilogue.formula
    return problem.d.size * formula.result / formula.columns.inputs + _field_bytes(problem)


def _field_bytes(problem: Problem) -> float:
    """The part of that which is not D's."""
    formula = problem.epilogue.formula
    full = sum(x.dtype.width / 8 * len(x.views) for x in formula.ports if isinstance(x, FullSize))
    return full / formula.columns.inputs
