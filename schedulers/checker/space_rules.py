"""What a scheduler and a kernel rely on in an author's space, as rules on a plan."""

from collections.abc import Iterator

from ..fields import take_tensors
from ..protocol import TILE_CHARGE, Span, Tile
from ..spaces.builder import most_tiles
from ..spaces.dense import Dense
from ..spaces.tiling import Tiling
from .plan import Plan
from .product import Product


def space_violations(plan: Plan, product: Product, tiling: Tiling) -> Iterator[str]:
    """A sentence for each broken rule. It begins with the rule's name."""
    if product.space is Dense:
        return
    rows, columns = -(-product.m // tiling.m.size), -(-product.n // tiling.n.size)
    owners: dict[tuple[int, Span, Span], int] = {}
    for index, tile in enumerate(plan.tiles):
        yield from _placement(index, tile, product, tiling)
        if (first := owners.setdefault((tile.group, tile.block.m, tile.block.n), index)) != index:
            yield f"repeated tile: the space's tiles {first} and {index} are the same part of the output"
    if len(plan.tiles) > (bound := product.batch * most_tiles(take_tensors(product.space)[0], rows, columns)):
        yield f"bound: the space has {len(plan.tiles)} tiles, and bound() allows {bound}"
    yield from _cost_axis(plan)


def _placement(index: int, tile: Tile, product: Product, tiling: Tiling) -> Iterator[str]:
    m, n, k = tile.block
    for span, size, extent in (m, tiling.m.size, product.m), (n, tiling.n.size, product.n):
        if not 0 <= span.begin < span.end == min(span.begin + size, extent):
            yield f"stray tile: the space's tile {index} is not one of the product's, but has {span}"
    if tile.position != index or not 0 <= tile.group < product.batch:
        yield f"stray tile: the space's tile {index} has position {tile.position} and group {tile.group}"
    step = tiling.k.size
    if k.begin % step or k != (k.begin, min(k.begin + tile.depth * step, product.k)):
        yield f"K range: the space's tile {index} has {k}, which is not {tile.depth} whole K steps"


def _cost_axis(plan: Plan) -> Iterator[str]:
    reached, depths = 0, [tile.depth for tile in plan.tiles]
    for index, tile in enumerate(plan.tiles):
        if tile.start != reached:
            yield f"cost: the space's tile {index} starts at {tile.start}, and those before it cost {reached}"
        if index and tile.depth != depths[index - 1] and (not plan.alike or index % plan.alike):
            yield f"alike: the depth changes at the space's tile {index}, and alike is {plan.alike}"
        reached += tile.depth + TILE_CHARGE
    if plan.cost != reached:
        yield f"cost: the space's tiles cost {reached}, and it says {plan.cost}"
    if depths and plan.deepest != max(depths):
        yield f"deepest: the space's greatest depth is {max(depths)}, and it says {plan.deepest}"
