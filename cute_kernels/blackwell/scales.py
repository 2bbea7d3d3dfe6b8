"""FP8 block scales, fetched a step ahead: an epilogue warp has no MMA of its own to hide their latency."""

import math

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..device import ptx
from ..device.block_scales import BLOCK
from ..device.fragments import Frame, Subtile
from ..device.memory import Strided
from ..device.terms import Values
from ..schedulers import Traced


class ScaleStream(Traced):
    """A job's scales. To keep few registers, each lane loads A's for one row in 32, and lanes trade them."""

    def __init__(self, frame: Frame, scales: tuple[Strided, ...]) -> None:
        shape, job = frame.crew.shape, frame.job
        a, b = (frame.spec.geometry.matrix(scale, job) for scale in scales)
        self._frame = frame
        self._run = {"m": 32 if frame.spec.swap_ab else shape.height}  # rows that one load of a warp serves
        self._run["n"] = math.gcd(BLOCK, shape.rows if frame.spec.swap_ab else frame.spec.cut("n").size)
        extent = dict(zip(frame.spec.mma_axes, (shape.rows, shape.columns), strict=True))
        first_row = 0 if frame.spec.swap_ab else frame.crew.warp_row
        self._lane = frame.corner("m") - first_row

        self._sources: dict[tuple[str, int], tuple[Int64, Int64, Boolean]] = {}
        for offset in range(0, extent["m"], self._run["m"]):
            index, inside = frame.locate("m", offset, first_row + frame.crew.lane)
            self._sources["m", offset] = a.at(job.group, index), a.column, inside
        for offset in range(0, extent["n"], self._run["n"]):
            index, inside = frame.locate("n", offset, 0)
            self._sources["n", offset] = b.at(job.group, 0, index >> 7), b.row, inside
        self._fetched = cute.make_rmem_tensor(len(self._sources), Float32)
        self._fetch(Int32(0))

    def take(self, step: Int32) -> Values:
        """The factors of each subtile in a step. Steps are taken in order."""
        held = {key: self._fetched[i] for i, key in enumerate(self._sources)}
        self._fetch(step + 1)

        def factors(subtile: Subtile) -> list[Float32]:
            ms, ns = (self._frame.offsets(subtile, axis) for axis in ("m", "n"))
            keys = [(m, n - n % self._run["n"]) for m, n in zip(ms, ns, strict=True)]
            a = {}
            for m in sorted(set(ms)):
                place = m % self._run["m"]
                a[m] = cute.arch.shuffle_sync(held["m", m - place], self._lane + place)
            products = {(m, n): a[m] * held["n", n] for m, n in sorted(set(keys))}
            return [products[key] for key in keys]

        return factors

    def _fetch(self, step: Int32) -> None:
        job = self._frame.job
        block = Int64((job.k.begin >> 7) + step)
        for i, (address, stride, inside) in enumerate(self._sources.values()):
            self._fetched[i] = ptx.load_float(address + block * stride, Float32, inside & (step < job.steps))
