"""The load warp, and the stages of shared memory that it fills."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint8
from cutlass.memory import SmemAllocator

from ...schedulers import Traced
from .. import ptx
from ..params import Params
from ..pipeline import Cursor, Ring
from ..scheduling.queue import Job, JobQueue
from ..spec import Axis, Spec
from .smem_tile import Feed, Slab


class Rider(Traced):
    """What the load warp copies along with each stage, into memory of its own. This one copies nothing."""

    arrivals = 0  # at each full barrier

    def begin(self, job: Job) -> None:
        """Get ready for a job."""

    def load(self, job: Job, cursor: Cursor) -> None:
        """Start the copies for a job's next step, which arrive at the cursor's full barrier."""


class Stages(Traced):
    """The pipeline's buffers: in each stage a slab of A, then one of B. A chip may add a rider."""

    def __init__(self, smem: SmemAllocator, a: Slab, b: Slab) -> None:
        self.slabs = {"m": a, "n": b}
        self.bytes = a.bytes + b.bytes
        self.rider = Rider()
        self._start = ptx.address_of(
            smem.allocate_array(Uint8, a.spec.stages * self.bytes, byte_alignment=1024)
        )

    def address(self, axis: Axis, stage: Int32) -> Int32:
        return self._start + stage * self.bytes + (0 if axis == "m" else self.slabs["m"].bytes)


class Loader(Traced):
    """Streams each job's K steps into the stages. `drains` arrivals free a stage."""

    mapped: tuple[Axis, ...] = ("m", "n")  # the operands that come by TMA

    def __init__(self, smem: SmemAllocator, spec: Spec, params: Params, stages: Stages, drains: int) -> None:
        self.spec = spec
        self.params = params
        self.stages = stages
        self.ring = Ring(
            smem, spec.stages, fills=1 + 32 * self.assistants + stages.rider.arrivals, drains=drains
        )
        self.cursor = Cursor(self.ring)
        self._sources = [params.a if axis == "m" else params.b for axis in self.mapped]
        self.feeds = [
            spec.geometry.feed(smem, stages.slabs[axis], source, params)
            for axis, source in zip(self.mapped, self._sources, strict=True)
        ]

    @property
    def assistants(self) -> int:
        """Spare warps that run `assist`, whose every lane arrives at each full stage."""
        return 0

    def wait(self, cursor: Cursor) -> None:
        """Wait, in a warp that multiplies, until the MMA may read the cursor's stage."""
        cursor.wait_full()

    def assist(self, queue: JobQueue, index: Int32) -> None:
        """The `index`-th assistant's part in loading."""

    @cute.jit
    def run(self, queue: JobQueue) -> None:
        with cute.arch.elect_one():
            for source in self._sources:
                source.prefetch()
        job = queue.pop()
        cute.arch.griddepcontrol_wait()
        while job.peers > 0:
            self.begin(job)
            self.stages.rider.begin(job)
            origin = self.spec.cut("k").origin(job.k)
            for step in cutlass.range(job.steps, unroll=1):
                self.cursor.wait_empty()
                self.stages.rider.load(job, self.cursor)
                self.fill(job, origin + step * self.spec.tile[2])
                self.cursor.advance()
            job = queue.pop()

    def begin(self, job: Job) -> None:
        for feed in self.feeds:
            feed.begin(job)

    def fill(self, job: Job, k: Int32) -> None:
        """Fill the cursor's stage with the step at `k`."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(
                self.cursor.full, sum(feed.live_bytes(job) for feed in self.feeds)
            )
            for feed in self.feeds:
                feed.load(job, k, self.target(feed), ptx.address_of(self.cursor.full))

    def target(self, feed: Feed) -> Int32:
        return self.stages.address(feed.slab.axis, self.cursor.slot)


class MaskingLoader(Loader):
    """For groups that cut K where it is contiguous, which TMA cannot clip.

    A step that reaches outside its group lands on a barrier of its own. What is outside is then zeroed in
    both operands, as 0 x NaN is NaN, before the MMA hears of the stage.
    """

    def __init__(self, smem: SmemAllocator, spec: Spec, params: Params, stages: Stages, drains: int) -> None:
        super().__init__(smem, spec, params, stages, drains)
        self._landing = Cursor(Ring(smem, 1, fills=1, drains=1))

    @cute.jit
    def fill(self, job: Job, k: Int32) -> None:
        if (k < job.k.begin) | (k + self.spec.tile[2] > job.k.end):
            self._fill_edge(job, k)
        else:
            Loader.fill(self, job, k)

    def _fill_edge(self, job: Job, k: Int32) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._landing.full, self.stages.bytes)
            for feed in self.feeds:
                feed.load_alone(job, k, self.target(feed), ptx.address_of(self._landing.full))
        self._landing.wait_full()
        self._landing.advance()
        for feed in self.feeds:
            feed.slab.zero_outside(self.target(feed), job.k.begin - k, job.k.end - k)
        cute.arch.fence_proxy("async.shared", space="cta")  # the MMA reads through the async proxy
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.cursor.full)


def loader_for(spec: Spec) -> type[Loader]:
    return spec.geometry.loader or (MaskingLoader if spec.cut("k").align > 1 else Loader)
