"""A small model of a kernel's time, from wave fill, traffic and fixup. It rates many kernels at once.

Arrays have a row for each kernel, and a column for each kind of group. Times are in microseconds.
"""

from .kernels import Kernels
from .rates import H100, Rates
from .sharing import gpc_quota, resident
from .total import Estimate, estimate

__all__ = ["H100", "Estimate", "Kernels", "Rates", "estimate", "gpc_quota", "resident"]
