"""Cluster split-K: adds up a tile's partial sums through the shared memory of the cluster's CTAs.

A cluster has `cluster_k` slices of CTAs. All take the same tiles, and each slice a part of their K steps.
"""

import functools
import operator
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from ..device import ptx
from ..device.epilogue.epilogue import Epilogue
from ..device.epilogue.layout import (
    CHUNK,
    Accumulator,
    AccumulatorShape,
    EpilogueWarpgroup,
    OutputCoords,
    Subtile,
)
from ..device.epilogue.store import Store
from ..device.pipeline import ClusterPipelineState, Pipeline
from ..device.scheduling.queue import WorkTile, k_slice_in_cluster
from ..device.spec import Spec
from ..schedulers import Traced
from ..schedulers.spaces.tiling import choose

_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$0], {$2, $3, $4, $5}, [$1];"


@dataclass(frozen=True)
class ReceiveBuffer(Traced):
    """Where a warpgroup receives the subtiles that its slice owns, once from each other slice."""

    spec: Spec
    shape: AccumulatorShape

    @property
    def subtile_bytes(self) -> int:
        return 4 * self.shape.height * self.shape.width

    @property
    def bytes(self) -> int:
        most = max(len(self.owned_by(k_slice)) for k_slice in range(self.spec.cluster_k))
        return most * (self.spec.cluster_k - 1) * self.subtile_bytes

    def owned_by(self, k_slice: int) -> list[Subtile]:
        return [subtile for subtile in self.shape.subtiles if self.shape.owner(self.spec, subtile) == k_slice]

    def offset(self, subtile: Subtile, sender: Int32 | int) -> Int32:
        owner = self.shape.owner(self.spec, subtile)
        first = self.owned_by(owner).index(subtile) * (self.spec.cluster_k - 1)
        return (first + sender - Int32(sender > owner)) * self.subtile_bytes


class ReceiveBuffers(Traced):
    """One buffer for each warpgroup of a CTA. Each warp of each other slice arrives at both its barriers."""

    def __init__(self, smem: SmemAllocator, buffer: ReceiveBuffer, warpgroups: int) -> None:
        others = 4 * (buffer.spec.cluster_k - 1)
        self.buffer = buffer
        self.pipeline = Pipeline(smem, warpgroups, fills=others, drains=others)
        self.start = ptx.allocate(smem, warpgroups * buffer.bytes, alignment=16)


class Exchange(Traced):
    """The `index`-th warpgroup's part. It is an `Accumulator` of the subtiles that its slice owns."""

    def __init__(
        self, receive_buffers: ReceiveBuffers, warpgroup: EpilogueWarpgroup, index: Int32, sums: Accumulator
    ) -> None:
        self._buffer = receive_buffers.buffer
        self._spec = receive_buffers.buffer.spec
        self._warpgroup = warpgroup
        self._sums = sums
        self._start = receive_buffers.start + index * self._buffer.bytes + 16 * warpgroup.thread
        self._state = ClusterPipelineState(receive_buffers.pipeline.part(index))
        self._k_slice = k_slice_in_cluster(self._spec)

    @cute.jit
    def trade(self, coords: OutputCoords) -> None:
        """Send the other slices their subtiles, and wait for ours."""
        self._state.wait_empty()
        sent = Int32(0)  # by this warp, to the slice whose number this lane has
        for subtile in self._warpgroup.shape.subtiles:
            owner = self._warpgroup.shape.owner(self._spec, subtile)
            if coords.touches(subtile) & (self._k_slice != owner):
                self._send(subtile, owner)
                sent += choose(self._warpgroup.lane == owner, self._buffer.subtile_bytes // 4, 0)
        if self._signals:
            self._state.announce(self._cta(self._warpgroup.lane), sent)
        self._state.wait_full()

    def read(self, subtile: Subtile) -> list[Float32]:
        owner = self._warpgroup.shape.owner(self._spec, subtile)
        k_slices = [
            self._sums.read(subtile) if k_slice == owner else self._received(subtile, k_slice)
            for k_slice in range(self._spec.cluster_k)
        ]
        return [functools.reduce(operator.add, column) for column in zip(*k_slices, strict=True)]

    @cute.jit
    def release(self) -> None:
        """Tell the other slices that this warp has read its receive buffer."""
        cute.arch.sync_warp()
        if self._signals:
            self._state.free(self._cta(self._warpgroup.lane))
        self._state.advance()

    def close(self) -> None:
        """A CTA must outlive the signals that others send it."""
        self._state.wait_empty()

    @property
    def _signals(self) -> cutlass.Boolean:
        """Whether this lane has the number of another slice, and so signals to it."""
        return (self._warpgroup.lane < self._spec.cluster_k) & (self._warpgroup.lane != self._k_slice)

    def _cta(self, k_slice: Int32 | int) -> Int32:
        """The CTA of a slice that has the same tile as this one."""
        return cute.arch.block_idx_in_cluster() + (k_slice - self._k_slice) * self._spec.slice_ctas

    def _send(self, subtile: Subtile, owner: int) -> None:
        target = ptx.in_peer(self._start + self._buffer.offset(subtile, self._k_slice), self._cta(owner))
        barrier = ptx.in_peer(ptx.address_of(self._state.full), self._cta(owner))
        values = self._sums.read(subtile)
        for i in range(0, len(values), 4):
            ptx.asm(_SEND, target + i // 4 * CHUNK, barrier, *values[i : i + 4])

    def _received(self, subtile: Subtile, k_slice: int) -> list[Float32]:
        start = self._start + self._buffer.offset(subtile, k_slice)
        chunks = range(len(self._warpgroup.shape.elements) // 4)
        return [x for i in chunks for x in ptx.load(start + i * CHUNK, Float32, 4)]


class ClusterSplitKEpilogue(Epilogue):
    """Each slice finishes its own subtiles, from the sums of all."""

    def __init__(self, smem: SmemAllocator, store: Store, exchange: Exchange) -> None:
        super().__init__(smem, store)
        self._exchange = exchange

    def run(self, work_tile: WorkTile, accumulator: Accumulator) -> None:
        self._exchange.trade(self.coords(work_tile))
        super().run(work_tile, self._exchange)
        self._exchange.release()

    def close(self) -> None:
        super().close()
        self._exchange.close()
