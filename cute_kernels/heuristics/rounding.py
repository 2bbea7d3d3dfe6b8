"""Rounds a problem's changing extents, so that one rating by the cost model serves many calls."""

import dataclasses
import functools
import math
from bisect import bisect_left
from typing import Any

from ..device.spec import GRANULE
from .problem import Problem

MANY_ROWS = 4096  # a dense product has one shortlist for up to so many, and another for more
_END = 2**32  # of the values of M


def with_extents(problem: Problem, **extents: Any) -> Problem:
    return dataclasses.replace(problem, shape=dataclasses.replace(problem.shape, **extents))


def marks_of_m(problem: Problem) -> list[int]:
    """The values that M is rounded up to."""
    if problem.uneven == "m":
        return _COARSE
    # No tile is cut between two marks. Where A is M-major, the alignment of its rows matters too.
    return _marks(GRANULE // 2 if problem.a.minor == "m" else GRANULE, per_doubling=512)


def without_m(problem: Problem) -> Problem:
    """With an M of 0, and a ragged N or K rounded up by a few percent at most."""
    axis = problem.shape.ragged
    if axis in (None, "m"):
        return with_extents(problem, m=0)
    extent = getattr(problem.shape, axis)
    rounded = _COARSE[bisect_left(_COARSE, extent)]
    if axis in (problem.a.minor, problem.b.minor):  # keep the alignment of the rows
        aligned = rounded // problem.step * problem.step + math.gcd(extent, problem.step) % problem.step
        rounded = aligned if extent > 4 * problem.step else extent
    return with_extents(problem, m=0, **{axis: rounded})


def shortlist_range(problem: Problem) -> range:
    """The Ms that share the problem's shortlist."""
    if problem.shape.ragged:
        return range(_END)
    return range(MANY_ROWS + 1) if problem.shape.m <= MANY_ROWS else range(MANY_ROWS + 1, _END)


def without_rows(problem: Problem) -> Problem:
    """What the numbers of rows that share a shortlist have in common. M is the least of them."""
    if problem.rows_axis == "m":
        return with_rough_k(with_extents(problem, m=shortlist_range(problem).start))
    marks = marks_of_m(problem)
    rounded = with_extents(with_rough_k(problem), m=marks[bisect_left(marks, problem.shape.m)])
    return with_extents(rounded, **{problem.rows_axis: 0})


def with_rough_k(problem: Problem) -> Problem:
    """With only the size and the alignment of its K."""
    k = problem.shape.k
    offset = max(8, math.gcd(k, problem.step)) * (k % problem.step > 0)
    return with_extents(problem, k=(1 << round(math.log2(max(k, 1)))) + offset)


@functools.cache
def _marks(least_gap: int, per_doubling: int) -> list[int]:
    """Powers of two up to `least_gap`, and then its multiples, thinning out."""
    marks = [0, 1]
    while (last := marks[-1]) < _END:
        gap = max(min(least_gap, last), last // per_doubling)
        marks += range(last + gap, 2 * last + 1, gap)
    return marks


_COARSE = _marks(1, per_doubling=32)  # where sizes lie on the device, and no extent is a sharp edge
