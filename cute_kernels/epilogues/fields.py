"""What an epilogue may declare: its inputs, and its outputs beside D."""

from dataclasses import dataclass
from typing import Any, Literal

Pair = Literal["halves", "adjacent"]

_AXES = ("", "g", "m", "n", "gm", "gn", "mn", "gmn")
_OPS = ("add", "max", "logsumexp")


@dataclass(frozen=True)
class Read:
    """An input with a dimension for each letter of `axes`. `Read("")` is a float or a 0-d tensor.

    With `pair`, the function gets a 2-tuple, and the tensor has twice D's columns.
    """

    axes: str
    pair: Pair | None = None

    def __post_init__(self) -> None:
        _check_axes("Read", self.axes)
        check_pair(self.pair)
        if self.pair and "n" not in self.axes:
            raise ValueError(f"pair is for columns, so the axes of a Read must include n, not {self.axes!r}")


@dataclass(frozen=True)
class Index:
    """The element's `Int32` coordinate on the axis "g", "m" or "n". It takes no tensor."""

    axis: str

    def __post_init__(self) -> None:
        if self.axis not in ("g", "m", "n"):
            raise ValueError(f"the axis of an Index must be 'g', 'm' or 'n', not {self.axis!r}")


@dataclass(frozen=True)
class Write:
    """An output of D's shape. With `pair`, its element is a 2-tuple, and it has twice D's columns."""

    pair: Pair | None = None

    def __post_init__(self) -> None:
        check_pair(self.pair)


@dataclass(frozen=True)
class Reduce:
    """An fp32 output that keeps `axes`, and combines the function's terms along the others by `op`."""

    axes: str
    op: Literal["add", "max", "logsumexp"]

    def __post_init__(self) -> None:
        _check_axes("Reduce", self.axes)
        if self.op not in _OPS:
            raise ValueError(f"the op of a Reduce must be one of {list(_OPS)}, not {self.op!r}")


Declaration = Read | Index | Write | Reduce


def check_pair(pair: Any) -> None:
    if pair not in (None, "halves", "adjacent"):
        raise ValueError(f"pair must be 'halves' or 'adjacent', not {pair!r}")


def _check_axes(kind: str, axes: Any) -> None:
    if axes not in _AXES:
        raise ValueError(f"the axes of a {kind} must be some of g, m and n, in that order, not {axes!r}")
