"""A dense space whose tiles shrink along M until they fill the last wave.

Another row of tiles costs nothing while it adds no wave, and then every tile is shorter. The MMA's N follows
their height, as it follows a ragged group's, so one kernel does the work of one for each height.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from ...schedulers import Dense, Space, Span, Tiling, Worker
from ...schedulers.fields import fields_of
from ...schedulers.spaces.tiling import ceil_div, most
from ..params import Params
from ..spec import GRANULE, Spec
from .forms import Uniform


def shrunk_height(
    tile: Any, ctas: Any, m: Any, columns: Any, workers: Any, maximum: Callable[..., Any] = max
) -> Any:
    """Of a cluster that has `ctas` tiles along M, where the output has so many `columns` of clusters.

    It adds no row of tiles that those of half the height would not have.
    The arguments may be ints, arrays or the DSL's integers, with a `maximum` for them.
    """

    def up(a: Any, b: Any) -> Any:
        return maximum(-(-a // b), 1)

    granules, columns = up(m, GRANULE * ctas), maximum(columns, 1)
    waves = up(up(m, tile * ctas) * columns, workers)
    rows = maximum(waves * workers // columns, 1)
    each = maximum(up(granules, rows), up(tile, 2 * GRANULE))
    return up(granules, up(granules, each)) * GRANULE * ctas


def with_height(tiling: Tiling, height: Any) -> Tiling:
    return dataclasses.replace(tiling, m=dataclasses.replace(tiling.m, size=height))


@dataclass(frozen=True)
class Shrinking(Uniform):
    ragged = "m"
    shrinks = True

    @property
    def form(self) -> str:
        return f"{super().form}_shrinking"

    def cannot_implement(self, spec: Spec) -> str | None:
        if spec.arch != "sm_90a":
            return "shrink is for Hopper"
        if not spec.swap_ab:
            return "shrink needs swap_ab, for only the MMA's N can narrow"
        if any(matrix.minor == "m" for matrix in (spec.a, *spec.epilogue.stored)):
            return "shrink needs a row-major a and row-major outputs"
        if fields_of(spec.scheduler):
            return "shrink changes the number of tiles, so the scheduler may hold no tensor"
        return None if self.kind is Dense else "shrink takes no space"

    def height(self, spec: Spec, d: cute.Tensor, workers: Int32) -> Int32:
        m, n = map(Int32, d.shape[-2:])
        columns = ceil_div(n, spec.tiling.n.size) * (Int32(d.shape[0]) if self.batched else 1)
        return shrunk_height(spec.tile[0], spec.cluster[0], m, columns, workers, most)

    def covered(self, sizes: Any, extent: Int32, first: Int32, last: Int32) -> Span:
        return Span(Int32(0), extent)

    def build(self, tiling: Tiling, params: Params, table: cute.Tensor | None, worker: Worker) -> Space:
        return super().build(with_height(tiling, params.height), params, table, worker)
