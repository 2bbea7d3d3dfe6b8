"""The sm_90a kernel."""

from .kernel import Hopper

__all__ = ["Hopper"]
