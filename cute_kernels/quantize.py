"""Quantises a matrix, or a batch of them, to each FP8 recipe.

Each function returns the FP8 values and their fp32 scales, shaped as `scale_a` or `scale_b` takes them,
so that `values * scales` is close to `x`. They are plain torch operations, and never synchronise.
They have no gradient, but their results stay tied to an `x` that wants one, so that none goes missing unseen.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .device.spec import BLOCK
from .ops import refuse_tangents
from .shapes import FP8
from .storage import check_before_copy

_E4M3 = torch.float8_e4m3fn


def quantize_tensor(x: Tensor, dtype: torch.dtype = _E4M3) -> tuple[Tensor, Tensor]:
    """One scale for a matrix, or `(G,)` for a batch. For either operand."""
    values, scales = _quantize(x, None, None, dtype)
    return values, scales[..., 0, 0]


def quantize_rows(x: Tensor, dtype: torch.dtype = _E4M3) -> tuple[Tensor, Tensor]:
    """Scales `([G,] M, 1)`, for a. For b, quantise the `(N, K)` weights and pass `.mT` of both results."""
    return _quantize(x, 1, None, dtype)


def quantize_row_blocks(x: Tensor, dtype: torch.dtype = _E4M3) -> tuple[Tensor, Tensor]:
    """A scale for each 1 x 128 block, `([G,] M, ceil(K/128))`. For a."""
    return _quantize(x, 1, BLOCK, dtype)


def quantize_blocks(x: Tensor, dtype: torch.dtype = _E4M3) -> tuple[Tensor, Tensor]:
    """A scale for each 128 x 128 block. For b: quantise `(N, K)` weights, and pass `.mT` of both."""
    return _quantize(x, BLOCK, BLOCK, dtype)


def _quantize(x: Tensor, rows: int | None, columns: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    _check(x, dtype)
    tied = torch.is_grad_enabled() and x.requires_grad
    return (torch.ops.cute_kernels.quantize if tied else _scale_blocks)(x, rows, columns, dtype)


def _scale_blocks(
    x: Tensor, rows: int | None, columns: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Map the largest magnitude in each block of `rows` x `columns` to the type's. None is a whole axis."""
    largest, (m, n) = torch.finfo(dtype).max, x.shape[-2:]
    blocks = _cut(_cut(x.float(), -1, columns), -3, rows)
    peaks = blocks.abs().amax(dim=(-3, -1), keepdim=True)
    scales = (peaks / largest).clamp(min=torch.finfo(torch.float32).tiny)
    values = (blocks / scales).clamp(-largest, largest).flatten(-4, -3).flatten(-2)
    return values.narrow(-2, 0, m).narrow(-1, 0, n).to(dtype), scales[..., 0, :, 0]


def _cut(x: Tensor, dim: int, size: int | None) -> Tensor:
    """Split an axis into blocks and their elements, filling the last block with zeros.

    Nothing here may branch on the extent: under torch.compile it can be a number that only the device knows.
    """
    extent = x.shape[dim]
    count, size = (1, max(extent, 1)) if size is None else ((extent + size - 1) // size, size)
    missing = count * size - extent
    if torch.compiler.is_compiling() or missing:
        x = pad(x, (0, 0) * (-dim - 1) + (0, missing))
    return x.unflatten(dim, (count, size))


def _save_outline(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


def _backward(ctx: Any, d_values: Tensor, d_scales: Tensor) -> tuple[Tensor | None, ...]:
    return _refuse_gradient(d_scales, ctx.shape, ctx.dtype), None, None, None


@torch.library.custom_op("cute_kernels::quantize_backward", mutates_args=())
def _refuse_gradient(d_scales: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """An operator, so that torch.compile raises when the backward pass runs, and not when it traces it."""
    raise ValueError("quantising has no gradient: quantise x.detach(), or under torch.no_grad()")


_refuse_gradient.register_fake(lambda d_scales, shape, dtype: d_scales.new_empty(shape, dtype=dtype))
_tied = torch.library.custom_op("cute_kernels::quantize", _scale_blocks, mutates_args=())
_tied.register_fake(_scale_blocks)
_tied.register_autograd(_backward, setup_context=_save_outline)


def _check(x: Tensor, dtype: torch.dtype) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x must be a floating-point tensor, such as torch.bfloat16, not {found}")
    if x.ndim not in (2, 3):
        raise ValueError(f"x must be a matrix or a batch of them, not of shape {tuple(x.shape)}")
    if dtype not in FP8:
        raise TypeError(f"dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype}")
    check_before_copy("x", x)
    refuse_tangents(x)
