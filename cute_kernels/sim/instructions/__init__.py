"""The instruction set, one module for each unit. Importing a module adds its rows to the table."""

from . import (
    access,
    barriers,
    collective,
    control,
    copies,
    floating,
    integer,
    tcgen05,
    tma,
    wgmma,
)
from .table import program

__all__ = [
    "access",
    "barriers",
    "collective",
    "control",
    "copies",
    "floating",
    "integer",
    "program",
    "tcgen05",
    "tma",
    "wgmma",
]
