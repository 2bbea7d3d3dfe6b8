"""The queue from the scheduler's warp to the warps that load, multiply and store."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from ...schedulers import Span, Traced, Work
from ...schedulers.spaces.tiling import choose, div, least
from .. import ptx
from ..pipeline import Cursor, Ring
from ..spec import OUTPUT_AXES, Spec

_WORDS = 12  # a job, in three 16-byte accesses


class Job(NamedTuple):
    """One CTA's part of a work record, in elements. A span may be empty, or even end before it begins."""

    group: Int32
    m: Span
    n: Span
    k: Span  # empty only if the tile's is: a layer that gets no step has all of it
    steps: Int32
    slot: Int32
    rank: Int32
    peers: Int32  # zero in the job that ends the launch
    final: Int32


class JobQueue(Traced):
    """`schedulers.Queue` in shared memory. Each of `readers` warps pops every job."""

    def __init__(self, smem: SmemAllocator, spec: Spec, readers: int) -> None:
        depth = spec.scheduler.lookahead
        self._spec = spec
        self._cursor = Cursor(Ring(smem, depth, fills=1, drains=32 * readers))
        self._jobs = ptx.address_of(smem.allocate_array(Int32, depth * _WORDS, byte_alignment=16))

    def push(self, work: Work) -> None:
        job = job_of(self._spec, work)
        self._put([job.group, *job.m, *job.n, *job.k, *job[4:]])

    def close(self) -> None:
        self._put([0] * _WORDS)

    def pop(self) -> Job:
        self._cursor.wait_full()
        w = [word for i in range(0, _WORDS, 4) for word in ptx.load(self._word(i), Int32, 4)]
        cute.arch.mbarrier_arrive(self._cursor.empty)
        self._cursor.advance()
        return Job(w[0], Span(w[1], w[2]), Span(w[3], w[4]), Span(w[5], w[6]), *w[7:])

    def _put(self, words: list[Int32 | int]) -> None:
        self._cursor.wait_empty()
        with cute.arch.elect_one():
            for i in range(0, _WORDS, 4):
                ptx.store(self._word(i), *map(Int32, words[i : i + 4]))
            cute.arch.mbarrier_arrive(self._cursor.full)
        self._cursor.advance()

    def _word(self, index: int) -> Int32:
        return self._jobs + 4 * (self._cursor.slot * _WORDS + index)


def job_of(spec: Spec, work: Work) -> Job:
    block, (row, column) = work.tile.block, place_in_cluster(spec)
    m = spec.cut("m").pieces(block.m, row, of=spec.cluster[0])
    n = spec.cut("n").pieces(block.n, column, of=spec.cluster[1])
    steps, k = _share_of_k(spec, work)
    return Job(work.tile.group, m, n, k, steps, work.slot, work.rank, work.peers, work.final)


def _share_of_k(spec: Spec, work: Work) -> tuple[Int32, Span]:
    each, layer = div(work.k_count, spec.cluster_k), layer_in_cluster(spec)
    spare = work.k_count - each * spec.cluster_k
    steps, whole = each + Int32(layer < spare), work.tile.block.k
    own = spec.cut("k").pieces(whole, work.k_begin + layer * each + least(layer, spare), steps)
    return steps, Span(*(choose(steps > 0, x, y) for x, y in zip(own, whole, strict=True)))


def place_in_cluster(spec: Spec) -> tuple[Int32, Int32]:
    """This CTA's index along m and along n."""
    rank = cute.arch.block_idx_in_cluster() if spec.layer_ctas > 1 else Int32(0)
    m, n = (div(rank, spec.rank_stride(axis)) & (spec.partners(axis) - 1) for axis in OUTPUT_AXES)
    return m, n


def layer_in_cluster(spec: Spec) -> Int32:
    """This CTA's index along k."""
    return div(cute.arch.block_idx_in_cluster(), spec.layer_ctas) if spec.cluster_k > 1 else Int32(0)
