"""Which columns of B make which columns of D. The loader and the epilogue both follow this mapping.

Each column of D has one or more *inputs* among B's columns: with a gated activation, a gate and the value
that it multiplies. A tile for `width` columns of D holds `width` columns of each input, side by side.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass import Int32

from ..schedulers import Traced
from ..schedulers.spaces.tiling import div


@dataclass(frozen=True)
class ColumnMap(Traced):
    """The identity, and the base of the other mappings. Columns are ints, or integers on the device."""

    key: ClassVar[str] = ""  # in a tuning file, where it stands for the activation
    inputs: ClassVar[int] = 1

    def source(self, which: Any, column: Any, columns: Any) -> Any:
        """The column of B that is input `which` of a `column` of D, which has `columns` in all."""
        return column

    def outputs(self, n: Any) -> Any:
        """How many columns of D come from `n` of B."""
        return n >> (self.inputs.bit_length() - 1)

    def loaded(self, index: Int32, offset: Int32 | int, width: int, columns: Int32) -> Int32:
        """`source` for the loader: the column of B at `offset` in a tile that starts at `index - offset`."""
        return index

    def cannot_implement(self, tile_n: int, swap_ab: bool) -> str | None:
        return None


@dataclass(frozen=True)
class Halves(ColumnMap):
    """Column j of D comes from columns j and N / 2 + j of B. `name` is what messages call it."""

    key = "gated"
    inputs = 2
    name: str

    def source(self, which: Any, column: Any, columns: Any) -> Any:
        return column + which * columns

    def loaded(self, index: Int32, offset: Int32 | int, width: int, columns: Int32) -> Int32:
        return index + div(Int32(offset), width) * (columns - width)

    def cannot_implement(self, tile_n: int, swap_ab: bool) -> str | None:
        """One thread must hold both inputs of a column, in subtiles that are at least 16 wide."""
        if swap_ab or tile_n % 32:
            return f"{self.name} needs the tile's n to be a multiple of 32, without swap_ab"
        return None


IDENTITY = ColumnMap()
