"""Whether a launch would write over its inputs, or write one element of its outputs twice."""

import bisect
import itertools
import types
from collections.abc import Sequence
from operator import lt

import numpy as np
from torch import Tensor

from .description import Description

_MOST_WORK = 10**6  # candidate solutions for numpy's exact test, which takes exponential time at worst


def overwritten(
    inputs: Sequence[Tensor], reaches: Sequence[int], outputs: Sequence[Tensor], written: Sequence[int]
) -> list[int]:
    """The indices of the inputs whose address ranges meet an output's. Outputs reach `written` bytes."""
    found = []
    if len(outputs) == 1:  # as in most calls, which have no time for the sort
        begin = outputs[0].data_ptr()
        end = begin and begin + written[0]
        for index, x in enumerate(inputs):
            if begin - reaches[index] < x.data_ptr() < end:
                found.append(index)
        return found
    begins, ends = _address_ranges(outputs, written)
    for index, x in enumerate(inputs):
        earlier = bisect.bisect_left(begins, x.data_ptr() + reaches[index])
        if reaches[index] and earlier and ends[earlier - 1] > x.data_ptr():
            found.append(index)
    return found


def interleave(tensors: Sequence[Tensor], reaches: Sequence[int]) -> bool:
    """Whether any two address ranges meet. The tensors' elements may still lie apart."""
    begins, ends = _address_ranges(tensors, reaches)
    return any(map(lt, begins[1:], ends))


def _address_ranges(tensors: Sequence[Tensor], reaches: Sequence[int]) -> tuple[list[int], list[int]]:
    """Where they begin, in order, and the furthest end up to each."""
    spans = sorted([span for span in zip(map(Tensor.data_ptr, tensors), reaches, strict=True) if all(span)])
    return [begin for begin, _ in spans], list(itertools.accumulate(map(sum, spans), max))


def overlaps_itself(tensor: Description) -> bool:
    """Strides that are too tangled to decide count as overlapping."""
    if tensor.numel == 0 or _is_orderly(tensor):
        return False
    # Two indices differ first on some axis. Moving both leaves zeros before it, and a zero on it in one.
    array = _outline(tensor, address=1)
    parts = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_meet(part[:1], part[1:]) is not False for part in parts)


def share_elements(x: Tensor, y: Tensor) -> bool:
    """Strides that are too tangled to decide count as sharing."""
    return _meet(*(_outline(Description.of(each), each.data_ptr()) for each in (x, y))) is not False


def overlapping_pair(matrices: Sequence[Tensor]) -> tuple[int, int] | None:
    """The indices of two matrices that are sure to share an element, if there are such."""
    addresses, layouts = [x.data_ptr() for x in matrices], list(map(Description.of, matrices))
    order = sorted((i for i, x in enumerate(layouts) if x.numel), key=addresses.__getitem__)
    begins = np.array([addresses[i] for i in order])
    pitches, widths = np.array([_lines(layouts[i]) for i in order]).reshape(-1, 2).T
    for place, index in enumerate(order):
        later = slice(place + 1, np.searchsorted(begins, begins[place] + layouts[index].reach))
        # Blocks of columns of one matrix all interleave, and their places in its rows tell them apart.
        pitch = np.maximum(np.gcd(pitches[place], pitches[later]), 1)
        shift = (begins[later] - begins[place]) % pitch
        for near in np.flatnonzero((shift < widths[place]) | (pitch - shift < widths[later])):
            second = order[later.start + near]
            if _meet(*(_outline(layouts[i], addresses[i]) for i in (index, second))):
                return min(index, second), max(index, second)
    return None


def _is_orderly(tensor: Description) -> bool:
    """Whether each stride steps over all that the smaller ones reach, as in any slice or transpose."""
    span = 1
    for stride, extent in sorted(zip(tensor.strides, tensor.shape, strict=True)):
        if extent > 1 and stride < span:
            return False
        span += stride * (extent - 1)
    return True


def _lines(matrix: Description) -> tuple[int, int]:
    """The bytes from one line to the next, and those that a line reaches."""
    (inner, length), (outer, _) = sorted(zip(matrix.strides, matrix.shape, strict=True))
    return outer * matrix.dtype.itemsize, (inner * (length - 1) + 1) * matrix.dtype.itemsize


def _outline(tensor: Description, address: int) -> np.ndarray:
    """An array with a tensor's layout. It is never read, so its address may be a GPU's."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{tensor.dtype.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.dtype.itemsize for stride in tensor.strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _meet(one: np.ndarray, other: np.ndarray) -> bool | None:
    try:
        return np.shares_memory(one, other, _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return None
