"""The queue from the scheduler's warp to the warps that load, multiply and store."""

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from ...schedulers import Span, Traced, Work
from ...schedulers.protocol import WORK_WORDS
from ...schedulers.spaces.tiling import choose, div, least
from .. import ptx
from ..hooks import need_records
from ..params import Dealt, WorkTile
from ..pipeline import Pipeline, PipelineState
from ..resources import Needs
from ..spec import OUTPUT_AXES, Spec

_WORDS = 12  # a work tile, in three 16-byte accesses
_DEALT_WORDS = 4 + WORK_WORDS  # that follow it for hooks: its turn, and the whole record


class WorkTileQueue(Traced):
    """Work tiles in shared memory. Each of `readers` warps pops every one."""

    def __init__(self, smem: SmemAllocator, spec: Spec, readers: int) -> None:
        depth, self._words = spec.scheduler.lookahead, _words(spec)
        self._spec = spec
        self._state = PipelineState(Pipeline(smem, depth, fills=1, drains=32 * readers))
        self._records = ptx.address_of(smem.allocate_array(Int32, depth * self._words, byte_alignment=16))

    def push(self, dealt: Dealt) -> None:
        group, m, n, k, *rest, _ = work_tile_of(self._spec, dealt.work)
        self._put([group, *m, *n, *k, *rest, *[dealt.turn] * 4, *dealt.work.words()])

    def close(self) -> None:
        self._put([0] * self._words)

    def pop(self) -> WorkTile:
        self._state.wait_full()
        w = [word for i in range(0, self._words, 4) for word in ptx.load(self._word(i), Int32, 4)]
        cute.arch.mbarrier_arrive(self._state.empty)
        self._state.advance()
        dealt = Dealt(w[_WORDS], Work.of_words(w[-WORK_WORDS:])) if self._words > _WORDS else None
        return WorkTile._make([w[0], Span(*w[1:3]), Span(*w[3:5]), Span(*w[5:7]), *w[7:_WORDS], dealt])

    def _put(self, words: list[Int32 | int]) -> None:
        self._state.wait_empty()
        with cute.arch.elect_one():
            for i in range(0, self._words, 4):
                ptx.store(self._word(i), *map(Int32, words[i : i + 4]))
            cute.arch.mbarrier_arrive(self._state.full)
        self._state.advance()

    def _word(self, index: int) -> Int32:
        return self._records + 4 * (self._state.slot * self._words + index)


def _words(spec: Spec) -> int:
    return _WORDS + _DEALT_WORDS * need_records(spec)


def queue_needs(spec: Spec) -> Needs:
    """A record and two barriers for each slot. At least four count, so a short queue changes no stages."""
    return Needs(smem=(4 * _words(spec) + 16) * max(spec.scheduler.lookahead, 4))


def work_tile_of(spec: Spec, work: Work) -> WorkTile:
    block, (row, column) = work.tile.block, place_in_cluster(spec)
    m = spec.cut("m").pieces(block.m, row, of=spec.cluster[0])
    n = spec.cut("n").pieces(block.n, column, of=spec.cluster[1])
    steps, k = _share_of_k(spec, work)
    return WorkTile(work.tile.group, m, n, k, steps, work.slot, work.rank, work.peers, work.final)


def _share_of_k(spec: Spec, work: Work) -> tuple[Int32, Span]:
    each, k_slice = div(work.k_count, spec.cluster_k), k_slice_in_cluster(spec)
    spare = work.k_count - each * spec.cluster_k
    steps, whole = each + Int32(k_slice < spare), work.tile.block.k
    own = spec.cut("k").pieces(whole, work.k_begin + k_slice * each + least(k_slice, spare), steps)
    return steps, Span(*(choose(steps > 0, x, y) for x, y in zip(own, whole, strict=True)))


def place_in_cluster(spec: Spec) -> tuple[Int32, Int32]:
    """This CTA's index along m and along n."""
    rank = cute.arch.block_idx_in_cluster() if spec.slice_ctas > 1 else Int32(0)
    m, n = (div(rank, spec.rank_stride(axis)) & (spec.partners(axis) - 1) for axis in OUTPUT_AXES)
    return m, n


def k_slice_in_cluster(spec: Spec) -> Int32:
    """This CTA's index along k."""
    return div(cute.arch.block_idx_in_cluster(), spec.slice_ctas) if spec.cluster_k > 1 else Int32(0)
