"""Calls of the CUDA driver, and the contexts to make them in."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver

# Up to this one, a handle means a stream of the current context.
_LAST_SPECIAL_STREAM = driver.CU_STREAM_PER_THREAD


@functools.cache
def context_check() -> Callable[[], int]:
    """A function that gives zero if the calling thread has a context. It is quicker than the bindings."""
    return functools.partial(ctypes.PyDLL("libcuda.so.1").cuCtxGetDevice, ctypes.byref(ctypes.c_int()))


def call(function: Any, *arguments: Any) -> Any:
    """A driver function's results. It raises if the function fails."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results


@contextlib.contextmanager
def primary_context(index: int) -> Iterator[None]:
    """Make the context that torch uses for a device current in this thread."""
    (context,) = call(driver.cuDevicePrimaryCtxRetain, index)
    try:
        with _current(context):
            yield
    finally:
        call(driver.cuDevicePrimaryCtxRelease, index)


def launch_context(index: int, stream: int) -> contextlib.AbstractContextManager[None]:
    """The context in which a launch on a device's stream runs. It may be a green context."""
    if stream > _LAST_SPECIAL_STREAM:
        return _current(call(driver.cuStreamGetCtx, stream)[0])
    status, device = driver.cuCtxGetDevice()
    on_device = status == driver.CUresult.CUDA_SUCCESS and int(device) == index
    return contextlib.nullcontext() if on_device else primary_context(index)


@contextlib.contextmanager
def outside_captures() -> Iterator[None]:
    """For calls that are no part of a graph, and must not end a capture that any thread has under way."""
    exchange = driver.cuThreadExchangeStreamCaptureMode
    (mode,) = call(exchange, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call(exchange, mode)


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    call(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        call(driver.cuCtxPopCurrent)
