"""Loads for a 2-CTA MMA. Each CTA of a pair holds its own rows' operand, and half of the columns'."""

import cutlass.cute as cute
from cutlass import Int32

from ..device import ptx
from ..device.load.loader import Loader
from ..device.load.smem_tile import Feed, Slab
from ..device.scheduling.queue import Job
from ..device.spec import Spec
from .tcgen05 import Mma


def half_slab(spec: Spec) -> Slab:
    """A CTA's half of the columns' operand, shared with its like in the other pair along the rows."""
    rows, columns = spec.mma_axes
    return Slab(spec, columns, spec.extent(columns) // 2, spec.partners(rows) // 2)


class PairLoader(Loader):
    """The bytes of both CTAs count on the leader's barrier, where the pair's one MMA warp waits for them."""

    @property
    def _mma(self) -> Mma:
        return Mma(self.spec, ctas=2)

    @cute.jit
    def fill(self, job: Job, k: Int32) -> None:
        # The other CTA's bytes may come first. The phase cannot end before the leader has arrived.
        with cute.arch.elect_one():
            if cute.arch.block_idx_in_cluster() == self._mma.leader:
                cute.arch.mbarrier_arrive_and_expect_tx(self.cursor.full, 2 * self.stages.bytes)
            for feed in self.feeds:
                self._load(feed, job, k)

    def _load(self, feed: Feed, job: Job, k: Int32) -> None:
        """A multicast signals the leader of each pair that it reaches."""
        barrier = ptx.in_peer(ptx.address_of(self.cursor.full), self._mma.leader)
        first_row, part, mask = self._share(feed, job)
        for box, offset in feed.boxes(job, k, part, first_row):
            box.load(self.target(feed) + offset, barrier, mask, qualifier=".cta_group::2")

    def _share(self, feed: Feed, job: Job) -> tuple[Int32 | int, Int32 | int, Int32 | None]:
        """Where this CTA's slab starts in the tile, which part of it to load, and for which CTAs."""
        if feed.slab.axis == self.spec.mma_axes[0]:
            return 0, *feed.sharing()
        rank = cute.arch.block_idx_in_cluster()
        first_row = (rank & 1) * (self._mma.width(job) >> 1)  # a ragged tile narrows both halves
        if feed.slab.sharers == 1:
            return first_row, 0, None
        return first_row, rank >> 1, Int32(0b0101) << (rank & 1)  # two pairs along the rows fill a cluster
