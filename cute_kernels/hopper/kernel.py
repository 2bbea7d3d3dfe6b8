"""The Hopper kernel: a producer warpgroup, and one or two consumers that multiply and store."""

import math

import cutlass.cute as cute
from cutlass import Int32, Uint8
from cutlass.memory import SmemAllocator

from ..device import ptx
from ..device.epilogue.epilogue import Epilogue
from ..device.epilogue.layout import THREADS, AccumulatorShape, EpilogueWarpgroup
from ..device.epilogue.store import Staging, store_for
from ..device.launcher import Kernel
from ..device.load.loader import Loader, Stages, loader_for
from ..device.params import Params
from ..device.pipeline import Pipeline, PipelineState, publish_barriers
from ..device.producer import SCHEDULE_WARP, Producer
from ..device.scheduling.gpc_remap import GpcRemap
from ..device.scheduling.queue import WorkTile, WorkTileQueue
from ..schedulers import Traced
from . import wgmma
from .exchange import ClusterSplitKEpilogue, Exchange, ReceiveBuffer, ReceiveBuffers
from .mainloop import HopperMainloop, mainloop_for
from .scales import StagedScales, scale_bytes

_MOST_ACCUMULATORS = 208  # of a thread's 240 registers


class Hopper(Kernel):
    """Cooperative, the consumers share each tile by rows. In pingpong they take whole tiles in turn."""

    @property
    def sharers(self) -> int:
        """The consumers that share a tile."""
        return 1 if self.spec.pingpong or self.spec.mma_tile[0] == wgmma.ROWS else 2

    @property
    def consumers(self) -> int:
        return 2 if self.spec.pingpong else self.sharers

    @property
    def accumulators(self) -> int:
        """Registers that a consumer thread needs for its sums, and for FP8 a step's product and scales."""
        rows, columns = self.spec.mma_tile
        product = columns // 2 if self.spec.summation != "direct" else 0
        scales = columns if self.spec.summation == "block-scaled" and self.spec.swap_ab else 0
        return rows * columns // self.sharers // THREADS + product + scales

    @property
    def staging(self) -> Staging:
        rows, columns = self.spec.mma_tile
        joins = self.spec.splits or self.spec.cluster_k > 1
        widest = 64 if self.spec.d.size == 2 and self.accumulators <= 128 and not joins else 32
        if self.accumulators > 160 and joins and self.spec.formula.gated:
            widest = 16  # two subtiles and their partial sums must fit beside the accumulators
        width = math.gcd(self.spec.cut(self.spec.mma_axes[1]).size, widest)
        return Staging(self.spec, AccumulatorShape(rows // self.sharers, columns, wgmma.ROWS, width))

    def cannot_implement(self) -> str | None:
        rows, columns = self.spec.mma_tile
        allowed = (64, 128, 192) if self.spec.pingpong else (64, 128, 256)
        if rows not in allowed or columns % 16 or columns > 256:
            return f"one side must be among {allowed}, and the other a multiple of 16 up to 256"
        if self.accumulators > _MOST_ACCUMULATORS:
            return f"a thread would hold {self.accumulators} accumulators, and {_MOST_ACCUMULATORS} fit"
        return None

    @cute.jit
    def body(self, params: Params) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        remap = GpcRemap(params, self.spec.ctas, asks=warp == SCHEDULE_WARP)
        smem = SmemAllocator()
        stages = Stages(smem, self.smem_tile("m"), self.smem_tile("n"))
        buffers = smem.allocate_array(
            Uint8, self.consumers * self._buffers * self.staging.bytes, byte_alignment=1024
        )
        loader = self._loader(smem, params, stages)
        producer = Producer(smem, self.spec, params, loader, 4 * self.consumers, self.prefetches, remap)
        turns = Pipeline(smem, 1, fills=THREADS, drains=THREADS)
        receive_buffers = self._receive_buffers(smem)
        publish_barriers(self.spec.ctas)

        if warp < 4:
            self._set_registers(producing=True)
            producer.run(warp)
        else:
            self._set_registers(producing=False)
            self._consumer(
                params, loader, ptx.address_of(buffers), turns, receive_buffers, (warp >> 2) - 1
            ).run(producer.queue)

    @property
    def side_load_bytes(self) -> int:
        return scale_bytes(self.spec)

    @property
    def own_bytes(self) -> int:
        return (
            self.consumers * ReceiveBuffer(self.spec, self.staging.shape).bytes
            if self.spec.cluster_k > 1
            else 0
        )

    def _loader(self, smem: SmemAllocator, params: Params, stages: Stages) -> Loader:
        spec = self.spec
        if params.block_scales:
            stages.side_load = StagedScales(smem, spec, params)
        return loader_for(spec)(smem, spec, params, stages, drains=4 * self.sharers * spec.slice_ctas)

    def _receive_buffers(self, smem: SmemAllocator) -> ReceiveBuffers | None:
        buffer = ReceiveBuffer(self.spec, self.staging.shape)
        return ReceiveBuffers(smem, buffer, self.consumers) if self.spec.cluster_k > 1 else None

    def _set_registers(self, producing: bool) -> None:
        """Move registers from the producer to two consumers, if the even share of 168 is short."""
        if self.consumers == 2 and self.accumulators > 64:
            producer, consumer = (24, 240) if self.accumulators > 192 else (40, 232)
            if producing:
                cute.arch.setmaxregister_decrease(producer)
            else:
                cute.arch.setmaxregister_increase(consumer)

    def _consumer(
        self,
        params: Params,
        loader: Loader,
        buffers: Int32,
        turns: Pipeline,
        receive_buffers: ReceiveBuffers | None,
        index: Int32,
    ) -> "HopperConsumer":
        spec, staging = self.spec, self.staging
        warpgroup = EpilogueWarpgroup(staging.shape, part=index if self.sharers > 1 else 0, barrier=1 + index)
        mainloop = mainloop_for(spec)(spec, loader, warpgroup)
        store = store_for(spec)(
            staging, params, warpgroup, buffers + index * self._buffers * staging.bytes, self._buffers
        )
        if receive_buffers is None:
            epilogue = Epilogue(spec, params, warpgroup, store)
        else:
            exchange = Exchange(receive_buffers, warpgroup, index, mainloop.sums)
            epilogue = ClusterSplitKEpilogue(spec, params, warpgroup, store, exchange)
        return (
            PingpongConsumer(mainloop, epilogue, turns, index)
            if spec.pingpong
            else HopperConsumer(mainloop, epilogue)
        )


class HopperConsumer(Traced):
    """A warpgroup that takes part in every work tile."""

    def __init__(self, mainloop: HopperMainloop, epilogue: Epilogue) -> None:
        self.mainloop = mainloop
        self.epilogue = epilogue

    @cute.jit
    def run(self, queue: WorkTileQueue) -> None:
        cute.arch.griddepcontrol_wait()
        work_tile = self.first(queue)
        while work_tile.peers > 0:
            self.mainloop.sums.clear()
            self.multiply(work_tile)
            self.epilogue.run(work_tile, self.mainloop.sums)
            work_tile = self.next(queue)
        self.epilogue.close()

    def first(self, queue: WorkTileQueue) -> WorkTile:
        return queue.pop()

    def next(self, queue: WorkTileQueue) -> WorkTile:
        return queue.pop()

    def multiply(self, work_tile: WorkTile) -> None:
        self.mainloop.run(self.epilogue.coords(work_tile), issued=lambda: None)


class PingpongConsumer(HopperConsumer):
    """A warpgroup that takes every other work tile, and multiplies while its twin stores.

    The turn is a pipeline of one slot, which the first fills and the second drains. It also keeps a warpgroup
    from waiting for a stage more than a lap ahead, which a barrier's phase bit could not tell apart.
    """

    def __init__(self, mainloop: HopperMainloop, epilogue: Epilogue, turns: Pipeline, index: Int32) -> None:
        super().__init__(mainloop, epilogue)
        self._turn = PipelineState(turns)
        self._index = index

    @cute.jit
    def first(self, queue: WorkTileQueue) -> WorkTile:
        work_tile = queue.pop()
        if self._index == 1:
            work_tile = self._after(work_tile, queue)
        return work_tile

    def next(self, queue: WorkTileQueue) -> WorkTile:
        return self._after(queue.pop(), queue)

    @cute.jit
    def multiply(self, work_tile: WorkTile) -> None:
        if self._index == 0:
            self._turn.wait_empty()
        else:
            self._turn.wait_full()
        self.mainloop.run(self.epilogue.coords(work_tile), issued=self._pass_turn)

    @cute.jit
    def _pass_turn(self) -> None:
        if self._index == 0:
            cute.arch.mbarrier_arrive(self._turn.full)
        else:
            cute.arch.mbarrier_arrive(self._turn.empty)
        self._turn.advance()

    @cute.jit
    def _after(self, work_tile: WorkTile, queue: WorkTileQueue) -> WorkTile:
        """Step over a work tile of the twin's."""
        if work_tile.peers > 0:
            self.mainloop.state.skip(work_tile.steps)
            work_tile = queue.pop()
        return work_tile
