"""Floating-point arithmetic, and conversions between all types.

The approximate instructions are computed to full precision.
"""

import dataclasses
import functools
import operator

import numpy as np

from ..errors import UnsupportedError
from ..formats import F32, FORMATS, UNSIGNED, Array, Format
from ..warp import Step
from .lanewise import Function, lanewise
from .table import Instruction, instruction, width_of

_FUNCTIONS: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "mad": lambda a, b, c: a.astype(np.float64) * b + c,
    "neg": operator.neg,
    "abs": abs,
    "min": lambda *operands: functools.reduce(np.fmin, operands),
    "max": lambda *operands: functools.reduce(np.fmax, operands),
    "min.NaN": lambda *operands: functools.reduce(np.minimum, operands),
    "max.NaN": lambda *operands: functools.reduce(np.maximum, operands),
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_TO_INTEGER: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_LARGEST = {"f16": 65504.0, "bf16": 3.3895313892515355e38, "e4m3": 448.0, "e5m2": 57344.0}
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _then(function: Function, after: Function) -> Function:
    return lambda *operands: after(function(*operands))


def _flush(numbers: Array) -> Array:
    return numbers * ~(abs(numbers) < _SMALLEST_NORMAL) if numbers.dtype.kind == "f" else numbers


def flushing(op: Instruction, function: Function) -> Function:
    """With `.ftz`, subnormal operands and results count as zero."""
    return (lambda *operands: _flush(function(*map(_flush, operands)))) if op.take("ftz") else function


def _rounding(op: Instruction, result: Format, function: Function) -> Function:
    """Apply the qualifiers that shape a result. `Format.encode` then rounds to nearest even."""
    if op.take("sat"):
        function = _then(function, lambda x: np.fmin(np.fmax(x, 0), 1))
    if op.take("relu"):
        function = _then(function, lambda x: np.maximum(x, 0))
    if op.take("satfinite"):
        largest = _LARGEST.get(result.name.removesuffix("x2"), np.finfo(np.float32).max)
        function = _then(function, lambda x: np.clip(x, -largest, largest))
    op.ignore("rn", "approx", "full")
    if result.name in ("f32", "f32x2") and (mode := op.take("rz", "rm", "rp")):
        return lambda *operands: _round_directed(function(*(x.astype(np.float64) for x in operands)), mode)
    return function


def _round_directed(exact: Array, mode: str) -> Array:
    nearest = exact.astype(np.float32)
    toward = np.float32({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode])
    overshot = {"rz": abs(nearest) > abs(exact), "rm": nearest > exact, "rp": nearest < exact}[mode]
    return np.where(overshot, np.nextafter(nearest, toward), nearest)


def _on_magnitudes(function: Function) -> Function:
    """The result's sign is the product of the operands'."""
    return lambda a, b: np.copysign(function(abs(a), abs(b)), np.copysign(1, a) * np.copysign(1, b))


def arithmetic(op: Instruction, format: Format) -> Step:
    function = _FUNCTIONS[f"{op.name}.NaN" if op.name in ("min", "max") and op.take("NaN") else op.name]
    if op.take("xorsign") and op.take("abs"):
        function = _on_magnitudes(function)
    sources = [format] * (len(op.operands) - 1)
    if half := op.take("f16", "bf16"):  # Mixed precision: only the last operand is fp32.
        sources[:-1] = [FORMATS[half]] * (len(sources) - 1)
    return lanewise(op, format, sources, flushing(op, _rounding(op, format, function)))


@instruction("fma", "copysign", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh")
def float_only(op: Instruction) -> Step:
    return arithmetic(op, op.format())


@instruction("cvt")
def convert(op: Instruction) -> Step:
    result, source = op.format(), op.format()
    if not result.is_float:
        return _convert_to_integer(op, result, source)
    function: Function = _interleave if len(op.operands) == 3 else lambda x: x
    if mode := op.take(*_TO_INTEGER):
        function = _TO_INTEGER[mode]
    if result.name == "tf32" and op.take("rna"):
        function, result = _round_ties_away, F32
    if not source.is_float:
        function = _then(function, lambda x: x.astype(np.float64))
    function = flushing(op, _rounding(op, result, function))
    return lanewise(op, result, [source] * (len(op.operands) - 1), function)


def _interleave(high: Array, low: Array) -> Array:
    pairs = np.empty(64, high.dtype)
    pairs[0::2], pairs[1::2] = low, high
    return pairs


def _round_ties_away(numbers: Array) -> Array:
    rounded = (numbers.view(np.uint32) + 0x1000 >> 13 << 13).view(np.float32)
    return np.where(np.isnan(numbers), numbers, rounded)


def _convert_to_integer(op: Instruction, result: Format, source: Format) -> Step:
    if len(op.operands) != 2:
        raise UnsupportedError("cvt of several values to integers is not simulated")
    dtype = result.lanes(0).dtype
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    bits = width_of(op.key(0))  # A register wider than the type receives an extended value.
    register = dataclasses.replace(result, bits=bits, encode=lambda x: x.astype(dtype).astype(UNSIGNED[bits]))

    def saturate(numbers: Array) -> Array:
        return np.array([int(min(max(x, low), high)) if x == x else 0 for x in numbers.tolist()], dtype)

    if source.is_float:
        op.ignore("sat")
        to_integer = flushing(op, _TO_INTEGER[op.require(_TO_INTEGER)])
        return lanewise(op, register, [source], _then(to_integer, saturate))
    if op.take("sat"):
        return lanewise(op, register, [source], saturate)
    return lanewise(op, register, [source], lambda x: x, lambda x: _wrap(_wrap(x, source), result))


def _wrap(number: int, format: Format) -> int:
    sign = format.is_signed << format.bits - 1
    return (number + sign) % (1 << format.bits) - sign
