"""Launches the sort, and the kernels between tokens and rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage

from ..frontend import launching
from ..frontend.storage import check_memory, check_storage
from ..runtime import targets
from ..torch_ops.operators import Gradient, saved_tensors
from .kernels import rows as row_kernels
from .kernels import sort as sort_kernels
from .operators import operator


def new_routing(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    empty, pairs, index = targets.empty_beside(ids), (ids.numel(),), torch.int32
    return empty((experts,), index), empty(pairs, index), empty(pairs, index), empty(ids.shape, index)


@operator(new_routing)
def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the pairs of (tokens, top_k) ids into rows. Ids outside `[0, experts)` are foreign, and come last.

    It gives the experts' cumulative ends; each row's token, or -1 if it is foreign; each row's pair; and in
    the shape of `ids`, each pair's row, or -1.
    """
    if ids.numel():
        return sorter(ids := _packed("ids", ids), experts)(ids)
    offs, *others = new_routing(ids, experts)
    return offs.zero_(), *others  # type: ignore[return-value]


def sorter(like: Tensor, experts: int, with_pairs: bool = True) -> Callable[[Tensor], Any]:
    """`sort` for packed ids of one shape and type, with all lookups done. Its pairs may be left empty."""
    target, index, choices, size = targets.target_of(like), torch.int32, (*like.shape,), (like.numel(),)
    kinds = choices[1], (like.dtype, 2), (index, 2), (index, 1), (index, 1), (index, 1), (index, 2)
    kernel, empty = target.kernel(sort_kernels.sort, kinds, launching.fake_arguments), target.empty
    chunks = sort_kernels.counts_shape(size[0], experts)
    # A tensor with no elements holds no memory, so every run can be given the same one.
    no_counts = None if chunks[0] else empty(chunks, (chunks[1], 1), index)
    no_pairs: Any = None if with_pairs else empty((0,), (1,), index)

    def run(ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        offs, rows = empty((experts,), (1,), index), empty(choices, (choices[1], 1), index)
        tokens, pairs = empty(size, (1,), index), empty(size, (1,), index) if with_pairs else no_pairs
        counts = empty(chunks, (chunks[1], 1), index) if chunks[0] else no_counts
        kernel(ids, counts, offs, tokens, pairs, rows)
        return offs, tokens, pairs, rows

    return run


def _new_rows(x: Tensor, rows: Tensor) -> Tensor:
    return targets.empty_beside(x)((rows.numel(), x.shape[1]), x.dtype)


@operator(_new_rows)
def spread(x: Tensor, rows: Tensor) -> Tensor:
    """Each row's token. The rows of foreign pairs are left unwritten."""
    x, out = _packed("x", x), _new_rows(x, rows)
    if out.numel():
        _launch(row_kernels.per_token, (row_kernels.spread_tokens, rows.shape[1], _width(x)), x, rows, out)
    return out


def _new_tokens(y: Tensor, rows: Tensor, weights: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    return targets.empty_beside(y)((rows.shape[0], y.shape[1]), dtype or y.dtype)


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    (y, rows, weights, *_), wanted = inputs, ctx.needs_input_grad
    ctx.save_for_backward(y if wanted[2] else None, rows, weights if wanted[0] else None)


def _combine_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    y, rows, weights = saved_tensors(ctx)
    d_y, d_weights = spread(d_out, rows), None
    if y is not None:
        dots = (d_y * y).sum(1, dtype=torch.float32)
        d_weights = dots[rows.clamp(min=0)].where(rows >= 0, 0)
    if weights is not None:  # a foreign pair's -1 lands in the spare last place
        d_y.mul_(weights.new_zeros(d_y.shape[0] + 1).index_put((rows,), weights)[:-1, None])
    return d_y, None, d_weights


@operator(_new_tokens, Gradient(_save_combine, _combine_backward))
def combine(y: Tensor, rows: Tensor, weights: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """The sum of each token's rows, weighted if there are weights. It has y's type by default."""
    y, out = _packed("y", y), _new_tokens(y, rows, weights, dtype)
    if y.numel() == 0:
        return out.zero_()
    weights = None if weights is None else _packed("weights", weights)
    combiner(y, rows, weights, out)(y, rows, weights, out)
    return out


def combiner(y: Tensor, rows: Tensor, weights: Tensor | None, out: Tensor) -> Callable[..., None]:
    """The kernel of `combine`, for packed tensors like these."""
    constants = row_kernels.combine_rows, rows.shape[1], _width(y)
    return _kernel(row_kernels.per_token, constants, y, rows, weights, out)


def combine_beside(y: Tensor, rows: Tensor, out: Tensor) -> None:
    """`combine` of the layer's own tensors, while the launch before it still runs."""
    if y.numel():
        constants = row_kernels.combine_rows_beside, rows.shape[1], _width(y)
        _launch(row_kernels.per_token, constants, y, rows, out)
    else:
        out.zero_()


def _packed(name: str, x: Tensor) -> Tensor:
    """A tensor whose memory holds its values, row by row."""
    if type(x) is Tensor and _has_storage(x) and x.is_contiguous() and not (x.is_neg() or x._is_zerotensor()):
        check_storage(name, x, x.nbytes)
        return x
    check_memory(name, torch._neg_view(x) if x.is_neg() else x)
    return x.resolve_neg().contiguous()


def _width(x: Tensor) -> int:
    """The elements in 16 bytes, or one where some row would start off such a boundary."""
    return 1 if (x.data_ptr() | x.shape[1] * x.itemsize) % 16 else 16 // x.itemsize


def _launch(function: Callable[..., None], constants: tuple[Any, ...], *tensors: Any) -> None:
    _kernel(function, constants, *tensors)(*tensors)


def _kernel(function: Callable[..., None], constants: tuple[Any, ...], *tensors: Any) -> Callable[..., None]:
    """Of a launcher whose parameters are constants, then tensors or None, then the stream."""
    kinds = (*constants, *[None if x is None else (x.dtype, x.ndim) for x in tensors])
    return targets.target_of(tensors[0]).kernel(function, kinds, launching.fake_arguments)
