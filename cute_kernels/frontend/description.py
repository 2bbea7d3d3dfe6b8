"""Describes tensors. Calls are validated and planned from their descriptions alone."""

import math
from operator import mul
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Description(NamedTuple):
    """All of a tensor that a plan may depend on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    place: Any = None  # its GPU's index; its device if it has no memory, so that it matches none that has
    misalignment: int = 0  # its address, modulo 16
    negated: bool = False
    kind: type = Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls._make(signature_of(tensor, []))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> int:
        return reach_of(self.shape, self.strides, self.dtype.itemsize)

    def stride(self) -> tuple[int, ...]:
        """As a tensor has it, so that this can stand in for one whose values are not read."""
        return self.strides


def signature_of(tensor: Tensor, rooms: list[int]) -> tuple[Any, ...]:
    """The fields of a `Description`, as a plain tuple, which is faster to make.

    It also adds to `rooms` the bytes that the tensor's storage has from its first element on: resizing a
    storage changes nothing else that a tensor shows.
    """
    storage = tensor.untyped_storage()
    at, room = storage.data_ptr(), storage.nbytes()
    place = tensor.get_device() if at else tensor.device
    offset: Any = tensor.storage_offset()
    if offset:
        offset *= tensor.itemsize
        at, room = at + offset, room - offset
    rooms.append(room)
    return tensor.shape, tensor.stride(), tensor.dtype, place, at & 15, tensor.is_neg(), type(tensor)


def reach_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return 0 if 0 in shape else (sum(map(mul, shape, strides)) - sum(strides) + 1) * itemsize


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those of a contiguous matrix, or of a contiguous batch."""
    row = shape[-1] or 1
    return (row, 1) if len(shape) == 2 else ((shape[1] or 1) * row, row, 1)
