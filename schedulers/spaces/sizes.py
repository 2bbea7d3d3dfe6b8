"""Where a grouped space reads the shapes of its groups."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import cutlass.cute as cute
from cutlass import Int32

from ..protocol import Block, Span, Traced
from .tiling import Tiling, clamp, most


class Sizes(Traced, ABC):
    """The shapes of `groups` products, read in order. `edge` is where the earlier groups ended."""

    groups: Int32

    @abstractmethod
    def block(self, group: Int32, edge: Int32) -> Block:
        """The elements that a group covers."""

    def advance(self, group: Int32, edge: Int32) -> Int32:
        """The edge after a group: the greater of `edge` and something that depends on the group alone."""
        return edge

    def alike(self, tiling: Tiling) -> Int32:
        """See `Space.alike`."""
        return Int32(1)


class Offsets(Sizes):
    """Groups that cut one axis of `whole` at cumulative ends, read as their clamped running maximum."""

    def __init__(self, offs: cute.Tensor, axis: Literal["m", "n", "k"], whole: Block) -> None:
        self.offs = offs
        self.axis = axis
        self.whole = whole
        self.groups = Int32(cute.size(offs))

    def advance(self, group: Int32, edge: Int32) -> Int32:
        return most(edge, clamp(self.offs[group], getattr(self.whole, self.axis).end))

    def block(self, group: Int32, edge: Int32) -> Block:
        return self.whole._replace(**{self.axis: Span(edge, self.advance(group, edge))})

    def alike(self, tiling: Tiling) -> Int32:
        return tiling.count(self.whole) if self.axis == "k" else Int32(0)


class Counts(Sizes):
    """A batch in which only the first `counts[g]` rows of each product are live."""

    def __init__(self, counts: cute.Tensor, whole: Block) -> None:
        self.counts = counts
        self.whole = whole
        self.groups = Int32(cute.size(counts))

    def block(self, group: Int32, edge: Int32) -> Block:
        return self.whole._replace(m=Span(Int32(0), Int32(clamp(self.counts[group], self.whole.m.end))))

    def alike(self, tiling: Tiling) -> Int32:
        return Int32(0)


class Unrelated(Sizes):
    """Products that share nothing. `shape` reads the block of one of them."""

    def __init__(self, groups: Int32, shape: Callable[[Int32], Block]) -> None:
        self.groups = groups
        self._shape = shape

    def block(self, group: Int32, edge: Int32) -> Block:
        return self._shape(group)
