"""A circular buffer of shared-memory slots between a producer and its consumers, guarded by mbarriers."""

import copy

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.memory import SmemAllocator

from ..schedulers import Traced
from ..schedulers.spaces.tiling import choose, div
from . import ptx


class Pipeline(Traced):
    """A full and an empty barrier for each slot, which complete after `fills` and `drains` arrivals."""

    def __init__(self, smem: SmemAllocator, depth: int, fills: int, drains: int) -> None:
        self.depth = depth
        self.full = smem.allocate_array(Int64, depth)
        self.empty = smem.allocate_array(Int64, depth)
        self._initialise(fills, drains)

    def part(self, slot: Int32) -> "Pipeline":
        """One slot, as a pipeline of its own."""
        part = copy.copy(self)
        part.depth, part.full, part.empty = 1, self.full + slot, self.empty + slot
        return part

    @cute.jit
    def _initialise(self, fills: int, drains: int) -> None:
        """One thread does all, at fixed addresses. If each lane did one, a fence would precede each."""
        if cute.arch.thread_idx()[0] == 0:
            for slot in cutlass.range_constexpr(self.depth):
                cute.arch.mbarrier_init(self.full + slot, fills)
                cute.arch.mbarrier_init(self.empty + slot, drains)


class PipelineState(Traced):
    """One warp's position in a pipeline: a slot, and the phase of its barriers."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._state = cute.make_rmem_tensor(2, Int32)
        # If it saw this zero, the compiler would unroll a two-slot pipeline, and lose warp uniformity.
        self._state[0] = self._state[1] = ptx.asm("mov.b32 $0, 0;", returns=[Int32], pure=True)[0]

    @property
    def slot(self) -> Int32:
        return self._state[0]

    @property
    def phase(self) -> Int32:
        return self._state[1]

    @property
    def full(self) -> cute.Pointer:
        return self.pipeline.full + self.slot

    @property
    def empty(self) -> cute.Pointer:
        return self.pipeline.empty + self.slot

    def wait_full(self) -> None:
        cute.arch.mbarrier_wait(self.full, self.phase)

    def wait_empty(self) -> None:
        cute.arch.mbarrier_wait(self.empty, self.phase ^ 1)  # a new barrier passes: the pipeline starts empty

    def advance(self) -> None:
        wraps = self.slot == self.pipeline.depth - 1
        self._state[1] = choose(wraps, self.phase ^ 1, self.phase)
        self._state[0] = choose(wraps, 0, self.slot + 1)

    @cute.jit
    def await_drains(self) -> None:
        """Wait, as the producer, until every slot is empty. No arrival is then on its way to this CTA."""
        for _ in cutlass.range(self.pipeline.depth, unroll=1):
            self.wait_empty()
            self.advance()

    def skip(self, slots: Int32) -> None:
        ahead = self.slot + slots
        laps = div(ahead, self.pipeline.depth)
        self._state[1] = self.phase ^ (laps & 1)
        self._state[0] = ahead - laps * self.pipeline.depth


class ClusterPipelineState(PipelineState):
    """For slots that threads of other CTAs fill with `st.async`, which takes ordering at cluster scope.

    The fences are those for shared memory alone: a full one would wait for the stores to the output.
    """

    def wait_full(self) -> None:
        super().wait_full()
        _acquire(self.full, self.phase)

    def wait_empty(self) -> None:
        super().wait_empty()
        _acquire(self.empty, self.phase ^ 1)

    def announce(self, cta: Int32, size: Int32 | int) -> None:
        """Arrive at a CTA's slot, to which this warp sends `size` bytes."""
        text = "mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [$0], $1;"
        ptx.asm(text, ptx.in_peer(ptx.address_of(self.full), cta), Int32(size))

    def free(self, cta: Int32 | int) -> None:
        """Tell a CTA that our slot has been read."""
        ptx.asm("fence.release.sync_restrict::shared::cta.cluster;")
        text = "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [$0];"
        ptx.asm(text, ptx.in_peer(ptx.address_of(self.empty), cta))


def _acquire(barrier: cute.Pointer, phase: Int32) -> None:
    """See again, now at cluster scope, that a phase has ended."""
    text = "mbarrier.test_wait.parity.relaxed.cluster.shared::cta.b64 $0, [$1], $2;"
    ptx.asm(text, ptx.address_of(barrier), phase, returns=[Boolean])
    ptx.asm("fence.acquire.sync_restrict::shared::cluster.cluster;")


def publish_barriers(ctas: int) -> None:
    """Wait until every pipeline of the cluster is initialised. Every thread calls it."""
    cute.arch.mbarrier_init_fence()
    if ctas > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
