"""Whether the elements of outputs share memory. Their address ranges may interleave though they do not."""

import types
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .storage import reach

_MOST_WORK = 10**6  # candidate solutions for numpy's exact test, which takes exponential time at worst


def overlaps_itself(tensor: Tensor) -> bool:
    """Strides that are too tangled to decide count as overlapping."""
    if tensor.numel() == 0 or _is_orderly(tensor):
        return False
    # Two indices differ first on some axis. Moving both leaves zeros before it, and a zero on it in one.
    array = _outline(tensor, address=1)
    parts = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_meet(part[:1], part[1:]) is not False for part in parts)


def overlapping_pair(matrices: Sequence[Tensor]) -> tuple[int, int] | None:
    """The indices of two matrices that are sure to share an element, if there are such."""
    order = sorted((i for i, x in enumerate(matrices) if x.numel()), key=lambda i: matrices[i].data_ptr())
    begins = np.array([matrices[i].data_ptr() for i in order])
    pitches, widths = np.array([_lines(matrices[i]) for i in order]).reshape(-1, 2).T
    for place, index in enumerate(order):
        one = matrices[index]
        later = slice(place + 1, np.searchsorted(begins, begins[place] + reach(one)))
        # Blocks of columns of one matrix all interleave, and their places in its rows tell them apart.
        pitch = np.maximum(np.gcd(pitches[place], pitches[later]), 1)
        shift = (begins[later] - begins[place]) % pitch
        for near in np.flatnonzero((shift < widths[place]) | (pitch - shift < widths[later])):
            other = matrices[second := order[later.start + near]]
            if _meet(_outline(one, one.data_ptr()), _outline(other, other.data_ptr())):
                return min(index, second), max(index, second)
    return None


def _is_orderly(tensor: Tensor) -> bool:
    """Whether each stride steps over all that the smaller ones reach, as in any slice or transpose."""
    span = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride < span:
            return False
        span += stride * (extent - 1)
    return True


def _lines(matrix: Tensor) -> tuple[int, int]:
    """The bytes from one line to the next, and those that a line reaches."""
    (inner, length), (outer, _) = sorted(zip(matrix.stride(), matrix.shape, strict=True))
    return outer * matrix.itemsize, (inner * (length - 1) + 1) * matrix.itemsize


def _outline(tensor: Tensor, address: int) -> np.ndarray:
    """An array with a tensor's layout. It is never read, so its address may be a GPU's."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _meet(one: np.ndarray, other: np.ndarray) -> bool | None:
    try:
        return np.shares_memory(one, other, _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return None
