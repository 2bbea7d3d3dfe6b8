"""One launch: its memory, its resident clusters, and the random order in which things happen."""

import collections
import itertools
import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from .cluster import Cluster
from .driver import Launch
from .errors import DeadlockError, SimulationError
from .memory import SHARED_START, Extent, GlobalMemory
from .ptx import Variable
from .warp import Step, Warp

# How often a warp or an asynchronous operation moves, relative to the others. A slow one falls far behind.
_PACES = (1.0, 1.0, 0.5, 0.1)
_FASTEST_CHANCE = 0.9  # Of moving in a round.
_LONGEST_TURN = 400
# Warps that run for this many rounds and write nothing are spinning on something that will not happen.
_IDLE_ROUNDS = 10_000


class Queue:
    """Asynchronous operations that complete in order, at random times after they were issued."""

    def __init__(self, machine: "Machine") -> None:
        self.machine, self.pace = machine, 1.0
        self.operations: collections.deque[tuple[Callable[[], None], Callable[[], str]]] = collections.deque()

    def push(self, complete: Callable[[], None], issuer: Callable[[], str]) -> None:
        if not self.operations:
            self.pace = self.machine.draw_pace() / 2
            self.machine.queues.append(self)
        self.operations.append((complete, issuer))

    def advance(self) -> None:
        complete, issuer = self.operations.popleft()
        if not self.operations:
            self.machine.queues.remove(self)
        self.machine.idle_rounds = 0
        try:
            complete()
        except SimulationError as error:
            error.locate(f"an operation issued by {issuer()}")
            raise


class Machine:
    def __init__(
        self, launch: Launch, steps: list[Step], tensors: Sequence[Extent], sm_count: int, rng: random.Random
    ) -> None:
        self.launch, self.steps, self.sm_count, self.random = launch, steps, sm_count, rng
        self.queues: list[Queue] = []
        self.warps: list[Warp] = []
        self.idle_rounds = 0
        self.preempt = False
        self.edited_tensor_maps: collections.Counter[int] = collections.Counter()
        corners = (range(0, n, size) for n, size in zip(launch.grid, launch.cluster, strict=True))
        self.unstarted = list(itertools.product(*corners))
        rng.shuffle(self.unstarted)

        variables = launch.kernel.variables
        self.shared_symbols, end = _lay_out([v for v in variables if v.space == "shared"], SHARED_START)
        self.shared_end = end + launch.smem
        self.symbols, self.local_size = _lay_out([v for v in variables if v.space == "local"], 0)
        self.memory = GlobalMemory([*tensors, self._place_constants()])

    def _place_constants(self) -> Extent:
        """Put the parameters and the module's variables in global memory."""
        kernel = self.launch.kernel
        module = [variable for variable in kernel.variables if variable.space in ("global", "const")]
        offsets, size = _lay_out([*kernel.parameters, *module], 0)
        self._constants = np.zeros(size + 2048, np.uint8)
        padding = -self._constants.ctypes.data % 1024
        contents = [*self.launch.parameters, *(variable.initial for variable in module)]
        for variable, data in zip([*kernel.parameters, *module], contents, strict=True):
            offset = padding + offsets[variable.name]
            self._constants[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
            self.symbols[variable.name] = self._constants.ctypes.data + offset
        return Extent(self._constants.ctypes.data + padding, (max(size, 1),), (1,))

    def draw_pace(self) -> float:
        return self.random.choice(_PACES)

    def sm_of(self, first: int) -> int:
        """Where a CTA runs that started on SM `first`. A preemption may have moved it since it last asked."""
        return self.random.randrange(self.sm_count) if self.preempt else first % self.sm_count

    def draw_turn(self) -> int:
        return 1 + int(self.random.random() * _LONGEST_TURN)

    def later(self, complete: Callable[[], None], issuer: Callable[[], str]) -> None:
        """Complete an operation at a random time, in no order with any other."""
        Queue(self).push(complete, issuer)

    def run(self, resident_clusters: int | None, preempt: bool = False) -> None:
        self.preempt = preempt
        for slot in range(resident_clusters or max(self.sm_count // math.prod(self.launch.cluster), 1)):
            self._start_cluster(slot)
        with np.errstate(all="ignore"):
            while self.warps or self.queues:
                self._round()

    def retire(self, warp: Warp) -> None:
        self.warps.remove(warp)
        self.idle_rounds = 0
        if not warp.cta.cluster.warps:
            self._start_cluster(warp.cta.cluster.slot)

    def cancel_cluster(self) -> tuple[int, ...] | None:
        """Take over a cluster that has not started: the first in the grid, which kernels rely on."""
        if not self.unstarted:
            return None
        origin = min(self.unstarted, key=lambda origin: origin[::-1])
        self.unstarted.remove(origin)
        return origin

    def _start_cluster(self, slot: int) -> None:
        if self.unstarted:
            self.warps += Cluster(self, self.unstarted.pop(), slot).warps

    def _round(self) -> None:
        ready: list[Warp | Queue] = [*filter(Warp.can_run, self.warps), *self.queues]
        if not ready or self.idle_rounds > _IDLE_ROUNDS:
            raise DeadlockError(self._describe_deadlock())
        scale = max(actor.pace for actor in ready) / _FASTEST_CHANCE
        chosen = [actor for actor in ready if self.random.random() * scale < actor.pace]
        self.random.shuffle(chosen)
        self.idle_rounds += 1
        for actor in chosen:
            actor.advance()

    def _describe_deadlock(self) -> str:
        waiting = collections.defaultdict(list)
        for warp in self.warps:
            waiting[warp.cta.index, warp.describe()].append(str(warp.index))
        lines = [
            f"  CTA {cta} warp {', '.join(warps)}: {what}" for (cta, what), warps in sorted(waiting.items())
        ]
        if self.unstarted:
            lines.append(f"  {len(self.unstarted)} more clusters cannot start until one of these exits")
        return "\n".join(["no warp can make progress:", *lines])


def _lay_out(variables: Sequence[Variable], start: int) -> tuple[dict[str, int], int]:
    """The offset of each variable, with those of unknown size last, and where they end."""
    offsets = {}
    for variable in sorted(variables, key=lambda variable: not variable.size):
        offsets[variable.name] = start = start + -start % variable.alignment
        start += variable.size
    return offsets, start
