"""The built-in activations. Like an author's own, each maps one fp32 value to another."""

import math
from collections.abc import Callable

from cutlass import Float32

from .. import ptx

Activation = Callable[[Float32], Float32]

# log2 of the normal distribution's tail beyond x, fitted on [0, 6]: GELU is then within 1e-6.
_LOG2_TAIL = (-0.000492282757, 0.00722468031, -0.0521982032, -0.459563816, -1.15099584, -1.00000605)


def relu(x: Float32) -> Float32:
    return _instruction("max.NaN.f32 $0, $1, 0f00000000;", x)


def silu(x: Float32) -> Float32:
    return x * _instruction("rcp.approx.ftz.f32 $0, $1;", 1.0 + _exp2(x * -math.log2(math.e)))


def gelu(x: Float32) -> Float32:
    """The erf form, as `max(x, 0) - |x| * tail(|x|)`."""
    size = _instruction("{.reg .f32 t; abs.f32 t, $1; min.f32 $0, t, 0f40C00000;}", x)
    exponent = Float32(_LOG2_TAIL[0])
    for coefficient in _LOG2_TAIL[1:]:
        exponent = exponent * size + coefficient
    return relu(x) - size * _exp2(exponent)


def key_of(activation: Activation) -> str:
    """Its name in a tuning file, which is the function's own: so the built-in ones must keep theirs."""
    return getattr(activation, "__name__", "activation")


def _exp2(x: Float32) -> Float32:
    return _instruction("ex2.approx.ftz.f32 $0, $1;", x)


def _instruction(text: str, x: Float32) -> Float32:
    return ptx.asm(text, x, returns=[Float32], pure=True)[0]
