"""How large a plan may be. Beyond these it would take minutes or gigabytes, or wrap in Int32."""

from collections import Counter

from ..protocol import TILE_CHARGE, require_positive
from ..spaces.tiling import Tiling
from .product import Product

MOST_WORKERS = 2**12
MOST_TILES = 2**18
MOST_SLOTS = 2**20
MOST_RECORDS = MOST_TILES + MOST_SLOTS  # each is a whole tile, or a split with a slot of its own
MOST_COST = 2**31 - 2**16
MOST_BAND = 2**30
MOST_REPLAYS = 2**28
MOST_SECONDS = 60  # of the CPU


def require_countable(product: Product, workers: int, tiling: Tiling) -> None:
    """What must hold before the space is built, for it counts in Int32."""
    cuts, cost = (tiling.m, tiling.n, tiling.k), 0
    for cut in cuts:
        require_positive("each extent of a tile", cut.size, example=128)
    for shape, count in Counter(product.extents()).items():
        rows, columns, depth = (
            x and -(-(x + cut.align - 1) // cut.size) for x, cut in zip(shape, cuts, strict=True)
        )
        cost += count * rows * columns * (depth + TILE_CHARGE)
    _require("workers", workers, MOST_WORKERS)
    _require("tiles in a band", tiling.raster.band, MOST_BAND)
    _require("K steps", cost, MOST_COST)


def require_room(tiles: int, slots: int) -> None:
    _require("tiles", tiles, MOST_TILES)
    _require("slots for partial sums", slots, MOST_SLOTS)


def require_replayable(tickets: int, workers: int, groups: int) -> None:
    """For each ticket, a worker reads the groups and goes through its earlier tickets again."""
    replays = tickets * (tickets // workers + groups)
    _require(f"replays, as {tickets} tickets x (tickets / workers + groups)", replays, MOST_REPLAYS)


def _require(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"the plan is too large: it has {count} {what}, and the limit is {limit}")
