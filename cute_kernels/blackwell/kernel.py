"""The Blackwell kernel: a producer warpgroup whose last warp multiplies, and one or two that store."""

import math
from functools import cached_property

import cutlass.cute as cute

from ..device import ptx
from ..device.epilogue.epilogue import Epilogue
from ..device.epilogue.layout import THREADS, AccumulatorShape
from ..device.epilogue.staging import Staging
from ..device.hooks import start_next_launch
from ..device.kernel import Kernel
from ..device.load.loader import Loader, SideLoad, tma_only
from ..device.load.smem_tile import SmemTile
from ..device.params import Params
from ..device.parts import Axis
from ..device.pipeline import publish_barriers
from ..device.producer import Producer
from ..device.resources import MOST_REGISTERS, SMEM_BYTES, Needs
from ..device.spec import Spec
from . import tcgen05
from .consumer import BlackwellConsumer, ScalingConsumer, TmemReader
from .mainloop import BlackwellMainloop, StepwiseMainloop
from .pair import PairLoader, half_smem_tile
from .tcgen05 import Mma
from .tmem import COLUMNS, Tmem

MMA_WARP = 3

_ROWS = (64, 128, 192, 256)


class Blackwell(Kernel):
    """The epilogue always overlaps the next tile's MMAs, so `pingpong` changes nothing."""

    # No second CTA may fit on the SM: clusters that waited for each other's TMEM would hang.
    least_smem = SMEM_BYTES // 2 + 1024

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        rows, columns = spec.mma_tile
        # Neighbours along the MMA's M pair up, if TMA alone fills the stages and the columns halve well.
        pairs = spec.partners(spec.mma_axes[0]) > 1 and rows % 128 == 0 and columns % 32 == 0
        self.mma = Mma(spec, ctas=2 if pairs and tma_only(spec) else 1)
        self.consumers = 2 if rows == 256 else 1

    @cached_property
    def staging(self) -> Staging:
        spec = self.spec
        width = math.gcd(spec.cut(spec.mma_axes[1]).size, 32, spec.epilogue.widest)
        return Staging(AccumulatorShape(spec, spec.mma_tile[0] // self.consumers, self.mma.height, width))

    def smem_tile(self, axis: Axis) -> SmemTile:
        halved = self.mma.paired and axis == self.spec.mma_axes[1]
        return half_smem_tile(self.spec) if halved else super().smem_tile(axis)

    def mainloop_needs(self) -> Needs:
        """Sums stay in TMEM, where they are fp32 and need no promotion, unless each step's are scaled."""
        return Needs(registers=math.prod(self.spec.mma_tile) // self.consumers // THREADS * self.spec.scaled)

    @property
    def register_split(self) -> tuple[int, int] | None:
        return (56, 224) if self.consumers == 2 and self.needs.registers else None

    def cannot_multiply(self) -> str | None:
        rows, columns = self.spec.mma_tile
        if rows not in _ROWS or columns % 16 or columns > 256:
            return f"one side must be among {_ROWS}, and the other a multiple of 16 up to 256"
        if self.spec.cluster_k > 1:
            return "cluster_k must be 1"
        if self.mma.bands * columns > COLUMNS:
            return f"the sums would take {self.mma.bands * columns} columns of TMEM, and {COLUMNS} fit"
        if self.spec.scaled and (held := self.needs.registers) > MOST_REGISTERS:
            return f"with block scales a thread would hold {held} sums, and {MOST_REGISTERS} fit"
        return None

    @cute.jit
    def body(self, params: Params) -> None:
        spec, mma = self.spec, self.mma
        smem, stages, buffers = self._allocate()
        kind = PairLoader if mma.paired else Loader
        loader = kind(smem, spec, params, stages, spec.ctas // mma.ctas, SideLoad())
        producer = Producer(smem, loader, 1 + 4 * self.consumers, self.budget.prefetches, remap=None)
        tmem = Tmem(smem, mma, buffers=4 if spec.scaled else 2, warpgroups=self.consumers)
        publish_barriers(spec.ctas)

        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp < 4:
            self._set_registers(producing=True)
            if warp == MMA_WARP:
                tmem.allocate()
                start_next_launch(spec)  # only now: the next launch wants TMEM too
                mainloop = StepwiseMainloop if spec.scaled else BlackwellMainloop
                mainloop(mma, loader, tmem).run(producer.queue)
            else:
                producer.run(warp)
        else:
            self._set_registers(producing=False)
            store = self._store(params, ptx.address_of(buffers), index=(warp >> 2) - 1)
            consumer = ScalingConsumer if spec.scaled else BlackwellConsumer
            consumer(TmemReader(tmem, store.warpgroup), Epilogue(smem, store)).run(producer.queue)

        self._meet()
        if warp == MMA_WARP:
            tmem.free()

    def _meet(self) -> None:
        """Wait until nobody in the cluster uses TMEM, or signals a partner."""
        tcgen05.fence_before_sync()
        if self.spec.ctas > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
