"""Moves the groups along a contiguous K to 16-byte boundaries, for `batch_invariant`.

TMA starts a group's steps at the boundary before it. So where its first element lay would decide which
products the tensor cores add together, and with that the last bits.
"""

import torch
from torch import Tensor

from ..heuristics.problem import Shape
from .call import Call


def aligned_depth(shape: Shape, size: int) -> int:
    """A K that holds every group of elements of `size` bytes, each filled up to a multiple of 16 bytes."""
    unit = 16 // size
    return (shape.k + min(shape.groups, shape.k) * (unit - 1)) // unit * unit


def aligned(call: Call, depth: int) -> Call:
    """The same product of K-major copies. Zeros fill each group up. It does not wait for the GPU."""
    assert call.offs is not None
    k, unit, ends = call.a.shape[1], 16 // call.a.itemsize, call.offs.long()
    sizes = ends.diff(prepend=ends.new_zeros(1))
    if not ends.is_meta:  # the kernel sees only the new offsets
        valid = (sizes >= 0).all() & (ends >= 0).all() & (ends[-1] <= k)
        torch._assert_async(valid, "offs must not decrease, and must be from 0 to K")
    filled = (sizes + unit - 1) // unit * unit
    new_ends, places = filled.cumsum(0), torch.arange(depth, device=ends.device)
    groups = torch.searchsorted(new_ends, places, right=True).clamp(max=len(ends) - 1)
    sources = places + (ends - sizes - (new_ends - filled))[groups]
    padding, sources = sources >= ends[groups], sources.clamp(0, k - 1)

    def move(x: Tensor) -> Tensor:
        bits = x.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32}[x.itemsize])
        return bits.index_select(1, sources).masked_fill_(padding, 0).view(x.dtype)

    return call._replace(a=move(call.a), b=move(call.b.mT).mT, offs=new_ends.to(call.offs.dtype))
