"""The faults that a simulated launch can end in."""


class SimulationError(RuntimeError):
    """A simulated launch went wrong, or could not be simulated."""

    where: str | None = None

    def locate(self, where: str) -> None:
        """Name the warp and instruction at fault, unless the error already does."""
        self.where = self.where or where

    def __str__(self) -> str:
        return super().__str__() + (f"\n  in {self.where}" if self.where else "")


class UnsupportedError(SimulationError):
    """The kernel uses an instruction, qualifier or descriptor mode that is not modelled."""


class LaunchError(SimulationError):
    """The driver would refuse this launch or tensor map."""


class IllegalInstructionError(SimulationError):
    """An instruction's operands break a rule of the hardware."""


class DeviceAssertError(SimulationError):
    """One of the library's kernels found a value that is not valid, such as an offset past its axis."""


class MemoryAccessError(SimulationError):
    """An access is out of bounds or misaligned, or reaches a CTA that has exited."""


class RaceError(SimulationError):
    """Memory was touched while an asynchronous operation was still using it."""


class ProxyFenceError(RaceError):
    """An asynchronous unit read ordinary stores with no proxy fence between the two."""


class DeadlockError(SimulationError):
    """No warp can make progress."""
