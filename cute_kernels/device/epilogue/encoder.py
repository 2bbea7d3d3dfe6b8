"""Stores a result as a quantised matrix: it holds subtiles until they fill whole blocks, and scales those."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose, div
from .. import ptx
from ..floats import pick
from ..params import FAKE_STRIDED, Strided
from ..parts import Port
from ..quantize.encodings import Encoding
from ..quantize.peaks import peak_among, peak_of
from ..quantize.reading import RUN, store_run
from ..spec import Spec
from ..weights.arithmetic import word
from .layout import OutputCoords, Subtile

_QUAD_COLUMNS = 4 * RUN  # of which each of a row's four lanes ends up with a run


@dataclass(frozen=True, kw_only=True)
class ScalesOutput(Port):
    """The `ValuesOutput` of its link writes it."""

    writes = True
    fake = FAKE_STRIDED

    def open(self, argument: Any, tile: Any, live: Any) -> Any:
        return lambda subtile, views: None


@dataclass(frozen=True, kw_only=True)
class ValuesOutput(Port):
    """Its `siblings` are the scales, and any `outer`. Rows have room for whole runs."""

    writes = True
    fake = FAKE_STRIDED
    encoding: Encoding

    @property
    def span(self) -> int:
        return max(self.encoding.block, _QUAD_COLUMNS)

    def cannot_implement(self, spec: Spec) -> str | None:
        if spec.swap_ab:
            return "with out_format a warp must hold a row's blocks, so swap_ab must be False"
        if spec.cut("n").size % self.span:
            inputs = spec.mapping("n").inputs
            return f"with this out_format a tile's n must be a multiple of {self.span * inputs}"
        return None

    def open(self, argument: Any, tile: Any, live: Any) -> "Encoder":
        return Encoder(self, tile.coords, *argument)


class Encoder(Traced):
    """A share's subtiles come in order, each under a branch of its own, and those past N never do."""

    def __init__(
        self, port: ValuesOutput, coords: OutputCoords, values: Strided, scales: Strided, outer: Any = None
    ) -> None:
        self._encoding, self._coords, self._shape = port.encoding, coords, coords.warpgroup.shape
        self._values, self._scales, self._outer = values, scales, outer
        self._span = max(port.span, self._shape.width)
        self._held = cute.make_rmem_tensor(self._shape.strips * self._span // 2, Float32)
        self._holds = cute.make_rmem_tensor(1, Int32)

    def before(self, subtile: Subtile) -> None:
        if self._offset(subtile) == 0:
            self._held.fill(0.0)
            self._holds[0] = Int32(0)

    def __call__(self, subtile: Subtile, views: list[list[Float32]]) -> None:
        coords = self._coords
        inside = {place: coords.holds("n", index) for place, index in coords.indices(subtile, "n").items()}
        each = zip(self._shape.result_elements, coords.places(subtile, "n"), views[0], strict=True)
        for (row, column), place, x in each:
            self._held[self._slot(row, self._offset(subtile) + column)] = pick(inside[place], x, 0.0)
        self._holds[0] = Int32(1)

    def after(self, subtile: Subtile) -> None:
        if self._offset(subtile) + self._shape.width == self._span:
            self._store_if_held(subtile)

    @cute.jit
    def _store_if_held(self, last: Subtile) -> None:
        if self._holds[0] != 0:
            self._store(last)

    def _offset(self, subtile: Subtile) -> int:
        return self._shape.place(subtile)[1] % self._span

    def _slot(self, row: int, column: int) -> int:
        """Of a value whose row and column are counted from the thread's first."""
        return row // 8 * (self._span // 4) + column // 8 * 2 + column % 2

    def _store(self, last: Subtile) -> None:
        coords, bits = self._coords, self._encoding.bits
        first = coords.start(last, "n") - self._offset(last)
        for strip in range(0, 16 * self._shape.strips, 16):
            rows = [coords.start(last, "m") + coords.corner("m") + strip + lower for lower in (0, 8)]
            upper, lower = (self._ratios(strip + 8 * i, row, first) for i, row in enumerate(rows))
            for start in range(0, self._span, _QUAD_COLUMNS):
                own = slice(start // 4, start // 4 + RUN)
                column = first + start + RUN * (coords.warpgroup.lane & 3)
                for row, words in zip(rows, self._runs(upper[own], lower[own]), strict=True):
                    address = self._values.at(coords.work_tile.group, row, div(column, 8 // bits))
                    store_run(address, words, coords.holds("m", row) & coords.holds("n", column))

    def _ratios(self, offset: int, row: Int32, first: Int32) -> list[Float32]:
        """The thread's values in one row, over their scales. It stores those."""
        coords, encoding, ratios = self._coords, self._encoding, list[Float32]()
        group, live, outer = coords.work_tile.group, coords.holds("m", row), None
        if self._outer is not None:
            outer = ptx.load_float(self._outer.at(group, row), Float32, live)
        for start in range(0, self._span, encoding.block):
            values = [self._held[self._slot(offset, start) + i] for i in range(encoding.block // 4)]
            scale = encoding.scale(peak_among(peak_of(values), (1, 2)), outer)
            stores = live & coords.holds("n", first + start) & ((coords.warpgroup.lane & 3) == 0)
            encoding.store_scale(
                self._scales.at(group, row, div(first + start, encoding.block)), scale.bits, stores
            )
            ratios += map(scale.divisor.divide, values)
        return ratios

    def _runs(self, upper: list[Float32], lower: list[Float32]) -> list[list[Int32]]:
        """From a pair in each of four runs, in each of two rows, the codes of this lane's run in both."""
        encoding, arch, lane = self._encoding, self._coords.spec.arch, self._coords.warpgroup.lane
        rest = [Float32(0)] * (32 // encoding.bits - 4)
        pairs = [
            encoding.words([*upper[i : i + 2], *lower[i : i + 2], *rest], arch)[0] for i in range(0, RUN, 2)
        ]
        pairs = _transposed(pairs, lane)
        if encoding.bits == 4:
            pairs = [word("prmt.b32 $0, $1, $2, 0x5140;", *pairs[i : i + 2]) for i in (0, 2)]
        return [
            [word(f"prmt.b32 $0, $1, $2, {half};", *pairs[i : i + 2]) for i in range(0, len(pairs), 2)]
            for half in (0x5410, 0x7632)
        ]


def _transposed(words: list[Int32], lane: Int32) -> list[Int32]:
    """Among four neighbouring lanes, word j of lane i becomes word i of lane j."""
    words = list(words)
    for distance in (1, 2):
        upper = (lane & distance) != 0
        for low in (i for i in range(4) if not i & distance):
            one, other = words[low], words[low + distance]
            got = cute.arch.shuffle_sync_bfly(choose(upper, one, other), distance)
            words[low], words[low + distance] = choose(upper, got, one), choose(upper, other, got)
    return words
