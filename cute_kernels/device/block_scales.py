"""FP8 scales that change with every K step: 1 x 128 blocks of A, and 128 x 128 blocks of B."""

import math

from cutlass import Float32, Int32

from ..schedulers import Traced
from . import ptx
from .fragments import Frame, Subtile
from .memory import Strided

BLOCK = 128


class StepScales(Traced):
    """The factors of one K step for a thread's accumulators. Making it starts their loads."""

    def __init__(self, frame: Frame, scales: tuple[Strided, ...], step: Int32) -> None:
        shape, job = frame.crew.shape, frame.job
        a, b = (frame.spec.geometry.matrix(scale, job) for scale in scales)
        k_block = (job.k.begin >> 7) + step
        self._frame = frame
        # Tiles start at multiples of their size, so this many neighbours along n are sure to share a block.
        self._run = math.gcd(BLOCK, shape.rows if frame.spec.swap_ab else frame.spec.cut("n").size)
        self._a, self._b = {}, {}
        for offset in sorted({i for subtile in shape.subtiles for i in frame.offsets(subtile, "m")}):
            index, inside = frame.locate("m", offset, frame.corner("m"))
            self._a[offset] = ptx.load_float(a.at(job.group, index, k_block), Float32, inside)
        for run in sorted(
            {i // self._run for subtile in shape.subtiles for i in frame.offsets(subtile, "n")}
        ):
            index, inside = frame.locate("n", run * self._run, 0)
            self._b[run] = ptx.load_float(b.at(job.group, k_block, index >> 7), Float32, inside)

    def factors(self, subtile: Subtile) -> list[Float32]:
        ms, ns = self._frame.offsets(subtile, "m"), self._frame.offsets(subtile, "n")
        keys = [(m, n // self._run) for m, n in zip(ms, ns, strict=True)]
        products = {(m, run): self._a[m] * self._b[run] for m, run in sorted(set(keys))}
        return [products[key] for key in keys]
