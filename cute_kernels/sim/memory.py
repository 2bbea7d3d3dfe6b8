"""Global and shared memory, with the checks that every access goes through.

An access is a set of rows: `width` consecutive bytes at each of several addresses.
"""

import bisect
import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from .errors import MemoryAccessError, ProxyFenceError, RaceError
from .formats import Array

GARBAGE = 0xFF  # NaN in every floating-point format.
CHUNK = 16  # Bytes: the unit that swizzles move, and in which most hazards are tracked.
SHARED_START = 1024  # The system keeps the first kilobyte.
RANK_SHIFT = 24  # A shared address carries the rank of its CTA above the offset.
OFFSET_MASK = (1 << RANK_SHIFT) - 1
WINDOW_SHIFT = 56  # The top byte of a generic address names its state space.
WINDOWS = {"global": 0, "shared": 1, "local": 2}


def rows_of(data: Array, width: int) -> Array:
    """A view of bytes whose i-th row is `data[i : i + width]`."""
    return np.ndarray((len(data) - width + 1, width), np.uint8, data, 0, (1, 1))


@dataclass(frozen=True)
class Extent:
    """The bytes of one tensor. Strides are in bytes, and the last axis runs over an element's bytes."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.start + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def has_gaps(self) -> bool:
        covered = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride > covered:
                return True
            covered += (size - 1) * stride
        return False


class _Region:
    """A run of host memory that holds one tensor, or several that touch or overlap."""

    def __init__(self, extents: list[Extent]) -> None:
        self.start, self.end = extents[0].start, max(extent.end for extent in extents)
        size = self.end - self.start
        self.data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(self.start)), np.uint8)
        self.owned: Array | None = None
        if any(extent.has_gaps for extent in extents):
            self.owned = np.zeros(size, np.uint8)
            for extent in extents:
                offset = extent.start - self.start
                np.ndarray(extent.shape, np.uint8, self.owned, offset, extent.strides)[...] = 1

    def check_gaps(self, offsets: Array, width: int, verb: str) -> None:
        if self.owned is not None and not (owned := rows_of(self.owned, width)[offsets]).all():
            offset = int(offsets[owned.all(axis=1).argmin()])
            raise MemoryAccessError(
                f"global {verb} of {width} bytes at offset {offset} of a strided tensor "
                "reaches the gap between its elements"
            )


class GlobalMemory:
    """The host memory of the exposed tensors, at its own addresses."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        groups: list[list[Extent]] = []
        end = -1
        for extent in sorted(extents, key=lambda extent: extent.start):
            if extent.start > end:
                groups.append([])
            groups[-1].append(extent)
            end = max(end, extent.end)
        self._regions = [_Region(group) for group in groups]
        self._starts = [region.start for region in self._regions]

    def check_base(self, address: int, size: int = 1) -> None:
        """A GPU faults on a load through a tensor map whose base is unmapped, even if it reads nothing."""
        self._find(address, size, "access to a tensor map's base")

    def read_bytes(self, address: int, width: int) -> bytes:
        region = self._find(address, width, "read")
        offset = address - region.start
        if region.owned is not None:
            region.check_gaps(np.array([offset]), width, "read")
        return region.data[offset : offset + width].tobytes()

    def read(self, addresses: Array, width: int) -> Array:
        data = np.empty((len(addresses), width), np.uint8)
        for region, rows, offsets in self._locate(addresses, width, "read"):
            data[rows] = rows_of(region.data, width)[offsets]
        return data

    def write(self, addresses: Array, data: Array) -> None:
        for region, rows, offsets in self._locate(addresses, data.shape[1], "write"):
            rows_of(region.data, data.shape[1])[offsets] = data[rows]

    def _locate(self, addresses: Array, width: int, verb: str) -> Iterator[tuple[_Region, Array, Array]]:
        """Split an access by region: which of its rows fall there, and at what offsets."""
        rows = np.arange(len(addresses))
        while len(rows):
            region = self._find(int(addresses.min()), width, verb)
            inside = addresses <= region.end - width
            offsets = addresses[inside] - region.start
            region.check_gaps(offsets, width, verb)
            yield region, rows[inside], offsets
            if len(offsets) == len(rows):
                return
            rows, addresses = rows[~inside], addresses[~inside]

    def _find(self, address: int, width: int, verb: str) -> _Region:
        index = bisect.bisect_right(self._starts, address) - 1
        if index >= 0 and address + width <= self._regions[index].end:
            return self._regions[index]
        nearest = min(self._regions, key=lambda region: max(region.start - address, address - region.end))
        raise MemoryAccessError(
            f"global {verb} of {width} bytes at {address % 2**64:#x} is outside every exposed tensor: "
            f"it is at offset {address - nearest.start} of the nearest, which has {len(nearest.data)} bytes"
        )


def swizzle(offsets: Array, span: int, atom: int = CHUNK) -> Array:
    """Permute the `atom`-byte pieces of each `span`-byte row by the number of its 128-byte line."""
    return offsets ^ (offsets >> 7) % (span // atom) * atom


class SharedMemory:
    """One CTA's shared memory, and what asynchronous operations are doing to each chunk of it."""

    def __init__(self, end: int) -> None:
        count = -(-end // CHUNK)
        self.end = end
        self.data = np.full(count * CHUNK, GARBAGE, np.uint8)
        self.chunks = self.data.reshape(count, CHUNK)
        self._writers = np.zeros(count, np.int16)
        self._readers = np.zeros(count, np.int16)
        self._unfenced = np.zeros(count, bool)
        self._narrow_writers = np.zeros(count * CHUNK, np.uint8)  # By byte: others may use the chunk's rest.
        self._narrow_writes = 0

    def check_range(self, low: int, high: int) -> None:
        if low < SHARED_START or high > self.end:
            raise MemoryAccessError(
                f"shared bytes {low} to {high} are outside the CTA's, which are {SHARED_START} to {self.end}"
            )

    def read_bytes(self, offset: int, width: int) -> bytes:
        self.check_range(offset, offset + width)
        if self._writers[offset // CHUNK]:
            raise RaceError(f"a load reads shared offset {offset}, {_STILL_WRITTEN}")
        self._refuse_narrow(offset, width, "a load reads")
        return self.data[offset : offset + width].tobytes()

    def read(self, offsets: Array, width: int) -> Array:
        self.check_range(offsets.min(), offsets.max() + width)
        _refuse(self._writers, offsets // CHUNK, "a load reads", _STILL_WRITTEN)
        self._refuse_narrow(offsets, width, "a load reads")
        return rows_of(self.data, width)[offsets]

    def write(self, offsets: Array, data: Array) -> None:
        self.check_range(offsets.min(), offsets.max() + data.shape[1])
        chunks = offsets // CHUNK
        _refuse(self._writers, chunks, "a store writes", _STILL_WRITTEN)
        _refuse(self._readers, chunks, "a store writes", _STILL_READ)
        self._refuse_narrow(offsets, data.shape[1], "a store writes")
        rows_of(self.data, data.shape[1])[offsets] = data
        self._unfenced[chunks] = True

    def fence_proxy(self) -> None:
        self._unfenced[:] = False

    def begin_read(self, chunks: Array, reader: str) -> None:
        """Lend chunks to an asynchronous reader, until `end_read`."""
        self.check_range(chunks.min() * CHUNK, chunks.max() * CHUNK + 1)
        _refuse(self._writers, chunks, f"{reader} reads", _STILL_WRITTEN)
        self._refuse_narrow(chunks * CHUNK, CHUNK, f"{reader} reads")
        _refuse(self._unfenced, chunks, f"{reader} reads", _UNFENCED, ProxyFenceError)
        self._readers[chunks] += 1

    def end_read(self, chunks: Array) -> Array:
        self._readers[chunks] -= 1
        return self.chunks.take(chunks, axis=0)

    def begin_write(self, chunks: Array, writer: str) -> None:
        """Lend chunks to an asynchronous writer, until `end_write`."""
        self.check_range(chunks.min() * CHUNK, chunks.max() * CHUNK + 1)
        _refuse(self._readers, chunks, f"{writer} overwrites", _STILL_READ)
        self._writers[chunks] += 1

    def end_write(self, chunks: Array, data: Array) -> None:
        self._writers[chunks] -= 1
        self._unfenced[chunks] = False
        self.chunks[chunks] = data

    def begin_narrow_write(self, offsets: Array, width: int, writer: str) -> None:
        """Lend rows of less than a chunk to an asynchronous writer, until `end_narrow_write`."""
        self.check_range(offsets.min(), offsets.max() + width)
        _refuse(self._readers, offsets // CHUNK, f"{writer} overwrites", _STILL_READ)
        rows_of(self._narrow_writers, width)[offsets] += 1
        self._narrow_writes += 1

    def end_narrow_write(self, offsets: Array, data: Array) -> None:
        rows_of(self._narrow_writers, data.shape[1])[offsets] -= 1
        self._narrow_writes -= 1
        rows_of(self.data, data.shape[1])[offsets] = data

    def _refuse_narrow(self, offsets: Array | int, width: int, action: str) -> None:
        if self._narrow_writes:
            touched = np.add.outer(offsets, np.arange(width))
            if (busy := touched[self._narrow_writers[touched] != 0]).size:
                raise RaceError(f"{action} shared offset {busy.min()}, {_STILL_WRITTEN}")


_STILL_WRITTEN = "which an asynchronous copy is still writing"
_STILL_READ = "which an MMA or a bulk store is still reading"
_UNFENCED = "which an ordinary store wrote with no fence.proxy.async since"


def _refuse(marks: Array, chunks: Array, action: str, why: str, error: type[RaceError] = RaceError) -> None:
    marked = marks.take(chunks)
    if np.count_nonzero(marked):
        raise error(f"{action} shared offset {chunks[marked != 0].min() * CHUNK}, {why}")
