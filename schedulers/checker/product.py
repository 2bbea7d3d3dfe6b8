"""The sizes of a problem, for a plan."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..spaces.builder import AnySpace, checked_space
from ..spaces.dense import Dense

Geometry = AnySpace | Literal["m", "n", "k", "counts", "shapes"]

MOST_GROUPS = 2**20
MOST_EXTENT = 2**31 - 2**16  # coordinates are Int32, and a tile may reach past the end


@dataclass(frozen=True, repr=False)
class Product:
    """(m, k) @ (k, n) in any geometry. `offs` and `counts` are clamped to their axis."""

    m: int = 0
    n: int = 0
    k: int = 0
    batch: int = 1
    space: AnySpace = Dense
    offs: Sequence[int] | None = None  # the ends of groups that cut `axis`
    axis: Literal["m", "n", "k"] = "m"
    counts: Sequence[int] | None = None  # the live rows of each product in a batch
    shapes: Sequence[tuple[int, int, int]] | None = None  # each product's own (m, n, k)

    def __post_init__(self) -> None:
        for name, entry in (("offs", int), ("counts", int), ("shapes", tuple)):
            if getattr(self, name) is not None:
                entries = itertools.islice(getattr(self, name), MOST_GROUPS + 1)
                object.__setattr__(self, name, tuple(map(entry, entries)))
        if not 0 <= self.groups <= MOST_GROUPS:
            raise ValueError(f"the number of groups, or a batch's length, must be from 0 to {MOST_GROUPS}")
        if self.axis not in ("m", "n", "k"):
            raise ValueError(f"axis must be 'm', 'n' or 'k', not {self.axis!r}")
        checked_space(self.space)
        grouped = sum(sizes is not None for sizes in (self.offs, self.counts, self.shapes))
        if grouped + (self.batch != 1 or self.space is not Dense) > 1:
            raise ValueError("offs, counts and shapes go with neither each other, nor batch, nor space")
        for shape in dict.fromkeys(((self.m, self.n, self.k), *(self.shapes or ()))):
            if len(shape) != 3 or not all(0 <= extent <= MOST_EXTENT for extent in shape):
                raise ValueError(f"m, n and k must each be from 0 to {MOST_EXTENT}, not {shape}")

    def __repr__(self) -> str:
        given = [(field.name, getattr(self, field.name), field.default) for field in dataclasses.fields(self)]
        shown = [f"{name}={getattr(x, '__name__', repr(x))}" for name, x, usual in given[3:] if x != usual]
        extents = [f"{self.m}, {self.n}, {self.k}"] if self.shapes is None else []
        return f"Product({', '.join(extents + shown)})"

    @property
    def sizes(self) -> Sequence[Any] | None:
        """Whichever of `offs`, `counts` and `shapes` it has."""
        return next((sizes for sizes in (self.offs, self.counts, self.shapes) if sizes is not None), None)

    @property
    def groups(self) -> int:
        return self.batch if self.sizes is None else len(self.sizes)

    @property
    def geometry(self) -> Geometry:
        if self.offs is not None:
            return self.axis
        return self.space if self.sizes is None else "counts" if self.shapes is None else "shapes"

    def extents(self) -> Sequence[tuple[int, ...]]:
        """Each group's (m, n, k)."""
        if self.shapes is not None:
            return self.shapes
        whole = {"m": self.m, "n": self.n, "k": self.k}
        if self.offs is not None:
            ends = map(min, self.offs, itertools.repeat(whole[self.axis]))
            edges = itertools.accumulate(ends, max, initial=0)
            axis, sizes = self.axis, [end - begin for begin, end in itertools.pairwise(edges)]
        else:
            axis, sizes = "m", [self.m] * self.batch if self.counts is None else list(self.counts)
        shapes = {x: tuple((whole | {axis: min(max(x, 0), whole[axis])}).values()) for x in set(sizes)}
        return [shapes[size] for size in sizes]

    def with_sizes(self, sizes: Any) -> "Product":
        return dataclasses.replace(self, **{"offs" if self.offs is not None else str(self.geometry): sizes})
