"""Who computes what. Spaces say which tiles exist, and schedulers deal them to the workers."""

from .check import check
from .dense import Dense, block_of
from .dynamic import Dynamic
from .grouped import Grouped
from .persistent import Persistent
from .plan import ContractError, Plan, plan
from .product import Product
from .protocol import (
    TILE_CHARGE,
    Block,
    Group,
    Queue,
    Raster,
    Scheduler,
    Space,
    Span,
    Tile,
    Traced,
    Work,
    Worker,
)
from .sizes import Counts, Offsets, Sizes
from .split_k import SplitK
from .stream_k import StreamK
from .tiling import Cut, Tiling

__all__ = [
    "TILE_CHARGE",
    "Block",
    "ContractError",
    "Counts",
    "Cut",
    "Dense",
    "Dynamic",
    "Group",
    "Grouped",
    "Offsets",
    "Persistent",
    "Plan",
    "Product",
    "Queue",
    "Raster",
    "Scheduler",
    "Sizes",
    "Space",
    "Span",
    "SplitK",
    "StreamK",
    "Tile",
    "Tiling",
    "Traced",
    "Work",
    "Worker",
    "block_of",
    "check",
    "plan",
]
