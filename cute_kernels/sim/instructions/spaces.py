"""Turn an address in a state space, or a generic one, into the memory that it names."""

from collections.abc import Iterator

import numpy as np

from ..errors import MemoryAccessError
from ..formats import LANE, Array
from ..mbarrier import MBarrier
from ..memory import (
    GARBAGE,
    OFFSET_MASK,
    RANK_SHIFT,
    WINDOW_SHIFT,
    WINDOWS,
    GlobalMemory,
    SharedMemory,
    rows_of,
)
from ..registers import lane_mask
from ..warp import Cta, Warp
from .table import Address, Instruction, width_of

Space = str | None  # "global", "shared", "cluster" or "local"; None for a generic address.

_SPACES = {
    **dict.fromkeys(("global", "param", "param::entry", "const"), "global"),
    **dict.fromkeys(("shared", "shared::cta"), "shared"),
    "shared::cluster": "cluster",
    "local": "local",
}
_GENERIC = {WINDOWS["global"]: "global", WINDOWS["shared"]: "cluster", WINDOWS["local"]: "local"}


def take_space(op: Instruction) -> Space:
    return _SPACES.get(op.take(*_SPACES) or "")


class LocalMemory:
    """The stacks of one warp's lanes, end to end."""

    def __init__(self, warp: Warp) -> None:
        self.warp, self.size = warp, warp.machine.local_size
        self.data = np.full(32 * self.size, GARBAGE, np.uint8)

    def _place(self, offsets: Array, width: int) -> Array:
        if offsets.min() < 0 or offsets.max() + width > self.size:
            raise MemoryAccessError(f"a local access is outside the thread's {self.size} bytes")
        return offsets + LANE[lane_mask(self.warp.lanes)] * self.size

    def read_bytes(self, offset: int, width: int) -> bytes:
        return self.read(np.array([offset]), width)[0].tobytes()

    def read(self, offsets: Array, width: int) -> Array:
        return rows_of(self.data, width)[self._place(offsets, width)]

    def write(self, offsets: Array, data: Array) -> None:
        rows_of(self.data, data.shape[1])[self._place(offsets, data.shape[1])] = data


Memory = GlobalMemory | SharedMemory | LocalMemory


def shared_owner(warp: Warp, space: Space, address: int) -> Cta:
    """The CTA that a shared address points into."""
    if space is None and address >> WINDOW_SHIFT != WINDOWS["shared"]:
        raise MemoryAccessError(f"the generic address {address:#x} is not in shared memory")
    rank = (address >> RANK_SHIFT) % 256
    if space != "shared":
        return warp.cta.peer(rank)
    if rank not in (0, warp.cta.rank):
        raise MemoryAccessError(f"a shared::cta address points into the CTA of rank {rank}")
    return warp.cta


def mbarrier_at(warp: Warp, space: Space, address: Address) -> MBarrier:
    at = address.scalar(warp)
    return shared_owner(warp, space, at).mbarrier(at)


def locate(warp: Warp, space: Space, address: int) -> tuple[Memory, int]:
    """The memory that holds an address, and the address at which that memory starts."""
    space = space or _GENERIC.get(address >> WINDOW_SHIFT, "global")
    if space == "global":
        return warp.machine.memory, 0
    memory = warp.unit(LocalMemory) if space == "local" else shared_owner(warp, space, address).shared
    return memory, address & ~OFFSET_MASK


def read_scalar(warp: Warp, space: Space, address: int, width: int) -> bytes:
    memory, start = locate(warp, space, address)
    return memory.read_bytes(address - start, width)


def write_scalar(warp: Warp, space: Space, address: int, data: bytes) -> None:
    write_rows(warp, space, np.array([address]), np.frombuffer(data, np.uint8)[None])


def check_alignment(address: int, alignment: int) -> int:
    if address % alignment:
        raise MemoryAccessError(f"the address {address:#x} is not aligned to {alignment} bytes")
    return address


def lane_addresses(warp: Warp, address: Address, alignment: int) -> Array:
    """The address in each running lane."""
    addresses = warp.active(address.base, 64).view(np.int64) + address.offset
    if width_of(address.base) == 32:
        addresses &= 0xFFFFFFFF
    if np.count_nonzero(addresses & alignment - 1):
        check_alignment(int(addresses[(addresses % alignment).argmax()]), alignment)
    return addresses


def _split(warp: Warp, space: Space, addresses: Array) -> Iterator[tuple[Memory, Array | slice, Array]]:
    """Group addresses by memory: which of them fall there, and at what offsets."""
    if space == "global":
        yield warp.machine.memory, slice(None), addresses
        return
    pages = addresses >> RANK_SHIFT
    distinct = set(pages.tolist())
    for page in distinct:
        rows = pages == page if len(distinct) > 1 else slice(None)
        memory, start = locate(warp, space, page << RANK_SHIFT)
        yield memory, rows, addresses[rows] - start


def read_rows(warp: Warp, space: Space, addresses: Array, width: int) -> Array:
    data = np.empty((len(addresses), width), np.uint8)
    for memory, rows, offsets in _split(warp, space, addresses):
        data[rows] = memory.read(offsets, width)
    return data


def write_rows(warp: Warp, space: Space, addresses: Array, data: Array) -> None:
    for memory, rows, offsets in _split(warp, space, addresses):
        memory.write(offsets, data[rows])
    warp.machine.idle_rounds = 0
