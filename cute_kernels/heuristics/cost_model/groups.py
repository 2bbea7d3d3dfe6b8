"""A problem's groups, sorted into a few kinds that the model rates."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...device.parts import Axis
from ..config import Config
from ..problem import Problem
from .arrays import Array, floats

_AXES: tuple[Axis, ...] = ("m", "n", "k")
_MOST_SHAPES = 32  # of a list, that are each rated on their own
_DEPTH_CLASSES = 3  # beyond that: the deepest half of the range of K, the next quarter, and the rest


class Groups(NamedTuple):
    number: Array  # of each kind
    extent: dict[Axis, Array]  # of one, on average
    whole: dict[Axis, Array]  # the tensors' extents, as integers
    members: dict[Axis, tuple[Array, Array]]
    """Where a kind has several shapes: their extents, and the weight of each in each kind's average."""
    guessed: bool  # whether the grid is sized by a bound on the tiles, and not by their number

    def tiles(self, axis: Axis, size: Array) -> Array:
        """How many tiles of each size it takes to cover a group's extent, on average."""
        if not self.members:
            return np.ceil(self.extent[axis] / size)
        (extents, weights), sizes = self.members[axis], np.array(sorted(set(size.tolist())), np.float32)
        # Not with @, which may start BLAS's threads.
        means = np.einsum("kg,sg->ks", weights, np.ceil(extents / sizes[:, None]))
        return means[:, None].take(sizes.searchsorted(size), axis=-1)


def groups_of(problem: Problem, config: Config, rows: Sequence[int] = ()) -> Groups:
    """With `rows`, for each of those in place of the problem's M."""
    shape = problem.shape
    whole = {axis: np.array([[[getattr(shape, axis)]]]) for axis in _AXES}
    if problem.group_shapes:
        return _of_list(problem.group_shapes, whole)
    if rows:
        whole["m"] = np.array(rows)[None, :, None]
    number, extent = floats([[[shape.groups]]]), {axis: floats(whole[axis]) for axis in _AXES}
    if axis := problem.space.ragged:
        hint = getattr(config, f"avg_{axis}")
        parts = max(shape.groups, 1) if shape.ragged else 1
        extent[axis] = np.minimum(extent[axis], floats(min(hint, 2**31))) if hint else extent[axis] / parts
    extent = {axis: np.maximum(x, 1e-3) for axis, x in extent.items()}
    if axis and problem.uneven in ("m", "n"):
        occupied = -np.expm1(-extent[axis])  # with few rows, most groups are empty
        number, extent[axis] = number * occupied, extent[axis] / occupied
    return Groups(number, extent, whole, {}, bool(problem.uneven))


def _of_list(group_shapes: Sequence[tuple[int, int, int]], whole: dict[Axis, Array]) -> Groups:
    counts = collections.Counter(group_shapes)
    number = floats(list(counts.values()))
    m, n, k = np.fromiter(itertools.chain(*counts), np.float32).reshape(-1, 3).T.copy().clip(1e-3)
    members = {}
    if len(counts) > _MOST_SHAPES:
        classes = np.minimum(np.log2(k.max() / k), _DEPTH_CLASSES - 1).astype(int)
        classes[k.argmax()] = -1  # the deepest group may decide the time alone
        weights = number * (classes == np.array(sorted(set(classes.tolist())))[:, None])
        number = weights.sum(axis=1)
        # With these weights, a kind's average shape has the area and the volume of its members.
        for axis, extents in zip(_AXES, (m, n, k), strict=True):
            members[axis] = extents, weights / weights.sum(axis=1, keepdims=True)
            weights = weights * extents
        m, n, k = ((weights * extents).sum(axis=1) for extents, weights in members.values())
    extent = {axis: x[:, None, None] for axis, x in zip(_AXES, (m, n, k), strict=True)}
    return Groups(number[:, None, None], extent, whole, members, False)
