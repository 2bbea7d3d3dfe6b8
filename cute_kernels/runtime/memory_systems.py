"""A GPU's memory bandwidth and L2, in which cards of one architecture differ."""

from typing import Any, NamedTuple

import torch


class MemorySystem(NamedTuple):
    bandwidth: float  # bytes a second, at the pins
    l2_bytes: int

    @property
    def fetches_wide(self) -> bool:
        """Whether L2 should fetch 256 bytes for each 128. That costs an H200 up to 5%."""
        return self.bandwidth < 3.5e12


def _of(megahertz: float, bus_bits: int, l2_mib: float) -> MemorySystem:
    return MemorySystem(2e6 * megahertz * bus_bits / 8, int(l2_mib * 2**20))


# For a GPU that is named and not present.
BY_NAME = {
    "NVIDIA H100 80GB HBM3": _of(2619, 5120, 50),
    "NVIDIA H100 NVL": _of(2619, 6016, 60),
    "NVIDIA H100 PCIe": _of(1593, 5120, 50),
    "NVIDIA H200": _of(3201, 6016, 60),
    "NVIDIA H200 NVL": _of(3201, 6016, 60),
    "NVIDIA B200": _of(3996, 7680, 126.5),
}


def reported(card: Any) -> MemorySystem | None:
    """From torch's properties of a device. None if the driver leaves a figure out."""
    found = _of(card.memory_clock_rate / 1e3, card.memory_bus_width, card.L2_cache_size / 2**20)
    return found if min(found) > 0 else None


def named(name: str) -> MemorySystem | None:
    """That of a present GPU with this name, or else of a known one. It never initialises CUDA."""
    present = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    for card in map(torch.cuda.get_device_properties, present):
        if card.name == name:
            return reported(card)
    return BY_NAME.get(name)
