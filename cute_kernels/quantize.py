"""Quantises a matrix, or a batch of them, to each FP8 recipe.

Each function returns the FP8 values and their fp32 scales, shaped as `scale_a` or `scale_b` takes them,
so that `values * scales` is close to `x`. They are plain torch operations, and never synchronise.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .device.spec import BLOCK
from .shapes import FP8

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
    """Map the largest magnitude in each block of `rows` x `columns` to the type's. None is a whole axis."""
    _check(x, dtype)
    largest = torch.finfo(dtype).max
    blocks = _cut(_cut(x.detach().float(), -1, columns), -3, rows)
    peaks = blocks.abs().amax(dim=(-3, -1), keepdim=True)
    scales = (peaks / largest).clamp(min=torch.finfo(torch.float32).tiny)
    values = (blocks / scales).clamp(-largest, largest).flatten(-4, -3).flatten(-2)
    return values[..., : x.shape[-2], : x.shape[-1]].to(dtype), scales[..., 0, :, 0]


def _cut(x: Tensor, dim: int, size: int | None) -> Tensor:
    """Split an axis into blocks and their elements, filling the last block with zeros."""
    extent = x.shape[dim]
    count, size = (1, max(extent, 1)) if size is None else (-(-extent // size), size)
    if missing := count * size - extent:
        x = pad(x, (0, 0) * (-dim - 1) + (0, missing))
    return x.unflatten(dim, (count, size))


def _check(x: Tensor, dtype: torch.dtype) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x must be a floating-point tensor, such as torch.bfloat16, not {found}")
    if x.ndim not in (2, 3):
        raise ValueError(f"x must be a matrix or a batch of them, not of shape {tuple(x.shape)}")
    if dtype not in FP8:
        raise TypeError(f"dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype}")
