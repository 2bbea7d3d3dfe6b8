"""How each format finds a block's scale from its *peak*, the largest magnitude, and rounds the values."""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float16, Float32, Int32, Int64

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose
from .. import ptx
from ..floats import as_float, computed, larger, magnitude, pick
from ..weights.arithmetic import from_e4m3, masked, word

LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0}
_TINY, _HUGE = 2.0**-126, 3.4028234663852886e38  # of fp32's normal numbers
_NAN, _BITS_OF_2_TO_23 = 0x7FFFFFFF, 0x4B000000
_E2M1_LINES = (2, 0), (1, 2), (0.5, 4)  # the slope of each, and its start


class PowerOfTwo(NamedTuple):
    inverse: Float32

    def divide(self, x: Float32) -> Float32:
        return _product(x, self.inverse)


class Divisor(NamedTuple):
    """Rounds as a division does: it corrects the product with the reciprocal by its exact remainder.

    The `gain` first moves both sides away from the subnormal numbers, where that remainder is not exact.
    """

    gain: Float32
    inverse: Float32
    finite: Float32

    @staticmethod
    def of(scale: Float32) -> "Divisor":
        gain = pick(scale < 2.0**-60, 2.0**64, 1.0)
        scale = _product(scale, gain)
        finite = computed("min.f32 $0, $1, $2;", scale, _HUGE)
        return Divisor(gain, computed("rcp.rn.f32 $0, $1;", scale), finite)

    def divide(self, x: Float32) -> Float32:
        text = """{.reg .f32 x, q, r; mul.rn.f32 x, $1, $2; mul.rn.f32 q, x, $3; neg.f32 x, x;
            fma.rn.f32 r, q, $4, x; neg.f32 r, r; fma.rn.f32 $0, r, $3, q;}"""
        return computed(text, x, *self)


class Scale(NamedTuple):
    bits: Int32  # as it is stored
    divisor: PowerOfTwo | Divisor

    def divisor_of(self, lane: Int32) -> PowerOfTwo | Divisor:
        """That of another lane's scale."""
        return type(self.divisor)(*(cute.arch.shuffle_sync(x, lane) for x in self.divisor))


@dataclass(frozen=True)
class Encoding(Traced):
    """`element` is PTX's name of the values' type. `block` is how many of them in a row share a scale."""

    element: str
    block: int

    scale_bytes: ClassVar[int] = 1

    @property
    def bits(self) -> int:
        return 4 if self.element == "e2m1" else 8

    def scale(self, peak: Float32, outer: Float32 | None) -> Scale:
        raise NotImplementedError

    def words(self, ratios: list[Float32], arch: str) -> list[Int32]:
        """The codes of values that have been divided by their scales, the first in the lowest bits."""
        each = 32 // self.bits
        runs = [ratios[i : i + each] for i in range(0, len(ratios), each)]
        if self.bits == 8:
            return [_converted(run, self.element, "b16") for run in runs]
        return [_e2m1_by_steps(run) if arch == "sm_90a" else _converted(run, "e2m1", "b8") for run in runs]

    def store_scale(self, address: Int64, bits: Int32, live: Boolean) -> None:
        ptx.asm(f"@$2 st.global.u{8 * self.scale_bytes} [$0], $1;", address, bits, Boolean(live))


@dataclass(frozen=True)
class FloatScaled(Encoding):
    """An fp32 scale, which maps the peak to the type's largest value."""

    scale_bytes = 4

    def scale(self, peak: Float32, outer: Float32 | None) -> Scale:
        scale = larger(_quotient(peak, LARGEST[self.element]), _TINY)
        return Scale(word("mov.b32 $0, $1;", scale), Divisor.of(scale))


@dataclass(frozen=True)
class PowerScaled(Encoding):
    """An e8m0 scale: the least power of two with which nothing saturates."""

    def scale(self, peak: Float32, outer: Float32 | None) -> Scale:
        """If the peak's mantissa exceeds that of the type's largest value, it carries into the exponent."""
        exponent, mantissa = (8, 0x600000) if self.element == "e4m3" else (2, 0x400000)
        text = (
            "mov.b32 $0, $1; add.u32 $0, $0, $2; shr.u32 $0, $0, 23; sub.s32 $0, $0, $3; max.s32 $0, $0, 0;"
        )
        power, finite = word(text, peak, 0x7FFFFF - mantissa, exponent), peak <= _HUGE
        inverse = as_float(choose(finite, (254 - power) << 23, _NAN))
        return Scale(choose(finite, power, 255), PowerOfTwo(inverse))


@dataclass(frozen=True)
class TwiceScaled(Encoding):
    """An e4m3 scale, beside an fp32 `outer` one that is given."""

    def scale(self, peak: Float32, outer: Float32 | None) -> Scale:
        assert outer is not None
        wanted = _quotient(_quotient(peak, LARGEST[self.element]), outer)
        wanted = pick(peak <= _HUGE, larger(wanted, 2.0**-9), as_float(Int32(_NAN)))
        bits = _converted([wanted, *[Float32(0)] * 3], "e4m3", "b16")
        scale, _ = ptx.unpack(from_e4m3(bits, 0), Float16)
        return Scale(bits, Divisor.of(_product(scale, outer)))


def _product(x: Float32, y: Float32) -> Float32:
    return computed("mul.rn.f32 $0, $1, $2;", x, y)


def _quotient(x: Float32, by: Float32 | float) -> Float32:
    return computed("div.rn.f32 $0, $1, $2;", x, by)


def _converted(values: list[Float32], element: str, pair: str) -> Int32:
    """`pair` is the type of a register that holds two codes."""
    names = [f"p{i}" for i in range(len(values) // 2)]
    lines = [
        f"cvt.rn.satfinite.{element}x2.f32 {x}, ${2 * i + 2}, ${2 * i + 1};" for i, x in enumerate(names)
    ]
    listed = ", ".join(names)
    return word(f".reg .{pair} {listed}; {' '.join(lines)} mov.b32 $0, {{{listed}}};", *values)


def _e2m1_by_steps(values: list[Float32]) -> Int32:
    """Hopper has no such conversion. A code grows with the magnitude along three lines, each less steep.

    Adding 2^23 rounds a line's value to its last bits. A funnel shift collects each value's first four bits,
    which start with its sign.
    """
    line = "fma.rn.f32 $0, $1, $2, $3;"
    codes = signs = Int32(0)
    for x in reversed(values):
        lines = [computed(line, magnitude(x), slope, 2**23 + start) for slope, start in _E2M1_LINES]
        code = functools.reduce(functools.partial(computed, "min.f32 $0, $1, $2;"), lines, 2**23 + 7)
        codes = word("mov.b32 $0, $1; mad.lo.u32 $0, $2, 16, $0;", code, codes)
        signs = word("mov.b32 $0, $1; shf.l.wrap.b32 $0, $0, $2, 4;", x, signs)
    exponents = sum(_BITS_OF_2_TO_23 << 4 * i for i in range(len(values))) % 2**32
    return word("sub.u32 $0, $1, $2;", codes, exponents) | masked(signs, 0, 0x88888888)
