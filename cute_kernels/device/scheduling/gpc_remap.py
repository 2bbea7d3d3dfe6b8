"""GPC-aware CTA remap: numbers the workers by where they run, so that neighbouring tiles share one GPC.

The hardware places clusters as it likes, and may place two on one SM in turn. So each cluster draws a
position in its GPC, by an atomic add to a word that has a count for each GPC. If its GPC is full, it draws in
another. Any placement thus gives every position to exactly one cluster, and a wrong idea of the chip's layout
costs only speed.
"""

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose, div, least
from .. import ptx
from ..hooks import start_next_launch
from ..params import Params
from ..spec import Spec
from .worker import Mailbox

REMAP_SMS = 132  # as in an H100 SXM, whose layout `_gpc` describes
GPCS = 8
GPC_SMS = 16  # the last two GPCs have 18
_WORD = 128  # the bytes from the ticket counter to the word of counts


def _gpc() -> Int32:
    """Pairs of SMs are numbered across the GPCs in turn, but half of the first's come after all others."""
    pair = ptx.asm("mov.u32 $0, %smid;", returns=[Int32])[0] >> 1  # as PTX, so that it is never read again
    late = pair - 32
    gpc = choose(pair < 32, pair & 7, 1 + late - 7 * div(late, 7))
    return choose(pair < 60, gpc, choose(pair < 62, pair - 54, 0))


class GpcRemap(Traced):
    """One warp of each CTA `asks`. The first draw is made here, so that the kernel's set-up hides it.

    The next launch draws from the same word before this one has ended. It may start only once this one has
    drawn every position and zeroed the word, so nothing else in the kernel may let it start.
    """

    def __init__(self, spec: Spec, params: Params, asks: Boolean) -> None:
        self._spec = spec
        self._ctas = ctas = spec.ctas
        self._quota = params.quota
        self._word = params.workspace.tickets + _WORD
        self._leads = cute.arch.block_idx_in_cluster() == 0 if ctas > 1 else Boolean(True)
        self._gpc, self._first = self._ask(asks & self._leads & (self._quota > 0))

    @cute.jit
    def take(self, mailbox: Mailbox | None) -> Int32:
        """This cluster's number. The first `quota` clusters of each GPC have the lowest, in order."""
        index = div(cute.arch.block_idx()[0], self._ctas)
        if self._quota > 0:
            if self._leads:
                index = self._claim()
            index = index if mailbox is None else mailbox.broadcast(index)
        else:
            start_next_launch(self._spec)
        return index

    @cute.jit
    def close(self) -> None:
        """Let the next launch start."""
        if self._quota > 0:
            cute.arch.fence_acq_rel_gpu()
            cute.arch.sync_warp()
            start_next_launch(self._spec)

    @cute.jit
    def _ask(self, wanted: Boolean) -> tuple[Int32, Int64]:
        """The GPC is kept with its draw, for a preemption may move the CTA to another."""
        gpc, counts = Int32(0), Int64(0)
        if wanted:
            gpc = _gpc()
            counts = self._draw(gpc)
        return gpc, counts

    @cute.jit
    def _claim(self) -> Int32:
        gpc, counts = self._gpc, cute.arch.shuffle_sync(self._first, 0)
        while _count(counts, gpc) >= self._capacity(gpc):
            gpc = cute.arch.warp_redux_sync(choose(self._free(counts) > 0, cute.arch.lane_idx(), GPCS), "min")
            counts = cute.arch.shuffle_sync(self._draw(gpc), 0)
        last = cute.arch.warp_redux_sync(self._free(counts), "add") == 1
        ptx.asm("@$1 st.relaxed.gpu.global.b64 [$0], 0;", self._word, last & (cute.arch.lane_idx() == 0))
        position, quota = _count(counts, gpc), self._quota
        spare = (GPCS - 1) * quota + position + choose(gpc == GPCS - 1, 2 // self._ctas, 0)
        return choose(position < quota, gpc * quota + position, spare)

    def _draw(self, gpc: Int32) -> Int64:
        """Count this cluster in. The first lane gets the counts from before."""
        text = "mov.b64 $0, 0; @$3 atom.relaxed.gpu.global.add.u64 $0, [$1], $2;"
        first = cute.arch.lane_idx() == 0
        return ptx.asm(text, self._word, Int64(1) << Int64(8 * gpc), first, returns=[Int64])[0]

    def _capacity(self, gpc: Int32) -> Int32:
        return choose(gpc < GPCS - 2, GPC_SMS // self._ctas, (GPC_SMS + 2) // self._ctas)

    def _free(self, counts: Int64) -> Int32:
        """The positions left in the GPC whose number this lane has."""
        gpc = cute.arch.lane_idx()
        capacity = choose(gpc < GPCS, self._capacity(gpc), 0)
        return capacity - least(_count(counts, gpc & (GPCS - 1)), capacity)


def _count(counts: Int64, gpc: Int32) -> Int32:
    """A byte is enough, as no cluster draws twice in one GPC."""
    return Int32(counts >> Int64(8 * gpc)) & 0xFF
