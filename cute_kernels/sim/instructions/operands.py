"""Matrices in shared memory, as the descriptors of `wgmma` and `tcgen05.mma` lay them out."""

import functools
from dataclasses import dataclass

import numpy as np

from ..errors import UnsupportedError
from ..formats import UNSIGNED, Array, Format
from ..memory import CHUNK, SharedMemory, swizzle

K_BYTES = 32  # The depth of every dense MMA instruction.


@dataclass(frozen=True)
class Layout:
    """The fields of a descriptor, in bytes. A span of one chunk means no swizzle."""

    start: int
    leading: int
    stride: int
    span: int
    atom: int

    @staticmethod
    def from_descriptor(descriptor: int, span: int, atom: int = CHUNK) -> "Layout":
        if descriptor >> 49 & 15:
            raise UnsupportedError(
                "matrix descriptors with a base offset or an absolute stride are not simulated"
            )
        start, leading, stride = ((descriptor >> first & 0x3FFF) * CHUNK for first in (0, 16, 32))
        return Layout(start, leading, stride, span, atom)


@functools.lru_cache(maxsize=4096)
def _chunks(layout: Layout, rows: int, element_bytes: int, mn_major: bool) -> Array:
    """The chunks of a matrix, indexed by its slow axis and then along its contiguous one."""
    if mn_major:
        lines, line_bytes = K_BYTES // element_bytes, rows * element_bytes
    else:
        lines, line_bytes = rows, K_BYTES
    slow, pieces = np.arange(lines)[:, None], np.arange(-(-line_bytes // CHUNK))
    # A tile is `height` lines of `span` bytes. Without a swizzle, an MN-major matrix swaps the two strides.
    height, across = 8 * CHUNK // layout.atom, layout.span // CHUNK
    down, right = layout.stride, layout.leading
    if mn_major and layout.span == CHUNK:
        down, right = right, down
    line_starts = layout.start + slow // height * down + slow % height * layout.span
    along_line = pieces // across * right + pieces % across * CHUNK
    return swizzle(line_starts + along_line, layout.span, layout.atom) // CHUNK


class SharedMatrix:
    """An operand that an MMA holds from its issue until `read`."""

    def __init__(
        self, shared: SharedMemory, layout: Layout, rows: int, format: Format, mn_major: bool
    ) -> None:
        self.shared, self.rows, self.format, self.mn_major = shared, rows, format, mn_major
        self.chunks = _chunks(layout, rows, format.bits // 8, mn_major)
        shared.begin_read(self.chunks, "an MMA")

    def read(self) -> Array:
        """The matrix in fp32, with K along its second axis."""
        raw = self.shared.end_read(self.chunks).reshape(len(self.chunks), -1).view(UNSIGNED[self.format.bits])
        numbers = self.format.decode(raw).astype(np.float32, copy=False)
        return numbers.T[: self.rows] if self.mn_major else numbers


def product(a: Array, b: Array) -> Array:
    """`a @ b.T`, summed in the order of K. BLAS's order depends on the CPU and on an element's place."""
    return np.einsum("km,kn->mn", np.ascontiguousarray(a.T), np.ascontiguousarray(b.T))
