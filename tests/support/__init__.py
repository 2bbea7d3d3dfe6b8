"""What the tests share: a chip that makes guarded tensors, and an fp64 reference to hold results against."""

from .cases import DEEP, DTYPES, EPILOGUES, FORMS, GEOMETRIES, SCHEDULERS, WIDE, Case, Size, pairwise
from .chip import ARCHES, LAYOUTS, Chip
from .reference import assert_exact, check, multiply, reference, spans

__all__ = [
    "ARCHES",
    "DEEP",
    "DTYPES",
    "EPILOGUES",
    "FORMS",
    "GEOMETRIES",
    "LAYOUTS",
    "SCHEDULERS",
    "WIDE",
    "Case",
    "Chip",
    "Size",
    "assert_exact",
    "check",
    "multiply",
    "pairwise",
    "reference",
    "spans",
]
