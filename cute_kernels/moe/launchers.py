"""The host's side of `kernels`. Each function is also a torch operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage

from ..frontend import launching
from ..frontend.storage import check_memory, check_storage
from ..runtime import targets
from ..torch_ops.operators import Gradient, saved_tensors
from . import kernels
from .operators import operator


def _new_routing(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    empty, pairs, index = targets.empty_beside(ids), (ids.numel(),), torch.int32
    return empty((experts,), index), empty(pairs, index), empty(pairs, index), empty(ids.shape, index)


@operator(_new_routing)
def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the pairs of (tokens, top_k) ids into rows. Ids outside `[0, experts)` are foreign, and come last.

    It gives the experts' cumulative ends; each row's token, or -1 if it is foreign; each row's pair; and in
    the shape of `ids`, each pair's row, or -1.
    """
    offs, tokens, pairs, rows = _new_routing(ids, experts)
    if ids.numel():
        _launch(kernels.sort, (ids.shape[1],), _packed("ids", ids), offs, tokens, pairs, rows)
    else:
        offs.zero_()
    return offs, tokens, pairs, rows


def _new_rows(x: Tensor, rows: Tensor) -> Tensor:
    return targets.empty_beside(x)((rows.numel(), x.shape[1]), x.dtype)


@operator(_new_rows)
def spread(x: Tensor, rows: Tensor) -> Tensor:
    """Each row's token. The rows of foreign pairs are left unwritten."""
    x, out = _packed("x", x), _new_rows(x, rows)
    if out.numel():
        _launch(kernels.per_token, (kernels.spread_tokens, rows.shape[1], _width(x)), x, rows, out)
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
    _launch(kernels.per_token, (kernels.combine_rows, rows.shape[1], _width(y)), y, rows, weights, out)
    return out


def _new_activations(z: Tensor, pairs: Tensor, weights: Tensor) -> Tensor:
    return targets.empty_beside(z)((z.shape[0], z.shape[1] // 2), z.dtype)


@operator(_new_activations)
def swiglu(z: Tensor, pairs: Tensor, weights: Tensor) -> Tensor:
    """Each row's gated activations, times its routing weight."""
    h = _new_activations(z, pairs, weights)
    if h.numel():
        constants = kernels.weighted_swiglu, _width(h, z)
        _launch(kernels.per_row, constants, z, pairs, _packed("weights", weights), h)
    return h


def _new_gradients(d_h: Tensor, z: Tensor, pairs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    empty = targets.empty_beside(z)
    return empty(d_h.shape, d_h.dtype), empty(z.shape, z.dtype), empty(weights.shape, weights.dtype)


@operator(_new_gradients)
def swiglu_backward(d_h: Tensor, z: Tensor, pairs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result of `swiglu`, and the gradients of z and of the weights."""
    outputs = _new_gradients(d_h, z, pairs, weights)
    if pairs.numel():
        constants = kernels.weighted_swiglu_backward, _width(d_h, z)
        _launch(kernels.per_row, constants, d_h, z, pairs, _packed("weights", weights), *outputs)
    return outputs


def _packed(name: str, x: Tensor) -> Tensor:
    """A tensor whose memory holds its values, row by row."""
    if type(x) is Tensor and _has_storage(x) and x.is_contiguous() and not (x.is_neg() or x._is_zerotensor()):
        check_storage(name, x, x.nbytes)
        return x
    check_memory(name, torch._neg_view(x) if x.is_neg() else x)
    return x.resolve_neg().contiguous()


def _width(*matrices: Tensor) -> int:
    """The elements in 16 bytes, or one where some row would start off such a boundary."""
    size = matrices[0].itemsize
    for x in matrices:
        if (x.data_ptr() | x.shape[1] * size) % 16:
            return 1
    return 16 // size


def _launch(function: Callable[..., None], constants: tuple[Any, ...], *tensors: Any) -> None:
    """Run a launcher whose parameters are constants, then tensors or None, then the stream."""
    kinds = (*constants, *[None if x is None else (x.dtype, x.ndim) for x in tensors])
    targets.target_of(tensors[0]).kernel(function, kinds, launching.fake_arguments)(*tensors)
