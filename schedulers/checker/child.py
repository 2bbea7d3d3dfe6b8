"""Runs compiled code in a forked process, where a crash or an endless loop harms nobody."""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Generator, Iterable
from typing import BinaryIO, NoReturn, TypeVar

T = TypeVar("T")


class ChildEndedError(Exception):
    def __init__(self, status: int) -> None:
        self.status = status  # its exit status, or minus the signal that ended it


def in_child(results: Iterable[T]) -> Generator[T, None, None]:
    """Iterate over lazy `results` in a child, and yield them here."""
    for stream in filter(None, (sys.stdout, sys.stderr)):  # or both processes would write what they hold
        stream.flush()
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about other threads, whose locks it never takes
        pid = os.fork()
    if pid == 0:
        os.close(reader)
        _serve(results, os.fdopen(writer, "wb"))
    os.close(writer)
    try:
        with os.fdopen(reader, "rb") as pipe:
            while pipe.peek(1):
                result = pickle.load(pipe)
                if isinstance(result, Exception):
                    raise result
                yield result
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise
    finally:
        status = 0
        with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored, the status is lost
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status:
        raise ChildEndedError(status)


def allow(seconds: float) -> None:
    """In a child: end it with SIGPROF once it has computed for this much longer. Zero lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _serve(results: Iterable[object], pipe: BinaryIO) -> NoReturn:
    try:
        faulthandler.disable()
        gc.freeze()  # collecting the parent's objects can take a second, which would count as the code's
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for result in results:
            pickle.dump(result, pipe)
            pipe.flush()
    except Exception as error:
        pickle.dump(error, pipe)
        pipe.flush()
    finally:
        os._exit(0)
