"""Adapters for other libraries, none of which is imported before its adapter is used."""

from . import transformers

__all__ = ["transformers"]
