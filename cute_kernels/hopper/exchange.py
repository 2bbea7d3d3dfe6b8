"""Cluster split-K: adds up a tile's partial sums through the shared memory of the cluster's CTAs.

A cluster has `cluster_k` slices of CTAs. All take the same tiles, and each slice a part of their K steps.
"""

import functools
import operator

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from ..device import ptx
from ..device.epilogue.epilogue import Epilogue
from ..device.epilogue.layout import CHUNK, Accumulator, AccumulatorShape, OutputCoords, Subtile
from ..device.epilogue.store import Store
from ..device.params import WorkTile
from ..device.pipeline import ClusterPipelineState, Pipeline
from ..device.scheduling.queue import k_slice_in_cluster
from ..schedulers import Traced
from ..schedulers.spaces.tiling import choose

_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$0], {$2, $3, $4, $5}, [$1];"


def receive_bytes(shape: AccumulatorShape) -> int:
    """A warpgroup receives the subtiles that its slice owns, once from each other slice."""
    if shape.spec.cluster_k == 1:
        return 0
    most = max(len(_owned_by(shape, k_slice)) for k_slice in range(shape.spec.cluster_k))
    return most * (shape.spec.cluster_k - 1) * 4 * shape.height * shape.width


def _owned_by(shape: AccumulatorShape, k_slice: int) -> list[Subtile]:
    return [subtile for subtile in shape.subtiles if shape.owner(subtile) == k_slice]


class ReceiveBuffers(Traced):
    """One buffer for each warpgroup of a CTA. Each warp of each other slice arrives at both its barriers."""

    def __init__(self, smem: SmemAllocator, shape: AccumulatorShape, warpgroups: int) -> None:
        others = 4 * (shape.spec.cluster_k - 1)
        self.pipeline = Pipeline(smem, warpgroups, fills=others, drains=others)
        self.start = ptx.allocate(smem, warpgroups * receive_bytes(shape), alignment=16)


class ClusterSplitKEpilogue(Epilogue):
    """For the `index`-th warpgroup. Each slice finishes its own subtiles, from the `sums` of all slices."""

    def __init__(
        self, smem: SmemAllocator, store: Store, buffers: ReceiveBuffers, index: Int32, sums: Accumulator
    ) -> None:
        self._sums = sums
        self._shape = shape = store.warpgroup.shape
        self._subtile_bytes = 4 * shape.height * shape.width
        self._start = buffers.start + index * receive_bytes(shape) + 16 * store.warpgroup.thread
        self._state = ClusterPipelineState(buffers.pipeline.part(index))
        self._k_slice = k_slice_in_cluster(shape.spec)
        super().__init__(smem, store)

    def run(self, work_tile: WorkTile, accumulator: Accumulator) -> None:
        self._trade(self.coords(work_tile))
        super().run(work_tile, accumulator=self)
        self._release()

    @cute.jit
    def _trade(self, coords: OutputCoords) -> None:
        """Send the other slices their subtiles, and wait for ours."""
        self._state.wait_empty()
        sent = Int32(0)  # by this warp, to the slice whose number this lane has
        for subtile in self._shape.subtiles:
            owner = self._shape.owner(subtile)
            if coords.touches(subtile) & (self._k_slice != owner):
                self._send(subtile, owner)
                sent += choose(self._warpgroup.lane == owner, self._subtile_bytes // 4, 0)
        if self._signals:
            self._state.announce(self._cta(self._warpgroup.lane), sent)
        self._state.wait_full()

    def read(self, subtile: Subtile) -> list[Float32]:
        """As an `Accumulator`: the total over all slices, of a subtile that this one owns."""
        owner = self._shape.owner(subtile)
        k_slices = [
            self._sums.read(subtile) if k_slice == owner else self._received(subtile, k_slice)
            for k_slice in range(self._spec.cluster_k)
        ]
        return [functools.reduce(operator.add, column) for column in zip(*k_slices, strict=True)]

    @cute.jit
    def _release(self) -> None:
        """Tell the other slices that this warp has read its receive buffer."""
        cute.arch.sync_warp()
        if self._signals:
            self._state.free(self._cta(self._warpgroup.lane))
        self._state.advance()

    def close(self) -> None:
        super().close()
        self._state.wait_empty()  # a CTA must outlive the signals that others send it

    @property
    def _signals(self) -> cutlass.Boolean:
        """Whether this lane has the number of another slice, and so signals to it."""
        return (self._warpgroup.lane < self._spec.cluster_k) & (self._warpgroup.lane != self._k_slice)

    def _cta(self, k_slice: Int32 | int) -> Int32:
        """The CTA of a slice that has the same tile as this one."""
        return cute.arch.block_idx_in_cluster() + (k_slice - self._k_slice) * self._spec.slice_ctas

    def _address(self, subtile: Subtile, sender: Int32 | int) -> Int32:
        """Where this thread's values from a slice lie in the receive buffer of the subtile's owner."""
        owner = self._shape.owner(subtile)
        first = _owned_by(self._shape, owner).index(subtile) * (self._spec.cluster_k - 1)
        return self._start + (first + sender - Int32(sender > owner)) * self._subtile_bytes

    def _send(self, subtile: Subtile, owner: int) -> None:
        target = ptx.in_peer(self._address(subtile, self._k_slice), self._cta(owner))
        barrier = ptx.in_peer(ptx.address_of(self._state.full), self._cta(owner))
        values = self._sums.read(subtile)
        for i in range(0, len(values), 4):
            ptx.asm(_SEND, target + i // 4 * CHUNK, barrier, *values[i : i + 4])

    def _received(self, subtile: Subtile, k_slice: int) -> list[Float32]:
        start = self._address(subtile, k_slice)
        chunks = range(len(self._shape.elements) // 4)
        return [x for i in chunks for x in ptx.load(start + i * CHUNK, Float32, 4)]
