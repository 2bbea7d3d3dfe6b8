"""How a lane picks its pairs out of a row of weights in the plain layout."""

from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from ...schedulers import Traced
from ...schedulers.spaces.tiling import div, least
from .. import ptx
from ..params import Strided
from .arithmetic import word
from .format import CHUNK_DEPTH, ROW_LANES, UNIT, PlainFormat, Words


def load_values(format: PlainFormat, unit: Callable[[int], Any]) -> list[Int32]:
    """Of one chunk. `unit` gives the address, in shared or global memory, of 16 of the row's bytes."""
    lane, words = cute.arch.lane_idx() & (ROW_LANES - 1), []
    for index in range(CHUNK_DEPTH * format.bits // 8 // UNIT):
        if format.bits == 8:
            start = unit(index) + 2 * lane
            words += [x for offset in (0, UNIT // 2) for x in ptx.load_bytes(start + offset, 2)]
        else:
            quad, selector = ptx.load(unit(index), Int32, 4), 0x40 + 0x11 * lane
            halves = [word("prmt.b32 $0, $1, $2, $3;", *quad[i : i + 2], selector) for i in (0, 2)]
            words.append(word("prmt.b32 $0, $1, $2, 0x5410;", *halves))
    return words


class PlainMatrices(Traced):
    """`values` is (groups, n, bytes), in whole units. `scales` is (groups, blocks of n, bytes)."""

    def __init__(self, format: PlainFormat, values: cute.Tensor, scales: cute.Tensor | None) -> None:
        self.format = format
        self._values, self._scales = values, scales

    def load(self, group: Int32, chunk: Int32, row: Int32) -> Words:
        """Past the matrix it repeats the last row, and a row's last unit."""
        format, (_, n, size) = self.format, self._values.shape
        row, first = least(row, Int32(n) - 1), chunk * (CHUNK_DEPTH * format.bits // 8)
        start = Strided.of(self._values).at(group, row)
        words = {"values": load_values(format, lambda i: start + Int64(least(first + UNIT * i, size - UNIT)))}
        for side in format.sides:
            address = Strided.of(self._scales).at(group, div(row, side.rows), chunk * side.row_bytes)
            words[side.name] = ptx.load_bytes(address, side.row_bytes)
        return words
