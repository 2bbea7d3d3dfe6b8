"""What the tests share: a chip that makes guarded tensors, and an fp64 reference to hold results against."""

from .chip import LAYOUTS, Chip
from .reference import assert_exact, check, multiply, reference, spans

__all__ = ["LAYOUTS", "Chip", "assert_exact", "check", "multiply", "reference", "spans"]
