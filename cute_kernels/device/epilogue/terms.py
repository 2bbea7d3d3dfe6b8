"""The built-in terms of the epilogue, which scale the sums or add to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int64, Numeric

from ...schedulers.spaces.tiling import div
from .. import ptx
from ..params import FAKE_STRIDED
from ..parts import Term
from ..spec import BLOCK
from .layout import OutputCoords, Subtile

Values = Callable[[Subtile], list[Float32]]
Step = Callable[[Subtile, list[Float32]], list[Float32]]


@dataclass(frozen=True)
class Coefficient:
    """A value for each element that varies along one axis at most: a float, or a device tensor."""

    varies: Literal["never", "group", "m", "n"]
    dtype: type[Numeric] = Float32
    or_blocks: bool = False
    """Whether a vector along n may hold a value for each block. Its row stride then steps through them."""

    @property
    def fake(self) -> Any:
        return Float32(0) if self.varies == "never" else FAKE_STRIDED

    def scalar(self, argument: Any, coords: OutputCoords) -> Float32:
        if self.varies == "never":
            return argument
        return ptx.load_float(argument.at(coords.work_tile.group), self.dtype, True)

    def prepare(self, argument: Any, coords: OutputCoords, live: cutlass.Boolean | bool = True) -> Values:
        """The values of each subtile, which are zero where `live` is false."""
        shape, axis = coords.warpgroup.shape, self.varies
        if axis == "never" or axis == "group":
            value = Float32(cutlass.select_(cutlass.Boolean(live), self.scalar(argument, coords), Float32(0)))
            return lambda _: [value] * len(shape.elements)

        vector = coords.spec.d.store.locate(coords.spec, argument, coords.work_tile)

        def load(offset: int, thread_offset: cutlass.Int32) -> Float32:
            index, inside = coords.locate(axis, offset, thread_offset)
            block = div(index, BLOCK) if self.or_blocks else 0
            address = vector.at(coords.work_tile.group, *((index, 0) if axis == "m" else (block, index)))
            return ptx.load_float(address, self.dtype, inside & live)

        if axis == coords.spec.mma_axes[0]:
            rows = {offset for subtile in shape.subtiles for offset in coords.offsets(subtile, axis)}
            loaded = {offset: load(offset, coords.corner(axis)) for offset in sorted(rows)}
            return lambda subtile: [loaded[offset] for offset in coords.offsets(subtile, axis)]

        # A thread needs too many columns to hold them. Lanes load one each, and shuffle them later.
        run = min(shape.width, 32)
        runs = [load(offset, coords.warpgroup.lane & (run - 1)) for offset in range(0, shape.columns, run)]

        def trade(subtile: Subtile) -> list[Float32]:
            offsets = coords.offsets(subtile, axis)
            wanted = sorted(set(offsets))
            got = {i: cute.arch.shuffle_sync(runs[i // run], coords.corner(axis) + i % run) for i in wanted}
            return [got[offset] for offset in offsets]

        return trade


@dataclass(frozen=True)
class Scale(Term):
    """Multiplies by a coefficient: alpha, or an FP8 scale."""

    key = "scale"
    by: Coefficient

    @property
    def fake(self) -> Any:
        return self.by.fake

    def prepare(self, argument: Any, coords: OutputCoords) -> Step:
        # An empty group's sum is zero, whatever its scale: one made from no values is often inf or NaN.
        factors = self.by.prepare(argument, coords, live=coords.work_tile.k.end > coords.work_tile.k.begin)
        return lambda subtile, values: [x * f for x, f in zip(values, factors(subtile), strict=True)]


@dataclass(frozen=True)
class Addend(Term):
    """Adds a coefficient."""

    key = "bias"
    of: Coefficient

    @property
    def fake(self) -> Any:
        return self.of.fake

    def prepare(self, argument: Any, coords: OutputCoords) -> Step:
        addends = self.of.prepare(argument, coords)
        return lambda subtile, values: [x + b for x, b in zip(values, addends(subtile), strict=True)]


@dataclass(frozen=True)
class Source(Term):
    """Adds `beta * C`. Where beta is zero, C is not read."""

    key = "source"
    beta: Coefficient
    dtype: type[Numeric]

    @property
    def fake(self) -> Any:
        return self.beta.fake, FAKE_STRIDED

    def prepare(self, argument: Any, coords: OutputCoords) -> Step:
        beta = self.beta.scalar(argument[0], coords)
        c = coords.spec.d.store.locate(coords.spec, argument[1], coords.work_tile)

        def step(subtile: Subtile, values: list[Float32]) -> list[Float32]:
            ms, ns = coords.offsets(subtile, "m"), coords.offsets(subtile, "n")
            rows, columns = {}, {}
            for offset in sorted(set(ms)):
                index, inside = coords.locate("m", offset, coords.corner("m"))
                rows[offset] = c.at(coords.work_tile.group, index), inside & (beta != 0)
            for offset in sorted(set(ns)):
                index, inside = coords.locate("n", offset, coords.corner("n"))
                columns[offset] = Int64(index) * c.column, inside
            places = [
                (rows[m][0] + columns[n][0], rows[m][1] & columns[n][1]) for m, n in zip(ms, ns, strict=True)
            ]
            loaded = [ptx.load_float(address, self.dtype, inside) for address, inside in places]
            return [x + beta * y for x, y in zip(values, loaded, strict=True)]

        return step
