"""Prefix sums over a warp."""

import operator
from collections.abc import Callable
from typing import TypeVar

import cutlass.cute as cute
from cutlass import Int32, Int64, select_

Integer = TypeVar("Integer", Int32, Int64)


def warp_scan(value: Integer, combine: Callable[[Integer, Integer], Integer] = operator.add) -> Integer:
    """The values of the lanes up to and with this one, combined. Combining with zero must change nothing."""
    lane, kind = cute.arch.lane_idx(), type(value)
    for distance in (1, 2, 4, 8, 16):
        below = cute.arch.shuffle_sync_up(value, distance)
        value = combine(value, kind(select_(lane >= distance, below, kind(0))))
    return value
