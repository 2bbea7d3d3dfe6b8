"""How one block of a product is cut into tiles, and in which order."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ..protocol import Block, Raster, Span, Traced


def div(a: Int32, b: Int32 | int) -> Int32:
    """`a // b` for values that are not negative, without the sign fix-ups of floor division."""
    return Int32(Uint32(a) // Uint32(b))


def ceil_div(a: Int32, b: Int32 | int) -> Int32:
    return div(a + (b - 1), b)


def least(a: Int32, b: Int32 | int) -> Int32:
    return Int32(cutlass.min(Int32(a), Int32(b)))


def most(a: Int32, b: Int32 | int) -> Int32:
    return Int32(cutlass.max(Int32(a), Int32(b)))


def choose(condition: cutlass.Boolean, a: Int32 | int, b: Int32 | int) -> Int32:
    return Int32(cutlass.select_(condition, Int32(a), Int32(b)))


def choose64(condition: cutlass.Boolean, a: Int64 | int, b: Int64 | int) -> Int64:
    return Int64(cutlass.select_(condition, Int64(a), Int64(b)))


def clamp(value: cutlass.Integer, limit: cutlass.Integer) -> cutlass.Integer:
    """To `[0, limit]`, in the value's own width, so that a huge int64 does not wrap into range."""
    kind = type(value)
    return kind(cutlass.min(cutlass.max(value, kind(0)), kind(limit)))


@dataclass(frozen=True)
class Cut(Traced):
    """Cuts spans of one axis into pieces of at most `size` elements.

    Pieces are counted from the multiple of `align` at or below a span's begin, for TMA starts a box only
    on a 16-byte boundary. With a `granule` they are as equal as its multiples allow, not full but the last.
    """

    size: int
    align: int = 1
    granule: int = 0

    def origin(self, span: Span) -> Int32:
        return span.begin & -self.align

    def count(self, span: Span) -> Int32:
        return choose(span.end > span.begin, ceil_div(span.end - self.origin(span), self.size), 0)

    def pieces(self, span: Span, first: Int32, count: Int32 | int = 1, of: Int32 | int | None = None) -> Span:
        """The elements of `count` pieces from `first` on, in a span cut into `of` or the fewest."""
        origin = self.origin(span)
        if self.granule:
            total = most(self.count(span), 1) if of is None else of
            granules = ceil_div(most(span.end - origin, 0), self.granule)
            each = div(granules, total)
            spare = granules - each * total
            begin, end = ((i * each + least(i, spare)) * self.granule for i in (first, first + count))
        else:
            begin, end = first * self.size, (first + count) * self.size
        return Span(most(origin + begin, span.begin), least(origin + end, span.end))


@dataclass(frozen=True)
class Tiling(Traced):
    """The shape of a cluster's tile, and the order of tiles in a group."""

    m: Cut
    n: Cut
    k: Cut
    raster: Raster = Raster()  # noqa: RUF009

    @staticmethod
    def of(m: int, n: int, k: int) -> "Tiling":
        return Tiling(Cut(m), Cut(n), Cut(k))

    def count(self, block: Block) -> Int32:
        return self.m.count(block.m) * self.n.count(block.n)

    def piece(self, block: Block, row: Int32, column: Int32) -> Block:
        return Block(self.m.pieces(block.m, row), self.n.pieces(block.n, column), block.k)

    def place(self, block: Block, index: Int32) -> tuple[Int32, Int32]:
        """The row and column of a block's `index`-th tile."""
        rows, columns = self.m.count(block.m), self.n.count(block.n)
        order = self.raster.order
        m_fastest = rows <= columns if order == "auto" else cutlass.Boolean(order == "m")
        breadth, length = choose(m_fastest, rows, columns), choose(m_fastest, columns, rows)
        across, along = _serpentine(index, breadth, length, self.raster.band)
        return choose(m_fastest, across, along), choose(m_fastest, along, across)


@cute.jit
def _serpentine(index: Int32, breadth: Int32, length: Int32, band: int) -> tuple[Int32, Int32]:
    """Walk a grid in bands, so that the tiles in flight share few rows and columns of the operands."""
    # The last band takes in a remainder of up to half a band, which alone would reuse little.
    last = most(div(breadth + (band - 1) // 2, band), 1) - 1
    number = Int32(0)
    if last > 0:
        number = least(div(index, band * length), last)
    thickness = choose(number == last, breadth - last * band, band)
    inside = index - number * band * length
    along = div(inside, thickness)
    across = number * band + inside - along * thickness
    return across, choose((number & 1) == 0, along, length - 1 - along)
