"""What a kernel's parts are given at run time: the launch's arguments, and work tiles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64

from ..schedulers import Span, Traced, Work
from .columns import ColumnView


class Strided(NamedTuple):
    """An address, and strides in bytes. A stride of zero broadcasts."""

    address: Int64
    group: Int64
    row: Int64
    column: Int64

    @staticmethod
    def of(tensor: cute.Tensor) -> "Strided":
        size = tensor.element_type.width // 8
        strides = [Int64(stride) * size for stride in (0, 0, *tensor.stride)[-3:]]
        return Strided(Int64(tensor.iterator.toint()), *strides)

    def at(self, group: Int32, row: Int32 | int = 0, column: Int32 | int = 0) -> Int64:
        return self.address + Int64(group) * self.group + Int64(row) * self.row + Int64(column) * self.column

    def viewed(self, view: ColumnView, columns: Int32) -> "Strided":
        """A wider tensor, as one with D's `columns`."""
        if not view.picks:
            return self
        start = self.address + Int64(view.column(0, columns)) * self.column
        return Strided(start, self.group, self.row, self.column * view.step)


FAKE_STRIDED = Strided(*[Int64(0)] * 4)


class Workspace(NamedTuple):
    """Addresses. Counters are zero before and after a launch, and so are atomic partial sums."""

    tickets: Int64  # zero if claims are to come by launch control
    counters: Int64
    partials: Int64
    report: Int64  # in host memory: see `assertions`
    slots: Int64  # not an address, but how many partial sums there is room for
    tiles: Int64  # likewise, the most tiles that the space may have


@dataclass(frozen=True)
class Params:
    m: Int32
    n: Int32  # of the output, which a column mapping may make narrower than B
    k: Int32
    groups: Int32
    a: Any  # as its source describes it
    b: Any
    d: Any  # a `Mapped`, if TMA stores the output
    out: Strided
    sizes: Any  # what the space reads its groups from
    height: Int32 | None  # of a cluster's tiles, where the space shrinks them
    zero_ungrouped: Int32  # whether to zero the output that belongs to no group
    terms: tuple[Any, ...]  # what each of the formula's ports describes
    scales: tuple[Any, ...]  # the arguments of the operands' formats, if they take any
    fields: tuple[cute.Tensor, ...]  # of the scheduler, the space and the hooks
    workspace: Workspace
    workers: Int32
    quota: Int32  # of workers in each GPC, which are picked from CTAs that fill the chip; or zero


class GridShare(Traced):
    """One CTA's share of the work that a launch does beside its tiles. By default, this CTA's."""

    def __init__(self, index: Int32 | None = None, count: Int32 | None = None) -> None:
        self._index = index
        self._count = count

    @property
    def index(self) -> Int32:
        return cute.arch.block_idx()[0] if self._index is None else self._index

    @property
    def count(self) -> Int32:
        return cute.arch.grid_dim()[0] if self._count is None else self._count


class Dealt(NamedTuple):
    """A record as the scheduler pushed it, the CTA's `turn`-th."""

    turn: Int32
    work: Work


class WorkTile(NamedTuple):
    """One CTA's part of a work record, in elements. A span may be empty, or even end before it begins."""

    group: Int32
    m: Span
    n: Span
    k: Span  # a cluster split-K slice without steps gets the whole tile's, so that empty means K = 0
    steps: Int32
    slot: Int32
    rank: Int32
    peers: Int32  # zero in the work tile that ends the launch
    final: Int32
    dealt: Dealt | None = None  # only where hooks ask for it
