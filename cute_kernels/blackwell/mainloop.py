"""The MMA warp: it turns full stages into full accumulators."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..device.load.loader import Loader
from ..device.pipeline import Cursor
from ..device.scheduling.queue import Job, JobQueue
from ..device.spec import ROW_BYTES
from ..schedulers import Traced
from . import tcgen05
from .tcgen05 import Mma
from .tmem import Tmem


class Mainloop(Traced):
    """Sums each job in one accumulator. A job without steps takes none."""

    def __init__(self, mma: Mma, loader: Loader, tmem: Tmem) -> None:
        self._mma = mma
        self._loader = loader
        self._stage = Cursor(loader.ring)
        self._tmem = tmem
        self._start = tmem.locate()
        self._buffer = Cursor(tmem.ring)

    @cute.jit
    def run(self, queue: JobQueue) -> None:
        leads = self._mma.leader == cute.arch.block_idx_in_cluster()
        job = queue.pop()
        while job.peers > 0:
            if leads & (job.steps > 0):
                self.multiply(job)
            job = queue.pop()

    @cute.jit
    def multiply(self, job: Job) -> None:
        self._buffer.wait_empty()
        for step in cutlass.range(job.steps, unroll=1):
            self._step(job, adds=step > 0)
        self._hand_over()

    def _step(self, job: Job, adds: Boolean) -> None:
        mma, stages, slot = self._mma, self._loader.stages, self._stage.slot
        (rows, columns), ctas = mma.spec.mma_axes, mma.spec.ctas
        self._loader.wait(self._stage)
        tcgen05.fence_after_sync()  # also covers the wait for the accumulator
        with cute.arch.elect_one():
            for band in range(mma.bands):
                sums = self._start + self._tmem.offset(self._buffer.slot, band)
                a = stages.address(rows, slot) + band * mma.height * ROW_BYTES
                b = stages.address(columns, slot)
                mma.step(sums, stages.slabs[rows], a, stages.slabs[columns], b, mma.width(job), adds)
            mma.commit(self._stage.empty, 2**ctas - 1 if ctas > 1 else None)
        self._stage.advance()

    def _hand_over(self) -> None:
        with cute.arch.elect_one():  # the same lane every time, as a commit covers only its own thread's MMAs
            self._mma.commit(self._buffer.full, Int32(3) << self._mma.leader if self._mma.paired else None)
        self._buffer.advance()


class StepwiseMainloop(Mainloop):
    """For scales that change with every step: each step's product goes to an accumulator of its own."""

    @cute.jit
    def multiply(self, job: Job) -> None:
        for _ in cutlass.range(job.steps, unroll=1):
            self._buffer.wait_empty()
            self._step(job, adds=Boolean(False))
            self._hand_over()
