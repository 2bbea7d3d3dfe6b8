"""Loads for a 2-CTA MMA. Each CTA of a pair holds its own rows' operand, and half of the columns'."""

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from ..device import ptx
from ..device.feed import Feed, Slab
from ..device.loader import Loader, Stages
from ..device.memory import Box
from ..device.params import Params
from ..device.queue import Job
from ..device.spec import Spec
from .tcgen05 import Mma


def half_slab(spec: Spec) -> Slab:
    """A CTA's half of the columns' operand, shared with its like in the other pairs along the rows."""
    rows, columns = spec.mma_axes
    return Slab(spec, columns, spec.extent(columns) // 2, spec.partners(rows) // 2)


class PairFeed(Feed):
    """Counts its bytes on a barrier in the leader of each pair that it loads for."""

    def load(self, job: Job, k: Int32, target: Int32, barrier: Int32) -> None:
        part, mask = self._sharing()
        for box, offset in self.boxes(job, k, part):
            box.load(target + offset, barrier, mask, qualifier=".cta_group::2")


class HalfFeed(PairFeed):
    """Fills a `half_slab`. The halves are those of the instruction's N, which a ragged tile narrows."""

    def boxes(
        self, job: Job, k: Int32, part: Int32 | int, first_row: Int32 | int = 0
    ) -> list[tuple[Box, Int32]]:
        half = Mma(self.slab.spec, ctas=2).width(job) >> 1
        return super().boxes(job, k, part, first_row + (cute.arch.block_idx_in_cluster() & 1) * half)

    def _sharing(self) -> tuple[Int32 | int, Int32 | None]:
        if self.slab.sharers == 1:
            return 0, None
        rank = cute.arch.block_idx_in_cluster()  # two pairs along the rows make up the whole cluster
        return rank >> 1, Int32(0b0101) << (rank & 1)


class PairLoader(Loader):
    """The bytes of both CTAs count on the leader's barrier, where the pair's one MMA warp waits for them."""

    def __init__(self, smem: SmemAllocator, spec: Spec, params: Params, stages: Stages, drains: int) -> None:
        super().__init__(smem, spec, params, stages, drains)
        (rows, columns), sources = spec.mma_axes, {"m": params.a, "n": params.b}
        self.feeds = [
            PairFeed(stages.slabs[rows], sources[rows], params.n),
            HalfFeed(stages.slabs[columns], sources[columns], params.n),
        ]

    @cute.jit
    def fill(self, job: Job, k: Int32) -> None:
        # The other CTA's bytes may come first. The phase cannot end before the leader has arrived.
        leader = Mma(self.spec, ctas=2).leader
        barrier = ptx.in_peer(ptx.address_of(self.cursor.full), leader)
        with cute.arch.elect_one():
            if cute.arch.block_idx_in_cluster() == leader:
                cute.arch.mbarrier_arrive_and_expect_tx(self.cursor.full, 2 * self.stages.bytes)
            for feed in self.feeds:
                feed.load(job, k, self.target(feed), barrier)
