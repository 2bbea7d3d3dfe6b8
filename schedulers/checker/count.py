"""Counts a dense space's tiles on the CPU, for many shapes and tiles with one compile."""

import signal
from collections.abc import Iterator

import cutlass
import cutlass.cute as cute
import numpy as np
from cutlass import Int32, Int64

from ..dsl import compiler
from ..spaces.dense import Dense, block_of
from ..spaces.tiling import Tiling
from . import child, host

_PATIENCE_S = 20


def count_tiles(space: type[Dense], cases: np.ndarray) -> np.ndarray:
    """For each row of `cases`: a product's m, n and k, and then a tile's. It raises if the space cannot run.

    A child process compiles, for an instruction that only a GPU has ends the process that tries.
    """

    def counted() -> Iterator[np.ndarray]:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE_S)
        words, counts = np.ascontiguousarray(cases, np.int32), np.zeros(len(cases), np.int32)
        arguments = Int64(words.ctypes.data), Int64(counts.ctypes.data), Int32(len(cases))
        with compiler.compiling():
            cute.compile(_count, space, *arguments, options="--gpu-arch sm_90a").to(None)(*arguments)
        yield counts

    with compiler.exclusive():  # the child needs a compiler that no other thread was using
        (counts,) = child.in_child(counted())
    return counts


@cute.jit
def _count(space: cutlass.Constexpr[type[Dense]], cases: Int64, results: Int64, length: Int32) -> None:
    words, counts = host.array(Int32, cases, 6 * length), host.array(Int32, results, length)
    for index in cutlass.range(length, unroll=1):
        case = [words[6 * index + offset] for offset in range(6)]
        counts[index] = space(Tiling.of(*case[3:]), block_of(*case[:3]), 1).tiles
