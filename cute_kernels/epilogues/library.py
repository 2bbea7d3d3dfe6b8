"""Epilogues that many models need. Each is written as a caller's own would be."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32

from ..device.epilogue.activations import gelu, gelu_slope, magnitude, sigmoid
from .declaration import BoundEpilogue, DeclaredEpilogue, epilogue
from .fields import Pair, Read, Reduce, Write

Unit = Callable[[Float32, Float32], tuple[Float32, Float32, Float32]]
"""Of a gate and an up value: the unit's value, and its two derivatives. The compiler drops what is unused."""

_LIMIT, _SHARPNESS = 7.0, 1.702  # of gpt-oss


@epilogue(saved=Read("mn"), residual=Read("mn"), d_squares=Read("m"), d_residual=Write())
def add_residual_backward(x: Float32, saved: Float32, residual: Float32, d_squares: Float32) -> Any:
    d_y = x + 2 * (saved + residual) * d_squares
    return d_y, dict(d_residual=d_y)


@epilogue(residual=Read("mn"), squares=Reduce("m", "add"), backward=add_residual_backward)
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
        self._halves, self._adjacent = _declare(unit, "halves"), _declare(unit, "adjacent")

    def __call__(self, *, pair: Pair = "halves", saved: Any = None) -> BoundEpilogue:
        """If given, `saved` receives the pre-activation, which has the product's shape."""
        forms = self._forms(pair)
        return forms.forward() if saved is None else forms.saving(saved=saved)

    def backward(self, *, saved: Any, gradient: Any, pair: Pair = "halves") -> BoundEpilogue:
        """For the product that makes the gradient of the unit's value. It writes only that of `saved`."""
        return self._forms(pair).backward(saved=saved, gradient=gradient)

    def _forms(self, pair: Pair) -> "_Forms":
        if pair not in ("halves", "adjacent"):
            raise ValueError(f"pair must be 'halves' or 'adjacent', not {pair!r}")
        return self._halves if pair == "halves" else self._adjacent


def _forward(unit: Unit, gate: Float32, up: Float32) -> Float32:
    return unit(gate, up)[0]


def _saving(unit: Unit, gate: Float32, up: Float32) -> Any:
    return unit(gate, up)[0], dict(saved=(gate, up))


def _backward(unit: Unit, x: Float32, saved: tuple[Float32, Float32]) -> Any:
    _, by_gate, by_up = unit(*saved)
    return dict(gradient=(x * by_gate, x * by_up))


def _saving_backward(unit: Unit, x: Float32, saved: Any, d_saved: Any) -> Any:
    d_gate, d_up = _backward(unit, x, saved)["gradient"]
    return dict(gradient=(d_gate + d_saved[0], d_up + d_saved[1]))


class _Forms(NamedTuple):
    forward: DeclaredEpilogue
    saving: DeclaredEpilogue
    backward: DeclaredEpilogue


def _declare(unit: Unit, pair: Pair) -> _Forms:
    def declare(form: Callable[..., Any], **fields: Any) -> DeclaredEpilogue:
        function: Any = functools.partial(form, unit)
        function.__name__ = unit.__name__ + form.__name__.removesuffix("_forward")
        return epilogue(**fields)(function)

    both, written = Read("mn", pair), Write(pair)
    backward = declare(_backward, result=False, saved=both, gradient=written)
    of_saving = declare(_saving_backward, result=False, saved=both, d_saved=both, gradient=written)
    forward = declare(_forward, pair=pair, backward=backward)
    return _Forms(forward, declare(_saving, pair=pair, saved=written, backward=of_saving), backward)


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
