"""The few kernels that together serve any number of rows, so that a changing batch soon stops compiling."""

import collections
import functools
import math
from collections.abc import Sequence

import numpy as np

from .config import FREE
from .cost_model import Groups, Kernels, Rates, estimate, groups_of
from .problem import Problem
from .rounding import MANY_ROWS, with_extents

_LONGEST, _LONGEST_FOR_MANY = 10, 5
_WORTH_A_KERNEL = 1.0175  # the speed-up at any usual size for which a ragged problem's list grows
# Rows that a dense product may have, each as often as it counts: round numbers, and then those between.
_ROUND = [48, 96, 192, 320, 448, *range(128, 2560, 128), *range(2560, 4096, 512)]
_ROUND += [1, 8, 16, 32, *[64, 128, 256, 384] * 2, 512, 1024, 1536, 2048, *[4096] * 6]
_FEW = [*_ROUND * 3, 1, 8, *range(16, 160, 16), *range(160, 512, 32), *range(512, 1024, 64)]
_MANY = [*range(4352, 8192, 256), *range(8192, 16384, 512), *range(16384, 65537, 8192)]
_MANY += [*[8192] * 6, *[12288, 16384] * 2]
# Where offsets cut the rows: those of four groups, as powers of two, each with its weight.
_RAGGED = {0: 1, 3: 1, 4: 1, 5: 1, 6: 3, 7: 4, 8: 5, 9: 7, 10: 7, 11: 11, 12: 8, 13: 8, 14: 5, 15: 1}
_FEW_GROUPS, _FILLS_A_WAVE = 16, 512


@functools.lru_cache(maxsize=4096)
def shortlist(problem: Problem, kernels: Kernels, sm_count: int, rates: Rates) -> Kernels:
    """For a problem from `rounding.without_rows`. A ragged problem's is no longer than it needs to be."""
    ragged = problem.shape.ragged
    longest = _LONGEST if ragged or problem.shape.m <= MANY_ROWS else _LONGEST_FOR_MANY
    if len(kernels) <= (1 if ragged else longest):
        return kernels
    usage = collections.Counter(_usual_rows(problem))
    times = estimate(problem, _groups_at(problem, list(usage)), kernels, sm_count, rates).time
    excess = np.log(times / times.min(axis=1, keepdims=True))
    weights = np.array(list(usage.values()), np.float32)[:, None]
    losses = excess**2 * weights  # one large loss is worse than two small
    for length in range(1 if ragged else longest, longest + 1):
        chosen = _best_together(losses, length)
        if excess[:, chosen].min(axis=1).max() < math.log(_WORTH_A_KERNEL):
            break
    return kernels.take(chosen)


def _usual_rows(problem: Problem) -> list[int]:
    if not problem.shape.ragged:
        return _FEW if problem.shape.m <= MANY_ROWS else _MANY
    # Where only the device knows the sizes, no number is a sharp edge, and fewer will do.
    groups = problem.shape.groups
    rows = [2, 8, *(max(1, 2**power * groups // 4) for power in collections.Counter(_RAGGED).elements())]
    if groups <= _FEW_GROUPS:  # whose few tiles fill a wave well at one number, and badly at the next
        rows += [3 * count // 2 for count in sorted(set(rows)) if count >= _FILLS_A_WAVE]
    return rows


def _groups_at(problem: Problem, rows: Sequence[int]) -> Groups:
    """With each of `rows` where the model has its values of M."""
    axis = problem.rows_axis
    if axis == "m":
        return groups_of(problem, FREE, rows)
    each = [groups_of(with_extents(problem, **{axis: count}), FREE) for count in rows]
    first = each[0]
    return first._replace(
        number=np.hstack([x.number for x in each]),
        extent={name: np.hstack([x.extent[name] for x in each]) for name in first.extent},
        whole={name: np.hstack([x.whole[name] for x in each]) for name in first.whole},
    )


def _best_together(losses: np.ndarray, length: int) -> list[int]:
    """The columns with the least loss together: greedily, and then each again given the others."""
    chosen: list[int] = []
    for _ in range(5):
        before = chosen
        for _ in range(length):
            others = chosen[len(chosen) == length :]
            best = losses[:, others].min(axis=1, initial=np.inf, keepdims=True)
            chosen = [*others, int(np.minimum(losses, best).sum(axis=0).argmin())]
        if chosen == before:
            break
    return sorted(set(chosen))
