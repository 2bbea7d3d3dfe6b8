"""Who computes what. Spaces say which tiles exist, and schedulers deal them to the workers."""

from .checker.check import check
from .checker.plan import ContractError, Plan, plan
from .checker.product import Product
from .dynamic import Dynamic
from .fields import mutable
from .heavy_first import HeavyFirst
from .hooks import Hooks
from .persistent import Persistent
from .protocol import (
    TILE_CHARGE,
    Block,
    FieldAccess,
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
from .spaces.builder import SpaceBuilder
from .spaces.dense import Dense, block_of
from .spaces.grouped import Grouped
from .spaces.sizes import Counts, Offsets, Sizes
from .spaces.tiling import Cut, Tiling
from .split_k import SplitK
from .stream_k import StreamK

__all__ = [
    "TILE_CHARGE",
    "Block",
    "ContractError",
    "Counts",
    "Cut",
    "Dense",
    "Dynamic",
    "FieldAccess",
    "Group",
    "Grouped",
    "HeavyFirst",
    "Hooks",
    "Offsets",
    "Persistent",
    "Plan",
    "Product",
    "Queue",
    "Raster",
    "Scheduler",
    "Sizes",
    "Space",
    "SpaceBuilder",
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
    "mutable",
    "plan",
]
