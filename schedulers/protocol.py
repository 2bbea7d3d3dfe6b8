"""The contract between a space (which tiles exist), a scheduler (who computes them) and a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self, get_args

from cutlass import Int32

TILE_CHARGE = 2
"""What a tile costs beyond its depth, in K steps. So a tile with K = 0 has a place on the cost axis too."""

WORK_WORDS = 16  # the integers in a `Work`
MOST_LOOKAHEAD = 256  # each record takes 64 bytes of shared memory

LoadBalancing = Literal["static", "dynamic", "heavy-first", "stream-k"]


class Traced:
    """Base of objects that live only while the DSL traces.

    The DSL carries through a runtime loop every object whose methods the body calls. These carry
    nothing, so their attributes must never be rebound: changing state belongs in a register tensor.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        return self


class Span(NamedTuple):
    """The elements `[begin, end)` of one axis."""

    begin: Int32
    end: Int32


class Block(NamedTuple):
    """A box of the product, in elements of the operands."""

    m: Span
    n: Span
    k: Span


class Tile(NamedTuple):
    """One cluster's piece of the output, with all of its K."""

    position: Int32  # its index in the space
    group: Int32
    block: Block
    depth: Int32  # K steps
    start: Int32  # the cost of all earlier tiles


class Group(NamedTuple):
    """The tiles `[first, first + tiles)` of a space, which all have the same depth."""

    first: Int32
    tiles: Int32
    depth: Int32


class Work(NamedTuple):
    """The K steps `[k_begin, k_begin + k_count)` of a tile.

    A tile with `peers` splits along K ranks them in K order and owns the slots `[slot, slot + peers)`.
    `final` is a hint that the worker has nothing to do afterwards, so it may stay and share the summing.
    It is 2 rather than 1 where the worker of the tile's last split has more to do, and takes no share.
    """

    tile: Tile
    k_begin: Int32
    k_count: Int32
    slot: Int32
    rank: Int32
    peers: Int32
    final: Int32 = 0

    @staticmethod
    def whole(tile: Tile) -> "Work":
        return Work(tile, Int32(0), tile.depth, Int32(0), Int32(0), Int32(1), Int32(0))

    @staticmethod
    def of_words(words: Sequence[Any]) -> "Work":
        block = Block(*(Span(*words[i : i + 2]) for i in (2, 4, 6)))
        return Work(Tile(words[0], words[1], block, words[8], words[9]), *words[10:WORK_WORDS])

    def words(self) -> list[Any]:
        position, group, (m, n, k), depth, start = self.tile
        return [position, group, *m, *n, *k, depth, start, *self[1:]]


@dataclass(frozen=True)
class Raster:
    """The order of a group's tiles: serpentine bands about `band` tiles thick.

    `order` names the axis whose index changes fastest; "auto" takes the one with fewer tiles, unless
    the kernel's clusters favour the other. Small tiles that have no multicast halve the default band.
    """

    order: Literal["auto", "m", "n"] = "auto"
    band: int = 8

    def __post_init__(self) -> None:
        if self.order not in ("auto", "m", "n"):
            raise ValueError(f"order must be 'auto', 'm' or 'n', not {self.order!r}")
        require_positive("band", self.band, example=8)


class FieldWriter(Protocol):
    """Writes to mutable fields, once for all the lanes and CTAs that run the code."""

    def store(self, field: Any, index: Any, value: Any) -> None:
        """`field[index] = value`."""

    def signal(self, flags: Any, index: Any, amount: Int32 | int = 1) -> None:
        """Add to an int32 flag. Whoever sees the sum also sees all that was stored before."""


class FieldAccess(FieldWriter, Protocol):
    """What a hook can do."""

    def wait(self, flags: Any, index: Any, least: Int32 | int = 1, seconds: float = 10.0) -> None:
        """Until an int32 flag is at least `least`. After `seconds`, the kernel fails an assert."""


class Worker(FieldWriter, Protocol):
    """A cluster, as its scheduler sees it. One warp runs the scheduler; on the host it has one lane."""

    index: Int32
    count: Int32
    lane: Int32
    lanes: int

    def ticket(self, draws: Int32) -> Int32:
        """The next number of a counter that all workers share. They must draw exactly `draws` in all."""

    def claim(self, total: Int32) -> Int32:
        """A number below `total` that nobody else gets, in no promised order, or else `total` or more.

        Every worker claims until it gets the latter, and not after. Blackwell may use cluster launch control.
        """

    def scan(self, value: Int32, op: Literal["sum", "max"]) -> tuple[Int32, Int32]:
        """Combine non-negative values: those of the earlier lanes, and those of all lanes."""

    def sync(self) -> None:
        """Make each lane's stores visible to the others."""


class Queue(Protocol):
    def push(self, work: Work) -> None:
        """Hand a record to the kernel."""


class Space(Traced, ABC):
    """The tiles of a problem in raster order, laid end to end on a cost axis."""

    groups: Int32
    tiles: Int32
    cost: Int32  # of all tiles: their depths, plus TILE_CHARGE each
    deepest: Int32  # the greatest depth
    alike: Int32  # depth changes only at multiples of this many tiles; 0 if it never does

    @abstractmethod
    def tile(self, index: Int32) -> Tile:
        """The tile at `index`, which must be in `[0, tiles)`."""

    @abstractmethod
    def find(self, cost: Int32) -> Int32:
        """The index of the tile that holds a point of the cost axis, which must be in `[0, cost)`."""

    @abstractmethod
    def group(self, index: Int32) -> Group:
        """The tiles of one group."""


class Scheduler(Traced, ABC):
    """Deals a space's tiles to the workers. Subclass it as a frozen dataclass.

    A field that holds a tensor is a run-time argument, and the others are compiled in.
    """

    @abstractmethod
    def run(self, space: Space, worker: Worker, queue: Queue) -> None:
        """Push this worker's records. A `@cute.jit` method."""

    def slots(self, workers: int, tiles: int) -> int:
        """How many partial-sum slots a launch of at most `tiles` tiles needs. Zero compiles the fixup out."""
        return 0

    @property
    def atomic(self) -> bool:
        """Whether partial sums are added in arrival order, which is not reproducible."""
        return False

    @property
    def batch_invariant(self) -> bool:
        """Whether the places where it cuts K depend on nothing but the tile's own depth."""
        return self.slots(1024, 1024) == 0

    @property
    def raster(self) -> Raster:
        return Raster()

    @property
    def lookahead(self) -> int:
        """How many records it may push before the kernel takes the first."""
        return 4

    @property
    def load_balancing(self) -> LoadBalancing:
        """Whether tiles are dealt in turn, go to whichever worker is free, or are cut into equal shares.

        "heavy-first" is "dynamic" that starts with the deepest tiles.
        Like `equal_splits`, it only steers the choice of a kernel: a wrong answer costs time alone.
        """
        return "static"

    @property
    def equal_splits(self) -> int:
        """Into how many equal parts it cuts every tile's K before dealing them."""
        return 1

    def for_depth(self, depth: int) -> Self:
        """A scheduler that cuts tiles of at most `depth` K steps as this one does, perhaps in fewer slots."""
        return self


def checked(scheduler: object) -> Scheduler:
    """A scheduler that can be compiled in, or else an error."""
    if not isinstance(scheduler, Scheduler):
        raise TypeError(f"scheduler must be an instance of a Scheduler, such as StreamK(), not {scheduler!r}")
    name = f"scheduler {type(scheduler).__name__}"
    require_frozen(name, scheduler)
    require_positive(f"lookahead of {name}", scheduler.lookahead, example=4)
    if scheduler.lookahead > MOST_LOOKAHEAD:
        raise ValueError(f"lookahead of {name} is {scheduler.lookahead}, and the limit is {MOST_LOOKAHEAD}")
    require_positive(f"equal_splits of {name}", scheduler.equal_splits, example=1)
    if (given := scheduler.load_balancing) not in get_args(LoadBalancing):
        raise ValueError(f"load_balancing of {name} must be one of {get_args(LoadBalancing)}, not {given!r}")
    return scheduler


def require_frozen(name: str, part: object) -> None:
    if not getattr(getattr(part, "__dataclass_params__", None), "frozen", False):
        raise TypeError(f"{name} must be declared with @dataclass(frozen=True)")
    try:
        hash(part)
    except TypeError:
        raise TypeError(
            f"the fields of {name} are compiled in, so they may not change: use tuples, or torch tensors"
        ) from None


def require_work(work: Any, splits: bool = True) -> None:
    """For a queue's `push`, while it is traced. `splits` says whether the kernel can add up partial sums."""
    if not isinstance(work, Work):
        raise TypeError(f"queue.push takes a Work, such as Work.whole(tile), not a {type(work).__name__}")
    peers = getattr(work.peers, "value", work.peers)  # an int, if it is known at compile time
    if not splits and isinstance(peers, int) and peers != 1:
        raise ValueError(
            f"the scheduler cuts a tile into {peers} splits, but its slots() is 0, so nothing would add them"
            " up: override slots(workers, tiles)"
        )


def require_no_tensor(name: str, value: Any, fix: str) -> None:
    """For a value that is compiled in. A kernel would keep the contents of a tensor in it, or its address."""
    if hasattr(type(value), "__dlpack__"):
        raise TypeError(f"{name} is compiled into the kernel, so it cannot hold a tensor or an array: {fix}")
    if is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            require_no_tensor(f"the field {field.name!r} of {name}", getattr(value, field.name), fix)
    elif isinstance(value, tuple | list | frozenset):
        for item in value:
            require_no_tensor(name, item, fix)


def require_positive(name: str, value: object, example: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, such as {example}, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, such as {example}, not {value}")
