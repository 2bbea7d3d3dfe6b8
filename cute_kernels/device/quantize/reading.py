"""A thread's run of eight elements in a row of floats, and of their codes."""

import functools
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Numeric

from .. import ptx
from ..params import Strided
from ..weights.arithmetic import word
from .peaks import peak_of

RUN = 8


class LoadedRun(NamedTuple):
    """As it was loaded: in 16 bits, a thread can hold twice as many."""

    words: list[Any]
    dtype: type[Numeric]

    @property
    def values(self) -> list[Float32]:
        return [value for each in self.words for value in self._unpacked(each)]

    @property
    def peak(self) -> Float32:
        return peak_of(self._unpacked(functools.reduce(self._larger, self.words)))

    def larger(self, other: "LoadedRun") -> "LoadedRun":
        """The larger magnitude in each place, with any sign."""
        return LoadedRun(list(map(self._larger, self.words, other.words)), self.dtype)

    def _unpacked(self, bits: Any) -> list[Float32]:
        return [bits] if self.dtype is Float32 else ptx.unpack(bits, self.dtype)

    def _larger(self, one: Any, other: Any) -> Any:
        if self.dtype is Float32:
            return peak_of([one, other])
        return word(f"max.NaN.xorsign.abs.{ptx.TYPE_NAMES[self.dtype]}x2 $0, $1, $2;", one, other)


def load_run(x: cute.Tensor, wide: bool, group: Int32, row: Int32, column: Int32, live: Boolean) -> LoadedRun:
    """Zeros unless `live`, and past the row's end. If `wide`, rows are whole runs on 16-byte boundaries."""
    source, dtype, columns = Strided.of(x), x.element_type, Int32(x.shape[2])
    start = source.at(group, row, column)
    if not wide:
        places = ((start + i * source.column, live & (column + i < columns)) for i in range(RUN))
        return LoadedRun([ptx.load_float(address, dtype, inside) for address, inside in places], Float32)
    live &= column < columns
    if dtype is Float32:
        return LoadedRun(ptx.load_if(start, live, Float32) + ptx.load_if(start + 16, live, Float32), dtype)
    return LoadedRun(ptx.load_if(start, live), dtype)


def store_run(address: Int64, words: list[Int32], live: Boolean) -> None:
    vector = ".v2" if len(words) == 2 else ""
    ptx.asm(
        f"@$1 st.global{vector}.b32 [$0], {ptx.registers(2, len(words))};", address, Boolean(live), *words
    )
