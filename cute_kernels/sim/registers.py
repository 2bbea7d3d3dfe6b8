"""A warp's registers, and masks of its lanes."""

import functools
from collections.abc import Callable

import numpy as np

from .errors import UnsupportedError
from .formats import LANE, Array, Value

ALL_LANES = 0xFFFFFFFF
_UNWRITTEN = 0xDEADBEEFDEADBEEF
Key = str | int  # The name of a register or symbol, or the bits of a literal.
Symbols = dict[str, Value | Callable[[], Value]]  # A function stands for a register that may change.


@functools.lru_cache(maxsize=4096)
def lane_mask(lanes: int) -> Array:
    return (lanes >> LANE & 1).astype(bool)


def lane_bits(predicate: Value) -> int:
    """The lanes in which a predicate is true, as a bit mask."""
    if type(predicate) is int:
        return ALL_LANES if predicate else 0
    return int.from_bytes(np.packbits(predicate, bitorder="little").tobytes(), "little")


class Registers(dict[Key, Value]):
    """Everything that an operand can name. Literals and symbols are filled in on first use."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols

    def __missing__(self, key: Key) -> Value:
        if isinstance(key, int):
            value = key
        elif "#" in key:  # A declared register, named with its width.
            value = _UNWRITTEN % (1 << int(key.partition("#")[2]))
        elif key in self.symbols:
            if callable(symbol := self.symbols[key]):
                return symbol()
            value = symbol
        else:
            raise UnsupportedError(f"the special register or symbol {key} is not simulated")
        self[key] = value
        return value
