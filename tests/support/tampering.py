"""Kernels with an edit in their PTX."""

import re

import pytest

from cute_kernels.sim.target import Simulated


class Tampered(Simulated):
    """A simulated chip that runs its kernels with one pattern of their PTX replaced."""

    def __init__(self, simulator, pattern, replacement):
        super().__init__(simulator)
        self._edit = pattern, replacement

    def _load(self, build):
        binary = build()
        ptx, count = re.subn(*self._edit, binary.ptx.decode())
        if not count:
            pytest.fail(f"the kernel has no {self._edit[0]}")
        return super()._load(lambda: binary._replace(ptx=ptx.encode()))
