"""Prints why a GPU's kernel failed an assert. CUDA itself says only that the launch failed."""

import atexit
import ctypes
import mmap
import os
import sys
import threading
import time

from cuda.bindings import driver

from ..device.assertions import REPORT_WORDS, read_report
from .contexts import call, outside_captures, primary_context

_INTERVAL_S = 0.05


class Report:
    """Host memory that a device's kernels can write, and a thread that looks at it now and then.

    The memory is ours and not the driver's, so that it can still be read once the context has died.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._process = os.getpid()
        self._printing = threading.Lock()
        self._words = (ctypes.c_int64 * REPORT_WORDS).from_buffer(
            mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        )
        page, flags = ctypes.addressof(self._words), driver.CU_MEMHOSTREGISTER_PORTABLE
        with outside_captures(), primary_context(index):
            call(driver.cuMemHostRegister, page, mmap.PAGESIZE, flags | driver.CU_MEMHOSTREGISTER_DEVICEMAP)
            self.address = int(call(driver.cuMemHostGetDevicePointer, page, 0)[0])
        threading.Thread(target=self._watch, name="cute_kernels asserts", daemon=True).start()
        atexit.register(self._print)  # the error may end the program before the thread has woken

    def _watch(self) -> None:
        while not self._words[0]:
            time.sleep(_INTERVAL_S)
        self._print()

    def _print(self) -> None:
        if os.getpid() == self._process and (message := read_report(*self._words)):
            with self._printing:
                if self._words[0]:
                    text = f"cute_kernels: device-side assert on cuda:{self._index}: {message}"
                    print(text, file=sys.stderr, flush=True)
                    self._words[0] = 0
