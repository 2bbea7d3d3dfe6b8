"""Matrices in one flat buffer, whose sizes and places only the device need know."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..shapes import MOST_EXTENT, MOST_GROUPS
from ..storage import check_before_copy


@dataclass(frozen=True, eq=False)
class GroupedTensor:
    """`groups` matrices in the flat buffer `data`, each contiguous and row-major.

    A dimension without an array is fixed, and `shape` gives every group's extent. One with an array
    varies, and `shape` bounds the sum of the groups' extents. So 8 groups of 4096 rows in all and 64
    columns each are `GroupedTensor(data, (4096, 64), first_dims=rows)`.
    """

    data: Tensor
    shape: tuple[int, int]
    first_dims: Tensor | None = None
    """Each group's rows: int32 or int64, on the device."""
    last_dims: Tensor | None = None
    """Each group's columns."""
    offsets: Tensor | None = None
    """The element of `data` at which each group starts. By default each follows the one before."""
    _: KW_ONLY
    groups: int = None  # type: ignore[assignment]
    """By default the length of the arrays, or without any, as many groups as `data` holds."""
    transposed: bool = False
    """Whether groups are column-major, as in the view that `mT` gives."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, Tensor):
            raise TypeError(f"data must be a tensor, not {type(self.data).__name__}")
        if not self.data.is_contiguous():
            raise ValueError("data must be contiguous: pass data.contiguous(), or take .mT of the result")
        object.__setattr__(self, "shape", _read_shape(self.shape))
        for name, array in self.arrays.items():
            _check_array(name, array, self.data)
        object.__setattr__(self, "groups", self._count())

    @staticmethod
    def pack(matrices: Sequence[Tensor]) -> "GroupedTensor":
        """Copy matrices into a new buffer. A dimension varies only if they differ in it."""
        if not matrices or any(x.ndim != 2 for x in matrices):
            raise ValueError("matrices must be one or more 2-D tensors")
        for x in matrices:
            check_before_copy("a matrix", x)
        data = torch.cat([x.flatten() for x in matrices])
        (rows, first_dims), (columns, last_dims) = (
            (dims[0], None) if len(set(dims)) == 1 else (sum(dims), torch.tensor(dims, device=data.device))
            for dims in zip(*(x.shape for x in matrices), strict=True)
        )
        return GroupedTensor(data, (rows, columns), first_dims, last_dims, groups=len(matrices))

    @property
    def mT(self) -> "GroupedTensor":
        """A view in which every group is transposed."""
        return dataclasses.replace(
            self,
            shape=(self.shape[1], self.shape[0]),
            first_dims=self.last_dims,
            last_dims=self.first_dims,
            transposed=not self.transposed,
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def arrays(self) -> dict[str, Tensor]:
        """Those of the three arrays that it has."""
        arrays = ("first_dims", self.first_dims), ("last_dims", self.last_dims), ("offsets", self.offsets)
        return {name: array for name, array in arrays if array is not None}

    @property
    def fixed(self) -> tuple[int | None, int | None]:
        """Every group's rows and columns, with None for a dimension that varies."""
        rows, columns = self.shape
        return rows if self.first_dims is None else None, columns if self.last_dims is None else None

    def __len__(self) -> int:
        return self.groups

    def unbind(self) -> list[Tensor]:
        """A view of each group. This reads the arrays on the host, so it waits for the device."""
        for name, x in {"data": self.data, **self.arrays}.items():
            check_before_copy(name, x)
        rows, columns = (
            [extent] * self.groups if dims is None else dims.tolist()
            for extent, dims in zip(self.shape, (self.first_dims, self.last_dims), strict=True)
        )
        sizes = [m * n for m, n in zip(rows, columns, strict=True)]
        starts = [0, *itertools.accumulate(sizes)][:-1] if self.offsets is None else self.offsets.tolist()
        for index, (start, m, n) in enumerate(zip(starts, rows, columns, strict=True)):
            if min(m, n) < 0 or (m * n and not 0 <= start <= self.data.numel() - m * n):
                raise ValueError(f"group {index} is {m} x {n} at {start}, which does not lie inside the data")
        flat = [self.data.view(-1)[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        return [
            x.view(n, m).mT if self.transposed else x.view(m, n)
            for x, m, n in zip(flat, rows, columns, strict=True)
        ]

    def _count(self) -> int:
        lengths = {name: len(array) for name, array in self.arrays.items()}
        if self.groups is not None:
            if not isinstance(self.groups, int):
                raise TypeError(f"groups must be an int, such as 8, not {self.groups!r}")
            lengths["groups"] = self.groups
        if len(set(lengths.values())) > 1:
            raise ValueError(f"each array must have one entry for each group, but the counts are {lengths}")
        each, held = self.shape[0] * self.shape[1], self.data.numel()
        if not lengths and (each == 0 or held % each):
            raise ValueError(
                f"data's {held} elements are no whole number of {self.shape} matrices: pass groups"
            )
        groups = next(iter(lengths.values())) if lengths else held // each
        if not 0 <= groups <= MOST_GROUPS:
            raise ValueError(f"groups must be from 0 to {MOST_GROUPS}, not {groups}")
        if not self.arrays and groups * each > held:
            raise ValueError(f"data must hold {groups * each} elements for {groups} groups, not {held}")
        return groups


def _read_shape(shape: object) -> tuple[int, int]:
    if not (isinstance(shape, tuple | list) and len(shape) == 2 and all(isinstance(x, int) for x in shape)):
        raise TypeError(f"shape must be two ints, such as (4096, 64), not {shape!r}")
    if not all(0 <= extent <= MOST_EXTENT for extent in shape):
        raise ValueError(f"each extent of shape must be from 0 to {MOST_EXTENT}, not {tuple(shape)}")
    return shape[0], shape[1]


def _check_array(name: str, array: object, data: Tensor) -> None:
    if not isinstance(array, Tensor) or array.dtype not in (torch.int32, torch.int64):
        found = array.dtype if isinstance(array, Tensor) else type(array).__name__
        raise TypeError(f"{name} must be a tensor of torch.int32 or torch.int64, not {found}")
    if array.ndim != 1:
        raise ValueError(f"{name} must be 1-D, not of shape {tuple(array.shape)}")
    if array.device != data.device:
        raise ValueError(
            f"{name} is on {array.device} but data is on {data.device}: pass {name}.to(data.device)"
        )
