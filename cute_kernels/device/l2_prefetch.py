"""Keeps memory busy while the scheduler reads the groups' sizes, which takes about a microsecond.

Before the previous launch has ended, a spare warp reads the sizes as they are then, and guesses a first tile
from them. As soon as that launch ends, it starts the tile's first steps on their way to L2. Nothing else
depends on the guess, so one from stale sizes costs only the traffic.
"""

import dataclasses

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int64
from cutlass.memory import SmemAllocator

from ..schedulers import Grouped, Traced, Work
from ..schedulers.spaces.tiling import least
from . import ptx
from .load.loader import Loader, assistants
from .params import WorkTile
from .scheduling.queue import work_tile_of
from .scheduling.worker import WarpWorker
from .spaces.forms import Masked, Ragged
from .spec import Spec

_LARGEST_TILE = 64 * 128  # larger ones are for products that memory does not limit
_MOST_GROUPS = 128
_BYTES = 48 * 1024  # for each CTA


def prefetch_bytes(spec: Spec) -> int:
    """The shared memory that the L2 prefetch takes, or zero if it does not suit the kernel."""
    space = spec.space
    if not isinstance(space, Ragged | Masked) or space.entries > _MOST_GROUPS or assistants(spec):
        return 0
    if spec.splits or spec.slice_ctas > 1 or spec.tile[0] * spec.tile[1] > _LARGEST_TILE:
        return 0
    return space.needs(spec).smem + space.entries * space.dtype.width // 8


class L2Prefetch(Traced):
    def __init__(self, smem: SmemAllocator, loader: Loader) -> None:
        self._spec = spec = loader.spec
        assert isinstance(spec.space, Ragged | Masked)
        self._space = spec.space
        self._params = loader.params
        self._loader = loader
        self._copy = smem.allocate_array(spec.space.dtype, spec.space.entries)
        self._table = spec.space.allocate(smem)

    @cute.jit
    def run(self, chosen: Boolean) -> None:
        """Only the one warp that is `chosen` prefetches."""
        spec, worker = self._spec, WarpWorker(ctas=self._spec.ctas)
        if chosen & (cute.size(self._params.sizes) <= self._space.entries):
            params = dataclasses.replace(self._params, sizes=self._copy_sizes())
            space = Grouped(spec.tiling, self._space.sizes(params), self._table, worker)
            if worker.index < space.tiles:
                self._prefetch(work_tile_of(spec, Work.whole(space.tile(worker.index))))

    @cute.jit
    def _copy_sizes(self) -> cute.Tensor:
        """The loads bypass L1, or the scheduler could later read stale sizes from there."""
        sizes, dtype = self._params.sizes, self._space.dtype
        copy = cute.make_tensor(self._copy, cute.make_layout(cute.size(sizes)))
        firsts = range(0, self._space.entries, 32)
        groups = [least(cute.arch.lane_idx() + first, cute.size(sizes) - 1) for first in firsts]
        addresses = [Int64((sizes.iterator + group * sizes.stride[0]).toint()) for group in groups]
        text = f"ld.relaxed.gpu.global.b{dtype.width} $0, [$1];"
        values = [ptx.asm(text, address, returns=[dtype])[0] for address in addresses]
        for i in cutlass.range_constexpr(len(values)):
            copy[cute.arch.lane_idx() + 32 * i] = values[i]
        cute.arch.sync_warp()
        return copy

    @cute.jit
    def _prefetch(self, work_tile: WorkTile) -> None:
        origin = self._spec.cut("k").origin(work_tile.k)
        steps = least(work_tile.steps, _BYTES // self._loader.stages.bytes)
        cute.arch.griddepcontrol_wait()  # any sooner, it would take bandwidth from that launch
        for step in cutlass.range(steps, unroll=1):
            with cute.arch.elect_one():
                for tma_copy in self._loader.tma_copies:
                    tma_copy.prefetch(work_tile, origin + step * self._spec.tile[2])
