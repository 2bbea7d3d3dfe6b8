"""The space of one product, or of a batch of equal ones."""

from cutlass import Int32

from ..protocol import TILE_CHARGE, Block, Group, Space, Span, Tile
from .tiling import Tiling, div


def block_of(m: Int32 | int, n: Int32 | int, k: Int32 | int) -> Block:
    return Block(*(Span(Int32(0), Int32(extent)) for extent in (m, n, k)))


class Dense(Space):
    """`groups` products of the same shape.

    Override `count` and `place` to compute only some of the tiles, and `k_steps` for only some of their K.
    """

    def __init__(self, tiling: Tiling, block: Block, groups: Int32 | int = 1) -> None:
        self.tiling = tiling
        self.block = block
        self.groups = Int32(groups)
        self.deepest = tiling.k.count(block.k)
        self.alike = Int32(0)
        self._each = Int32(self.count())
        self.tiles = self._each * self.groups
        self.cost = self.tiles * (self.deepest + TILE_CHARGE)
        self._single = isinstance(groups, int) and groups == 1

    def count(self) -> Int32:
        """How many tiles one product has."""
        return self.tiling.count(self.block)

    def place(self, index: Int32) -> tuple[Int32, Int32]:
        """The row and column, in tiles, of one product's `index`-th tile."""
        return self.tiling.place(self.block, index)

    def k_steps(self, tile: Tile) -> tuple[Int32 | int, Int32 | int]:
        """The first K step that a tile sums, and the one after its last. Both are clamped to K."""
        return 0, tile.depth

    def tile(self, index: Int32) -> Tile:
        index = Int32(index)
        group = Int32(0) if self._single else div(index, self._each)
        block = self.tiling.piece(self.block, *self.place(index - group * self._each))
        return Tile(index, group, block, self.deepest, index * (self.deepest + TILE_CHARGE))

    def find(self, cost: Int32) -> Int32:
        return div(cost, self.deepest + TILE_CHARGE)

    def group(self, index: Int32) -> Group:
        return Group(index * self._each, self._each, self.deepest)
