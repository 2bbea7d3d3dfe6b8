"""Epilogues that anyone can write: a function of one element, with the tensors that it reads and writes."""

from ..device.epilogue.activations import gelu, relu, sigmoid, silu
from .declaration import BoundEpilogue, DeclaredEpilogue, epilogue
from .fields import Index, Read, Reduce, Write
from .library import GatedUnit, add_residual, amax, clamped_swiglu, geglu, swiglu

__all__ = [
    "BoundEpilogue",
    "DeclaredEpilogue",
    "GatedUnit",
    "Index",
    "Read",
    "Reduce",
    "Write",
    "add_residual",
    "amax",
    "clamped_swiglu",
    "epilogue",
    "geglu",
    "gelu",
    "relu",
    "sigmoid",
    "silu",
    "swiglu",
]
