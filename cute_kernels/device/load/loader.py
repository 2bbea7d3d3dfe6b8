"""The load warp, and the stages of shared memory that it fills."""

import functools
import operator

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose
from .. import ptx
from ..hooks import HookCalls
from ..params import Params, WorkTile
from ..parts import Axis
from ..pipeline import Pipeline, PipelineState
from ..scheduling.queue import WorkTileQueue
from ..spec import Spec
from .smem_tile import Rows, SmemTile, start_field
from .tma import TmaCopy


class SideLoad(Traced):
    """What a warp copies along with each stage, into memory of its own. This one copies nothing."""

    arrivals = 0  # at each full barrier

    def begin(self, work_tile: WorkTile) -> None:
        """Get ready for a work tile."""

    def load(self, work_tile: WorkTile, state: PipelineState) -> None:
        """Start the copies for a work tile's next step, which arrive at the current stage's full barrier."""


class Stages(Traced):
    """The load pipeline's buffers: in each stage a tile of A, then one of B."""

    def __init__(self, smem: SmemAllocator, a: SmemTile, b: SmemTile) -> None:
        self.smem_tiles = {"m": a, "n": b}
        self.bytes = a.bytes + b.bytes
        self._start = ptx.allocate(smem, a.spec.stages * self.bytes, alignment=1024)

    def address(self, axis: Axis, stage: Int32 | int) -> Int32:
        return self._start + stage * self.bytes + (0 if axis == "m" else self.smem_tiles["m"].bytes)

    def rows(self, axis: Axis, stage: Int32, first: Int32 | int = 0) -> Rows:
        """From a tile's `first` on. Of the arithmetic, a K loop is left with one multiplication."""
        smem_tile = self.smem_tiles[axis]
        start = start_field(self.address(axis, 0) + first * smem_tile.row_bytes)
        return Rows(smem_tile, start + stage * (self.bytes >> 4))


class AssistedCopy(Traced):
    """Fills an operand's tile from other warps, with `cp.async`. Each lane arrives at each full stage."""

    def run(self, queue: WorkTileQueue, pipeline: Pipeline, stages: Stages, index: Int32) -> None:
        """The `index`-th warp's part, in every work tile of the launch."""
        raise NotImplementedError


def assistants(spec: Spec) -> int:
    return spec.a.source.assistants(spec) + spec.b.source.assistants(spec)


def assisting_warpgroup(spec: Spec) -> bool:
    """Whether the assistants are a warpgroup after the consumers, and not the producer's spare warps."""
    return assistants(spec) > spec.spare_warps


def tma_only(spec: Spec) -> bool:
    """Whether every step comes by TMA, and is used as it lands."""
    return not (assistants(spec) or _falls_back(spec) or _masks(spec))


def _falls_back(spec: Spec) -> bool:
    return spec.a.source.falls_back or spec.b.source.falls_back


def _masks(spec: Spec) -> bool:
    """Whether groups cut K where it is contiguous, which TMA cannot clip."""
    return spec.cut("k").align > 1


class Loader(Traced):
    """Streams each work tile's K steps from the two sources into the stages. `drains` arrivals free one."""

    def __init__(
        self,
        smem: SmemAllocator,
        spec: Spec,
        params: Params,
        stages: Stages,
        drains: int,
        side_load: SideLoad,
    ) -> None:
        self.spec = spec
        self.params = params
        self.stages = stages
        self.side_load = side_load
        self.assistants = assistants(spec)
        # In the load warp, its instructions would delay each step's TMA loads.
        self.side_apart = side_load.arrivals > 0 and spec.spare_warps > 1 and not self.assistants
        fills = 1 + 32 * self.assistants + side_load.arrivals
        self.pipeline = Pipeline(smem, spec.stages, fills, drains)
        self.state = PipelineState(self.pipeline)
        copies = [
            smem_tile.operand.source.open(smem, smem_tile, described, params)
            for smem_tile, described in zip(stages.smem_tiles.values(), (params.a, params.b), strict=True)
        ]
        self.tma_copies = [copy for copy in copies if isinstance(copy, TmaCopy)]
        self._assisted = [copy for copy in copies if isinstance(copy, AssistedCopy)]
        self._landing = PipelineState(Pipeline(smem, 1, fills=1, drains=1)) if _masks(spec) else None
        self._addressable = cute.make_rmem_tensor(1, Int32) if _falls_back(spec) else None

    def wait(self, state: PipelineState) -> None:
        """Wait, in a warp that multiplies, until the MMA may read the current stage."""
        state.wait_full()
        if self._assisted:  # in the writer, the fence would wait for the later stages' copies too
            _fence_for_mma()

    def assist(self, queue: WorkTileQueue, index: Int32) -> None:
        """The `index`-th assistant's part in loading."""
        cute.arch.griddepcontrol_wait()
        for copy in self._assisted:
            copy.run(queue, self.pipeline, self.stages, index)

    @cute.jit
    def run(self, queue: WorkTileQueue) -> None:
        for tma_copy in self.tma_copies:
            tma_copy.start()
        hooks, work_tile = HookCalls(self.spec, self.params), queue.pop()
        side_load = SideLoad() if cutlass.const_expr(self.side_apart) else self.side_load
        cute.arch.griddepcontrol_wait()
        while work_tile.peers > 0:
            hooks.at("load", work_tile.dealt)
            self._begin(work_tile)
            side_load.begin(work_tile)
            origin = self.spec.cut("k").origin(work_tile.k)
            for step in cutlass.range(work_tile.steps, unroll=1):
                self.state.wait_empty()
                side_load.load(work_tile, self.state)
                self.fill(work_tile, origin + step * self.spec.tile[2])
                self.state.advance()
            hooks.at("loaded", work_tile.dealt)
            work_tile = queue.pop()

    @cute.jit
    def run_side_load(self, queue: WorkTileQueue) -> None:
        """In a spare warp, if `side_apart`."""
        state, work_tile = PipelineState(self.pipeline), queue.pop()
        while work_tile.peers > 0:
            self.side_load.begin(work_tile)
            for _ in cutlass.range(work_tile.steps, unroll=1):
                state.wait_empty()
                self.side_load.load(work_tile, state)
                state.advance()
            work_tile = queue.pop()
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def _begin(self, work_tile: WorkTile) -> None:
        for tma_copy in self.tma_copies:
            tma_copy.begin(work_tile)
        for tma_copy in self.tma_copies:
            tma_copy.settle()
        if self._addressable is not None:
            each = [tma_copy.addressable(work_tile) for tma_copy in self.tma_copies]
            self._addressable[0] = choose(functools.reduce(operator.and_, each), 1, 0)

    def target(self, tma_copy: TmaCopy) -> Int32:
        return self.stages.address(tma_copy.smem_tile.axis, self.state.slot)

    @cute.jit
    def fill(self, work_tile: WorkTile, k: Int32) -> None:
        """Fill the current stage with the step at `k`."""
        if cutlass.const_expr(self._addressable is None):
            self._fill_by_tma(work_tile, k)
        elif self._addressable[0] != 0:  # type: ignore[index]
            self._fill_by_tma(work_tile, k)
        else:
            self._fill_by_elements(work_tile, k)

    @cute.jit
    def _fill_by_tma(self, work_tile: WorkTile, k: Int32) -> None:
        if cutlass.const_expr(self._landing is None):
            self._fill_whole(work_tile, k)
        elif (k < work_tile.k.begin) | (k + self.spec.tile[2] > work_tile.k.end):
            self._fill_edge(work_tile, k)
        else:
            self._fill_whole(work_tile, k)

    def _fill_whole(self, work_tile: WorkTile, k: Int32) -> None:
        with cute.arch.elect_one():
            size = sum(tma_copy.live_bytes(work_tile) for tma_copy in self.tma_copies)
            cute.arch.mbarrier_arrive_and_expect_tx(self.state.full, size)
            for tma_copy in self.tma_copies:
                tma_copy.load(work_tile, k, self.target(tma_copy), ptx.address_of(self.state.full))

    def _fill_edge(self, work_tile: WorkTile, k: Int32) -> None:
        """A step that reaches outside its group lands on a barrier of its own.

        What is outside is then zeroed in both operands, as 0 x NaN is NaN, before the MMA hears of the stage.
        """
        assert self._landing is not None
        with cute.arch.elect_one():
            size = sum(tma_copy.smem_tile.bytes for tma_copy in self.tma_copies)
            cute.arch.mbarrier_arrive_and_expect_tx(self._landing.full, size)
            for tma_copy in self.tma_copies:
                tma_copy.load_alone(work_tile, k, self.target(tma_copy), ptx.address_of(self._landing.full))
        self._landing.wait_full()
        self._landing.advance()
        for tma_copy in self.tma_copies:
            tma_copy.smem_tile.zero_outside(self.target(tma_copy), work_tile.k.begin - k, work_tile.k.end - k)
        self._hand_over()

    def _fill_by_elements(self, work_tile: WorkTile, k: Int32) -> None:
        for tma_copy in self.tma_copies:
            tma_copy.copy_elements(work_tile, k, self.target(tma_copy))
        self._hand_over()

    def _hand_over(self) -> None:
        """Mark a stage as full that this warp's own stores have written."""
        _fence_for_mma()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.state.full)


def _fence_for_mma() -> None:
    cute.arch.fence_proxy("async.shared", space="cta")  # the MMA reads through the async proxy
