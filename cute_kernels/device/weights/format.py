"""What a format of quantised weights tells the kernels that widen it.

K is cut into *chunks* of 128. Four neighbouring lanes hold a row of an MMA's A, each lane every fourth *pair*
of weights, and a warp holds a *strip* of 16 rows.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from cutlass import Float32, Int32, Numeric

from ..floats import as_float
from ..params import FAKE_STRIDED
from ..parts import OperandFormat

CHUNK_DEPTH = 128
STRIP_ROWS = 16
ROW_LANES = 4
UNIT = 16  # bytes: a lane's widest load, and what a bulk copy's addresses and size are multiples of
LANE_PAIRS = CHUNK_DEPTH // 2 // ROW_LANES  # of one row in one chunk

Words = dict[str, list[Int32]]
"""What a lane has loaded of one row in one chunk: its "values", and each side tensor by name."""


class SideTensor(NamedTuple):
    """A tensor that comes with the values, such as the scales. An element covers `rows` x `span` weights."""

    name: str
    size: int  # of an element, in bytes
    span: int = 0  # or zero for all of K
    rows: int = 1

    @property
    def row_bytes(self) -> int:
        """Of one row's elements in one chunk."""
        return self.size * (CHUNK_DEPTH // self.span if self.span else 1)

    def columns(self, k: int) -> int:
        return -(-k // self.span) if self.span else 1


class WeightFormat(OperandFormat):
    """Says which tensors a format has, and how a lane decodes them."""

    step = CHUNK_DEPTH
    bits: ClassVar[int]
    factor: ClassVar[str | None] = None
    """The fp32 side tensor, with an element for each row, that the mainloop is to multiply the sums by."""

    def gain(self, dtype: type[Numeric]) -> float:
        """A power of two that is left to multiply the sums too, where `pairs` gives smaller values."""
        return 1.0

    def row_factor(self, words: Words, dtype: type[Numeric]) -> Float32 | None:
        """What a row's decoded weights have yet to be multiplied by, if anything."""
        if self.factor is None:
            return None if self.gain(dtype) == 1 else Float32(self.gain(dtype))
        return as_float(words[self.factor][0]) * self.gain(dtype)

    @property
    def sides(self) -> tuple[SideTensor, ...]:
        raise NotImplementedError

    def pairs(self, words: Words, dtype: type[Numeric]) -> Iterator[Int32]:
        """A lane's `LANE_PAIRS` pairs of a row, as words of `dtype`. Each is decoded when asked for."""
        raise NotImplementedError

    def instructions(self, dtype: type[Numeric]) -> float:
        """About how many one pair takes."""
        raise NotImplementedError

    def cannot_implement(self, spec: Any) -> str | None:
        if not spec.swap_ab:
            return "quantised weights are the MMA's first operand, so swap_ab must be True"
        return None

    @property
    def row_bytes(self) -> int:
        """Of one row in one chunk, with its side tensors."""
        return CHUNK_DEPTH * self.bits // 8 + sum(x.row_bytes for x in self.sides if x.span)

    @property
    def word_counts(self) -> dict[str, int]:
        """Those of a lane's `Words`. One holds four pairs of 4-bit values, or one pair of bytes."""
        values = LANE_PAIRS // 4 if self.bits == 4 else LANE_PAIRS
        return {"values": values} | {x.name: -(-x.row_bytes // 4) for x in self.sides if x.span}


class PlainFormat(WeightFormat):
    """Weights in the *plain* layout, a checkpoint's. At launch it takes the block scales, if it has any.

    Those are (blocks of K, N), and a row's fill whole chunks. What a row has once is left to the epilogue.
    """

    @property
    def fake(self) -> Any:
        return FAKE_STRIDED if self.sides else None
