"""Dense and grouped GEMM for Hopper and Blackwell, with tile schedulers written apart from the kernel."""

from . import schedulers, sim
from .api import gemm, grouped_mm
from .config import Config
from .launching import launch
from .runtime import dry_run

__all__ = ["Config", "dry_run", "gemm", "grouped_mm", "launch", "schedulers", "sim"]
