"""What a K step costs where the kernel decodes quantised weights."""

import numpy as np

from ...device.weights.format import LANE_PAIRS, PlainFormat, WeightFormat
from ...hopper.widening import LEAST_WIDTH
from ..problem import Problem
from .arrays import Array
from .kernels import Kernels
from .rates import Rates

_BAND_ROWS = 64
TMEM_LANES = 128  # Blackwell's instruction takes as long as if it had a row in each
_SMEM_ROWS = 2  # of 128 bytes, that a 16-bit row of a step fills


def widening_time(problem: Problem, kernels: Kernels, columns: Array, rates: Rates) -> Array:
    """Of a step whose MMAs have so many `columns`. Each of an SM's schedulers runs one warp of each band."""
    format = problem.b.format
    assert isinstance(format, WeightFormat)
    bands = kernels.tile["n"] / _BAND_ROWS
    decoding = rates.decoding * (2 * LANE_PAIRS * format.instructions(problem.a.dtype)) + rates.band
    if kernels.blackwell.all():
        return _through_shared_memory(kernels, bands * decoding, columns, rates)
    columns = np.maximum(columns, np.minimum(kernels.tile["m"], LEAST_WIDTH))
    multiplying = rates.widened_mma * columns + rates.picking * isinstance(format, PlainFormat)
    shown = np.where(kernels.alone, rates.unhidden_alone, rates.unhidden)
    each = np.maximum(multiplying, decoding) + shown * np.minimum(multiplying, decoding)
    starved = 1 + rates.widened_shallow / np.maximum(kernels.stages - 2, 1 / 2) ** 2
    return (bands * each + rates.widened_step) * starved


def _through_shared_memory(kernels: Kernels, decoding: Array, columns: Array, rates: Rates) -> Array:
    """Blackwell decodes beside its MMAs. Operands are written, and then read."""
    moved = 2 * _SMEM_ROWS * (kernels.tile["n"] + columns)
    multiplying = rates.mma * _SMEM_ROWS * TMEM_LANES * columns
    return np.maximum(np.maximum(multiplying, decoding), rates.smem * moved)
