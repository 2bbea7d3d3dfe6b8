"""The spaces, against sizes worked out in plain Python."""

import itertools
import random
from collections import defaultdict
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest

from cute_kernels.schedulers import (
    TILE_CHARGE,
    Cut,
    Persistent,
    Product,
    Raster,
    Scheduler,
    Tiling,
    Work,
    plan,
)
from cute_kernels.schedulers.checker.check import random_launch
from cute_kernels.schedulers.checker.plan import LaunchSetup, plans

PLAIN = Tiling.of(128, 128, 64)
ALIGNED = Tiling(Cut(128, align=8), Cut(96, align=16), Cut(64, align=8), Raster("n", 3))
EVEN = Tiling(Cut(192, granule=16), Cut(128, granule=16), Cut(64), Raster("m", 2))
FORMS = ["dense", "m", "n", "k", "counts", "shapes"]


@dataclass(frozen=True)
class ByLookup(Scheduler):
    """Reaches each tile through `group`, and reports what `find` says of its two ends as slot and rank."""

    @cute.jit
    def run(self, space, worker, queue):
        for index in cutlass.range(space.groups):
            group = space.group(index)
            for position in cutlass.range(group.first, group.first + group.tiles):
                tile = space.tile(position)
                first, last = space.find(tile.start), space.find(tile.start + tile.depth + TILE_CHARGE - 1)
                queue.push(Work(tile, index, group.depth, first, last, space.deepest))


def boxes(product):
    """Each group's (begin, end) on m, n and k."""
    whole = {"m": (0, product.m), "n": (0, product.n), "k": (0, product.k)}
    if product.shapes is not None:
        return [[(0, extent) for extent in shape] for shape in product.shapes]
    if product.counts is not None:
        return [[(0, min(max(count, 0), product.m)), whole["n"], whole["k"]] for count in product.counts]
    if product.offs is None:
        return [list(whole.values())] * product.batch
    clamped = (min(end, whole[product.axis][1]) for end in product.offs)
    edges = itertools.accumulate(clamped, max, initial=0)
    return [list((whole | {product.axis: span}).values()) for span in itertools.pairwise(edges)]


def pieces_needed(span, cut):
    begin, end = span
    return -(-(end - begin // cut.align * cut.align) // cut.size) if end > begin else 0


def assert_cut(spans, whole, cut):
    assert len(spans) == pieces_needed(whole, cut)
    assert [span.begin for span in spans] + [whole[1]] == [whole[0]] + [span.end for span in spans]
    assert all(0 < span.end - span.begin // cut.align * cut.align <= cut.size for span in spans)
    assert all(span.begin % cut.align == 0 for span in spans[1:])
    if cut.granule:
        granules = [-(-(span.end - span.begin) // cut.granule) for span in spans]
        assert max(granules) - min(granules) <= 1


def assert_space(product, tiling, result):
    tiles, by_group = result.tiles, defaultdict(list)
    for tile in tiles:
        by_group[tile.group].append(tile)
    for group, (m, n, k) in enumerate(boxes(product)):
        own = by_group.pop(group, [])
        assert len(own) == pieces_needed(m, tiling.m) * pieces_needed(n, tiling.n)
        assert len({tile.block for tile in own}) == len(own)
        assert all((tile.block.k, tile.depth) == (k, pieces_needed(k, tiling.k)) for tile in own)
        if own:
            assert_cut(sorted({tile.block.m for tile in own}), m, tiling.m)
            assert_cut(sorted({tile.block.n for tile in own}), n, tiling.n)
    assert not by_group

    starts = [0, *itertools.accumulate(tile.depth + TILE_CHARGE for tile in tiles)]
    assert [(tile.position, tile.start) for tile in tiles] == list(enumerate(starts[:-1]))
    deepest = max((tile.depth for tile in tiles), default=0)
    assert result.work == [[Work(t, t.group, t.depth, t.position, t.position, deepest) for t in tiles]]


def assert_spaces(products, tiling):
    results = plans(ByLookup(), [LaunchSetup(product, 1) for product in products], tiling)
    for product, result in zip(products, results, strict=True):
        assert_space(product, tiling, result)


@pytest.mark.parametrize(
    ("form", "tiling"), [*((form, PLAIN) for form in FORMS), *itertools.product("mnk", [ALIGNED, EVEN])]
)
@pytest.mark.slow
def test_tiles_cover_each_group_once(form, tiling):
    rng = random.Random(form)
    assert_spaces([random_launch(form, rng).product for _ in range(60)], tiling)


@pytest.mark.parametrize("axis", "mnk")
@pytest.mark.slow
def test_wild_offsets_are_read_as_their_clamped_running_maximum(axis):
    rng = random.Random(axis)
    values = [0, -1, 700, 701, 2**31 - 1, 2**31, 2**32 + 5, -(2**63), 2**63 - 1, *range(-50, 750, 13)]
    offsets = [rng.choices(values, k=rng.choice([1, 3, 9, 300])) for _ in range(20)]
    assert_spaces([Product(700, 700, 700, offs=offs, axis=axis) for offs in offsets], ALIGNED)


@pytest.mark.parametrize("groups", [127, 128, 129, 257, 5000])
def test_more_groups_than_the_table_has_entries(groups):
    sizes = random.Random(groups).choices([0, 0, 0, 1, 130], k=groups)
    offs = list(itertools.accumulate(sizes))
    ragged = [Product(offs[-1], 8, 64, offs=offs), Product(8, 8, offs[-1], offs=offs, axis="k")]
    assert_spaces([*ragged, Product(130, 8, 64, counts=sizes)], PLAIN)


@pytest.mark.parametrize(("order", "fastest"), [("m", 0), ("n", 1), ("auto", 1)])
def test_the_raster_walks_a_band_and_returns_along_the_next(order, fastest):
    tiles = plan(Persistent(order, band=2), Product(6 * 128, 4 * 128, 64), workers=1).tiles
    places = [(tile.block.m.begin // 128, tile.block.n.begin // 128) for tile in tiles]
    across, along = [place[fastest] for place in places], [place[1 - fastest] for place in places]
    length = max(along) + 1
    assert across[: 4 * length] == [0, 1] * length + [2, 3] * length
    assert along[: 4 * length : 2] == [*range(length), *reversed(range(length))]
