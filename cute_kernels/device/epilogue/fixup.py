"""Joins the fragments of a split tile, in a way that no residency can deadlock.

A fragment leaves its partial sums in the workspace and counts itself in. The last to arrive finishes the
tile. One SM reads slowly, though, so a fragment whose worker has nothing else to do claims some of the
subtiles, and waits a bounded time to finish those itself. If the time runs out, it gives them back.
"""

import functools
import operator

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose, least
from .. import ptx
from ..params import Workspace
from ..spec import Spec
from .layout import CHUNK, THREADS, Accumulator, Crew, Frame, Shape, Subtile

CREWS = 2  # the most that share a tile
TALLY_BYTES = 8 * CREWS  # for each slot of each CTA
EVERYTHING = 0xFFFF  # a set of subtiles, a bit each, which wraps around after 16

# A tile's tally is one Int64 that holds the claimed subtiles, and how many fragments have arrived and left.
_ARRIVED, _LEFT, _COUNT_MASK = 16, 40, (1 << 24) - 1
_PATIENCE = 40  # reads of the tally, each about half a microsecond
_SPARE_REGISTERS = 192  # for accumulators and the partials in flight


class Fixup(Traced):
    """Each fragment has a slot, and sums run in rank order, so their bits never depend on who makes them."""

    def __init__(self, spec: Spec, crew: Crew, workspace: Workspace) -> None:
        self.spec = spec
        self.crew = crew
        self.workspace = workspace
        self.cta = cute.arch.block_idx_in_cluster() if spec.ctas > 1 else Int32(0)
        self.values = len(crew.shape.elements)
        notes = SmemAllocator().allocate_array(Int32, CREWS)
        self._note = ptx.address_of(notes) + 4 * (crew.barrier & 1)

    @cute.jit
    def arrive(self, frame: Frame, accumulator: Accumulator) -> Int32:
        """Count this fragment in, and return the set of subtiles that it is to finish."""
        duty = Int32(EVERYTHING)
        if frame.job.peers > 1:
            claims, waiting = self._claims(frame), Boolean(True)
            unsaved = ~claims
            self._recall(frame)
            while waiting:  # a second time only to give the claims back
                for subtile in self.crew.shape.subtiles:
                    if frame.live(subtile) & self._must_save(frame, subtile, unsaved):
                        self._save(frame, subtile, accumulator.read(subtile))
                self.crew.sync()  # so that one thread's release covers everyone's stores
                if self.crew.thread == 0:
                    ptx.store(self._note, self._negotiate(frame, claims, unsaved == claims))
                self.crew.sync()
                (duty,) = ptx.load(self._note, Int32)
                waiting, unsaved = duty < 0, claims
        return duty

    def leave(self, frame: Frame) -> Int64:
        """Count this fragment out, now that it knows its duty. Returns the tally before, for `tidy`."""
        leaves = (frame.job.peers > 1) & (self.crew.thread == 0) & (self._claims(frame) != 0)
        text = f"mov.b64 $0, -1; @$2 atom.relaxed.gpu.global.add.u64 $0, [$1], {1 << _LEFT};"
        return ptx.asm(text, self._place(frame), leaves, returns=[Int64])[0]

    def tidy(self, frame: Frame, before: Int64) -> None:
        """The last to leave zeroes the tally. This comes after the duty, which so hides the round trip."""
        self._zero_if_empty(frame, before + (1 << _LEFT))

    @cute.jit
    def total(self, frame: Frame, subtile: cutlass.Constexpr[Subtile], own: list[Float32]) -> list[Float32]:
        """The tile's sums. The accumulators stay read-only: adding into them spills."""
        sums = own
        if frame.job.peers > 1:
            sums = self._gather(frame, subtile, own)
        return sums

    def _claims(self, frame: Frame) -> Int32:
        """The fragments that end their workers' work take the subtiles in turn."""
        job, count = frame.job, min(len(frame.results), 16)
        sharers = job.peers - Int32(job.final == 2)
        claims = Int32(0)
        for i in range(count if count > 1 else 0):
            claims |= Int32(1) << least(job.rank + i * least(sharers, 16), 16)
        return choose((job.final != 0) & (job.rank < sharers), claims & ((1 << count) - 1), 0)

    @cute.jit
    def _negotiate(self, frame: Frame, claims: Int32, giving_back: Boolean) -> Int32:
        """One thread's part. Returns the duty, or -1 if the others have not come in time."""
        peers, duty = frame.job.peers, claims
        if giving_back:
            if _arrived(self._add(frame, -Int64(claims))) < peers:  # or else the last has counted on them
                duty = Int32(0)
        else:
            tally = self._add(frame, Int64(claims + (1 << _ARRIVED)) + (Int64(claims == 0) << _LEFT))
            self._zero_if_empty(frame, tally)
            if _arrived(tally) == peers:
                duty = (~Int32(tally) & EVERYTHING) | claims
            elif claims != 0:
                tries = Int32(0)
                while (_arrived(tally) < peers) & (tries < _PATIENCE):
                    (tally,) = ptx.asm(
                        "ld.acquire.gpu.global.b64 $0, [$1];", self._place(frame), returns=[Int64]
                    )
                    tries += 1
                duty = choose(_arrived(tally) == peers, claims, -1)
        return duty

    def _add(self, frame: Frame, change: Int64) -> Int64:
        """Add to the tally, and return its new value."""
        text = "atom.acq_rel.gpu.global.add.u64 $0, [$1], $2;"
        return ptx.asm(text, self._place(frame), change, returns=[Int64])[0] + change

    def _zero_if_empty(self, frame: Frame, tally: Int64) -> None:
        all_left = Int32(tally >> _LEFT) == frame.job.peers
        ptx.asm("@$1 st.relaxed.gpu.global.b64 [$0], 0;", self._place(frame), all_left)

    def _recall(self, frame: Frame) -> None:
        """A last fragment whose worker went on was saved long ago, and may have left L2. Fetch it back."""
        job, shape = frame.job, self.crew.shape
        start = self._partial(job.slot + job.peers - 1, shape.subtiles[0])
        wanted = (job.final == 2) & (job.rank == 0) & (self.crew.thread == 0)
        ptx.asm(
            f"@$1 cp.async.bulk.prefetch.L2.global [$0], {4 * shape.rows * shape.columns};", start, wanted
        )

    def _must_save(self, frame: Frame, subtile: Subtile, unsaved: Int32) -> Boolean:
        return frame.among(subtile, unsaved)

    def _save(self, frame: Frame, subtile: Subtile, values: list[Float32]) -> None:
        address = self._partial(frame.job.slot + frame.job.rank, subtile)
        for i in range(0, self.values, 4):
            ptx.store(address + i // 4 * CHUNK, *values[i : i + 4])

    def _gather(self, frame: Frame, subtile: Subtile, own: list[Float32]) -> list[Float32]:
        """Load as much at once as the registers allow: several ranks, or else a part of one."""
        room = max(8, room_for_partials(self.crew.shape) // (1 + self.spec.formula.gated))
        count = self.values if room >= self.values else 8
        sums = []
        for i in range(0, self.values, count):
            sums += self._sum_ranks(frame, subtile, i // 4 * CHUNK, own[i : i + count], room // count)
        return sums

    @cute.jit
    def _sum_ranks(
        self,
        frame: Frame,
        subtile: cutlass.Constexpr[Subtile],
        offset: cutlass.Constexpr[int],
        own: list[Float32],
        batch: cutlass.Constexpr[int],
    ) -> list[Float32]:
        sums = [Float32(0)] * len(own)
        for first in cutlass.range(0, frame.job.peers, batch, unroll=1):
            partials = [self._fetch(frame, subtile, offset, first + i, own) for i in range(batch)]
            sums = [functools.reduce(operator.add, column) for column in zip(sums, *partials, strict=True)]
        return sums

    def _fetch(
        self, frame: Frame, subtile: Subtile, offset: int, rank: Int32, own: list[Float32]
    ) -> list[Float32]:
        """A rank's partial: this fragment's from its registers, and zeros for a rank past the last."""
        job = frame.job
        address, mine = self._partial(job.slot + rank, subtile) + offset, rank == job.rank
        other = (rank < job.peers) & (rank != job.rank)
        select = "".join(f"selp.f32 ${i}, ${7 + i}, 0f00000000, $6;" for i in range(4))
        text = select + "@$5 ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];"
        values = []
        for i in range(0, len(own), 4):
            operands = address + i // 4 * CHUNK, other, mine, *own[i : i + 4]
            values += ptx.asm(text, *operands, returns=[Float32] * 4)
        return values

    def _place(self, frame: Frame) -> Int64:
        tile = Int64(frame.job.slot * self.spec.ctas + self.cta) * TALLY_BYTES
        return self.workspace.counters + tile + Int64(8 * self.crew.part)

    def _partial(self, slot: Int32, subtile: Subtile) -> Int64:
        shape = self.crew.shape
        tile = Int64(slot * self.spec.ctas + self.cta) * (4 * self.spec.tile[0] * self.spec.tile[1])
        thread = self.crew.part * (4 * shape.rows * shape.columns) + 16 * self.crew.thread
        within = shape.subtiles.index(subtile) * (4 * self.values * THREADS)
        return self.workspace.partials + tile + Int64(thread) + within


class AtomicFixup(Fixup):
    """Fragments add into the tile's first slot as they arrive. Whoever takes a sum leaves zeros."""

    def _recall(self, frame: Frame) -> None:
        """The other fragments' additions bring the sums back."""

    def _must_save(self, frame: Frame, subtile: Subtile, unsaved: Int32) -> Boolean:
        return unsaved < 0  # everything, and at the first call

    def _save(self, frame: Frame, subtile: Subtile, values: list[Float32]) -> None:
        address = self._partial(frame.job.slot, subtile)
        for i in range(0, self.values, 4):
            text = "red.relaxed.gpu.global.add.v4.f32 [$0], {$1, $2, $3, $4};"
            ptx.asm(text, address + i // 4 * CHUNK, *values[i : i + 4])

    def _gather(self, frame: Frame, subtile: Subtile, own: list[Float32]) -> list[Float32]:
        first = self._partial(frame.job.slot, subtile)
        addresses = [first + i * CHUNK for i in range(self.values // 4)]
        text = "ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];"
        sums = [x for address in addresses for x in ptx.asm(text, address, returns=[Float32] * 4)]
        for address in addresses:
            ptx.store(address, *[Float32(0)] * 4)
        return sums


def room_for_partials(shape: Shape) -> int:
    """The registers that a thread can spare beside its accumulators."""
    return min(96, _SPARE_REGISTERS - shape.rows * shape.columns // THREADS)


def _arrived(tally: Int64) -> Int32:
    return Int32(tally >> _ARRIVED) & _COUNT_MASK
