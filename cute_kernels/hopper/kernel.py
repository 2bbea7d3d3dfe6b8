"""The Hopper kernel: a producer warpgroup, and one or two consumers that multiply and store."""

import math
from collections.abc import Callable
from functools import cached_property

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from ..device import ptx
from ..device.epilogue.epilogue import Epilogue
from ..device.epilogue.layout import THREADS, AccumulatorShape, EpilogueWarpgroup
from ..device.epilogue.staging import Staging
from ..device.formats import ColumnScaled
from ..device.kernel import Kernel
from ..device.load.loader import Loader, SideLoad, assistants, assisting_warpgroup
from ..device.params import Params, WorkTile
from ..device.pipeline import Pipeline, PipelineState, publish_barriers
from ..device.producer import SCHEDULE_WARP, Producer
from ..device.resources import Needs
from ..device.scheduling.gpc_remap import GpcRemap
from ..device.scheduling.queue import WorkTileQueue
from ..device.spec import Spec
from ..schedulers import Traced
from . import wgmma
from .exchange import ClusterSplitKEpilogue, ReceiveBuffers, receive_bytes
from .mainloop import HopperMainloop, mainloop_for
from .scales import product_columns, scale_needs, staged_scales


class HopperRoles(Traced):
    """What the warpgroups beyond the producer multiply with, which depends on the operands' formats."""

    def __init__(self, loader: Loader, mainloop: type[HopperMainloop]) -> None:
        self.loader = loader
        self._mainloop = mainloop

    def mainloop(self, warpgroup: EpilogueWarpgroup) -> HopperMainloop:
        return self._mainloop(self.loader, warpgroup)

    def help(self, queue: WorkTileQueue) -> None:
        """A helper's part in every work tile."""


class Hopper(Kernel):
    """Cooperative consumers share each tile by rows. In pingpong they take whole tiles in turn."""

    widest_subtile = 64

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.sharers = 1 if spec.pingpong or spec.mma_tile[0] == wgmma.ROWS else 2  # consumers of one tile
        self.consumers = 2 if spec.pingpong else self.sharers
        self.sums = math.prod(spec.mma_tile) // self.sharers // THREADS  # a consumer thread's accumulators

    def mainloop_needs(self) -> Needs:
        """With promotion a thread also holds one step's product of 64 rows, until it is added to the sums.

        The epilogue then takes those registers for its own.
        """
        product = product_columns(self.spec) // 2 if self.spec.promoted else 0
        beyond = max(0, product - self.spec.epilogue.formula.registers)
        return Needs(registers=self.sums + beyond) + scale_needs(self.spec)

    def staging_needs(self) -> Needs:
        return Needs(smem=self.consumers * receive_bytes(self.staging.shape))

    @property
    def register_split(self) -> tuple[int, int] | None:
        if assisting_warpgroup(self.spec):
            return (40, 216) if self.needs.registers <= 160 else (24, 232)
        if self.consumers == 1 or self.needs.registers + self.spec.epilogue.formula.span // 2 <= 64:
            return None
        if assistants(self.spec) and self.needs.registers <= 128 and not self.spec.splits:
            return 56, 224  # a gathering warp is short of registers, and these consumers are not
        return (24, 240) if self.needs.registers > 192 else (40, 232)

    @property
    def spills(self) -> bool:
        """The fixup spills if many sums meet FP8 promotion or a large port.

        An epilogue with five or more such ports needs room of its own. Promotion in parts is only for
        blocks of 128 x 128, or an epilogue that needs so wide a tile.
        """
        spec, formula = self.spec, self.spec.epilogue.formula
        if formula.registers >= 20 and self.sums > 128:
            return True
        if spec.promoted and product_columns(spec) < spec.mma_tile[1]:
            square = spec.scaled and not isinstance(spec.b.format, ColumnScaled) and not formula.registers
            return spec.splits or not (square or formula.span * spec.mapping("n").inputs >= spec.mma_tile[1])
        if isinstance(spec.b.format, ColumnScaled):
            return spec.splits and self.sums >= 80
        if spec.promoted:
            return spec.splits and self.sums >= (96 if spec.scaled else 128)  # with scales it is slow sooner
        large = any(port.registers for port in formula.ports)
        crowded = formula.registers > 0 or (large and not spec.swap_ab)  # where a bias takes more registers
        return spec.splits and crowded and self.sums >= 192

    @cached_property
    def staging(self) -> Staging:
        spec, held = self.spec, self.needs.registers
        joins = spec.splits or spec.cluster_k > 1
        widest = self.widest_subtile if held <= 128 and not joins else 32
        reads = any(port.registers and not port.writes for port in spec.epilogue.formula.ports)
        if held > 160 and joins + reads + (spec.mapping("n").inputs > 1) > 1:
            widest = 16  # partial sums, a full-size input and a second input each add a subtile to hold
        width = math.gcd(spec.cut(spec.mma_axes[1]).size, widest, spec.epilogue.widest)
        rows = spec.mma_tile[0] // self.sharers
        return Staging(AccumulatorShape(spec, rows, wgmma.ROWS, width, in_registers=True))

    def cannot_multiply(self) -> str | None:
        rows, columns = self.spec.mma_tile
        allowed = (64, 128, 192) if self.spec.pingpong else (64, 128, 256)
        if rows not in allowed or columns % 16 or columns > 256:
            return f"one side must be among {allowed}, and the other a multiple of 16 up to 256"
        return None

    def side_load(self, smem: SmemAllocator, params: Params) -> SideLoad:
        return staged_scales(smem, self.spec, params) if self.spec.scaled else super().side_load(smem, params)

    def roles(self, smem: SmemAllocator, loader: Loader) -> HopperRoles:
        return HopperRoles(loader, mainloop_for(self.spec))

    @cute.jit
    def body(self, params: Params) -> None:
        spec, warp = self.spec, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        remap = GpcRemap(spec, params, asks=warp == SCHEDULE_WARP)
        smem, stages, buffers = self._allocate()
        side_load = self.side_load(smem, params)
        loader = Loader(smem, spec, params, stages, 4 * self.sharers * spec.slice_ctas, side_load)
        producer = Producer(smem, loader, 4 * (self.consumers + self.helpers), self.budget.prefetches, remap)
        turns = Pipeline(smem, 1, fills=THREADS, drains=THREADS)
        received = ReceiveBuffers(smem, self.staging.shape, self.consumers) if spec.cluster_k > 1 else None
        roles = self.roles(smem, loader)
        publish_barriers(spec.ctas)

        if warp < 4:
            self._set_registers(producing=True)
            producer.run(warp)
        elif (warp >= 4 + 4 * self.consumers) & assisting_warpgroup(spec):
            self._set_registers(producing=True)
            loader.assist(producer.queue, warp & 3)
        elif (warp >= 4 + 4 * self.consumers) & bool(self.helpers):
            roles.help(producer.queue)
        else:
            self._set_registers(producing=False)
            start, index = ptx.address_of(buffers), (warp >> 2) - 1
            store = self._store(params, start, index)
            mainloop = roles.mainloop(store.warpgroup)
            if cutlass.const_expr(spec.cluster_k == 1):
                epilogue = Epilogue(smem, store)
            else:
                assert received is not None
                epilogue = ClusterSplitKEpilogue(smem, store, received, index, mainloop.sums)
            if cutlass.const_expr(spec.pingpong):
                PingpongConsumer(mainloop, epilogue, turns, index).run(producer.queue)
            else:
                HopperConsumer(mainloop, epilogue).run(producer.queue)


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
            self.epilogue.prepare(work_tile)
            self.mainloop.sums.clear()
            self.multiply(work_tile)
            self.epilogue.hooks.at("multiplied", work_tile.dealt)
            self.epilogue.run(work_tile, self.mainloop.sums)
            work_tile = self.next(queue)
        self.epilogue.close()

    def first(self, queue: WorkTileQueue) -> WorkTile:
        return queue.pop()

    def next(self, queue: WorkTileQueue) -> WorkTile:
        return queue.pop()

    def multiply(self, work_tile: WorkTile) -> None:
        self._run_mainloop(work_tile, issued=lambda: None)

    def _run_mainloop(self, work_tile: WorkTile, issued: Callable[[], None]) -> None:
        if self.epilogue.hooks.watchers:
            self._await_operands(work_tile)
            self.epilogue.hooks.at("multiply", work_tile.dealt)
        self.mainloop.run(self.epilogue.coords(work_tile), issued)

    @cute.jit
    def _await_operands(self, work_tile: WorkTile) -> None:
        if self.mainloop.own_steps(work_tile) > 0:
            self.mainloop.state.wait_full()


class PingpongConsumer(HopperConsumer):
    """A warpgroup that takes every other work tile, and multiplies while the other one stores.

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
        self._run_mainloop(work_tile, issued=self._pass_turn)

    @cute.jit
    def _pass_turn(self) -> None:
        if self._index == 0:
            cute.arch.mbarrier_arrive(self._turn.full)
        else:
            cute.arch.mbarrier_arrive(self._turn.empty)
        self._turn.advance()

    @cute.jit
    def _after(self, work_tile: WorkTile, queue: WorkTileQueue) -> WorkTile:
        """Step over a work tile of the other consumer's."""
        if work_tile.peers > 0:
            self.mainloop.state.skip(work_tile.steps)
            work_tile = queue.pop()
        return work_tile
