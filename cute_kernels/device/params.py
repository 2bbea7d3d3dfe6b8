"""What a launch passes to the kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Int64

from .memory import Mapped, Strided


class Workspace(NamedTuple):
    """Addresses. Counters are zero before and after a launch, and so are atomic partial sums."""

    tickets: Int64
    counters: Int64
    partials: Int64
    report: Int64  # in host memory: see `assertions`


@dataclass(frozen=True)
class Params:
    m: Int32
    n: Int32  # of the output, which a column mapping may make narrower than B
    k: Int32
    groups: Int32
    a: Any  # as its source describes it
    b: Any
    d: Mapped | None
    out: Strided
    sizes: Any  # what the space reads its groups from
    zero_ungrouped: Int32  # whether to zero the output that belongs to no group
    terms: tuple[Any, ...]  # the argument of each of the formula's terms
    scales: tuple[Any, ...]  # the arguments of the operands' formats, if they take any
    workspace: Workspace
    workers: Int32
    quota: Int32  # of workers in each GPC, which are picked from CTAs that fill the chip; or zero
