"""A mixture-of-experts layer on the grouped products."""

from .layer import experts

__all__ = ["experts"]
