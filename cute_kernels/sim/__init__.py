"""Run compiled kernels on a CPU: the real launcher against a mock driver, then the real PTX."""

from .driver import Launch
from .errors import (
    DeadlockError,
    DeviceAssertError,
    IllegalInstructionError,
    LaunchError,
    MemoryAccessError,
    ProxyFenceError,
    RaceError,
    SimulationError,
    UnsupportedError,
)
from .simulator import Simulator, simulate

__all__ = [
    "DeadlockError",
    "DeviceAssertError",
    "IllegalInstructionError",
    "Launch",
    "LaunchError",
    "MemoryAccessError",
    "ProxyFenceError",
    "RaceError",
    "SimulationError",
    "Simulator",
    "UnsupportedError",
    "simulate",
]
