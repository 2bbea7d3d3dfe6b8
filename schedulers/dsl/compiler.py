"""Guards the DSL's compiler, which one thread may use at a time, and which nothing may cut short."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from cutlass.cutlass_dsl import CuTeDSL

from . import sources

_PATIENCE_S = 10  # after which a second Ctrl-C is let through, as an author's code may never end
_OF_THE_MACHINE = ("_arch", "shared_libs")  # the arch is always named, and the libraries are only paths

_lock = threading.RLock()
_forked_while_held = False


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Keep other threads out of the DSL, which aborts the process if two compile at once."""
    if _forked_while_held:
        raise RuntimeError(
            "this process was forked while another thread was compiling or loading a kernel, which leaves"
            " the compiler unusable: fork at another time, or start processes with 'spawn' or 'forkserver'"
        )
    with _lock:
        yield


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """For a compile or a load. Ctrl-C takes effect at its end, since the DSL does not survive one inside."""
    with exclusive(), _deferring_interrupts(), sources.remembered():
        yield


def read_now(function: Any) -> None:
    """Have the DSL read a `@cute.jit` function's file, which may have been edited by its first trace."""
    if hasattr(function, "_dsl_cls") and not hasattr(function, "__wrapped__"):  # wrappers copy attributes
        with compiling(), contextlib.suppress(Exception):  # a trace, if there ever is one, will report it
            CuTeDSL._preprocess_and_replace_code(function)


def switches() -> dict[str, Any]:
    """The DSL's settings that change what it compiles, as it read them from the environment."""
    with exclusive():
        settings = CuTeDSL._get_dsl().envar
    names = (entry.attribute for entry in settings._ENV_VAR_SPEC if entry.affects_compile)
    return {name: getattr(settings, name) for name in names if name not in _OF_THE_MACHINE}


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # no Python handler can run in this thread
        return
    times: list[float] = []

    def defer(number: int, frame: FrameType | None) -> None:
        times.append(time.monotonic())
        if times[-1] - times[0] > _PATIENCE_S:
            times.clear()
            handler(number, frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if times:
            handler(signal.SIGINT, None)


def _after_fork() -> None:
    """Only the thread that forked lives on, so a lock that another held would never be released."""
    global _forked_while_held
    if _lock.acquire(blocking=False):
        _lock.release()
    else:
        _forked_while_held = True


os.register_at_fork(after_in_child=_after_fork)
