"""The Blackwell kernel: a producer warpgroup whose last warp multiplies, and one or two that store."""

import math

import cutlass.cute as cute
from cutlass import Int32, Uint8
from cutlass.memory import SmemAllocator

from ..device import ptx
from ..device.epilogue.epilogue import Epilogue
from ..device.epilogue.layout import THREADS, AccumulatorShape, EpilogueWarpgroup
from ..device.epilogue.store import Staging, store_for
from ..device.launcher import SMEM_BYTES, Kernel
from ..device.load.loader import Loader, Stages, loader_for
from ..device.load.smem_tile import SmemTile
from ..device.params import Params
from ..device.pipeline import publish_barriers
from ..device.producer import Producer
from ..device.spec import Axis
from . import tcgen05
from .consumer import BlackwellConsumer, ScalingConsumer, TmemReader
from .mainloop import BlackwellMainloop, StepwiseMainloop
from .pair import PairLoader, half_smem_tile
from .tcgen05 import Mma
from .tmem import COLUMNS, Tmem

MMA_WARP = 3

_ROWS = (64, 128, 192, 256)
_MOST_HELD_SUMS = 208  # of a thread's registers


class Blackwell(Kernel):
    """The epilogue always overlaps the next tile's MMAs, so `pingpong` changes nothing."""

    @property
    def mma(self) -> Mma:
        """Neighbours along the MMA's M pair up, if TMA alone fills the stages and the columns halve well."""
        spec, (rows, columns) = self.spec, self.spec.mma_tile
        pairs = spec.partners(spec.mma_axes[0]) > 1 and rows % 128 == 0 and columns % 32 == 0
        return Mma(spec, ctas=2 if pairs and loader_for(spec) is Loader else 1)

    @property
    def consumers(self) -> int:
        return 2 if self.spec.mma_tile[0] == 256 else 1

    @property
    def staging(self) -> Staging:
        rows, columns = self.spec.mma_tile
        width = math.gcd(self.spec.cut(self.spec.mma_axes[1]).size, 32)
        return Staging(self.spec, AccumulatorShape(rows // self.consumers, columns, self.mma.height, width))

    def smem_tile(self, axis: Axis) -> SmemTile:
        halved = self.mma.paired and axis == self.spec.mma_axes[1]
        return half_smem_tile(self.spec) if halved else super().smem_tile(axis)

    def cannot_implement(self) -> str | None:
        rows, columns = self.spec.mma_tile
        if rows not in _ROWS or columns % 16 or columns > 256:
            return f"one side must be among {_ROWS}, and the other a multiple of 16 up to 256"
        if self.spec.cluster_k > 1:
            return "cluster_k must be 1"
        if self.mma.bands * columns > COLUMNS:
            return f"the sums would take {self.mma.bands * columns} columns of TMEM, and {COLUMNS} fit"
        if self._held_sums > _MOST_HELD_SUMS:
            return f"with block scales a thread would hold {self._held_sums} sums, and {_MOST_HELD_SUMS} fit"
        return None

    @cute.jit
    def body(self, params: Params) -> None:
        smem, spec, mma = SmemAllocator(), self.spec, self.mma
        stages = Stages(smem, self.smem_tile("m"), self.smem_tile("n"))
        buffers = smem.allocate_array(Uint8, self._staging_bytes, byte_alignment=1024)
        loader = self._loader(smem, spec, params, stages, drains=spec.ctas // mma.ctas)
        producer = Producer(
            smem, spec, params, loader, readers=1 + 4 * self.consumers, prefetches=self.prefetches
        )
        tmem = Tmem(smem, mma, buffers=self._accumulators, warpgroups=self.consumers)
        publish_barriers(spec.ctas)

        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp < 4:
            self._set_registers(producing=True)
            if warp == MMA_WARP:
                tmem.allocate()
                cute.arch.griddepcontrol_launch_dependents()  # only now: they too want TMEM
                self._mainloop(loader, tmem).run(producer.queue)
            else:
                producer.run(warp)
        else:
            self._set_registers(producing=False)
            self._consumer(params, tmem, ptx.address_of(buffers), (warp >> 2) - 1).run(producer.queue)

        self._meet()
        if warp == MMA_WARP:
            tmem.free()

    @property
    def _scaled(self) -> bool:
        """Only block scales leave TMEM at every step. FP8 as such needs no promotion: the sums are fp32."""
        return self.spec.summation == "block-scaled"

    @property
    def _held_sums(self) -> int:
        """The sums that a consumer thread keeps in registers."""
        return math.prod(self.spec.mma_tile) // self.consumers // THREADS if self._scaled else 0

    @property
    def _accumulators(self) -> int:
        return 4 if self._scaled else 2

    @property
    def _loader(self) -> type[Loader]:
        return PairLoader if self.mma.paired else loader_for(self.spec)

    @property
    def _staging_bytes(self) -> int:
        """Enough that no second CTA fits on the SM: clusters that waited for each other's TMEM would hang."""
        short = SMEM_BYTES // 2 + 1024 - self.spec.stages * self.stage_bytes
        return max(self.consumers * self._buffers * self.staging.bytes, short)

    def _set_registers(self, producing: bool) -> None:
        """Move registers from the producer to two consumers that hold sums, as the even share is 168."""
        if self.consumers == 2 and self._scaled:
            if producing:
                cute.arch.setmaxregister_decrease(56)
            else:
                cute.arch.setmaxregister_increase(224)

    def _mainloop(self, loader: Loader, tmem: Tmem) -> BlackwellMainloop:
        return (StepwiseMainloop if self._scaled else BlackwellMainloop)(self.mma, loader, tmem)

    def _consumer(self, params: Params, tmem: Tmem, buffers: Int32, index: Int32) -> BlackwellConsumer:
        spec, staging = self.spec, self.staging
        warpgroup = EpilogueWarpgroup(
            staging.shape, part=index if self.consumers > 1 else 0, barrier=1 + index
        )
        store = store_for(spec)(
            staging, params, warpgroup, buffers + index * self._buffers * staging.bytes, self._buffers
        )
        consumer = ScalingConsumer if self._scaled else BlackwellConsumer
        return consumer(
            params, TmemReader(self.mma, tmem, warpgroup), Epilogue(spec, params, warpgroup, store)
        )

    def _meet(self) -> None:
        """Wait until nobody in the cluster uses TMEM, or signals a partner."""
        tcgen05.fence_before_sync()
        if self.spec.ctas > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
