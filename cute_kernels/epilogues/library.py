"""Epilogues that many models need. Each is written as a caller's own would be."""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Float32

from ..device.epilogue.activations import gelu, gelu_slope, magnitude, sigmoid
from .declaration import BoundEpilogue, DeclaredEpilogue, epilogue
from .fields import Pair, Read, Reduce, Write

Unit = Callable[[Float32, Float32], tuple[Float32, Float32, Float32]]
"""Of a gate and an up value: the unit's value, and its two derivatives. The compiler drops what is unused."""

_LIMIT, _SHARPNESS = 7.0, 1.702  # of gpt-oss


@epilogue(residual=Read("mn"), squares=Reduce("m", "add"))
def add_residual(x: Float32, residual: Float32) -> Any:
    """Adds `residual`, and gives each row's sum of squares, from which the next RMSNorm's scale follows."""
    y = x + residual
    return y, dict(squares=y * y)


@epilogue(peak=Reduce("g", "max"))
def amax(x: Float32) -> Any:
    """Leaves the result as it is, and gives each group's largest magnitude."""
    return x, dict(peak=magnitude(x))


class GatedUnit:
    """The epilogues of a unit, for either pairing."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit

    def __call__(self, *, pair: Pair = "halves", saved: Any = None) -> BoundEpilogue:
        """If given, `saved` receives the pre-activation, which has the product's shape."""
        if saved is None:
            return _declared(_forward, self.unit, pair)()
        return _declared(_saving, self.unit, pair)(saved=saved)

    def backward(self, *, saved: Any, gradient: Any, pair: Pair = "halves") -> BoundEpilogue:
        """For the product that makes the gradient of the unit's value. It writes only that of `saved`."""
        return _declared(_backward, self.unit, pair)(saved=saved, gradient=gradient)


def _forward(unit: Unit, gate: Float32, up: Float32) -> Float32:
    return unit(gate, up)[0]


def _saving(unit: Unit, gate: Float32, up: Float32) -> Any:
    return unit(gate, up)[0], dict(saved=(gate, up))


def _backward(unit: Unit, x: Float32, saved: tuple[Float32, Float32]) -> Any:
    _, by_gate, by_up = unit(*saved)
    return dict(gradient=(x * by_gate, x * by_up))


@functools.cache
def _declared(form: Callable[..., Any], unit: Unit, pair: Pair) -> DeclaredEpilogue:
    function: Any = functools.partial(form, unit)
    function.__name__ = unit.__name__ + form.__name__.removesuffix("_forward")
    if form is _backward:
        return epilogue(result=False, saved=Read("mn", pair), gradient=Write(pair))(function)
    fields: Any = {"saved": Write(pair)} if form is _saving else {}
    return epilogue(pair=pair, **fields)(function)


@GatedUnit
def swiglu(gate: Float32, up: Float32) -> tuple[Float32, Float32, Float32]:
    s = sigmoid(gate)
    return gate * s * up, s * (1 + gate * (1 - s)) * up, gate * s


@GatedUnit
def geglu(gate: Float32, up: Float32) -> tuple[Float32, Float32, Float32]:
    return gelu(gate) * up, gelu_slope(gate) * up, gelu(gate)


@GatedUnit
def clamped_swiglu(gate: Float32, up: Float32) -> tuple[Float32, Float32, Float32]:
    g = _where(gate > _LIMIT, _LIMIT, gate)
    u = _where(up > _LIMIT, _LIMIT, _where(up < -_LIMIT, -_LIMIT, up)) + 1
    s = sigmoid(_SHARPNESS * g)
    by_gate = _where(gate > _LIMIT, 0.0, s * (1 + _SHARPNESS * g * (1 - s)) * u)
    return g * s * u, by_gate, _where(magnitude(up) > _LIMIT, 0.0, g * s)


def _where(condition: Boolean, one: Float32 | float, other: Float32) -> Float32:
    return Float32(cutlass.select_(condition, Float32(one), other))
