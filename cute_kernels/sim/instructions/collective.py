"""Instructions in which the lanes of a warp exchange values."""

import functools
import operator

import numpy as np

from ..errors import IllegalInstructionError
from ..formats import LANE, spread
from ..registers import Key, lane_bits, lane_mask
from ..warp import Step, Warp
from .access import REDUCTIONS
from .table import Instruction, converged, instruction, no_effect


def _among(members: Key, step: Step) -> Step:
    """Run a step once for each group of lanes that name the same members."""

    def run(warp: Warp) -> None:
        running = left = warp.lanes
        while left:
            warp.lanes = left
            group = left & warp.scalar(members)
            if not group & left & -left:
                raise IllegalInstructionError("a lane is missing from its own member mask")
            warp.lanes, left = group, left & ~group
            step(warp)
        warp.lanes = running

    return converged(run, members)


@instruction("bar.warp.sync")
def synchronize(op: Instruction) -> Step:
    return converged(no_effect, op.key(0, 32))


@instruction("activemask.b32")
def active_mask(op: Instruction) -> Step:
    target = op.key(0)
    return lambda warp: warp.set(target, warp.lanes, 32)


@instruction("elect.sync")
def elect(op: Instruction) -> Step:
    leader, elected = op.keys(0)

    def run(warp: Warp) -> None:
        first = warp.lanes & -warp.lanes
        warp.set(leader, first.bit_length() - 1, 32)
        warp.set(elected, lane_mask(first), 1)

    return _among(op.key(1, 32), run)


@instruction("shfl.sync")
def shuffle(op: Instruction) -> Step:
    op.require(["b32"])
    mode, (target, *in_range) = op.require(("idx", "up", "down", "bfly")), op.keys(0)
    source, operand, control = (op.key(n, 32) for n in (1, 2, 3))

    def run(warp: Warp) -> None:
        value, registers = warp.registers[source], warp.registers
        if mode == "idx" and not in_range and type(registers[operand]) is int and warp.scalar(control) == 31:
            warp.set(target, value if type(value) is int else int(value[registers[operand] & 31]), 32)
            return
        b, c = (spread(registers[key], 32).astype(np.int64) for key in (operand, control))
        b, segment = b & 31, c >> 8 & 31
        limit = LANE & segment | c & 31 & ~segment
        by_mode = {"idx": LANE & segment | b & ~segment, "up": LANE - b, "down": LANE + b, "bfly": LANE ^ b}
        lanes = by_mode[mode]
        valid = lanes >= limit if mode == "up" else lanes <= limit
        warp.set(target, spread(value, 32)[np.where(valid, lanes, LANE)], 32)
        for key in in_range:
            warp.set(key, valid, 1)

    return _among(op.key(4, 32), run)


@instruction("vote.sync")
def vote(op: Instruction) -> Step:
    tallies = {
        "ballot": lambda ayes, voters: ayes,
        "all": operator.eq,
        "any": lambda ayes, voters: ayes != 0,
        "uni": lambda ayes, voters: ayes in (0, voters),
    }
    tally, bits = tallies[op.require(tallies)], op.format().bits
    target, (source, negated) = op.key(0), op.predicate(1)

    def run(warp: Warp) -> None:
        ayes = lane_bits(warp.registers[source])
        warp.set(target, int(tally(warp.lanes & (~ayes if negated else ayes), warp.lanes)), bits)

    return _among(op.key(2, 32), run)


@instruction("redux.sync")
def reduce(op: Instruction) -> Step:
    function, format = REDUCTIONS[op.require(REDUCTIONS)], op.format()
    target, source = op.key(0), op.key(1, 32)

    def run(warp: Warp) -> None:
        total = functools.reduce(function, format.decode(warp.active(source, 32))[:, None])
        warp.set(target, int(format.encode(total)[0]), 32)

    return _among(op.key(2, 32), run)
