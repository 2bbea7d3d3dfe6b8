"""Compiles, caches and launches kernels, and owns their workspace.

This file imports nothing, so that `library_source` can be imported before any kernel's code.
"""
