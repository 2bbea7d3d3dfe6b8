"""The load warp, and the stages of shared memory that it fills."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint8
from cutlass.memory import SmemAllocator

from ...schedulers import Traced
from .. import ptx
from ..params import Params
from ..pipeline import Pipeline, PipelineState
from ..scheduling.queue import WorkTile, WorkTileQueue
from ..spec import Axis, Spec
from .smem_tile import SmemTile, TmaCopy


class SideLoad(Traced):
    """What the load warp copies along with each stage, into memory of its own. This one copies nothing."""

    arrivals = 0  # at each full barrier

    def begin(self, work_tile: WorkTile) -> None:
        """Get ready for a work tile."""

    def load(self, work_tile: WorkTile, state: PipelineState) -> None:
        """Start the copies for a work tile's next step, which arrive at the current stage's full barrier."""


class Stages(Traced):
    """The load pipeline's buffers: in each stage a tile of A, then one of B. A chip may add a `SideLoad`."""

    def __init__(self, smem: SmemAllocator, a: SmemTile, b: SmemTile) -> None:
        self.smem_tiles = {"m": a, "n": b}
        self.bytes = a.bytes + b.bytes
        self.side_load = SideLoad()
        self._start = ptx.address_of(
            smem.allocate_array(Uint8, a.spec.stages * self.bytes, byte_alignment=1024)
        )

    def address(self, axis: Axis, stage: Int32) -> Int32:
        return self._start + stage * self.bytes + (0 if axis == "m" else self.smem_tiles["m"].bytes)


class Loader(Traced):
    """Streams each work tile's K steps into the stages. `drains` arrivals free a stage."""

    mapped: tuple[Axis, ...] = ("m", "n")  # the operands that come by TMA

    def __init__(self, smem: SmemAllocator, spec: Spec, params: Params, stages: Stages, drains: int) -> None:
        self.spec = spec
        self.params = params
        self.stages = stages
        self.pipeline = Pipeline(
            smem, spec.stages, fills=1 + 32 * self.assistants + stages.side_load.arrivals, drains=drains
        )
        self.state = PipelineState(self.pipeline)
        self._sources = [params.a if axis == "m" else params.b for axis in self.mapped]
        self.tma_copies = [
            spec.geometry.tma_copy(smem, stages.smem_tiles[axis], source, params)
            for axis, source in zip(self.mapped, self._sources, strict=True)
        ]

    @property
    def assistants(self) -> int:
        """Spare warps that run `assist`, whose every lane arrives at each full stage."""
        return 0

    def wait(self, state: PipelineState) -> None:
        """Wait, in a warp that multiplies, until the MMA may read the current stage."""
        state.wait_full()

    def assist(self, queue: WorkTileQueue, index: Int32) -> None:
        """The `index`-th assistant's part in loading."""

    @cute.jit
    def run(self, queue: WorkTileQueue) -> None:
        with cute.arch.elect_one():
            for source in self._sources:
                source.prefetch()
        work_tile = queue.pop()
        cute.arch.griddepcontrol_wait()
        while work_tile.peers > 0:
            self.begin(work_tile)
            self.stages.side_load.begin(work_tile)
            origin = self.spec.cut("k").origin(work_tile.k)
            for step in cutlass.range(work_tile.steps, unroll=1):
                self.state.wait_empty()
                self.stages.side_load.load(work_tile, self.state)
                self.fill(work_tile, origin + step * self.spec.tile[2])
                self.state.advance()
            work_tile = queue.pop()

    def begin(self, work_tile: WorkTile) -> None:
        for tma_copy in self.tma_copies:
            tma_copy.begin(work_tile)

    def fill(self, work_tile: WorkTile, k: Int32) -> None:
        """Fill the current stage with the step at `k`."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(
                self.state.full, sum(tma_copy.live_bytes(work_tile) for tma_copy in self.tma_copies)
            )
            for tma_copy in self.tma_copies:
                tma_copy.load(work_tile, k, self.target(tma_copy), ptx.address_of(self.state.full))

    def target(self, tma_copy: TmaCopy) -> Int32:
        return self.stages.address(tma_copy.smem_tile.axis, self.state.slot)


class MaskingLoader(Loader):
    """For groups that cut K where it is contiguous, which TMA cannot clip.

    A step that reaches outside its group lands on a barrier of its own. What is outside is then zeroed in
    both operands, as 0 x NaN is NaN, before the MMA hears of the stage.
    """

    def __init__(self, smem: SmemAllocator, spec: Spec, params: Params, stages: Stages, drains: int) -> None:
        super().__init__(smem, spec, params, stages, drains)
        self._landing = PipelineState(Pipeline(smem, 1, fills=1, drains=1))

    @cute.jit
    def fill(self, work_tile: WorkTile, k: Int32) -> None:
        if (k < work_tile.k.begin) | (k + self.spec.tile[2] > work_tile.k.end):
            self._fill_edge(work_tile, k)
        else:
            Loader.fill(self, work_tile, k)

    def _fill_edge(self, work_tile: WorkTile, k: Int32) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._landing.full, self.stages.bytes)
            for tma_copy in self.tma_copies:
                tma_copy.load_alone(work_tile, k, self.target(tma_copy), ptx.address_of(self._landing.full))
        self._landing.wait_full()
        self._landing.advance()
        for tma_copy in self.tma_copies:
            tma_copy.smem_tile.zero_outside(self.target(tma_copy), work_tile.k.begin - k, work_tile.k.end - k)
        cute.arch.fence_proxy("async.shared", space="cta")  # the MMA reads through the async proxy
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.state.full)


def loader_for(spec: Spec) -> type[Loader]:
    return spec.geometry.loader or (MaskingLoader if spec.cut("k").align > 1 else Loader)
