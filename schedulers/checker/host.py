"""A worker, a queue and a space for the CPU, compiled with a scheduler into one host function."""

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass._mlir import ir

from ..dsl import compiler
from ..dsl.watch import Watch
from ..protocol import Block, Group, Scheduler, Space, Span, Tile, Traced, Work, require_work
from ..spaces.dense import block_of
from ..spaces.grouped import Grouped
from ..spaces.sizes import Counts, Offsets, Sizes, Unrelated
from ..spaces.tiling import Tiling
from .product import Geometry

RECORD_WORDS = 16
MEASURE, LIST = -1, -2  # in place of a worker's index: only size the space, or push each of its tiles

_TABLE_ENTRIES = 128


class Word(enum.IntEnum):
    """The Int32 array through which Python and the compiled function talk."""

    M, N, K, GROUPS, WORKER, WORKERS, ROOM, DEALT = range(8)  # read by the function
    TILES, COST, PUSHED, DRAWN, DRAWS, SETTLED, ASKED, LIMIT = range(8, 16)  # written by it


class Stop(enum.IntEnum):
    """Why the function ended its process, as the exit status. The DSL has no other way out of a loop."""

    TILE, FIND, GROUP, PUSHES, TICKETS = range(64, 69)


@dataclass(frozen=True)
class Program(Traced):
    """All that is compiled in."""

    scheduler: Scheduler
    tiling: Tiling
    geometry: Geometry


class _Compiled:
    """A program's host function, made again whenever a value that its authors' code reads has changed."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._watch: Watch | None = None

    def function(self) -> Callable[[int, int, int, int], None]:
        if self._watch is None or self._watch.changed():
            with compiler.compiling():
                options = "--gpu-arch sm_90a"
                self._function = cute.compile(_run, self._program, *[Int64(0)] * 4, options=options).to(None)
                self._watch = Watch(self._program.scheduler, self._program.geometry)
        return self._function


_compiled = functools.lru_cache(maxsize=256)(_Compiled)


def compiled(program: Program) -> Callable[[int, int, int, int], None]:
    """A function of four addresses: the words, the int64 sizes, one worker's tickets, and its records."""
    return _compiled(program).function()


def work_of(words: list[int]) -> Work:
    """The record that `_Queue.push` flattened."""
    block = Block(*(Span(*words[i : i + 2]) for i in (2, 4, 6)))
    return Work(Tile(words[0], words[1], block, words[8], words[9]), *words[10:])


class _Words(Traced):
    def __init__(self, address: Int64) -> None:
        self._array = array(Int32, address, len(Word))

    def get(self, word: Word) -> Int32:
        return self._array[int(word)]

    def put(self, word: Word, value: Int32) -> None:
        self._array[int(word)] = Int32(value)

    @cute.jit
    def require(self, value: Int32, limit: Int32, stop: Stop) -> None:
        if (value < 0) | (value >= limit):
            self.put(Word.ASKED, value)
            self.put(Word.LIMIT, limit)
            cute.ffi(name="_exit", params_types=[Int32])(Int32(int(stop)))


class _Worker(Traced):
    """One lane. It replays the tickets dealt to it so far, then draws the launch's last one until it ends."""

    lanes = 1

    def __init__(self, words: _Words, tickets: Int64) -> None:
        self.index = words.get(Word.WORKER)
        self.count = words.get(Word.WORKERS)
        self.lane = Int32(0)
        self._words = words
        self._tickets = array(Int32, tickets, words.get(Word.DEALT))

    @cute.jit
    def ticket(self, draws: Int32) -> Int32:
        words = self._words
        drawn, number = words.get(Word.DRAWN), Int32(draws - 1)
        words.require(drawn, Int32(draws), Stop.TICKETS)
        if drawn < words.get(Word.DEALT):
            number = self._tickets[drawn]
        elif drawn == words.get(Word.DEALT):
            words.put(Word.SETTLED, words.get(Word.PUSHED))  # later records depend on a ticket not yet dealt
        words.put(Word.DRAWN, drawn + 1)
        words.put(Word.DRAWS, draws)
        return number

    def scan(self, value: Int32, op: Literal["sum", "max"]) -> tuple[Int32, Int32]:
        return Int32(0), value

    def sync(self) -> None:
        pass


class _Queue(Traced):
    def __init__(self, words: _Words, records: Int64) -> None:
        self._words = words
        self._records = array(Int32, records, words.get(Word.ROOM) * RECORD_WORDS)

    def push(self, work: Work) -> None:
        require_work(work)
        pushed = self._words.get(Word.PUSHED)
        self._words.require(pushed, self._words.get(Word.ROOM), Stop.PUSHES)
        for offset, value in enumerate(_flattened(work)):
            self._records[pushed * RECORD_WORDS + offset] = Int32(value)
        self._words.put(Word.PUSHED, pushed + 1)


class _Guarded(Space):
    """A space that stops the run at a lookup out of range."""

    def __init__(self, space: Space, words: _Words) -> None:
        self._space = space
        self._words = words

    def __getattr__(self, name: str) -> Any:
        return getattr(self._space, name)

    def tile(self, index: Int32) -> Tile:
        self._words.require(Int32(index), self.tiles, Stop.TILE)
        return self._space.tile(index)

    def find(self, cost: Int32) -> Int32:
        self._words.require(Int32(cost), self.cost, Stop.FIND)
        return self._space.find(cost)

    def group(self, index: Int32) -> Group:
        self._words.require(Int32(index), self.groups, Stop.GROUP)
        return self._space.group(index)


@cute.jit
def _run(
    program: cutlass.Constexpr[Program], address: Int64, sizes: Int64, tickets: Int64, records: Int64
) -> None:
    words = _Words(address)
    worker, queue = _Worker(words, tickets), _Queue(words, records)
    space = _space(program, words, sizes, worker)
    words.put(Word.TILES, space.tiles)
    words.put(Word.COST, space.cost)
    if worker.index >= 0:
        program.scheduler.run(_Guarded(space, words), worker, queue)
    elif worker.index == LIST:
        for index in cutlass.range(space.tiles, unroll=1):
            queue.push(Work.whole(space.tile(index)))
    _refuse_gpu_code()


def _refuse_gpu_code() -> None:
    """In the function that has just been traced. Compiling any for the host would abort the process."""

    def visit(operation: Any) -> Any:
        if operation.name.startswith(("nvvm.", "gpu.", "cute_nvgpu.", "llvm.inline_asm")):
            found.append(operation.name)
        return ir.WalkResult.ADVANCE

    found: list[str] = []
    ir.InsertionPoint.current.block.owner.operation.walk(visit)
    if found:
        raise ValueError(
            f"the scheduler or its space uses {found[0]}, which only a GPU has: reach the hardware through"
            " `worker` alone, such as worker.index for the block's index"
        )


def _space(program: Program, words: _Words, address: Int64, worker: _Worker) -> Space:
    whole, groups = block_of(*map(words.get, (Word.M, Word.N, Word.K))), words.get(Word.GROUPS)
    if not isinstance(program.geometry, str):
        return program.geometry(program.tiling, whole, groups)
    sizes: Sizes
    if program.geometry == "shapes":
        extents = array(Int64, address, 3 * groups)  # each group's m, n and k in turn
        sizes = Unrelated(groups, lambda group: block_of(*(extents[3 * group + axis] for axis in range(3))))
    elif program.geometry == "counts":
        sizes = Counts(array(Int64, address, groups), whole)
    else:
        sizes = Offsets(array(Int64, address, groups), program.geometry, whole)
    return Grouped(program.tiling, sizes, cute.make_rmem_tensor((3, _TABLE_ENTRIES), Int32), worker)


def array(dtype: type[cutlass.Numeric], address: Int64, length: Int32 | int) -> cute.Tensor:
    start = cute.make_ptr(dtype, address, cutlass.AddressSpace.generic)
    return cute.make_tensor(start, cute.make_layout(length))


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for field in value:
            yield from _flattened(field)
    else:
        yield value
