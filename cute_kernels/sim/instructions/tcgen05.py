"""Blackwell's tensor cores and their tensor memory (TMEM).

A TMEM address holds a lane above bit 16 and a column below. The MMAs and commits of a CTA complete in
order, at random times.
"""

from dataclasses import dataclass

import numpy as np

from ..errors import IllegalInstructionError, MemoryAccessError, RaceError, UnsupportedError
from ..formats import FORMATS, LANE, Array, Format, spread
from ..warp import AsyncQueue, Cta, Step, Wait, Warp
from . import spaces
from .operands import Layout, SharedMatrix, product
from .table import Instruction, converged, instruction, no_effect, signalling

_COLUMNS = 512
_INPUTS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
}
_SWIZZLES = {0: (16, 16), 1: (128, 32), 2: (128, 16), 4: (64, 16), 6: (32, 16)}  # Span and atom.


class TensorMemory:
    """A CTA's TMEM, which starts as NaN, and the MMAs on their way to it."""

    def __init__(self, cta: Cta) -> None:
        self.cta = cta
        self.cells = np.full((128, _COLUMNS), 0xFFFFFFFF, np.uint32)
        self.allocated = np.zeros(_COLUMNS, bool)
        self.writers = np.zeros((2, _COLUMNS), np.int32)  # By half of a warp's lanes, and column.
        self.queue = AsyncQueue(cta.machine)
        self.may_allocate = True
        cta.exit_checks.append(self._check_freed)

    def _check_freed(self) -> None:
        if self.allocated.any():
            raise IllegalInstructionError(
                f"{self.cta} exits with {self.allocated.sum()} TMEM columns allocated"
            )

    def columns(self, first: int, count: int) -> slice:
        if np.count_nonzero(self.allocated[first : first + count]) != count:
            raise MemoryAccessError(
                f"TMEM columns {first} to {first + count} of {self.cta} are not all allocated"
            )
        return slice(first, first + count)

    def check_idle(self, halves: slice, columns: slice, action: str) -> None:
        if self.writers[halves, columns].any():
            raise RaceError(
                f"{action} TMEM columns {columns.start} to {columns.stop}, which an MMA is still writing"
            )

    def free_run(self, count: int) -> int | None:
        return next((n for n in range(0, _COLUMNS, count) if not self.allocated[n : n + count].any()), None)


def _take_pairing(op: Instruction) -> bool:
    return op.require(("cta_group::1", "cta_group::2")) == "cta_group::2"


def _column_count(count: int) -> int:
    if count not in (32, 64, 128, 256, 512):
        raise IllegalInstructionError(
            f"TMEM is allocated in powers of two from 32 to 512 columns, not {count}"
        )
    return count


@instruction("tcgen05.alloc")
def allocate(op: Instruction) -> Step:
    op.ignore("b32")
    paired, space, destination, size = _take_pairing(op), spaces.take_space(op), op.address(0), op.key(1, 32)

    def run(warp: Warp) -> Wait | None:
        tmem, count = warp.cta.unit(TensorMemory), _column_count(warp.scalar(size))
        if paired:
            warp.cta.peer(warp.cta.rank ^ 1)
        if not tmem.may_allocate:
            raise IllegalInstructionError("tcgen05.alloc follows relinquish_alloc_permit")
        first = tmem.free_run(count)
        if first is None:
            return warp.retry(
                Wait(lambda: tmem.free_run(count) is not None, lambda: f"{count} free TMEM columns")
            )
        tmem.allocated[first : first + count] = True
        spaces.write_scalar(warp, space, destination.scalar(warp), first.to_bytes(4, "little"))
        return None

    return converged(run)


@instruction("tcgen05.dealloc")
def deallocate(op: Instruction) -> Step:
    op.ignore("b32")
    _, address, size = _take_pairing(op), op.key(0, 32), op.key(1, 32)

    def run(warp: Warp) -> None:
        tmem = warp.cta.unit(TensorMemory)
        columns = tmem.columns(warp.scalar(address), _column_count(warp.scalar(size)))
        tmem.check_idle(slice(None), columns, "tcgen05.dealloc frees")
        tmem.allocated[columns] = False
        tmem.cells[:, columns] = 0xFFFFFFFF

    return converged(run)


@instruction("tcgen05.relinquish_alloc_permit")
def relinquish(op: Instruction) -> Step:
    _take_pairing(op)

    def run(warp: Warp) -> None:
        warp.cta.unit(TensorMemory).may_allocate = False

    return converged(run)


@instruction("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def wait_for_moves(op: Instruction) -> Step:
    """Moves between TMEM and registers complete at once."""
    return converged(no_effect)


def _fragment_cells(shape: str, count: int) -> tuple[Array, Array]:
    """The TMEM lane and column of each register of each thread, relative to the address."""
    register = np.arange(count)[:, None]
    return {
        "32x32b": (LANE, register),
        "16x64b": (LANE // 4 + LANE % 2 * 8, register * 2 + LANE // 2 % 2),
        "16x128b": (LANE // 4 + register % 2 * 8, register // 2 * 4 + LANE % 4),
        "16x256b": (LANE // 4 + register // 2 % 2 * 8, register // 4 * 8 + LANE % 4 * 2 + register % 2),
    }[shape]


@instruction("tcgen05.ld", "tcgen05.st")
def move_fragment(op: Instruction) -> Step:
    op.ignore("b32", *(f"x{1 << n}" for n in range(8)))
    loading, shape = op.name == "tcgen05.ld", op.require(("32x32b", "16x64b", "16x128b", "16x256b"))
    keys, address = op.keys(1 - loading, 32), op.address(loading)
    lanes, columns = _fragment_cells(shape, len(keys))
    height, width = int(lanes.max()) + 1, int(columns.max()) + 1

    def run(warp: Warp) -> None:
        tmem, (lane, column) = warp.cta.unit(TensorMemory), divmod(address.scalar(warp), 1 << 16)
        if lane // 32 != warp.index % 4 or lane % height:
            first = warp.index % 4 * 32
            raise MemoryAccessError(
                f"this warp has TMEM lanes {first} to {first + 32}, not {lane} to {lane + height}"
            )
        span = tmem.columns(column, width)
        tmem.check_idle(slice(lane % 32 // 16, (lane % 32 + height) // 16), span, f"{op.name} touches")
        cells = tmem.cells[lane : lane + height, span]
        if loading:
            warp.registers.update(zip(keys, np.ascontiguousarray(cells[lanes, columns]), strict=True))
        else:
            cells[lanes, columns] = [spread(warp.registers[key], 32) for key in keys]

    return converged(run)


@dataclass(frozen=True)
class _Shape:
    """The fields of an instruction descriptor."""

    m: int
    n: int
    a: Format
    b: Format
    a_mn_major: bool
    b_mn_major: bool
    negated: bool

    @staticmethod
    def from_descriptor(descriptor: int, kind: str, paired: bool) -> "_Shape":
        a, b = (_INPUTS[kind].get(descriptor >> first & 7) for first in (7, 10))
        if not a or not b or descriptor & 0xE080007F != 0x10:
            raise UnsupportedError(
                f"instruction descriptor {descriptor:#x} is not simulated: only dense products in fp32 are"
            )
        m, n = (descriptor >> 24 & 31) * 16, (descriptor >> 17 & 63) * 8
        if m >> paired not in (64, 128) or not 0 < n <= 256 or n % (16 if paired else 8):
            raise IllegalInstructionError(f"tcgen05.mma on {1 + paired} CTAs has no shape {m}x{n}")
        negate_a, negate_b, a_major, b_major = (bool(descriptor >> bit & 1) for bit in range(13, 17))
        if b_major and FORMATS[b].bits == 8 and n % (16 << paired):
            raise IllegalInstructionError(f"an N-major 8-bit B needs N in steps of {16 << paired}, not {n}")
        return _Shape(m, n, FORMATS[a], FORMATS[b], a_major, b_major, negate_a != negate_b)


def _matrix(cta: Cta, descriptor: int, rows: int, format: Format, mn_major: bool) -> SharedMatrix:
    if descriptor >> 46 & 7 != 1 or descriptor >> 61 not in _SWIZZLES:
        raise IllegalInstructionError(f"{descriptor:#x} is not a tcgen05 matrix descriptor")
    span, atom = _SWIZZLES[descriptor >> 61]
    if (atom == 32) != (mn_major and format.bits == 32):
        raise IllegalInstructionError(
            "the swizzle with 32-byte atoms is for MN-major TF32, which has no other"
        )
    return SharedMatrix(cta.shared, Layout.from_descriptor(descriptor, span, atom), rows, format, mn_major)


class _Accumulator:
    """The TMEM cells of one CTA that an MMA holds from its issue until `write`."""

    def __init__(self, cta: Cta, address: int, shape: _Shape, paired: bool) -> None:
        self.tmem, (lane, column) = cta.unit(TensorMemory), divmod(address, 1 << 16)
        # 64 rows on one CTA take 16 lanes of each warp. On a pair, their right half folds under their left.
        self.folded, sparse = paired and shape.m == 128, shape.m == 64
        if lane not in ((0, 16) if sparse else (0,)):
            raise IllegalInstructionError(
                f"an accumulator of {shape.m} rows cannot start at TMEM lane {lane}"
            )
        self.columns = self.tmem.columns(column, shape.n >> self.folded)
        self.halves = slice(lane // 16, lane // 16 + 1) if sparse else slice(None)
        self.tmem.writers[self.halves, self.columns] += 1

    def write(self, result: Array, adds: bool) -> None:
        self.tmem.writers[self.halves, self.columns] -= 1
        cells = self.tmem.cells.view(np.float32).reshape(4, 2, 16, _COLUMNS)[:, self.halves, :, self.columns]
        result = (np.concatenate(np.hsplit(result, 2)) if self.folded else result).reshape(cells.shape)
        if adds:
            cells += result
        else:
            cells[...] = result


@instruction("tcgen05.mma")
def multiply(op: Instruction) -> Step:
    op.ignore("collector::a::discard")
    paired, kind = _take_pairing(op), op.require(_INPUTS)
    masked = op.operands[4].startswith("{")
    if op.operands[1].startswith("[") or len(op.operands) > 5 + masked:
        raise UnsupportedError("tcgen05.mma with A in TMEM, or with a scaled accumulator, is not simulated")
    destination, a_key, b_key, descriptor = op.address(0), op.key(1), op.key(2), op.key(3, 32)
    disabled_lanes, accumulates = op.keys(4) if masked else [], op.key(-1, 1)

    def issue(warp: Warp) -> None:
        if any(map(warp.scalar, disabled_lanes)):
            raise UnsupportedError("tcgen05.mma with disabled output lanes is not simulated")
        shape = _Shape.from_descriptor(warp.scalar(descriptor), kind, paired)
        adds = bool(warp.scalar(accumulates))
        ctas = warp.cta.peers(3 << (warp.cta.rank & ~1)) if paired else [warp.cta]
        a = [_matrix(cta, warp.scalar(a_key), shape.m >> paired, shape.a, shape.a_mn_major) for cta in ctas]
        b = [_matrix(cta, warp.scalar(b_key), shape.n >> paired, shape.b, shape.b_mn_major) for cta in ctas]
        accumulators = [_Accumulator(cta, destination.scalar(warp), shape, paired) for cta in ctas]

        def complete() -> None:
            whole_b = np.concatenate([half.read() for half in b])
            for cta, rows, accumulator in zip(ctas, a, accumulators, strict=True):
                cta.running()
                accumulator.write(product(-rows.read() if shape.negated else rows.read(), whole_b), adds)

        warp.cta.unit(TensorMemory).queue.push(complete, warp.here())

    return lambda warp: warp.each_lane(issue)


@instruction("tcgen05.commit")
def commit(op: Instruction) -> Step:
    op.ignore("mbarrier::arrive::one", "b64")
    _, space, address = _take_pairing(op), spaces.take_space(op), op.address(0)
    mask = op.key(1, 16) if op.take("multicast::cluster") else None

    def issue(warp: Warp) -> None:
        at = address.scalar(warp)
        ctas = [spaces.shared_owner(warp, space, at)] if mask is None else warp.cta.peers(warp.scalar(mask))

        def complete() -> None:
            for cta in ctas:
                cta.mbarrier(at).update(arrivals=1)

        warp.cta.unit(TensorMemory).queue.push(complete, warp.here())

    return signalling(issue)
