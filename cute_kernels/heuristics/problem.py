"""What the host knows of a product before it chooses a kernel."""

import zlib
from dataclasses import dataclass

from ..device.formats import MicroScaled
from ..device.load.gather import GatherSource
from ..device.parts import ROW_BYTES, Axis, EpilogueSpec, Operand, Output, SpaceSpec, k_step
from ..device.weights.format import WeightFormat
from ..schedulers import Hooks


@dataclass(frozen=True)
class Shape:
    """`groups` products within (m, k) @ (k, n). Offsets cut the `ragged` axis, or else they are a batch."""

    m: int
    n: int
    k: int
    groups: int
    ragged: Axis | None
    batched: bool  # whether the output has an axis of groups

    def output(self, n: int) -> tuple[int, ...]:
        return (self.groups, self.m, n) if self.batched else (self.m, n)


@dataclass(frozen=True)
class Problem:
    shape: Shape
    space: SpaceSpec
    a: Operand
    b: Operand
    epilogue: EpilogueSpec
    group_shapes: tuple[tuple[int, int, int], ...] = ()
    """Each group's (m, n, k), where groups differ in all three. Only a guess if `shape` is ragged."""
    hooks: tuple[Hooks, ...] = ()

    @property
    def d(self) -> Output:
        return self.epilogue.output

    @property
    def step(self) -> int:
        """Elements of K in a tile."""
        return k_step(self.a, self.b)

    @property
    def widens(self) -> bool:
        """Whether B is quantised weights."""
        return isinstance(self.b.format, WeightFormat)

    @property
    def row_bytes(self) -> tuple[float, float]:
        """What a row of A, and a column of B with its scales, takes in one K step."""
        if isinstance(self.b.format, WeightFormat):
            return self.a.bytes_of(self.step), self.b.format.row_bytes
        if isinstance(self.b.format, MicroScaled):
            scales = self.step // self.b.format.block
            return self.a.bytes_of(self.step) + scales, self.b.bytes_of(self.step) + scales
        return ROW_BYTES, ROW_BYTES

    @property
    def misaligned(self) -> bool:
        """Whether a dense 16-bit product has K-major rows that straddle L2's lines, if they are packed."""
        k_major = "k" in (self.a.minor, self.b.minor)
        return self.space.even and self.a.bits == 16 and k_major and self.shape.k % self.step > 0

    @property
    def gathers(self) -> bool:
        return isinstance(self.a.source, GatherSource)

    @property
    def rows_axis(self) -> Axis:
        """The one whose extent changes from call to call: K in a weight gradient."""
        return self.shape.ragged or "m"

    @property
    def uneven(self) -> str | None:
        """The axis whose groups have sizes that only the device knows."""
        return self.shape.ragged if self.shape.groups > 1 and not self.group_shapes else None

    @property
    def key(self) -> str:
        """Its name in a tuning file. Stored files hold these texts, so none may change."""
        shape, formula = self.shape, self.epilogue.formula
        form = f"ragged-{shape.ragged}" if shape.ragged else "masked" if self.space.ragged else "dense"
        if self.group_shapes:
            form = f"{self.space.key}-{zlib.crc32(repr(self.group_shapes).encode()):08x}"
        matrices = [f"{x.dtype.__name__}:{x.minor}" for x in (self.a, self.b, self.d)]
        extras = [f"epilogue:{link.key}" if link.own else link.key for link in formula.links]
        if self.gathers:
            extras.append("gather")
        return " ".join(
            [form, f"{shape.groups}x{shape.m}x{shape.n}x{shape.k}", *matrices, self.b.format.key, *extras]
        ).lower()
