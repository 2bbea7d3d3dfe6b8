"""The kernels between a layer's products. None uses atomics, so their bits are reproducible.

A *pair* is one token's choice of one expert, numbered `token * top_k + choice`. Sorted by expert, the
pairs become the *rows* of the products. Matrices are row-major, and are read `width` elements at a time.
"""

import math
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, select_
from cutlass.memory import SmemAllocator

from ..device.naming import named

_WARP = 32
_TOKEN_THREADS = 256  # a CTA for each token
_ROW_WARPS = 4  # a warp for each row
_BATCH = 8  # expert ids that a thread loads at once


def _by_pair(table: cute.Tensor) -> cute.Tensor:
    """A contiguous (tokens, top_k) table as a vector. A view made by torch would cost host time."""
    return cute.make_tensor(table.iterator, cute.make_layout((cute.size(table),)))


def _vector(matrix: cute.Tensor, row: Int32, column: Int32, width: int) -> cute.Tensor:
    dtype = matrix.element_type
    size = dtype.width // 8
    address = Int64(matrix.iterator.toint()) + (Int64(row) * Int64(matrix.stride[0]) + Int64(column)) * size
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=width * size)
    return cute.make_tensor(pointer, cute.make_layout(width))


def _load(matrix: cute.Tensor, row: Int32, column: Int32, width: int) -> list[Float32]:
    values = _vector(matrix, row, column, width).load().to(Float32)
    return [values[i] for i in range(width)]


def _store(matrix: cute.Tensor, row: Int32, column: Int32, values: Sequence[Float32]) -> None:
    registers = cute.make_rmem_tensor(len(values), Float32)
    for i, value in enumerate(values):
        registers[i] = value
    _vector(matrix, row, column, len(values)).store(registers.load().to(matrix.element_type))


def _sigmoid(x: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + cute.math.exp2(x * -math.log2(math.e), fastmath=True))


def _warp_sum(x: Any) -> Any:
    for distance in (16, 8, 4, 2, 1):
        x += cute.arch.shuffle_sync_bfly(x, distance)
    return x


def _follow_previous_launch() -> None:
    """Like the products, these kernels are set up while the one before them still runs."""
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()


@cute.jit
def per_token(kernel: Constexpr, top_k: Constexpr[int], width: Constexpr[int], *arguments: Any) -> None:
    """Launch a CTA for each token. The kernel's second tensor is `rows`, and the stream comes last."""
    grid, block = (arguments[1].shape[0], 1, 1), (_TOKEN_THREADS, 1, 1)
    call = named(kernel)(top_k, width, *arguments[:-1])
    call.launch(grid=grid, block=block, use_pdl=True, stream=arguments[-1])


@cute.jit
def per_row(kernel: Constexpr, width: Constexpr[int], *arguments: Any) -> None:
    """Launch a warp for each row of the kernel's first tensor. The stream comes last."""
    grid, block = (cute.ceil_div(arguments[0].shape[0], _ROW_WARPS), 1, 1), (_ROW_WARPS * _WARP, 1, 1)
    named(kernel)(width, *arguments[:-1]).launch(grid=grid, block=block, use_pdl=True, stream=arguments[-1])


@cute.jit
def sort(
    top_k: Constexpr[int],
    ids: cute.Tensor,
    offs: cute.Tensor,
    tokens: cute.Tensor,
    pairs: cute.Tensor,
    rows: cute.Tensor,
    stream: Any,
) -> None:
    """A stable counting sort in one launch. Each expert's CTA reads all ids, so none waits for another."""
    warps = cutlass.min(cute.ceil_div(pairs.shape[0], _WARP * _BATCH), _WARP)
    kernel = named(sort_by_expert)(top_k, _by_pair(ids), offs, tokens, pairs, _by_pair(rows))
    kernel.launch(
        grid=(offs.shape[0] + 1, 1, 1),  # the last takes the foreign ids
        block=(warps * _WARP, 1, 1),
        max_number_threads=(_WARP * _WARP, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def _keys(ids: cute.Tensor, first: Int32, experts: Int32) -> list[Int32]:
    """A batch of this lane's ids. A foreign id reads as `experts`, and a place past the end as one more."""
    places = [first + i * _WARP for i in range(_BATCH)]
    loaded = [Int64(ids[cutlass.min(place, ids.shape[0] - 1)]) for place in places]
    keys = [select_((x >= 0) & (x < experts), Int32(x), experts) for x in loaded]
    return [Int32(select_(at < ids.shape[0], key, experts + 1)) for at, key in zip(places, keys, strict=True)]


@cute.kernel
def sort_by_expert(
    top_k: Constexpr[int],
    ids: cute.Tensor,
    offs: cute.Tensor,
    tokens: cute.Tensor,
    pairs: cute.Tensor,
    rows: cute.Tensor,
) -> None:
    expert, experts = cute.arch.block_idx()[0], offs.shape[0]
    lane, warp, threads = cute.arch.lane_idx(), cute.arch.thread_idx()[0] // _WARP, cute.arch.block_dim()[0]
    share = cute.ceil_div(ids.shape[0], threads * _BATCH) * _WARP * _BATCH  # each warp's run of pairs
    _follow_previous_launch()

    lower, equal = Int32(0), Int32(0)
    for start in cutlass.range(warp * share, (warp + 1) * share, _WARP * _BATCH, unroll=1):
        keys = _keys(ids, start + lane, experts)
        lower += sum([Int32(key < expert) for key in keys])
        equal += sum([Int32(key == expert) for key in keys])
    row, end = _place(_warp_sum(lower), _warp_sum(equal))
    if (cute.arch.thread_idx()[0] == 0) & (expert < experts):
        offs[expert] = end

    for start in cutlass.range(warp * share, (warp + 1) * share, _WARP * _BATCH, unroll=1):
        keys = _keys(ids, start + lane, experts)
        for i in cutlass.range_constexpr(_BATCH):
            hits = Uint32(cute.arch.vote_ballot_sync(keys[i] == expert))
            if keys[i] == expert:
                pair = start + i * _WARP + lane
                place = row + Int32(cute.arch.popc(hits & Uint32(cute.arch.lanemask_lt())))
                pairs[place] = pair
                tokens[place] = Int32(select_(expert < experts, pair // top_k, Int32(-1)))
                rows[pair] = Int32(select_(expert < experts, place, Int32(-1)))
            row += Int32(cute.arch.popc(hits))


@cute.jit
def _place(lower: Int32, equal: Int32) -> tuple[Int32, Int32]:
    """From each warp's counts of lower and equal ids: this warp's first row, and the end of the expert's."""
    counts = SmemAllocator().allocate_tensor(Int32, cute.make_layout((_WARP, 2)))
    lane, warp = cute.arch.lane_idx(), cute.arch.thread_idx()[0] // _WARP
    if lane == 0:
        counts[warp, 0], counts[warp, 1] = lower, equal
    cute.arch.sync_threads()
    first, end = Int32(0), Int32(0)
    if lane * _WARP < cute.arch.block_dim()[0]:
        end = counts[lane, 0] + counts[lane, 1]
        first = Int32(select_(lane < warp, end, counts[lane, 0]))
    return _warp_sum(first), _warp_sum(end)


@cute.kernel
def spread_tokens(
    top_k: Constexpr[int], width: Constexpr[int], x: cute.Tensor, rows: cute.Tensor, out: cute.Tensor
) -> None:
    """Copy each token to its rows, which reads it once where a gather would `top_k` times."""
    _follow_previous_launch()
    token, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    targets = [rows[token, choice] for choice in range(top_k)]
    for column in cutlass.range(thread * width, x.shape[1], _TOKEN_THREADS * width, unroll=1):
        values = cute.make_rmem_tensor(width, x.element_type)
        values.store(_vector(x, token, column, width).load())
        for choice in cutlass.range_constexpr(top_k):
            if targets[choice] >= 0:
                _vector(out, targets[choice], column, width).store(values.load())


@cute.kernel
def combine_rows(
    top_k: Constexpr[int],
    width: Constexpr[int],
    y: cute.Tensor,
    rows: cute.Tensor,
    weights: cute.Tensor | None,
    out: cute.Tensor,
) -> None:
    """Sum each token's rows, in fp32 and in the order of its choices."""
    _follow_previous_launch()
    token, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    sources = [rows[token, choice] for choice in range(top_k)]
    factors = [_weight(weights, token * top_k + choice) for choice in range(top_k)]
    for column in cutlass.range(thread * width, out.shape[1], _TOKEN_THREADS * width, unroll=1):
        _store(out, token, column, _weighted_sum(y, sources, factors, column, width))


def _weight(weights: cute.Tensor | None, pair: Int32) -> Float32:
    return Float32(1) if weights is None else _by_pair(weights)[pair].to(Float32)


def _weighted_sum(
    y: cute.Tensor, sources: list[Int32], factors: list[Float32], column: Int32, width: int
) -> list[Float32]:
    """A foreign choice reads row 0 and drops it, since a branch would keep the loads from overlapping."""
    loaded = [_load(y, cutlass.max(source, 0), column, width) for source in sources]
    sums = [Float32(0)] * width
    for source, factor, values in zip(sources, factors, loaded, strict=True):
        sums = [Float32(select_(source >= 0, s + factor * x, s)) for s, x in zip(sums, values, strict=True)]
    return sums


def _warp_row() -> Int32:
    return cute.arch.block_idx()[0] * _ROW_WARPS + cute.arch.thread_idx()[0] // _WARP


@cute.kernel
def weighted_swiglu(
    width: Constexpr[int], z: cute.Tensor, pairs: cute.Tensor, weights: cute.Tensor, h: cute.Tensor
) -> None:
    """`h = weight * silu(gate) * up`, where a row of z is `[gate, up]`."""
    _follow_previous_launch()
    row, half = _warp_row(), h.shape[1]
    if row < h.shape[0]:
        weight = _weight(weights, pairs[row])
        for column in cutlass.range(cute.arch.lane_idx() * width, half, _WARP * width, unroll=1):
            gate, up = _load(z, row, column, width), _load(z, row, half + column, width)
            _store(h, row, column, [gate[i] * _sigmoid(gate[i]) * up[i] * weight for i in range(width)])


@cute.kernel
def weighted_swiglu_backward(
    width: Constexpr[int],
    d_h: cute.Tensor,
    z: cute.Tensor,
    pairs: cute.Tensor,
    weights: cute.Tensor,
    h: cute.Tensor,
    d_z: cute.Tensor,
    d_weights: cute.Tensor,
) -> None:
    """The gradients of `weighted_swiglu`, and its result again, which is cheaper to write than to keep."""
    _follow_previous_launch()
    row, half, lane = _warp_row(), h.shape[1], cute.arch.lane_idx()
    if row < h.shape[0]:
        pair = pairs[row]
        weight, d_weight = _weight(weights, pair), Float32(0)
        for column in cutlass.range(lane * width, half, _WARP * width, unroll=1):
            gate, up = _load(z, row, column, width), _load(z, row, half + column, width)
            values, d_gate, d_up, shares = _differentiate(_load(d_h, row, column, width), gate, up, weight)
            _store(h, row, column, values)
            _store(d_z, row, column, d_gate)
            _store(d_z, row, half + column, d_up)
            d_weight += sum(shares)
        d_weight = _warp_sum(d_weight)
        if lane == 0:
            table = _by_pair(d_weights)
            table[pair] = d_weight.to(d_weights.element_type)


def _differentiate(
    d_h: list[Float32], gates: list[Float32], ups: list[Float32], weight: Float32
) -> list[tuple[Float32, ...]]:
    """For each element: h, the gradients of gate and up, and its share of the weight's gradient."""
    elements = []
    for d, gate, up in zip(d_h, gates, ups, strict=True):
        sigmoid = _sigmoid(gate)
        silu = gate * sigmoid
        slope = sigmoid + silu * (1.0 - sigmoid)
        elements.append((silu * up * weight, d * weight * up * slope, d * weight * silu, d * (silu * up)))
    return list(zip(*elements, strict=True))
