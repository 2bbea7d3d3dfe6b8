"""The target that sends calls to a simulator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..device.assertions import REPORT_WORDS, read_report
from ..runtime import jit
from ..runtime.cache import Binary
from ..runtime.targets import Target
from .errors import DeviceAssertError, IllegalInstructionError


class Simulated(Target):
    def __init__(self, simulator: Any) -> None:
        name = f"simulated {simulator.arch}"
        super().__init__(name, simulator.arch, simulator.sm_count, torch.device("cpu"))
        self._simulator = simulator
        self._zeros = torch.zeros(0, dtype=torch.uint8)
        self._report = np.zeros(REPORT_WORDS, np.int64)

    def _load(self, build: Callable[[], Binary]) -> Callable[..., None]:
        binary = build()
        ptx = binary.ptx.decode().rstrip("\0")
        launch = jit.link(binary, lambda path: self._simulator.load(path, jit.SYMBOL, ptx))
        return functools.partial(self._run, launch)

    def _run(self, launch: Callable[..., None], *arguments: Any) -> None:
        self._simulator.expose(torch.from_numpy(self._report))
        try:
            launch(*arguments)
        except BaseException as error:
            self._zeros = self._zeros[:0]  # the launch was cut short, and has left counts behind
            message = read_report(*self._report.tolist())
            self._report.fill(0)
            if message and isinstance(error, IllegalInstructionError):
                raise DeviceAssertError(message) from None
            raise

    def report(self) -> int:
        return self._report.ctypes.data

    def zeros(self, size: int) -> int:
        if len(self._zeros) < size:  # kept between launches, so that one which leaves it dirty shows
            self._zeros = torch.zeros(size, dtype=torch.uint8)
        return self.address(self._zeros[:size])

    def address(self, tensor: torch.Tensor) -> int:
        self._simulator.expose(tensor)
        return tensor.data_ptr()

    def scratch(self, size: int) -> torch.Tensor:
        return super().scratch(size).fill_(0xFF)  # NaN
