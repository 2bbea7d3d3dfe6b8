"""The sm_100a and sm_103a kernel."""

from .kernel import Blackwell

__all__ = ["Blackwell"]
