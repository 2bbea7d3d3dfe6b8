"""CTAs and clusters, and the barriers that their warps meet at."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .errors import IllegalInstructionError, MemoryAccessError
from .formats import LANE, Value
from .memory import OFFSET_MASK, RANK_SHIFT, SharedMemory
from .warp import Symbols, Warp

if TYPE_CHECKING:
    from .machine import Machine

T = TypeVar("T")


@dataclass
class MBarrier:
    """A phase ends when all its arrivals have come and all its expected bytes have landed."""

    name: str
    count: int
    pending: int
    bytes_due: int = 0
    phase: int = 0

    def update(self, arrivals: int = 0, bytes_due: int = 0) -> None:
        self.pending -= arrivals
        self.bytes_due += bytes_due
        if self.pending < 0:
            raise IllegalInstructionError(f"too many arrivals on {self}")
        if abs(self.bytes_due) >= 1 << 20:
            raise IllegalInstructionError(f"the byte count overflows on {self}")
        if self.pending == 0 and self.bytes_due == 0:
            self.phase, self.pending = self.phase + 1, self.count

    def __str__(self) -> str:
        return (
            f"{self.name} (in phase {self.phase}, with {self.pending} of {self.count} arrivals "
            f"and {self.bytes_due} bytes to come)"
        )


@dataclass
class Meeting:
    """One use of a named barrier or of the cluster barrier."""

    threads: int | None = None  # None stands for every thread that has not exited.
    warps: list[Warp] = field(default_factory=list)
    on_release: list[Callable[[], None]] = field(default_factory=list)
    votes: list[bool] = field(default_factory=list)
    released: bool = False

    def settle(self, live: list[Warp]) -> bool:
        """Release the meeting if everyone has come."""
        if self.threads is None:
            self.released = len(self.warps) >= len(live) and set(self.warps).issuperset(live)
        else:
            self.released = 32 * len(self.warps) >= self.threads
        if self.released:
            for action in self.on_release:
                action()
        return self.released


class Cta:
    def __init__(self, cluster: "Cluster", rank: int) -> None:
        self.cluster, self.machine, self.rank = cluster, cluster.machine, rank
        launch = self.machine.launch
        self.position = unravel(rank, launch.cluster)
        self.index = tuple(a + b for a, b in zip(cluster.origin, self.position, strict=True))
        self.shared = SharedMemory(self.machine.shared_end)
        self.mbarriers: dict[int, MBarrier] = {}
        self.meetings: dict[int, Meeting] = {}
        self.exit_checks: list[Callable[[], None]] = []
        self._units: dict[Any, Any] = {}
        threads, symbols = math.prod(launch.block), self._symbols()
        self.warps = [
            Warp(self, n, (1 << min(threads - 32 * n, 32)) - 1, symbols | _warp_symbols(n, launch.block))
            for n in range(-(-threads // 32))
        ]

    def __str__(self) -> str:
        return f"CTA {self.index}"

    def unit(self, kind: Callable[["Cta"], T]) -> T:
        """This CTA's instance of the state that a family of instructions keeps."""
        return self._units.get(kind) or self._units.setdefault(kind, kind(self))

    def peer(self, rank: int) -> "Cta":
        """The CTA of this cluster with the given rank, which must still be running."""
        if rank >= len(self.cluster.ctas):
            raise MemoryAccessError(
                f"there is no CTA of rank {rank} in a cluster of {len(self.cluster.ctas)}"
            )
        return self.cluster.ctas[rank].running()

    def peers(self, mask: int) -> list["Cta"]:
        if not mask:
            raise IllegalInstructionError("a multicast mask names no CTA")
        return [self.peer(rank) for rank in range(mask.bit_length()) if mask >> rank & 1]

    def running(self) -> "Cta":
        if not self.warps:
            raise MemoryAccessError(f"an access reaches the shared memory of {self}, which has exited")
        return self

    def mbarrier(self, address: int) -> MBarrier:
        offset = address & OFFSET_MASK
        if offset not in self.running().mbarriers:
            raise IllegalInstructionError(f"no mbarrier is initialised at shared offset {offset} of {self}")
        return self.mbarriers[offset]

    def settle(self) -> None:
        self.meetings = {n: meeting for n, meeting in self.meetings.items() if not meeting.settle(self.warps)}

    def retire(self, warp: Warp) -> None:
        self.warps.remove(warp)
        self.settle()
        if not self.warps:
            for check in self.exit_checks:
                check()
        self.cluster.retire(warp)

    def _symbols(self) -> Symbols:
        machine, launch = self.machine, self.machine.launch
        vectors = {
            "ntid": launch.block,
            "ctaid": self.index,
            "nctaid": launch.grid,
            "cluster_ctaid": self.position,
            "cluster_nctaid": launch.cluster,
            "clusterid": [n // size for n, size in zip(self.index, launch.cluster, strict=True)],
            "nclusterid": [n // size for n, size in zip(launch.grid, launch.cluster, strict=True)],
        }
        return {
            **machine.symbols,
            **{name: self.rank << RANK_SHIFT | offset for name, offset in machine.shared_symbols.items()},
            **{
                f"%{name}.{axis}": values[n]
                for name, values in vectors.items()
                for n, axis in enumerate("xyz")
            },
            "%cluster_ctarank": self.rank,
            "%cluster_nctarank": math.prod(launch.cluster),
            "%dynamic_smem_size": launch.smem,
            "%smid": functools.partial(
                machine.sm_of, self.cluster.slot * math.prod(launch.cluster) + self.rank
            ),
            "%nsmid": machine.sm_count,
        }


class Cluster:
    def __init__(self, machine: "Machine", origin: tuple[int, ...], slot: int) -> None:
        self.machine, self.origin, self.slot = machine, origin, slot
        self.ctas = [Cta(self, rank) for rank in range(math.prod(machine.launch.cluster))]
        self.warps = [warp for cta in self.ctas for warp in cta.warps]
        self.meeting = Meeting()

    def settle(self) -> None:
        if self.meeting.settle(self.warps):
            self.meeting = Meeting()

    def retire(self, warp: Warp) -> None:
        self.warps.remove(warp)
        self.settle()
        self.machine.retire(warp)


def unravel(index: Value, shape: tuple[int, ...]) -> tuple[Value, ...]:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


_BIT = 1 << LANE
_LANE_MASKS = {"eq": _BIT, "lt": _BIT - 1, "le": 2 * _BIT - 1, "ge": -_BIT, "gt": -2 * _BIT}
_LANE_SYMBOLS = {
    "%laneid": LANE.astype(np.uint32),
    **{f"%lanemask_{name}": mask.astype(np.uint32) for name, mask in _LANE_MASKS.items()},
}


def _warp_symbols(index: int, block: tuple[int, ...]) -> dict[str, Value]:
    threads = unravel((32 * index + LANE).astype(np.uint32), block)
    ids = {f"%tid.{axis}": threads[n] if block[n] > 1 else 0 for n, axis in enumerate("xyz")}
    return {**_LANE_SYMBOLS, **ids, "%warpid": index, "WARP_SZ": 32}
