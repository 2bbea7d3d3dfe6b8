"""A warp: its registers, and the paths that its lanes take through the program."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .errors import SimulationError, UnsupportedError
from .formats import LANE, Array, Value, spread

if TYPE_CHECKING:
    from .cluster import Cta

ALL_LANES = 0xFFFFFFFF
_NEVER = 1 << 60
_UNWRITTEN = 0xDEADBEEFDEADBEEF

Key = str | int  # The name of a register or symbol, or the bits of a literal.
Symbols = dict[str, Value | Callable[[], Value]]  # A function stands for a register that may change.
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Wait:
    """What an instruction returns to suspend the lanes that ran it."""

    ready: Callable[[], Any]
    reason: Callable[[], str]
    for_lanes: bool = False


Step = Callable[["Warp"], Wait | None]
YIELD = Wait(lambda: True, lambda: "its turn")


@dataclass(slots=True)
class _Path:
    pc: int
    lanes: int
    wait: Wait | None = None


@functools.lru_cache(maxsize=4096)
def lane_mask(lanes: int) -> Array:
    return (lanes >> LANE & 1).astype(bool)


def lane_bits(predicate: Value) -> int:
    """The lanes in which a predicate is true, as a bit mask."""
    if type(predicate) is int:
        return ALL_LANES if predicate else 0
    return int.from_bytes(np.packbits(predicate, bitorder="little").tobytes(), "little")


class Registers(dict[Key, Value]):
    """Everything that an operand can name. Literals and symbols are filled in on first use."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols

    def __missing__(self, key: Key) -> Value:
        if isinstance(key, int):
            value = key
        elif "#" in key:  # A declared register, named with its width.
            value = _UNWRITTEN % (1 << int(key.partition("#")[2]))
        elif key in self.symbols:
            if callable(symbol := self.symbols[key]):
                return symbol()
            value = symbol
        else:
            raise UnsupportedError(f"the special register or symbol {key} is not simulated")
        self[key] = value
        return value


class Warp:
    """Runs its lanes together while they agree, and the lowest address first when they do not."""

    def __init__(self, cta: "Cta", index: int, lanes: int, symbols: Symbols) -> None:
        self.cta, self.machine, self.index = cta, cta.machine, index
        self.registers = Registers(symbols)
        self.pace = self.machine.draw_pace()
        self.alive = self.lanes = lanes  # The lanes that have not exited, and those that run now.
        self.pc = self.executed = 0
        self._paths = [_Path(0, lanes)]
        self._meeting = _NEVER  # The lowest address at which other lanes stand ready.
        self._units: dict[Any, Any] = {}

    def __str__(self) -> str:
        return f"{self.cta} warp {self.index}"

    def unit(self, kind: Callable[["Warp"], T]) -> T:
        """This warp's instance of the state that a family of instructions keeps."""
        return self._units.get(kind) or self._units.setdefault(kind, kind(self))

    def here(self) -> Callable[[], str]:
        """A lazy description of the running instruction."""
        statement = self.machine.launch.kernel.statements[self.pc - 1]
        return lambda: f"{self}, {statement}"

    # Registers, as the running lanes see them.

    def set(self, key: Key, value: Value, bits: int) -> None:
        if self.lanes != self.alive:
            old = self.registers.get(key)
            if old is not None and not (type(old) is type(value) is int and old == value):
                value = np.where(lane_mask(self.lanes), spread(value, bits), spread(old, bits))
        self.registers[key] = value

    def scalar(self, key: Key) -> int:
        """A register in the first running lane."""
        value = self.registers[key]
        return value if type(value) is int else int(value[(self.lanes & -self.lanes).bit_length() - 1])

    def active(self, key: Key, bits: int) -> Array:
        """A register in each running lane."""
        values = spread(self.registers[key], bits)
        return values if self.lanes == ALL_LANES else values[lane_mask(self.lanes)]

    # Control flow.

    def keep(self, lanes: int, others_at: int) -> None:
        """Go on with `lanes` only, and leave the other running lanes to resume at `others_at`."""
        self._paths.append(_Path(others_at, self.lanes & ~lanes))
        self._meeting = min(self._meeting, others_at)
        self.lanes = lanes

    def each_lane(self, action: Callable[["Warp"], None]) -> None:
        """Run an action once for each running lane, as if that lane ran alone."""
        running = left = self.lanes
        while left:
            self.lanes = left & -left
            left ^= self.lanes
            action(self)
        self.lanes = running

    def retry(self, wait: Wait) -> Wait:
        """Run this instruction again once `wait` is over."""
        self.pc -= 1
        return wait

    def gather(self, members: int) -> Wait:
        """Wait at this instruction for the other live lanes of `members`."""
        pc = self.pc - 1

        def missing() -> int:
            here = (p.lanes for p in self._paths if p.pc == pc and (not p.wait or p.wait.for_lanes))
            return members & self.alive & ~sum(here)

        return self.retry(Wait(lambda: not missing(), lambda: f"lanes {missing():#010x}", for_lanes=True))

    def exit(self) -> Wait:
        self.alive &= ~self.lanes
        self.lanes = 0
        if not self.alive:
            self.cta.retire(self)
        return YIELD

    # Scheduling.

    def can_run(self) -> bool:
        for path in self._paths:
            if path.wait is None or path.wait.ready():
                return True
        return False

    def advance(self) -> None:
        """Run for a random number of instructions, or until an instruction gives up the turn."""
        steps, stop = self.machine.steps, self.executed + self.machine.draw_turn()
        wait, pc = None, 0
        try:
            while wait is not YIELD and self.executed < stop and self._resume():
                for self.executed in range(self.executed + 1, stop + 1):  # noqa: B020
                    pc = self.pc
                    self.pc = pc + 1
                    if (wait := steps[pc](self)) or self.pc >= self._meeting:
                        break
                if self.lanes:
                    self._paths.append(_Path(self.pc, self.lanes, None if wait is YIELD else wait))
        except SimulationError as error:
            error.locate(f"{self}, {self.machine.launch.kernel.statements[pc]}")
            raise

    def _resume(self) -> bool:
        """Pick up the ready lanes with the lowest address, if there are any."""
        for path in self._paths:
            if path.wait and path.wait.ready():
                path.wait = None
        ready = sorted({path.pc for path in self._paths if not path.wait})
        if not ready:
            return False
        self.pc, self._meeting = ready[0], ready[1] if len(ready) > 1 else _NEVER
        self.lanes = sum(path.lanes for path in self._paths if path.pc == self.pc and not path.wait)
        self._paths = [path for path in self._paths if not path.lanes & self.lanes]
        return True

    def describe(self) -> str:
        """What the warp is waiting for, and where."""
        path = min(self._paths, key=lambda path: bool(path.wait and path.wait.for_lanes))
        statements = self.machine.launch.kernel.statements
        if path.wait:
            return f"waits for {path.wait.reason()}, near PTX line {statements[path.pc].line}"
        return f"spins near {statements[path.pc]}"
