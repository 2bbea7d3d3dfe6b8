"""The host's side of `kernels`. Each function is also a torch operator, which only tracers go through."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from cutlass.cute.runtime import make_fake_stream
from torch import Tensor

from .. import runtime
from ..device.memory import fake_tensor
from ..layouts import DTYPES
from ..ops import is_traced
from . import kernels

Function = TypeVar("Function", bound=Callable[..., Any])


class Routing(NamedTuple):
    """Pairs of a token and an expert, sorted by expert into rows. Foreign pairs come last, in no group."""

    offs: Tensor  # (experts,) cumulative ends
    tokens: Tensor  # (rows,) each row's token, or -1
    pairs: Tensor  # (rows,) each row's place in the flattened choices
    rows: Tensor  # (tokens, top_k) each pair's row, or -1


def _operator(allocate: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function, given another that makes its outputs from the same arguments."""

    def register(function: Function) -> Function:
        name = f"moe_{function.__name__}"
        torch.library.custom_op(f"cute_kernels::{name}", function, mutates_args=()).register_fake(allocate)
        operator = getattr(torch.ops.cute_kernels, name).default

        def call(*arguments: Any) -> Any:
            return operator(*arguments) if is_traced() else function(*arguments)

        return call  # type: ignore[return-value]

    return register


def _new_routing(ids: Tensor, experts: int) -> Routing:
    offs, rows = ids.new_empty(experts, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32)
    return Routing(offs, rows.new_empty(ids.numel()), rows.new_empty(ids.numel()), rows)


@_operator(_new_routing)
def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of a `Routing`, from (tokens, top_k) expert ids. Ids outside `[0, experts)` are foreign."""
    offs, tokens, pairs, rows = _new_routing(ids, experts)
    if ids.numel():
        _launch(kernels.sort, (ids.shape[1],), _packed(ids), offs, tokens, pairs, rows)
    else:
        offs.zero_()
    return offs, tokens, pairs, rows


def _new_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.new_empty(rows.numel(), x.shape[1])


@_operator(_new_rows)
def spread(x: Tensor, rows: Tensor) -> Tensor:
    """Each row's token. The rows of foreign pairs are left unwritten."""
    x, out = _packed(x), _new_rows(x, rows)
    if out.numel():
        _launch(kernels.spread, (rows.shape[1], _width(x)), x, rows, out)
    return out


def _new_tokens(y: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    return y.new_empty(rows.shape[0], y.shape[1])


@_operator(_new_tokens)
def combine(y: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """The sum of each token's rows, weighted if there are weights."""
    y, out = _packed(y), _new_tokens(y, rows, weights)
    if y.numel() == 0:
        return out.zero_()
    weights = None if weights is None else _packed(weights)
    _launch(kernels.combine, (rows.shape[1], _width(y)), y, rows, weights, out)
    return out


def _new_activations(z: Tensor, pairs: Tensor, weights: Tensor) -> Tensor:
    return z.new_empty(z.shape[0], z.shape[1] // 2)


@_operator(_new_activations)
def swiglu(z: Tensor, pairs: Tensor, weights: Tensor) -> Tensor:
    """Each row's gated activations, times its routing weight."""
    h = _new_activations(z, pairs, weights)
    if h.numel():
        _launch(kernels.swiglu, (_width(h, z),), z, pairs, _packed(weights), h)
    return h


def _new_gradients(d_h: Tensor, z: Tensor, pairs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return d_h.new_empty(d_h.shape), z.new_empty(z.shape), weights.new_empty(weights.shape)


@_operator(_new_gradients)
def swiglu_backward(d_h: Tensor, z: Tensor, pairs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result of `swiglu`, and the gradients of z and of the weights."""
    outputs = _new_gradients(d_h, z, pairs, weights)
    if pairs.numel():
        _launch(kernels.swiglu_backward, (_width(d_h, z),), d_h, z, pairs, _packed(weights), *outputs)
    return outputs


def _packed(x: Tensor) -> Tensor:
    """A tensor whose memory holds its values, row by row."""
    return (x.resolve_neg() if x.is_neg() else x).contiguous()


def _width(*matrices: Tensor) -> int:
    """The elements in 16 bytes, or one where some row would start off such a boundary."""
    size = matrices[0].element_size()
    aligned = all(x.data_ptr() % 16 == 0 and x.shape[1] * size % 16 == 0 for x in matrices)
    return 16 // size if aligned else 1


def _launch(function: Callable[..., None], constants: tuple[int, ...], *tensors: Any) -> None:
    """Run a launcher whose parameters are constants, then tensors or None, then the stream."""
    target = runtime.target_of(tensors[0])
    types = tuple([None if x is None else (x.dtype, x.ndim) for x in tensors])
    launch = target.plans.get((function, constants, types))
    if launch is None:
        arguments = functools.partial(_fake_arguments, constants, types)
        launch = target.kernel(function, arguments, inspect.getsource(kernels), constants, types)
        target.plans[function, constants, types] = launch
    launch(*tensors)


def _fake_arguments(constants: tuple[int, ...], types: tuple[Any, ...]) -> tuple[Any, ...]:
    tensors = [None if kind is None else fake_tensor(DTYPES[kind[0]], kind[1]) for kind in types]
    return *constants, *tensors, make_fake_stream(use_tvm_ffi_env_stream=True)
