"""The host's side of `grouped_gemm`, whose groups are members with shapes and addresses of their own."""

from .api import grouped_gemm
from .tensor import GroupedTensor

__all__ = ["GroupedTensor", "grouped_gemm"]
