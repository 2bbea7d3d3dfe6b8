"""What a launch passes to the kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Int64

from .memory import Mapped, Rows, Strided


class Workspace(NamedTuple):
    """Addresses. Counters are zero before a launch and after it, and so are the partial sums if they are atomic."""

    tickets: Int64
    counters: Int64
    partials: Int64


@dataclass(frozen=True)
class Params:
    m: Int32
    n: Int32  # of the output, so half of B's where the activation is gated
    k: Int32
    groups: Int32
    a: Mapped | Rows
    b: Mapped
    d: Mapped | None
    out: Strided
    sizes: Any  # what the geometry reads its groups from
    zero_blanks: Int32  # whether to zero the output that belongs to no group
    terms: tuple[Any, ...]  # the argument of each of the formula's terms
    block_scales: tuple[Strided, ...]
    workspace: Workspace
