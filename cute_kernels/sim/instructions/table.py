"""The table of instructions, and the means to write its rows.

A row is a decoder: it reads an `Instruction` once and returns the step, a closure, that warps then run.
A decoder takes each qualifier that it understands, and one that is left over is an error, unless it
changes nothing here.
"""

import functools
import re
import struct
import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..errors import UnsupportedError
from ..formats import FORMATS, Format
from ..ptx import KEPT_KERNELS, PtxKernel, Statement
from ..registers import ALL_LANES, Key, lane_bits
from ..warp import YIELD, Step, Wait, Warp

_PARTS = re.compile(r"(?:@(!?)\s*(\S+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s]+")
_ITEM = re.compile(r"[^,\s{}\[\]()|]+")
_ADDRESS = re.compile(r"\[\s*([^\s+,\]]+)\s*(?:\+\s*(-?\w+))?")

# The simulator is sequentially consistent and has no caches, so no decoder need take these qualifiers.
_WITHOUT_EFFECT = {
    *("weak", "relaxed", "acquire", "release", "acq_rel", "sc", "volatile"),  # Memory orders.
    *("cta", "cluster", "gpu", "sys", "gl"),  # Their scopes.
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L2::cache_hint"),
    *(f"L2::{size}B" for size in (64, 128, 256)),
    *(f"L{n}::evict_{how}" for n in (1, 2) for how in ("normal", "unchanged", "first", "last")),
    *("sync", "aligned", "uni"),  # A decoder whose lanes must run together says so with `converged`.
}


class Address(NamedTuple):
    base: Key
    offset: int

    def scalar(self, warp: Warp) -> int:
        """The address in the first running lane. It wraps at the width of a 32-bit register."""
        address = warp.scalar(self.base) + self.offset
        return address % (1 << 32 if width_of(self.base) == 32 else 1 << 64)


@functools.lru_cache(maxsize=4096)
def width_of(key: Key) -> int:
    """The declared width of a register. Anything else counts as 64 bits."""
    return int(key.partition("#")[2] or 64) if isinstance(key, str) else 64


class Instruction:
    """One statement, taken apart. Operands are numbered from 0."""

    def __init__(self, statement: Statement) -> None:
        parts = _PARTS.match(statement.text)
        if not parts:
            raise UnsupportedError("this is not a PTX instruction")
        self.scope = statement.scope
        self.guard = (self.resolve(parts[2]), bool(parts[1])) if parts[2] else None
        self.operands: list[str] = _OPERAND.findall(parts[4])
        words = parts[3].split(".")
        length = next((n for n in range(len(words), 0, -1) if ".".join(words[:n]) in _TABLE), 0)
        if not length:
            raise UnsupportedError(f"the instruction {parts[3]} is not simulated")
        self.name, self.qualifiers = ".".join(words[:length]), words[length:]

    def take(self, *choices: str) -> str | None:
        """Remove and return the first qualifier that is among `choices`."""
        for qualifier in self.qualifiers:
            if qualifier in choices:
                self.qualifiers.remove(qualifier)
                return qualifier
        return None

    def require(self, choices: Collection[str]) -> str:
        """Take a qualifier that must be there."""
        if qualifier := self.take(*choices):
            return qualifier
        raise UnsupportedError(f"{self.name} is simulated only with one of {', '.join(choices)}")

    def ignore(self, *qualifiers: str) -> None:
        self.qualifiers = [qualifier for qualifier in self.qualifiers if qualifier not in qualifiers]

    def format(self) -> Format:
        """Take the first type."""
        return FORMATS[self.require(FORMATS)]

    def resolve(self, text: str, bits: int = 64) -> Key:
        if text[0].isdigit() or text[0] == "-":
            return _literal(text, bits)
        if owner := self.scope.owner(text):
            return sys.intern(f"{text}{owner[0].suffix}#{owner[1]}")
        return text

    def key(self, index: int, bits: int = 64) -> Key:
        return self.resolve(self.operands[index], bits)

    def keys(self, index: int, bits: int = 64) -> list[Key]:
        """The items of a vector operand, or of a pair `a|b`. A scalar is a vector of one."""
        text = self.operands[index]
        owner = self.scope.owner(text)
        if owner and text in owner[0].vectors:
            return [self.resolve(f"{text}.{axis}") for axis in "xyzw"[: owner[0].vectors[text]]]
        return [self.resolve(item, bits) for item in _ITEM.findall(text)]

    def predicate(self, index: int) -> tuple[Key, bool]:
        """A predicate operand, and whether it is negated."""
        text = self.operands[index]
        return self.resolve(text.lstrip("!"), 1), text.startswith("!")

    def address(self, index: int) -> Address:
        found = _ADDRESS.match(self.operands[index])
        if not found:
            raise UnsupportedError(f"{self.operands[index]} is not an address")
        return Address(self.resolve(found[1]), int(found[2] or "0", 0))

    def integer(self, index: int) -> int:
        return int(self.operands[index], 0)


def _literal(text: str, bits: int) -> int:
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if "." in text:
        return int.from_bytes(struct.pack("d" if bits == 64 else "f", float(text)), "little")
    value = int(text.rstrip("U"), 0)
    return int(value != 0) if bits == 1 else value % (1 << bits)


Decoder = Callable[[Instruction], Step]
_TABLE: dict[str, Decoder] = {}


def instruction(*names: str) -> Callable[[Decoder], Decoder]:
    """Add a decoder to the table. The longest name that starts an opcode wins."""

    def add(decoder: Decoder) -> Decoder:
        _TABLE.update(dict.fromkeys(names, decoder))
        return decoder

    return add


def converged(step: Step, members: Key = ALL_LANES) -> Step:
    """A step that the live lanes of `members` must reach before any of them runs it."""

    def run(warp: Warp) -> Wait | None:
        if warp.lanes != warp.alive and warp.scalar(members) & warp.alive & ~warp.lanes:
            return warp.gather(warp.scalar(members))
        return step(warp)

    return run


def signalling(action: Callable[[Warp], None]) -> Step:
    """A step that each lane does for itself and that others may be waiting for, so it ends the turn."""

    def run(warp: Warp) -> Wait:
        warp.each_lane(action)
        warp.machine.idle_rounds = 0
        return YIELD

    return run


def no_effect(warp: Warp) -> None:
    """The step of a hint, or of a fence that sequential consistency already provides."""


def _guarded(step: Step, guard: Key, negated: bool) -> Step:
    def run(warp: Warp) -> Wait | None:
        predicate = warp.registers[guard]
        if type(predicate) is int:
            return step(warp) if predicate != negated else None
        lanes = warp.lanes & (~lane_bits(predicate) if negated else lane_bits(predicate))
        if not lanes:
            return None
        if lanes != warp.lanes:
            warp.keep(lanes, others_at=warp.pc)
        return step(warp)

    return run


def decode(statement: Statement) -> Step:
    op = Instruction(statement)
    step = _TABLE[op.name](op)
    op.ignore(*_WITHOUT_EFFECT)
    if op.qualifiers:
        raise UnsupportedError(f"{op.name} with .{'.'.join(op.qualifiers)} is not simulated")
    return _guarded(step, *op.guard) if op.guard else step


@functools.lru_cache(maxsize=KEPT_KERNELS)
def program(kernel: PtxKernel) -> list[Step]:
    """The steps of a kernel. Each is decoded when a warp first reaches it."""

    def decode_and_run(warp: Warp) -> Wait | None:
        step = steps[warp.pc - 1] = decode(kernel.statements[warp.pc - 1])
        return step(warp)

    steps: list[Step] = [decode_and_run] * len(kernel.statements)
    return steps
