"""Adds up the sums of a cluster's layers, which share a tile's K, through each other's shared memory."""

import functools
import operator
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint8
from cutlass.memory import SmemAllocator

from ..device import ptx
from ..device.epilogue.epilogue import Epilogue
from ..device.epilogue.layout import CHUNK, Accumulator, Crew, Frame, Shape, Subtile
from ..device.epilogue.store import Store
from ..device.params import Params
from ..device.pipeline import ClusterCursor, Ring
from ..device.scheduling.queue import Job, layer_in_cluster
from ..device.spec import Spec
from ..schedulers import Traced
from ..schedulers.spaces.tiling import choose

_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$0], {$2, $3, $4, $5}, [$1];"


@dataclass(frozen=True)
class Inbox(Traced):
    """Where a crew receives the subtiles that its layer owns, once from each other layer."""

    spec: Spec
    shape: Shape

    @property
    def subtile_bytes(self) -> int:
        return 4 * self.shape.height * self.shape.width

    @property
    def bytes(self) -> int:
        most = max(len(self.owned_by(layer)) for layer in range(self.spec.cluster_k))
        return most * (self.spec.cluster_k - 1) * self.subtile_bytes

    def owned_by(self, layer: int) -> list[Subtile]:
        return [subtile for subtile in self.shape.subtiles if self.shape.owner(self.spec, subtile) == layer]

    def offset(self, subtile: Subtile, sender: Int32 | int) -> Int32:
        owner = self.shape.owner(self.spec, subtile)
        place = (
            self.owned_by(owner).index(subtile) * (self.spec.cluster_k - 1) + sender - Int32(sender > owner)
        )
        return place * self.subtile_bytes


class Inboxes(Traced):
    """A CTA's inboxes, one for each crew. Each warp of each other layer arrives at both of its barriers."""

    def __init__(self, smem: SmemAllocator, inbox: Inbox, crews: int) -> None:
        others = 4 * (inbox.spec.cluster_k - 1)
        self.inbox = inbox
        self.ring = Ring(smem, crews, fills=others, drains=others)
        self.start = ptx.address_of(smem.allocate_array(Uint8, crews * inbox.bytes, byte_alignment=16))


class Exchange(Traced):
    """The `index`-th crew's part. It is an `Accumulator` of the subtiles that its layer owns."""

    def __init__(self, inboxes: Inboxes, crew: Crew, index: Int32, sums: Accumulator) -> None:
        self._inbox = inboxes.inbox
        self._spec = inboxes.inbox.spec
        self._crew = crew
        self._sums = sums
        self._start = inboxes.start + index * self._inbox.bytes + 16 * crew.thread
        self._cursor = ClusterCursor(inboxes.ring.part(index))
        self._layer = layer_in_cluster(self._spec)

    @cute.jit
    def trade(self, frame: Frame) -> None:
        """Send the other layers their subtiles, and wait for ours."""
        self._cursor.wait_empty()
        sent = Int32(0)  # by this warp, to the layer whose number this lane has
        for subtile in self._crew.shape.subtiles:
            owner = self._crew.shape.owner(self._spec, subtile)
            if frame.touches(subtile) & (self._layer != owner):
                self._send(subtile, owner)
                sent += choose(self._crew.lane == owner, self._inbox.subtile_bytes // 4, 0)
        if self._signals:
            self._cursor.announce(self._cta(self._crew.lane), sent)
        self._cursor.wait_full()

    def read(self, subtile: Subtile) -> list[Float32]:
        owner = self._crew.shape.owner(self._spec, subtile)
        layers = [
            self._sums.read(subtile) if layer == owner else self._received(subtile, layer)
            for layer in range(self._spec.cluster_k)
        ]
        return [functools.reduce(operator.add, column) for column in zip(*layers, strict=True)]

    @cute.jit
    def release(self) -> None:
        """Tell the other layers that this warp has read its inbox."""
        cute.arch.sync_warp()
        if self._signals:
            self._cursor.free(self._cta(self._crew.lane))
        self._cursor.advance()

    def close(self) -> None:
        """A CTA must outlive the signals that others send it."""
        self._cursor.wait_empty()

    @property
    def _signals(self) -> cutlass.Boolean:
        """Whether this lane has the number of another layer, and so signals to it."""
        return (self._crew.lane < self._spec.cluster_k) & (self._crew.lane != self._layer)

    def _cta(self, layer: Int32 | int) -> Int32:
        """The CTA of a layer that has the same tile as this one."""
        return cute.arch.block_idx_in_cluster() + (layer - self._layer) * self._spec.layer_ctas

    def _send(self, subtile: Subtile, owner: int) -> None:
        target = ptx.in_peer(self._start + self._inbox.offset(subtile, self._layer), self._cta(owner))
        barrier = ptx.in_peer(ptx.address_of(self._cursor.full), self._cta(owner))
        values = self._sums.read(subtile)
        for i in range(0, len(values), 4):
            ptx.asm(_SEND, target + i // 4 * CHUNK, barrier, *values[i : i + 4])

    def _received(self, subtile: Subtile, layer: int) -> list[Float32]:
        start = self._start + self._inbox.offset(subtile, layer)
        chunks = range(len(self._crew.shape.elements) // 4)
        return [x for i in chunks for x in ptx.load(start + i * CHUNK, Float32, 4)]


class LayeredEpilogue(Epilogue):
    """Each layer finishes its own subtiles, from the sums of all."""

    def __init__(self, spec: Spec, params: Params, crew: Crew, store: Store, exchange: Exchange) -> None:
        super().__init__(spec, params, crew, store)
        self._exchange = exchange

    def run(self, job: Job, accumulator: Accumulator) -> None:
        self._exchange.trade(self.frame(job))
        super().run(job, self._exchange)
        self._exchange.release()

    def close(self) -> None:
        super().close()
        self._exchange.close()
