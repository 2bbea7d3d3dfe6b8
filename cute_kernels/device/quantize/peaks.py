"""The largest magnitude of some values: in a thread, among lanes, or in a whole CTA."""

import functools
from collections.abc import Iterable

import cutlass.cute as cute
from cutlass import Float32
from cutlass.memory import SmemAllocator

from ...schedulers.spaces.tiling import least
from .. import ptx
from ..floats import larger, magnitude, pick

MOST_WARPS = 8


def peak_of(values: Iterable[Float32]) -> Float32:
    """It is NaN if any is."""
    return functools.reduce(larger, map(magnitude, values))


def peak_among(peak: Float32, distances: Iterable[int]) -> Float32:
    """Of the lanes whose numbers differ in some bits, which are given as `distances`."""
    for distance in distances:
        peak = larger(peak, cute.arch.shuffle_sync_bfly(peak, distance))
    return peak


def peaks_dealt(peaks: list[Float32], lanes: int) -> list[Float32]:
    """Deals out the peaks of some blocks among the neighbouring `lanes` that share those.

    Lane i gets that of block i, and of every `lanes`-th after it. With fewer blocks than lanes, i wraps.
    """
    distance = 1
    while distance < lanes:
        if len(peaks) == 1:
            peaks = [peak_among(peaks[0], [distance])]
        else:
            upper = (cute.arch.lane_idx() & distance) != 0
            peaks = [
                larger(pick(upper, y, x), cute.arch.shuffle_sync_bfly(pick(upper, x, y), distance))
                for x, y in zip(peaks[::2], peaks[1::2], strict=True)
            ]
        distance *= 2
    return peaks


def peak_of_cta(peak: Float32, smem: SmemAllocator) -> Float32:
    """Of every thread's own, in a CTA of `MOST_WARPS` at most."""
    start, lane = ptx.allocate(smem, 4 * MOST_WARPS, 4), cute.arch.lane_idx()
    own = start + 4 * (cute.arch.thread_idx()[0] >> 5)
    ptx.asm("@$2 st.shared.f32 [$0], $1;", own, peak_among(peak, (1, 2, 4, 8, 16)), lane == 0)
    cute.arch.sync_threads()
    warp = least(lane & (MOST_WARPS - 1), (cute.arch.block_dim()[0] >> 5) - 1)
    return peak_among(ptx.load(start + 4 * warp, Float32)[0], (1, 2, 4))
