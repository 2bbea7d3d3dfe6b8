"""Quantises each row to FP8 with one scale. A CTA reads its row twice, the second time from the caches."""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32
from cutlass.memory import SmemAllocator

from ...schedulers.spaces.tiling import ceil_div, div, least
from .. import ptx
from ..floats import as_float
from ..naming import named
from ..params import Strided
from .encodings import Divisor
from .peaks import MOST_WARPS, peak_of, peak_of_cta
from .reading import RUN, LoadedRun, load_run, store_run
from .tiles import TileRecipe

_RUNS = 4  # that a thread loads at once


@cute.jit
def launch_lines(
    recipe: Constexpr[TileRecipe],
    x: cute.Tensor,
    peaks: cute.Tensor | None,
    values: cute.Tensor,
    scales: cute.Tensor,
    stream: Any,
) -> None:
    """All are (groups, rows, columns). With the `peaks` of whole matrices, each of those has one scale."""
    warps = least(ceil_div(Int32(x.shape[2]), 32 * RUN * _RUNS), MOST_WARPS)
    named(quantize_lines, recipe.encoding.element)(recipe, x, peaks, values, scales).launch(
        grid=(x.shape[0] * x.shape[1], 1, 1),
        block=(32 * warps, 1, 1),
        max_number_threads=(32 * MOST_WARPS, 1, 1),
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def quantize_lines(
    recipe: Constexpr[TileRecipe],
    x: cute.Tensor,
    peaks: cute.Tensor | None,
    values: cute.Tensor,
    scales: cute.Tensor,
) -> None:
    ptx.follow_previous_launch()
    index, thread, threads = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
    group = div(index, Int32(x.shape[1]))
    row = index - group * x.shape[1]
    if cutlass.const_expr(peaks is None):
        peak = Float32(0)
        for first in cutlass.range(RUN * thread, x.shape[2], RUN * _RUNS * threads, unroll=1):
            runs = _runs(recipe, x, group, row, first)
            peak = peak_of([peak, functools.reduce(LoadedRun.larger, runs).peak])
        peak, stores = peak_of_cta(peak, SmemAllocator()), thread == 0
    else:
        peak, stores = ptx.load(Strided.of(peaks).at(group), Float32)[0], (thread == 0) & (row == 0)
    bits = recipe.encoding.scale(peak, None).bits
    recipe.encoding.store_scale(Strided.of(scales).at(group, row), bits, stores)
    for first in cutlass.range(RUN * thread, x.shape[2], RUN * _RUNS * threads, unroll=1):
        _store(recipe, x, values, group, row, first, bits)


def _runs(recipe: TileRecipe, x: cute.Tensor, group: Int32, row: Int32, first: Int32) -> list[LoadedRun]:
    return [load_run(x, recipe.wide, group, row, column, cutlass.Boolean(True)) for column in _columns(first)]


def _columns(first: Int32) -> list[Int32]:
    return [first + i * RUN * cute.arch.block_dim()[0] for i in range(_RUNS)]


def _store(
    recipe: TileRecipe,
    x: cute.Tensor,
    values: cute.Tensor,
    group: Int32,
    row: Int32,
    first: Int32,
    scale: Int32,
) -> None:
    divide = Divisor.of(as_float(scale)).divide
    for column, run in zip(_columns(first), _runs(recipe, x, group, row, first), strict=True):
        words = recipe.encoding.words(list(map(divide, run.values)), recipe.arch)
        store_run(Strided.of(values).at(group, row, column), words, column < x.shape[2])
