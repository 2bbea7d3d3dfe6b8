"""A GPU or a simulated one, and tensors on it that show any access outside them."""

import contextlib
import os

import torch

import cute_kernels as ck

ARCHES = ("sm_90a", "sm_100a")  # that the tests simulate
LAYOUTS = ("row", "column", "packed", "odd-row", "odd-column", "unaligned", "spread", "interleaved")
"""
row, column   that way up, with gaps between lines and matrices that keep TMA's 16-byte rule
packed        torch's contiguous
odd-*         an odd stride between lines
unaligned     row-major, starting one element after a 16-byte boundary
spread        no stride of one
interleaved   row-major, with the matrices of a batch taking turns row by row
"""

# With an allocation for each tensor, compute-sanitizer sees a stray read, which a guard would hide from it.
_GUARD_BYTES = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 512
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Chip:
    """Its tensors lie in buffers whose every other byte is 0xFF, which is NaN in each float type."""

    def __init__(self, device, arch, sm_count, simulator=None):
        self.device = torch.device(device)
        self.arch = arch
        self.sm_count = sm_count
        self.simulator = simulator
        self.simulated = simulator is not None
        self.hopper = arch == "sm_90a"
        self._buffers = []

    def size(self, full, small):
        """`full` on a GPU, and `small` in a simulator."""
        return small if self.simulated else full

    @contextlib.contextmanager
    def simulating(self, **options):
        """Use a simulator with other options of `simulate`. A GPU stays as it is."""
        if self.simulated:
            with ck.sim.simulate(self.arch, **{"sm_count": self.sm_count} | options) as simulator:
                yield simulator
        else:
            yield None

    def nans(self, *shape, dtype=torch.bfloat16, layout="row"):
        """An output."""
        strides = _strides(shape, layout, unit=16 // dtype.itemsize)
        reach = 1 + sum(stride * max(extent - 1, 0) for stride, extent in zip(strides, shape, strict=True))
        guard = _GUARD_BYTES // dtype.itemsize
        place = shape, strides, (start := guard + (layout == "unaligned"))
        bits = torch.full((start + reach + guard,), -1, dtype=_BITS[dtype.itemsize], device=self.device)
        self._buffers.append((bits, place))
        return bits.view(dtype).as_strided(*place)

    def put(self, values, dtype=None, layout="row"):
        """A guarded copy of a tensor or a list."""
        values = torch.as_tensor(values)
        return self.nans(*values.shape, dtype=dtype or values.dtype, layout=layout).copy_(values)

    def integers(self, *shape, dtype=torch.bfloat16, layout="row", most=2):
        """Values from -`most` to `most`, whose sums are exact in any order."""
        values = torch.randint(-most, most + 1, shape, dtype=torch.int8, device=self.device)
        return self.put(values, dtype, layout)

    def ones(self, *shape, dtype=torch.bfloat16, layout="row"):
        return self.put(torch.ones((), device=self.device).expand(shape), dtype, layout)

    def noise(self, *shape, dtype=torch.bfloat16, layout="row"):
        """Values whose sums depend on their order."""
        values = torch.randn(shape, device=self.device) * 4 ** torch.randn(shape, device=self.device)
        return self.put(values.clamp(-200, 200), dtype, layout)

    def scales(self, *shape, layout="packed"):
        """Halves, ones and twos in fp32, which keep sums exact."""
        halves = 1 << torch.randint(3, shape, device=self.device)
        return self.put(halves / 2, torch.float32, layout)

    def indices(self, values, dtype=torch.int32, layout="packed"):
        """Offsets, counts or a gather."""
        return self.put(torch.as_tensor(values, dtype=dtype), dtype, layout)

    def release(self):
        """Fail if anything was written outside a tensor. The tensors are of no use afterwards."""
        buffers, self._buffers = self._buffers, []
        for bits, place in buffers:
            bits.as_strided(*place).fill_(-1)
        intact = [bits.eq_(-1).min().bool() for bits, _ in buffers]
        if intact and not torch.stack(intact).all():
            hit = [place[:2] for (_, place), ok in zip(buffers, intact, strict=True) if not ok]
            raise AssertionError(f"written outside the tensors with these shapes and strides: {hit}")


def _strides(shape, layout, unit):
    assert layout in LAYOUTS, layout
    order = list(reversed(range(len(shape))))  # from the smallest stride to the largest
    if layout.endswith("column") and len(shape) >= 2:
        order[:2] = order[1::-1]
    if layout == "interleaved" and len(shape) == 3:
        order[1:] = order[:0:-1]
    strides, stride = [0] * len(shape), 2 if layout == "spread" else 1
    for dim in order:
        strides[dim] = stride
        stride *= max(shape[dim], 1)
        if layout.startswith("odd"):
            stride = stride + 1 | 1
        elif layout != "packed":
            stride = (stride // unit + 1) * unit
    return strides
