"""The operations of a reduction, on fp32 values."""

import math
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32

from .. import ptx

NEUTRAL = {"add": 0.0, "max": -math.inf, "logsumexp": -math.inf}
"""What each gives for no terms."""

Combine = Callable[[Float32, Float32], Float32]


def add(a: Float32, b: Float32) -> Float32:
    """With its rounding named, so that the compiler cannot fuse a product into it in only some kernels."""
    return _pure("add.rn.f32 $0, $1, $2;", a, b)


def larger(a: Float32, b: Float32) -> Float32:
    return _pure("max.NaN.f32 $0, $1, $2;", a, b)


def shift_for(peak: Float32) -> Float32:
    """What a logsumexp takes off its terms: their maximum, unless that is not finite."""
    return Float32(cutlass.select_(_pure("abs.f32 $0, $1;", peak) < math.inf, peak, Float32(0)))


def exp_from(term: Float32, shift: Float32) -> Float32:
    return _pure(
        "ex2.approx.ftz.f32 $0, $1;", _pure("sub.rn.f32 $0, $1, $2;", term, shift) * math.log2(math.e)
    )


def log_from(total: Float32, shift: Float32) -> Float32:
    log2 = _pure("lg2.approx.ftz.f32 $0, $1;", total)
    return _pure("fma.rn.f32 $0, $1, $2, $3;", log2, Float32(math.log(2)), shift)


def _pure(text: str, *inputs: Float32) -> Any:
    return ptx.asm(text, *inputs, returns=[Float32], pure=True)[0]
