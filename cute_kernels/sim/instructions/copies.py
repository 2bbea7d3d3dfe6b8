"""`cp.async`: copies of up to 16 bytes for each lane, from global to shared memory."""

import collections

import numpy as np

from ..memory import CHUNK, OFFSET_MASK
from ..warp import AsyncQueue, Step, Wait, Warp
from . import spaces
from .table import Instruction, instruction, width_of


class _Copies:
    """A warp's copies. They complete in order, so a group is the count of those issued up to its commit."""

    def __init__(self, warp: Warp) -> None:
        self.queue = AsyncQueue(warp.machine)
        self.issued = self.completed = 0
        self.groups: dict[int, list[int]] = collections.defaultdict(list)  # By lane.

    def commit(self, warp: Warp) -> None:
        self.groups[warp.lanes].append(self.issued)

    def wait(self, warp: Warp, pending: int) -> Wait:
        """Wait for all but the last `pending` groups of each running lane."""
        lanes = [groups for lane, groups in self.groups.items() if lane & warp.lanes]
        needed = max((groups[-1 - pending] for groups in lanes if len(groups) > pending), default=0)
        return Wait(lambda: self.completed >= needed, lambda: "its cp.async copies")


@instruction("cp.async.ca", "cp.async.cg")
def copy(op: Instruction) -> Step:
    hinted = bool(op.take("L2::cache_hint"))
    op.ignore("shared", "shared::cta", "global")
    destination, source, width = op.address(0), op.address(1), op.integer(2)
    limit = op.key(3, 32) if len(op.operands) - hinted > 3 else width

    def run(warp: Warp) -> None:
        offsets = spaces.lane_addresses(warp, destination, width) & OFFSET_MASK
        addresses, sizes = spaces.lane_addresses(warp, source, 1), warp.active(limit, 32)
        if width_of(limit) == 1:  # The operand is `ignore-src`.
            sizes = np.where(sizes, 0, width)
        data = np.zeros((len(offsets), width), np.uint8)
        for size in set(sizes.tolist()) - {0}:
            rows = addresses[sizes == size]
            spaces.check_alignment(int(rows[(rows % width).argmax()]), width)
            data[sizes == size, :size] = warp.machine.memory.read(rows, min(size, width))
        shared, copies, chunks = warp.cta.shared, warp.unit(_Copies), offsets // CHUNK
        if width == CHUNK:
            shared.begin_write(chunks, "cp.async")
        else:
            shared.begin_narrow_write(offsets, width, "cp.async")

        def complete() -> None:
            if width == CHUNK:
                shared.end_write(chunks, data)
            else:
                shared.end_narrow_write(offsets, data)
            copies.completed += 1

        copies.issued += 1
        copies.queue.push(complete, warp.here())

    return run


@instruction("cp.async.commit_group")
def commit(op: Instruction) -> Step:
    return lambda warp: warp.each_lane(warp.unit(_Copies).commit)


@instruction("cp.async.wait_group")
def wait_group(op: Instruction) -> Step:
    pending = op.integer(0)
    return lambda warp: warp.unit(_Copies).wait(warp, pending)


@instruction("cp.async.wait_all")
def wait_all(op: Instruction) -> Step:
    def run(warp: Warp) -> Wait:
        warp.each_lane(warp.unit(_Copies).commit)
        return warp.unit(_Copies).wait(warp, 0)

    return run


@instruction("cp.async.mbarrier.arrive")
def arrive_when_done(op: Instruction) -> Step:
    op.require(["b64"])
    counted, space, address = op.take("noinc"), spaces.take_space(op), op.address(0)

    def run(warp: Warp) -> None:
        barriers = []
        warp.each_lane(lambda lane: barriers.append(spaces.mbarrier_at(lane, space, address)))
        for barrier in barriers:
            barrier.pending += not counted

        def complete() -> None:
            for barrier in barriers:
                barrier.update(arrivals=1)

        warp.unit(_Copies).queue.push(complete, warp.here())

    return run
