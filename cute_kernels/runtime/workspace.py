"""GPU memory that is zero before a launch and that the launch leaves zero: counters, and atomic partial sums.

Launches that may overlap must not share it, so each stream has its own, and so has each stream of each
graph capture. It comes from the driver, not from torch: a graph's private pool would move or reuse it.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver

from .contexts import call, launch_context, outside_captures, primary_context

_SMALLEST = 16 * 1024
_MOST_STREAMS = 256  # that keep a block. Nothing tells of a stream's end, so any further ones borrow
_MOST_CAPTURES = 64  # remembered at once; one that is forgotten while under way just takes another block
_DEFAULT_STREAM = driver.CUstream(0)  # which the bindings take faster than an int
_libc = ctypes.CDLL(None)


def _is_capturing(stream: int) -> bool:
    return bool(int(driver.cuStreamIsCapturing(stream)[1] or 0))


def _at_once(function: Any, *arguments: Any) -> None:
    """Run an asynchronous operation to its end, apart from every other stream and any capture."""
    (stream,) = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    call(function, *arguments, stream)
    call(driver.cuStreamSynchronize, stream)
    call(driver.cuStreamDestroy, stream)


class _Block:
    """Zeroed device memory. A semaphore says when a graph that held it is gone."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(call(driver.cuMemAlloc, size)[0])
        _at_once(driver.cuMemsetD8Async, self.address, 0, size)
        # A sem_t, which the driver's threads can post without the GIL.
        self._released = (ctypes.c_uint64 * 8)()
        _libc.sem_init(self._released, 0, 0)

    def release_with(self, graph: Any) -> None:
        """Release it when a graph, and every executable made from it, is gone."""
        post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
        no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        (holder,) = call(driver.cuUserObjectCreate, ctypes.addressof(self._released), post, 1, no_sync)
        move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        call(driver.cuGraphRetainUserObject, graph, holder, 1, move)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._released))  # a graph may outlive the interpreter

    def claim(self) -> bool:
        return _libc.sem_trywait(self._released) == 0


class _Loan:
    """A block that another stream may take over, once the launches that used it have ended."""

    def __init__(self, block: _Block) -> None:
        self.block = block
        self.owner = -1  # the stream's id
        self.launching = 0  # threads that have its address, and have not recorded `ended` yet
        self.ended: Any = None

    @property
    def idle(self) -> bool:
        return not self.launching and driver.cuEventQuery(self.ended)[0] == driver.CUresult.CUDA_SUCCESS

    def hand_to(self, owner: int) -> None:
        """An event records only streams of the context that it was made in, which must be current."""
        if self.ended is not None:
            driver.cuEventDestroy(self.ended)
        (self.ended,) = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.owner = owner


class Zeros:
    """One device's blocks. Those of dead graphs, and lent ones of idle streams, are used again.

    Streams are known by their ids. A handle would not do: each context's default stream has the same, as
    has each thread's, and a destroyed stream's is given out again while its launches still run.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._blocks: list[_Block] = []
        self._streams: dict[int, _Block] = {}
        self._loans: dict[int, _Loan] = {}  # by address
        self._captures: dict[tuple[int, int, int], _Block] = {}
        self._lock = threading.RLock()  # a garbage collection may give a loan back at any time

    def address(self, size: int) -> int:
        """At least `size` bytes for a launch on the current stream."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if stream and _is_capturing(stream):
            return self._for_capture(stream, size)
        failed, owner = driver.cuStreamGetId(stream or _DEFAULT_STREAM)  # as `_id_of` would, a call sooner
        if failed:
            owner = self._id_of(stream)
        held = self._streams.get(owner)
        if size > _SMALLEST or (held is None and len(self._streams) >= _MOST_STREAMS):
            return self._lend(stream, owner, size)
        if held is None:
            with self._lock, self._allocating():
                held = self._streams[owner] = self._take(size)
        return held.address

    def launched(self, address: int) -> None:
        """Hear that the launch which asked for an address has been made, or has failed."""
        if loan := self._loans.get(address):
            stream = torch._C._cuda_getCurrentRawStream(self._index)
            with self._lock, launch_context(self._index, stream):
                call(driver.cuEventRecord, loan.ended, stream)
                loan.launching -= 1

    def _id_of(self, stream: int) -> int:
        failed, owner = driver.cuStreamGetId(stream or _DEFAULT_STREAM)
        if failed:  # this thread has not used CUDA yet
            with launch_context(self._index, stream):
                (owner,) = call(driver.cuStreamGetId, stream)
        return owner

    def _lend(self, stream: int, owner: int, size: int) -> int:
        with self._lock:
            fitting = [loan for loan in self._loans.values() if loan.block.size >= size]
            loan = next((loan for loan in fitting if loan.owner == owner and not loan.launching), None)
            if loan is None:
                with self._allocating():
                    loan = next((loan for loan in fitting if loan.idle), None) or _Loan(self._take(size))
                with outside_captures(), launch_context(self._index, stream):
                    loan.hand_to(owner)
                self._loans[loan.block.address] = loan
            loan.launching += 1
            return loan.block.address

    def _for_capture(self, stream: int, size: int) -> int:
        """A stream that is being captured does not tell its id."""
        _, capture, graph, *_ = call(driver.cuStreamGetCaptureInfo, stream)
        key = int(capture), stream, threading.get_ident() * (stream == driver.CU_STREAM_PER_THREAD)
        with self._lock:
            if key not in self._captures or self._captures[key].size < size:
                with self._allocating():
                    block = self._captures[key] = self._take(size)
                    block.release_with(graph)
                while len(self._captures) > _MOST_CAPTURES:
                    del self._captures[next(iter(self._captures))]
            return self._captures[key].address

    def _take(self, size: int) -> _Block:
        size = max(_SMALLEST, 1 << (size - 1).bit_length())
        block = next((block for block in self._blocks if block.size == size and block.claim()), None)
        if block is None:
            block = _Block(size)
            self._blocks.append(block)
        return block

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        with outside_captures(), primary_context(self._index):
            yield


class Scratch(Zeros):
    """Memory for one launch, on the streams that torch's allocator would take for one another.

    It tells streams apart by their handles, and would give one's scratch to another while it is still in use.
    """

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._usual: int | None = None  # the id of the primary context's default stream

    def is_needed(self) -> bool:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if stream >= driver.CU_STREAM_PER_THREAD:
            return stream == driver.CU_STREAM_PER_THREAD and not _is_capturing(stream)
        if self._usual is None:
            with primary_context(self._index):
                self._usual = self._id_of(stream)
        return self._id_of(stream) != self._usual

    def tensor(self, size: int) -> torch.Tensor:
        """Bytes for launches on the current stream, until the tensor is dropped."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        address = self._lend(stream, self._id_of(stream), size)
        holder = _Lent(address, size)
        weakref.finalize(holder, self.launched, address).atexit = False
        return torch.as_tensor(holder)


class _Lent:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = dict(version=2, data=(address, False), shape=(size,), typestr="|u1")


class Constants(Zeros):
    """Blocks that hold values from the host for as long as a graph lives, so its replays copy nothing."""

    def capture(self, values: torch.Tensor) -> int | None:
        """The address of a contiguous CPU tensor's values, if the current stream is being captured."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if not (stream and _is_capturing(stream)):
            return None
        _, _, graph, *_ = call(driver.cuStreamGetCaptureInfo, stream)
        with self._lock, self._allocating():
            block = self._take(values.nbytes)
            _at_once(driver.cuMemcpyHtoDAsync, block.address, values.data_ptr(), values.nbytes)
            block.release_with(graph)
        return block.address
