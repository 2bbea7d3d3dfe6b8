"""The formats whose values are FP8. Block scales multiply in fp32, so that a weight is rounded only once."""

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Float16, Float32, Int32, Numeric

from .. import ptx
from ..floats import as_float
from .arithmetic import converted, from_e4m3, from_e8m0, masked
from .format import CHUNK_DEPTH, LANE_PAIRS, PlainFormat, SideTensor, Words

_PICKING = 1  # instructions to load a pair from a plain row


def _fp16_pairs(words: Words) -> Iterator[Int32]:
    return (from_e4m3(x, 0) for x in words["values"])


def _scaled_pairs(words: Words, scales: list[Float32], dtype: type[Numeric]) -> Iterator[Int32]:
    for index, pair in enumerate(_fp16_pairs(words)):
        scale, (low, high) = scales[index * len(scales) // LANE_PAIRS], ptx.unpack(pair, Float16)
        yield ptx.pack(low * scale, high * scale, dtype)


@dataclass(frozen=True)
class Fp8Rows(PlainFormat):
    key = "fp8_row"
    bits = 8
    sides = ()

    def instructions(self, dtype: type[Numeric]) -> float:
        return _PICKING + (1 if dtype is Float16 else 4)

    def pairs(self, words: Words, dtype: type[Numeric]) -> Iterator[Int32]:
        return (converted(pair, Float16, dtype) for pair in _fp16_pairs(words))


@dataclass(frozen=True)
class Fp8Blocks(PlainFormat):
    rows: int  # of a block

    bits = 8

    @property
    def key(self) -> str:  # type: ignore[override]
        return f"fp8_{self.rows}x{CHUNK_DEPTH}"

    @property
    def sides(self) -> tuple[SideTensor, ...]:
        return (SideTensor("scales", 4, CHUNK_DEPTH, self.rows),)

    def instructions(self, dtype: type[Numeric]) -> float:
        return _PICKING + 6

    def pairs(self, words: Words, dtype: type[Numeric]) -> Iterator[Int32]:
        return _scaled_pairs(words, [as_float(words["scales"][0])], dtype)


@dataclass(frozen=True)
class Mxfp8(PlainFormat):
    key = "mxfp8"
    bits = 8
    sides = (SideTensor("scales", 1, 32),)

    def instructions(self, dtype: type[Numeric]) -> float:
        return _PICKING + 6.75

    def pairs(self, words: Words, dtype: type[Numeric]) -> Iterator[Int32]:
        scales = [as_float(masked(x, 0, 0xFFFF0000)) for x in from_e8m0(words["scales"][0])]
        return _scaled_pairs(words, scales, dtype)
