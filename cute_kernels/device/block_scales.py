"""FP8 scales that change with every K step: 1 x 128 blocks of A, and 128 x 128 blocks of B."""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..schedulers import Traced
from . import ptx
from .fragments import Frame, Subtile
from .memory import Strided
from .terms import Values

BLOCK = 128
_BATCH = 4  # steps whose scales are loaded together


class ScaleStream(Traced):
    """A job's scales, step by step.

    A load takes longer than a step. So four lanes that need the same scale each load it for one of the next
    four steps, a whole batch ahead, and trade them when the time comes.
    """

    def __init__(self, frame: Frame, scales: tuple[Strided, ...]) -> None:
        shape, spec = frame.crew.shape, frame.spec
        self._frame = frame
        self._a, self._b = (spec.geometry.matrix(scale, frame.job) for scale in scales)
        # Tiles start at multiples of their size, so this many neighbours along n are sure to share a block.
        self._run = math.gcd(BLOCK, shape.rows if spec.swap_ab else spec.cut("n").size)
        self._rows = sorted({i for subtile in shape.subtiles for i in frame.offsets(subtile, "m")})
        self._runs = sorted(
            {i // self._run for subtile in shape.subtiles for i in frame.offsets(subtile, "n")}
        )
        self._shift = 2 if spec.swap_ab else 0  # lanes that differ in the two bits from here on share their m
        self._current, self._next = (
            cute.make_rmem_tensor(len(self._rows + self._runs), Float32) for _ in range(2)
        )
        self._next.fill(0.0)
        self._load(self._current, Int32(0))

    def take(self, step: Int32) -> Values:
        """The factors of each subtile at a step. Steps must be taken in order."""
        lane = self._frame.crew.lane
        owner = (lane & ~((_BATCH - 1) << self._shift)) | (step & (_BATCH - 1)) << self._shift
        traded = [cute.arch.shuffle_sync(self._current[i], owner) for i in range(cute.size(self._current))]
        self._refill(step)
        a = dict(zip(self._rows, traded, strict=False))
        b = dict(zip(self._runs, traded[len(self._rows) :], strict=True))

        def factors(subtile: Subtile) -> list[Float32]:
            ms, ns = self._frame.offsets(subtile, "m"), self._frame.offsets(subtile, "n")
            keys = [(m, n // self._run) for m, n in zip(ms, ns, strict=True)]
            products = {(m, run): a[m] * b[run] for m, run in sorted(set(keys))}
            return [products[key] for key in keys]

        return factors

    @cute.jit
    def _refill(self, step: Int32) -> None:
        """Loading and moving up are steps apart, or the compiler would make the move wait for the loads."""
        phase = step & (_BATCH - 1)
        if phase == 0:
            self._load(self._next, step + _BATCH)
        elif phase == _BATCH - 1:
            cute.arch.sync_warp()  # keeps this a branch: a select would wait for the loads at every step
            for i in cutlass.range_constexpr(cute.size(self._current)):
                self._current[i] = self._next[i]

    def _load(self, values: cute.Tensor, first: Int32) -> None:
        frame, job = self._frame, self._frame.job
        step = first + ((frame.crew.lane >> self._shift) & (_BATCH - 1))
        k_block, places = (job.k.begin >> 7) + step, []
        for offset in self._rows:
            index, inside = frame.locate("m", offset, frame.corner("m"))
            places.append((self._a.at(job.group, index, k_block), inside))
        for run in self._runs:
            index, inside = frame.locate("n", run * self._run, 0)
            places.append((self._b.at(job.group, k_block, index >> 7), inside))
        for i, (address, inside) in enumerate(places):
            values[i] = ptx.load_float(address, Float32, inside & (step < job.steps))
