"""Moves the groups along a contiguous K to boundaries: of 16 bytes for `batch_invariant`, or of blocks.

TMA starts a group's steps at the boundary before it. So where its first element lay would decide which
products the tensor cores add together, and with that the last bits.
"""

from typing import Any, NamedTuple

import torch
from cutlass import Int32, Int64
from torch import Tensor

from ..device.spaces.alignment import launch_alignment
from ..runtime.targets import target_of
from . import launching
from .call import Call


class Aligned(NamedTuple):
    ends: Tensor  # the new offsets
    places: Tensor  # for each place along the new K its old one, or -1
    gathered: Tensor  # the gather's index there, or -1. With no gather, the `places`


def aligned_depth(k: int, groups: int, unit: int) -> int:
    """A K that holds every group, each filled up to a multiple of `unit` elements."""
    return (k + min(groups, k) * (unit - 1)) // unit * unit if groups else 0


def aligned_places(offs: Tensor, k: int, unit: int, depth: int, gather: Tensor | None = None) -> Aligned:
    """For a new K of this `depth`. The kernels assert on `offs`, since the product sees only the new ends."""
    places = offs.new_empty(depth, dtype=torch.int32)
    gather = gather if k else None
    found = Aligned(offs.new_empty(len(offs)), places, places if gather is None else torch.empty_like(places))
    if len(offs):
        target = target_of(offs, "offs")
        kernel = target.kernel(launch_alignment, (offs.dtype, gather is not None and gather.dtype), _fakes)
        gathered = None if gather is None else found.gathered
        kernel(offs, gather, found.ends, places, gathered, k, unit, target.report())
    else:
        places.fill_(-1)
    return found


def _fakes(dtypes: tuple[Any, Any]) -> tuple[Any, ...]:
    offs, gather = dtypes
    kinds = offs, gather, offs, torch.int32, gather and torch.int32
    *tensors, stream = launching.fake_arguments(tuple((x, 1) if x else None for x in kinds))
    return *tensors, Int32(0), Int32(0), Int64(0), stream


def aligned(call: Call, depth: int) -> Call:
    """The same product of K-major copies. Zeros fill each group up."""
    assert call.offs is not None
    ends, sources, _ = aligned_places(call.offs, call.a.shape[1], 16 // call.a.itemsize, depth)
    padding, sources = sources < 0, sources.clamp(min=0)

    def move(x: Tensor) -> Tensor:
        bits = x.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32}[x.itemsize])
        return bits.index_select(1, sources).masked_fill_(padding, 0).view(x.dtype)

    return call._replace(a=move(call.a), b=move(call.b.mT).mT, offs=ends)
