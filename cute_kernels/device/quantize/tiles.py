"""Quantises a matrix by blocks in one pass, as it lies or transposed.

A CTA takes a tile of 128 x 128, and a thread 8 x 8 of that. Matrices have an axis of groups in front.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32
from cutlass.memory import SmemAllocator

from ...schedulers import Traced
from ...schedulers.spaces.tiling import ceil_div, choose, div, least
from .. import ptx
from ..floats import magnitude, pick
from ..naming import named
from ..params import Strided
from .encodings import Divisor, Encoding, PowerOfTwo, Scale
from .peaks import peak_among, peak_of, peak_of_cta, peaks_dealt
from .reading import RUN, LoadedRun, load_run, store_run

TILE = 128
_SIDE = TILE // RUN  # threads
_THREADS = _SIDE**2
_WARPS = _THREADS // 32
_RESIDENT = 4  # CTAs on an SM, so that some load while others compute
_SMEM_PERCENT = 42  # of an SM's, which they need
_BAND = 4
"""Tiles. So narrow a band stays in L2 while a gather repeats its rows, and its transpose has long lines."""

Patch = list[LoadedRun]


@dataclass(frozen=True)
class TileRecipe(Traced):
    arch: str
    encoding: Encoding
    square: bool  # whether a scale covers a whole tile, and not a block of one row
    transposed: bool  # whether the result is, so that blocks run down the columns of x. Only for FP8
    wide: bool  # see `load_run`


class TileTensors(NamedTuple):
    """Rows of codes have room for whole runs, and rows of scales for whole tiles."""

    x: cute.Tensor
    sources: cute.Tensor | None  # for each row that is quantised, its row of `x`, or any other int for zeros
    outer: cute.Tensor | None  # (groups, rows, 1)
    values: cute.Tensor
    scales: cute.Tensor


@cute.jit
def launch_tiles(recipe: Constexpr[TileRecipe], *arguments: Any) -> None:
    """It takes the `TileTensors`, and then the stream."""
    tensors = TileTensors(*arguments[:-1])
    ctas = (
        Int32(tensors.x.shape[0]) * ceil_div(_rows(tensors), TILE) * ceil_div(Int32(tensors.x.shape[2]), TILE)
    )
    named(quantize_tiles, recipe.encoding.element)(recipe, tensors).launch(
        grid=(ctas, 1, 1),
        block=(_THREADS, 1, 1),
        min_blocks_per_mp=_RESIDENT if recipe.wide and tensors.x.element_type.width == 16 else 1,
        preferred_smem_carveout=_SMEM_PERCENT,  # or the DSL would ask a GPU
        use_pdl=True,
        stream=arguments[-1],
    )


@cute.kernel
def quantize_tiles(recipe: Constexpr[TileRecipe], tensors: TileTensors) -> None:
    ptx.follow_previous_launch()
    _Tile(recipe, tensors).run()


def _rows(tensors: TileTensors) -> Int32:
    return Int32(tensors.x.shape[1] if tensors.sources is None else tensors.sources.shape[0])


def _place_of(index: Int32, down: Int32, across: Int32, band: Int32 | int) -> tuple[Int32, Int32]:
    """The row and column of a matrix's `index`-th tile. Tiles go row by row down a `band` of columns."""
    first = div(index, down * band) * band
    index, width = index - first * down, least(across - first, band)
    row = div(index, width)
    return row, first + index - row * width


class _Tile(Traced):
    def __init__(self, recipe: TileRecipe, tensors: TileTensors) -> None:
        self._recipe, self._encoding, self._tensors = recipe, recipe.encoding, tensors
        self._rows, self._columns = _rows(tensors), Int32(tensors.x.shape[2])
        down, across = ceil_div(self._rows, TILE), ceil_div(self._columns, TILE)
        self._group = div(cute.arch.block_idx()[0], down * across)
        band = _BAND if recipe.transposed or tensors.sources is not None else across
        self._place = _place_of(cute.arch.block_idx()[0] - self._group * down * across, down, across, band)
        self._thread = cute.arch.thread_idx()[0]
        self._own = self._thread >> 4, self._thread & (_SIDE - 1)  # the thread's place in the tile
        self._row, self._column = (TILE * x + RUN * y for x, y in zip(self._place, self._own, strict=True))
        self._smem = SmemAllocator()

    def run(self) -> None:
        patch = [self._load(self._row + i) for i in range(RUN)]
        if self._recipe.square:
            self._by_square(patch)
        elif self._recipe.transposed:
            self._by_columns(patch)
        else:
            self._by_rows(patch)

    def _load(self, row: Int32) -> LoadedRun:
        x, sources, live = self._tensors.x, self._tensors.sources, row < self._rows
        if sources is not None:
            row = ptx.load_float(Strided.of(sources).at(0, 0, row), Int32, live)
            live &= (row >= 0) & (row < x.shape[1])
        return load_run(x, self._recipe.wide, self._group, row, self._column, live)

    def _by_rows(self, patch: Patch) -> None:
        """The lanes that share a block also share the finding of their rows' scales."""
        lanes = self._encoding.block // RUN
        own = self._thread & (lanes - 1)
        peaks = peaks_dealt([run.peak for run in patch], lanes)
        scales = [self._scale_of_row(own + i * lanes, peak) for i, peak in enumerate(peaks)]
        for i, run in enumerate(patch):
            finder = cute.arch.lane_idx() - own + i % lanes
            self._store_row(self._row + i, map(scales[i // lanes].divisor_of(finder).divide, run.values))

    def _scale_of_row(self, index: Int32, peak: Float32) -> Scale:
        """It stores the scale too, if the thread's patch has a row of that `index`."""
        encoding, tensors, row, outer = self._encoding, self._tensors, self._row + index, None
        live = (index < RUN) & (row < self._rows)
        if tensors.outer is not None:
            outer = ptx.load_float(Strided.of(tensors.outer).at(self._group, row), Float32, live)
        scale = encoding.scale(peak, outer)
        first = self._column & -encoding.block
        address = Strided.of(tensors.scales).at(self._group, row, div(first, encoding.block))
        encoding.store_scale(address, choose(first < self._columns, scale.bits, 0), live)
        return scale

    def _by_columns(self, patch: Patch) -> None:
        """Each warp leaves its peaks in shared memory, and then one thread finds each column's scale."""
        start = ptx.allocate(self._smem, 4 * TILE * _WARPS, 16)
        own = start + 4 * RUN * self._own[1]
        peaks = [peak_among(magnitude(x), [_SIDE]) for x in functools.reduce(LoadedRun.larger, patch).values]
        self._share(own + 4 * TILE * (self._thread >> 5), peaks, self._own[0] & 1)
        cute.arch.sync_threads()
        column = self._thread & (TILE - 1)
        peak = peak_of(ptx.load(start + 4 * (TILE * warp + column), Float32)[0] for warp in range(_WARPS))
        index = TILE * self._place[1] + column
        address = Strided.of(self._tensors.scales).at(self._group, index, self._place[0])
        scale, first = self._encoding.scale(peak, None), self._thread < TILE
        self._encoding.store_scale(address, scale.bits, first & (index < self._columns))
        found = [ptx.allocate(self._smem, 4 * TILE, 16) for _ in scale.divisor]
        for place, value in zip(found, scale.divisor, strict=True):
            ptx.asm("@$2 st.shared.f32 [$0], $1;", place + 4 * column, value, first)
        cute.arch.sync_threads()
        fours = ([ptx.load(x + 4 * RUN * self._own[1] + i, Float32, 4) for x in found] for i in (0, 16))
        self._store_transposed(patch, (Divisor(*x) for four in fours for x in zip(*four, strict=True)))

    def _by_square(self, patch: Patch) -> None:
        peak = peak_of_cta(functools.reduce(LoadedRun.larger, patch).peak, self._smem)
        scale = self._encoding.scale(peak, None)
        place = self._place[::-1] if self._recipe.transposed else self._place
        address = Strided.of(self._tensors.scales).at(self._group, *place)
        self._encoding.store_scale(address, scale.bits, self._thread == 0)
        if self._recipe.transposed:
            self._store_transposed(patch, [scale.divisor] * RUN)
        else:
            for i, run in enumerate(patch):
                self._store_row(self._row + i, map(scale.divisor.divide, run.values))

    def _share(self, address: Int32, values: list[Float32], half: Int32) -> None:
        """Two threads hold the same eight values, and each stores one `half`."""
        own = [pick(half == 0, x, y) for x, y in zip(values[:4], values[4:], strict=True)]
        ptx.store(address + 16 * half, *own)

    def _store_row(self, row: Int32, ratios: Iterable[Float32]) -> None:
        words = self._encoding.words(list(ratios), self._recipe.arch)
        address = Strided.of(self._tensors.values).at(
            self._group, row, div(self._column, 8 // self._encoding.bits)
        )
        store_run(address, words, (row < self._rows) & (self._column < self._columns))

    def _store_transposed(self, patch: Patch, divisors: Iterable[PowerOfTwo | Divisor]) -> None:
        """The thread at (i, j) trades its codes with the one at (j, i), so that a warp stores whole lines."""
        start, (i, j) = ptx.allocate(self._smem, TILE * TILE, 16), self._own
        slot = start + RUN * (i ^ j)  # which spreads both sides over the banks
        columns = zip(*(run.values for run in patch), strict=True)
        for k, (divisor, column) in enumerate(zip(divisors, columns, strict=True)):
            words = self._encoding.words(list(map(divisor.divide, column)), self._recipe.arch)
            ptx.store(slot + TILE * (RUN * j + k), *words)
        cute.arch.sync_threads()
        first, row = TILE * self._place[1] + RUN * i, TILE * self._place[0] + RUN * j
        for k in range(RUN):
            address = Strided.of(self._tensors.values).at(self._group, first + k, row)
            words = ptx.load(slot + TILE * (RUN * i + k), Int32, 2)
            store_run(address, words, (first + k < self._columns) & (row < self._rows))
