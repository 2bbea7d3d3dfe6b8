"""The producer warpgroup: one warp schedules, one loads, and the spare ones check, gather and zero."""

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from ..schedulers import Traced
from .l2_prefetch import L2Prefetch
from .load.loader import Loader
from .scheduling.audit import AuditedWorker
from .scheduling.dealer import Dealer
from .scheduling.gpc_remap import GpcRemap
from .scheduling.queue import WorkTileQueue
from .scheduling.worker import Mailbox

LOAD_WARP, SCHEDULE_WARP, SPARE_WARP = 0, 1, 2


class Producer(Traced):
    """`readers` is how many warps of other warpgroups pop the queue."""

    def __init__(
        self, smem: SmemAllocator, loader: Loader, readers: int, prefetches: bool, remap: GpcRemap | None
    ) -> None:
        self._spec = spec = loader.spec
        self.queue = WorkTileQueue(smem, spec, readers + 1 + loader.assistants)
        self._params = loader.params
        self._loader = loader
        self._remap = remap
        self._mailbox = Mailbox(smem, spec.ctas) if spec.ctas > 1 else None
        self._table = spec.space.allocate(smem)
        self._prefetch = L2Prefetch(smem, loader) if prefetches else None

    @cute.jit
    def run(self, warp: Int32) -> None:
        if warp == LOAD_WARP:
            self._loader.run(self.queue)
            self._loader.state.await_drains()  # a CTA must outlive the signals that others send it
        elif warp == SCHEDULE_WARP:
            self._schedule()
        else:
            self._start_prefetch(warp)
            cute.arch.griddepcontrol_wait()
            if warp == SPARE_WARP:
                self._spec.space.check(self._spec, self._params)
            if warp - SPARE_WARP < self._loader.assistants:
                self._loader.assist(self.queue, warp - SPARE_WARP)
            if (warp == SPARE_WARP) & (self._params.zero_ungrouped != 0):
                self._spec.space.zero_ungrouped(self._spec, self._params)

    def _start_prefetch(self, warp: Int32) -> None:
        if self._prefetch is not None:
            self._prefetch.run(warp == SPARE_WARP)

    def _schedule(self) -> None:
        worker = AuditedWorker(self._params.workspace, self._mailbox, self._spec.ctas)
        if self._remap is not None:
            worker.index, worker.count = self._remap.take(self._mailbox), self._params.workers
        Dealer(self._spec, self._params, worker, self.queue).run(self._table)
        self.queue.close()
        if self._remap is not None:
            self._remap.close()
        worker.close()
        if self._mailbox is not None:
            self._mailbox.close()
