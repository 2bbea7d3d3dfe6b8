"""Two small kernels that move groups along K, so that each starts on a multiple of some `unit`.

One warp adds up the groups' new sizes. Then a thread for each place along the new K looks up its old one.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from ...schedulers.spaces.tiling import ceil_div, choose, div, least, most
from .. import ptx
from ..naming import named
from ..scan import warp_scan
from .forms import check_offset

_THREADS = 256


@cute.jit
def launch_alignment(
    offs: cute.Tensor,
    gather: cute.Tensor | None,
    ends: cute.Tensor,
    places: cute.Tensor,
    gathered: cute.Tensor | None,
    k: Int32,
    unit: Int32,
    report: Int64,
    stream: Any,
) -> None:
    """It writes the new `ends`, and the old `places`, with -1 for a gap. `gathered` is `gather[places]`."""
    named(align_groups)(offs, ends, k, unit, report).launch(
        grid=(1, 1, 1), block=(32, 1, 1), use_pdl=True, stream=stream
    )
    named(find_places)(offs, gather, ends, places, gathered).launch(
        grid=(div(Int32(places.shape[0]), _THREADS) + 1, 1, 1),
        block=(_THREADS, 1, 1),
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def align_groups(offs: cute.Tensor, ends: cute.Tensor, k: Int32, unit: Int32, report: Int64) -> None:
    ptx.follow_previous_launch()
    lane, groups, total = cute.arch.lane_idx(), Int32(offs.shape[0]), Int32(0)
    for first in cutlass.range(0, groups, 32, unroll=1):
        group = least(first + lane, groups - 1)
        check_offset(offs, group, k, report)
        end = warp_scan(ceil_div(Int32(offs[group]) - _start(offs, group), unit) * unit)
        if first + lane < groups:
            ends[group] = ends.element_type(total + end)
        total += cute.arch.shuffle_sync(end, 31)


@cute.kernel
def find_places(
    offs: cute.Tensor,
    gather: cute.Tensor | None,
    ends: cute.Tensor,
    places: cute.Tensor,
    gathered: cute.Tensor | None,
) -> None:
    ptx.follow_previous_launch()
    index = cute.arch.block_idx()[0] * _THREADS + cute.arch.thread_idx()[0]
    group, last = Int32(0), Int32(offs.shape[0]) - 1
    while group < last:
        middle = (group + last) >> 1
        beyond = ends[middle] <= index
        group, last = choose(beyond, middle + 1, group), choose(beyond, last, middle)
    begin, offset = _start(offs, group), index - _start(ends, group)
    place = choose(offset < offs[group] - begin, begin + offset, -1)
    if index < places.shape[0]:
        places[index] = place
        if cutlass.const_expr(gather is not None):
            gathered[index] = _gathered(gather, place)  # type: ignore[index]


def _start(ends: cute.Tensor, group: Int32) -> Int32:
    return choose(group > 0, Int32(ends[most(group - 1, 0)]), 0)


def _gathered(gather: Any, place: Int32) -> Int32:
    """An index that an Int32 cannot hold names no line, and becomes -1 too."""
    index = Int64(gather[most(place, 0)])
    return choose((place >= 0) & (index == Int64(Int32(index))), Int32(index), -1)
