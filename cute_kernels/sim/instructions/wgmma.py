"""Hopper's warpgroup MMA.

An MMA completes as late as it may: when a warp of its warpgroup waits for it. Until then it holds its
operands in shared memory, and its accumulator registers read as NaN.
"""

import collections
import operator
import re
from dataclasses import dataclass, field

import numpy as np

from ..errors import IllegalInstructionError, UnsupportedError
from ..formats import FORMATS, UNSIGNED, Array, Format, Value, spread
from ..registers import Key
from ..warp import Cta, Step, Wait, Warp
from .operands import K_BYTES, Layout, SharedMatrix, product
from .table import Instruction, converged, instruction

_SPANS = (16, 128, 64, 32)
_INPUTS = ("f16", "bf16", "tf32", "e4m3", "e5m2")


@dataclass
class _Fragment:
    """One warp's accumulators for one MMA. The registers are views of `block`, which is filled later."""

    block: Array
    registers: list[Array]
    addend: "_Fragment | list[Value] | None"

    def fill(self, numbers: Array) -> None:
        if isinstance(self.addend, _Fragment):
            numbers = numbers + self.addend.block.view(np.float32)
        elif self.addend:
            numbers = numbers + np.array([spread(value, 32) for value in self.addend]).view(np.float32)
        self.block.view(np.float32)[:] = numbers
        self.addend = None


@dataclass
class _Mma:
    """One instruction of a warpgroup. A in registers arrives as one block of rows from each warp."""

    descriptors: tuple[int | None, int]
    a: SharedMatrix | None
    b: SharedMatrix
    negated: bool
    slabs: dict[int, Array] = field(default_factory=dict)
    fragments: dict[int, _Fragment] = field(default_factory=dict)

    def complete(self) -> None:
        a = self.a.read() if self.a else np.concatenate([self.slabs[n] for n in range(4)])
        result = product(-a if self.negated else a, self.b.read())
        # Rows are (warp, half, lane // 4), columns (octet, lane % 4, pair); registers (octet, half, pair).
        by_warp = result.reshape(4, 2, 8, -1, 4, 2).transpose(0, 3, 1, 5, 2, 4).reshape(4, -1, 32)
        for index, fragment in self.fragments.items():
            fragment.fill(by_warp[index])


class _Warpgroup:
    def __init__(self) -> None:
        self.pending: collections.deque[_Mma] = collections.deque()
        self.completed = 0


def _warpgroups(cta: Cta) -> dict[int, _Warpgroup]:
    return {index: _Warpgroup() for index in range(8)}


class _Issuer:
    """One warp's place in its warpgroup's sequence of MMAs."""

    def __init__(self, warp: Warp) -> None:
        self.group = warp.cta.unit(_warpgroups)[warp.index // 4]
        self.issued = 0
        self.commits: list[int] = []
        self.fenced = False
        self.recent: collections.deque[_Fragment] = collections.deque(maxlen=4)

    def accumulate(self, warp: Warp, keys: list[Key], adds: bool) -> _Fragment:
        addend = self._addend([warp.registers[key] for key in keys]) if adds else None
        block = np.full((len(keys), 32), 0xFFFFFFFF, np.uint32)
        fragment = _Fragment(block, list(block), addend)
        self.recent.appendleft(fragment)
        warp.registers.update(zip(keys, fragment.registers, strict=True))
        return fragment

    def _addend(self, values: list[Value]) -> _Fragment | list[Value]:
        """Accumulators that come straight from an earlier MMA need not be gathered one by one."""
        for fragment in self.recent:
            if len(fragment.registers) == len(values) and all(map(operator.is_, values, fragment.registers)):
                return fragment
        return values


def _take_shape(op: Instruction) -> tuple[int, Format, Format]:
    shape = re.fullmatch(r"m64n(\d+)k(\d+)", op.qualifiers.pop(0))
    op.require(["f32"])
    a, b = FORMATS[op.require(_INPUTS)], FORMATS[op.require(_INPUTS)]
    if not shape or int(shape[2]) * a.bits != 8 * K_BYTES:
        raise UnsupportedError("this shape of wgmma is not simulated")
    return int(shape[1]), a, b


def _matrix(warp: Warp, descriptor: int, rows: int, format: Format, mn_major: bool) -> SharedMatrix:
    layout = Layout.from_descriptor(descriptor, _SPANS[descriptor >> 62])
    return SharedMatrix(warp.cta.shared, layout, rows, format, mn_major)


def _register_rows(warp: Warp, keys: list[Key], format: Format) -> Array:
    """A warp's 16 rows of A. Registers are (K half, row half), and lanes (row, word)."""
    words = np.array([spread(warp.registers[key], 32) for key in keys]).reshape(2, 2, 8, 4)
    rows = words.transpose(1, 2, 0, 3).reshape(16, 8)
    return format.decode(rows.view(UNSIGNED[format.bits])).astype(np.float32)


@instruction("wgmma.mma_async.sync.aligned")
def multiply(op: Instruction) -> Step:
    n, a_format, b_format = _take_shape(op)
    accumulators, a_keys, b_key, adds = op.keys(0), op.keys(1), op.key(2), op.key(3, 1)
    negated, a_shared = op.integer(4) != op.integer(5), len(a_keys) == 1
    *_, a_major, b_major = [False, False, *(bool(op.integer(n)) for n in range(6, len(op.operands)))]

    def run(warp: Warp) -> None:
        issuer = warp.unit(_Issuer)
        if not issuer.fenced:
            raise IllegalInstructionError("a warp's first wgmma must follow a wgmma.fence")
        a, b = descriptors = (warp.scalar(a_keys[0]) if a_shared else None, warp.scalar(b_key))
        pending, place = issuer.group.pending, issuer.issued - issuer.group.completed
        if place == len(pending):
            a_matrix = None if a is None else _matrix(warp, a, 64, a_format, a_major)
            pending.append(_Mma(descriptors, a_matrix, _matrix(warp, b, n, b_format, b_major), negated))
        mma = pending[place]
        if mma.descriptors != descriptors:
            raise IllegalInstructionError("the warps of a warpgroup give one wgmma different descriptors")
        if not a_shared:
            mma.slabs[warp.index % 4] = _register_rows(warp, a_keys, a_format)
        mma.fragments[warp.index % 4] = issuer.accumulate(warp, accumulators, bool(warp.scalar(adds)))
        issuer.issued += 1

    return converged(run)


@instruction("wgmma.fence.sync.aligned")
def fence(op: Instruction) -> Step:
    def run(warp: Warp) -> None:
        warp.unit(_Issuer).fenced = True

    return converged(run)


@instruction("wgmma.commit_group.sync.aligned")
def commit(op: Instruction) -> Step:
    return converged(lambda warp: warp.unit(_Issuer).commits.append(warp.unit(_Issuer).issued))


@instruction("wgmma.wait_group.sync.aligned")
def wait_group(op: Instruction) -> Step:
    allowed = op.integer(0)

    def run(warp: Warp) -> Wait | None:
        issuer = warp.unit(_Issuer)
        group, needed = issuer.group, issuer.commits[-1 - allowed] if len(issuer.commits) > allowed else 0
        if needed > group.completed:
            last = group.pending[needed - group.completed - 1]
            if len(last.fragments) < 4:
                reason = "the rest of its warpgroup to issue a wgmma"
                return warp.retry(Wait(lambda: len(last.fragments) == 4, lambda: reason))
        while group.completed < needed:
            group.pending.popleft().complete()
            group.completed += 1
        return None

    return converged(run)
