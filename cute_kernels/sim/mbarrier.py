"""The state of one mbarrier."""

from dataclasses import dataclass

from .errors import IllegalInstructionError


@dataclass
class MBarrier:
    """A phase ends when all its arrivals have come and all its expected bytes have landed."""

    name: str
    count: int
    pending: int
    bytes_due: int = 0
    phase: int = 0

    def update(self, arrivals: int = 0, bytes_due: int = 0) -> None:
        self.pending -= arrivals
        self.bytes_due += bytes_due
        if self.pending < 0:
            raise IllegalInstructionError(f"too many arrivals on {self}")
        if abs(self.bytes_due) >= 1 << 20:
            raise IllegalInstructionError(f"the byte count overflows on {self}")
        if self.pending == 0 and self.bytes_due == 0:
            self.phase, self.pending = self.phase + 1, self.count

    def __str__(self) -> str:
        return (
            f"{self.name} (in phase {self.phase}, with {self.pending} of {self.count} arrivals "
            f"and {self.bytes_due} bytes to come)"
        )
