"""Joins the fragments of a split tile. The last to arrive sums them, so nobody waits and nothing can deadlock."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..schedulers import Traced
from . import ptx
from .fragments import THREADS, Accumulator, Crew, Frame, Subtile
from .params import Workspace
from .spec import Spec

CREWS = 2  # the most that share a tile; each has a counter of its own
_CHUNK = 16 * THREADS  # bytes that a crew moves with one instruction
_IN_FLIGHT = (
    128  # the most registers that accumulators and loaded partials may take before peers go one by one
)


class Fixup(Traced):
    """Each fragment has a slot, and the sum runs in rank order, so its bits never change."""

    def __init__(self, spec: Spec, crew: Crew, workspace: Workspace) -> None:
        self.spec = spec
        self.crew = crew
        self.workspace = workspace
        self.cta = cute.arch.block_idx_in_cluster() if spec.ctas > 1 else Int32(0)
        self.values = len(crew.shape.elements)

    @cute.jit
    def arrive(self, frame: Frame, accumulator: Accumulator) -> Boolean:
        """Leave this fragment for the last one, or return true if it is the last."""
        last = Boolean(True)
        if frame.job.peers > 1:
            last = Boolean(False)
            if cutlass.const_expr(self._worth_peeking):
                last = self._count(frame, "ld.acquire.gpu.global.b32 $0, [$1];")
            if not last:
                for subtile in self.crew.shape.subtiles:
                    if frame.live(subtile):
                        self._leave(frame, subtile, accumulator.read(subtile))
                self.crew.sync()  # so that one thread's release covers everyone's stores
                last = self._count(frame, "atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;")
            if last & (self.crew.thread == 0):
                ptx.store(self._counter(frame), Int32(0))
        return last

    @cute.jit
    def total(self, frame: Frame, subtile: cutlass.Constexpr[Subtile], own: list[Float32]) -> list[Float32]:
        """The tile's sums, for the last fragment. The accumulators stay read-only: adding into them spills."""
        sums = own
        if frame.job.peers > 1:
            sums = self._gather(frame, subtile, own)
        return sums

    @property
    def _worth_peeking(self) -> bool:
        """Learning that it is already last saves a large fragment its store, but costs a round trip."""
        return self.crew.shape.rows * self.crew.shape.columns // THREADS > 32

    def _leave(self, frame: Frame, subtile: Subtile, values: list[Float32]) -> None:
        address = self._partial(frame.job.slot + frame.job.rank, subtile)
        for i in range(0, self.values, 4):
            ptx.store(address + i // 4 * _CHUNK, *values[i : i + 4])

    @cute.jit
    def _gather(self, frame: Frame, subtile: cutlass.Constexpr[Subtile], own: list[Float32]) -> list[Float32]:
        held = self.crew.shape.rows * self.crew.shape.columns // THREADS
        batch = max(1, min(8, (_IN_FLIGHT - held) // self.values))
        sums = [Float32(0)] * self.values
        for first in cutlass.range(0, frame.job.peers, batch, unroll=1):
            for i in cutlass.range_constexpr(batch):
                partial = self._fetch(frame, subtile, first + i, own)
                sums = [x + y for x, y in zip(sums, partial, strict=True)]
        return sums

    def _fetch(self, frame: Frame, subtile: Subtile, rank: Int32, own: list[Float32]) -> list[Float32]:
        """A rank's partial: this fragment's from its registers, and zeros for a rank past the last."""
        job = frame.job
        address, other, mine = self._partial(job.slot + rank, subtile), rank < job.peers, rank == job.rank
        select = "".join(f"selp.f32 ${i}, ${7 + i}, 0f00000000, $6;" for i in range(4))
        text = select + "@$5 ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];"
        values = []
        for i in range(0, self.values, 4):
            place = address + i // 4 * _CHUNK
            values += ptx.asm(
                text, place, other & (rank != job.rank), mine, *own[i : i + 4], returns=[Float32] * 4
            )
        return values

    def _count(self, frame: Frame, instruction: str) -> Boolean:
        """Run an instruction on the tile's counter in one thread. True for all if every other fragment is in."""
        first = self.crew.thread == 0
        (seen,) = ptx.asm(f"mov.b32 $0, -1; @$2 {instruction}", self._counter(frame), first, returns=[Int32])
        return ptx.barrier_any(self.crew.barrier, THREADS, seen == frame.job.peers - 1)

    def _counter(self, frame: Frame) -> Int64:
        return self.workspace.counters + 4 * Int64(
            (frame.job.slot * self.spec.ctas + self.cta) * CREWS + self.crew.part
        )

    def _partial(self, slot: Int32, subtile: Subtile) -> Int64:
        shape = self.crew.shape
        tile = Int64(slot * self.spec.ctas + self.cta) * (4 * self.spec.tile[0] * self.spec.tile[1])
        thread = self.crew.part * (4 * shape.rows * shape.columns) + 16 * self.crew.thread
        return (
            self.workspace.partials
            + tile
            + Int64(thread)
            + shape.subtiles.index(subtile) * (4 * self.values * THREADS)
        )


class AtomicFixup(Fixup):
    """Fragments add into the tile's first slot as they arrive. The last takes the sum and leaves zeros."""

    @property
    def _worth_peeking(self) -> bool:
        return False

    def _leave(self, frame: Frame, subtile: Subtile, values: list[Float32]) -> None:
        address = self._partial(frame.job.slot, subtile)
        for i in range(0, self.values, 4):
            text = "red.relaxed.gpu.global.add.v4.f32 [$0], {$1, $2, $3, $4};"
            ptx.asm(text, address + i // 4 * _CHUNK, *values[i : i + 4])

    def _gather(self, frame: Frame, subtile: Subtile, own: list[Float32]) -> list[Float32]:
        first = self._partial(frame.job.slot, subtile)
        addresses = [first + i * _CHUNK for i in range(self.values // 4)]
        text = "ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];"
        sums = [x for address in addresses for x in ptx.asm(text, address, returns=[Float32] * 4)]
        for address in addresses:
            ptx.store(address, *[Float32(0)] * 4)
        return sums
