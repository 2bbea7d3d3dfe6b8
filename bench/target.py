"""The GPU that kernels are compiled for."""

from dataclasses import dataclass

import torch

# The SM counts of an H100 SXM, a B200 and a B300, for a target that is named and not present.
TYPICAL_SM_COUNTS = {"sm_90a": 132, "sm_100a": 148, "sm_103a": 148}


def has_gpu() -> bool:
    return torch.cuda.is_available()


@dataclass(frozen=True)
class Target:
    arch: str
    sm_count: int
    name: str = ""  # its section of the tuning file

    @classmethod
    def present(cls) -> "Target":
        """The current GPU, or a ValueError if there is none that we have kernels for."""
        if not has_gpu():
            raise ValueError("this command needs a GPU, and torch finds none")
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        arch = f"sm_{gpu.major}{gpu.minor}a"
        if arch not in TYPICAL_SM_COUNTS:
            raise ValueError(f"{gpu.name} is {arch[:-1]}; the kernels need {', '.join(TYPICAL_SM_COUNTS)}")
        return cls(arch, gpu.multi_processor_count, gpu.name)
