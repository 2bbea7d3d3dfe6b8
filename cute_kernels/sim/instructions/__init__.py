"""The instruction set, one module for each unit. Importing a module adds its rows to the table."""

from . import access, barriers, collective, control, copies, floating, integer, tcgen05, tma, wgmma  # noqa: F401
from .table import program

__all__ = ["program"]
