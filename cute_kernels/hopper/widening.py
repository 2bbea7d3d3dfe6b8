"""The Hopper kernel for quantised weights, which its consumers widen to 16 bits in registers.

WGMMA takes only its A from registers, so the weights lie along its M. A consumer decodes a *batch* of
fragments while the tensor cores multiply the batch before, and so holds two.
"""

import itertools
from collections.abc import Callable, Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass.cute.nvgpu.warpgroup import commit_group, fence, wait_group
from cutlass.memory import SmemAllocator

from ..device.epilogue.layout import EpilogueWarpgroup, OutputCoords
from ..device.load.loader import Loader
from ..device.load.smem_tile import SmemTile
from ..device.load.strip import FRAGMENTS, Fragment, StripReader, weight_source
from ..device.parts import Axis
from ..device.resources import Needs
from ..device.spec import Spec
from ..device.weights.format import STRIP_ROWS, PlainFormat, WeightFormat, Words
from ..schedulers import Traced
from . import wgmma
from .kernel import Hopper, HopperRoles
from .mainloop import HopperMainloop

_FRAGMENT_REGISTERS = 4
LEAST_WIDTH = 32  # below which an MMA gets little faster


def _batch(spec: Spec, sums: int) -> int:
    """The fragments in a batch, beside a thread's sums and the words of two bands.

    With too few registers, ptxas waits for each WGMMA before it issues the next. A plain row's 4-bit
    values take more, as a lane picks them from whole units.
    """
    assert isinstance(spec.b.format, WeightFormat)
    picked = isinstance(spec.b.format, PlainFormat) and spec.b.format.bits == 4
    words = sum(spec.b.format.word_counts.values()) + 8 * picked
    return 4 if sums + 4 * words <= 176 else 2


class WideningHopper(Hopper):
    widest_subtile = 32  # stages are large, and smaller staging buffers may leave room for one more

    def smem_tile(self, axis: Axis) -> SmemTile:
        return weight_source(self.spec).smem_tile(self.spec) if axis == "n" else super().smem_tile(axis)

    def mainloop_needs(self) -> Needs:
        return Needs(registers=self.sums + 2 * _batch(self.spec, self.sums) * _FRAGMENT_REGISTERS)

    @property
    def spills(self) -> bool:
        """A plain row takes more registers to read."""
        format = self.spec.b.format
        return self.sums > ({4: 128, 8: 112}[format.bits] if isinstance(format, PlainFormat) else 160)

    def roles(self, smem: SmemAllocator, loader: Loader) -> HopperRoles:
        return HopperRoles(loader, WideningMainloop)


class WideningMainloop(HopperMainloop):
    """A warp has one strip of weights in each band. It knows nothing of their format."""

    stride = 1  # from one of its stages to the next

    def __init__(self, loader: Loader, warpgroup: EpilogueWarpgroup) -> None:
        super().__init__(loader, warpgroup)
        shape = warpgroup.shape
        first = warpgroup.part * shape.rows + STRIP_ROWS * warpgroup.warp
        self._strips = [StripReader(loader, first + band) for band in range(0, shape.rows, wgmma.ROWS)]
        self._batch = _batch(self.spec, self.sums.bands * shape.columns // 2)
        self._ahead = _Ahead(self._batch, self._strips[0].format)

    @staticmethod
    def widths(columns: int) -> tuple[int, ...]:
        """So few bytes come that loads do not bound a narrow tile."""
        return min(columns, LEAST_WIDTH), *(n for n in HopperMainloop.widths(columns) if n > LEAST_WIDTH)

    def run(self, coords: OutputCoords, issued: Callable[[], None]) -> None:
        self.multiply(coords)
        issued()
        for band, strip in enumerate(self._strips):
            self.sums.set(band, strip.finished(self.sums.get(band, self.warpgroup.shape.columns)))

    def multiply(self, coords: OutputCoords) -> None:
        for strip in self._strips:
            strip.begin(coords.work_tile)
        self._run_steps(coords)

    @cute.jit
    def _run_steps(self, coords: OutputCoords) -> None:
        if self.own_steps(coords.work_tile) > 0:
            self._look_ahead()
            HopperMainloop.run(self, coords, _nothing)

    @cute.jit
    def steps(self, coords: OutputCoords, issued: Callable[[], None], width: int) -> None:
        """No MMA is in flight between two turns, or ptxas would keep registers for each width's fragments."""
        count = self.own_steps(coords.work_tile)
        for step in cutlass.range(count, unroll=1):
            stage = self.state.slot
            self._issue(width)
            for _ in cutlass.range_constexpr(self.stride):
                self.state.advance()
            if step + 1 < count:
                self._look_ahead()
            wait_group(0)
            self.release(stage, Boolean(True))

    def _issue(self, width: int) -> None:
        """All batches of the current stage. Each wait frees the registers of the batch before."""
        b, (words, batch) = self.in_stage("m"), self._ahead.take()
        fragments = self._strips[0].fragments(words)
        self._next_batch(fragments)  # which is decoded already
        for band, first in itertools.product(range(self.sums.bands), range(0, FRAGMENTS, self._batch)):
            batch = self._next_batch(fragments) if band or first else batch
            if first + self._batch == FRAGMENTS and band + 1 < self.sums.bands:
                strip = self._strips[band + 1]
                fragments = strip.fragments(strip.load(self.state.slot))
            sums = self.sums.get(band, width)
            fence()
            self.sums.set(band, wgmma.from_registers(batch, b, first, sums))
            commit_group()
            if band or first:
                wait_group(1)

    def _look_ahead(self) -> None:
        self.loader.wait(self.state)
        words = self._strips[0].load(self.state.slot)
        self._ahead.put(words, self._next_batch(self._strips[0].fragments(words)))

    def _next_batch(self, fragments: Iterator[Fragment]) -> list[Fragment]:
        return list(itertools.islice(fragments, self._batch))


class _Ahead(Traced):
    """Carries a stage's first batch, and the words of its band, from one turn of the K loop to the next."""

    def __init__(self, batch: int, format: WeightFormat) -> None:
        self._batch = batch
        self._counts = format.word_counts
        words = batch * _FRAGMENT_REGISTERS + 2 * sum(self._counts.values())
        self._registers = cute.make_rmem_tensor(words, Int32)

    def put(self, rows: list[Words], fragments: list[Fragment]) -> None:
        for i, word in enumerate(itertools.chain(*fragments, *(x for row in rows for x in row.values()))):
            self._registers[i] = word

    def take(self) -> tuple[list[Words], list[Fragment]]:
        held = (self._registers[i] for i in itertools.count())
        fragments = [list(itertools.islice(held, _FRAGMENT_REGISTERS)) for _ in range(self._batch)]
        rows = [{name: list(itertools.islice(held, n)) for name, n in self._counts.items()} for _ in range(2)]
        return rows, fragments


def _nothing() -> None:
    pass
