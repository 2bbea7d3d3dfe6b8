"""A small model of a kernel's time, from wave fill, traffic and fixup. Times are in microseconds.

It rates many kernels at many values of M at once.
"""

from .groups import Groups, groups_of
from .kernels import Kernels
from .rates import H100, Rates
from .sharing import gpc_quota, resident
from .total import Estimate, estimate

__all__ = ["H100", "Estimate", "Groups", "Kernels", "Rates", "estimate", "gpc_quota", "groups_of", "resident"]
