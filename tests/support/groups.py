"""Groups for `grouped_gemm`, and the fp64 loop that its results are held against."""

import itertools

import torch

import cute_kernels as ck
from cute_kernels.schedulers import Persistent

from .reference import assert_exact, reference

SMALL = ck.Config(tile=(64, 64, 64), cluster=(1, 1), swap_ab=False, pingpong=False)
SMALL_FP8 = ck.Config(tile=(64, 64, 128), cluster=(1, 1), swap_ab=False, pingpong=False)
PLAIN = {"config": SMALL, "scheduler": Persistent()}
SIZES = {"m": (80, 0, 16), "n": (16, 32, 48), "k": (32, 16, 144)}


def operands(chip, shapes, dtypes=(torch.bfloat16,) * 2, layouts=("row", "column")):
    """Lists a and b for groups of the given (m, n, k)."""
    a = [chip.integers(m, k, dtype=dtypes[0], layout=layouts[0]) for m, _, k in shapes]
    b = [chip.integers(k, n, dtype=dtypes[1], layout=layouts[1]) for _, n, k in shapes]
    return a, b


def grouped(chip, matrices, varying=(True, True), transposed=False, gaps=16, dtype=torch.int64):
    """A GroupedTensor whose groups are `matrices`, apart by random multiples of `gaps` elements of NaN."""
    if transposed:
        return grouped(chip, [x.mT for x in matrices], varying[::-1], False, gaps, dtype).mT
    unit = max(gaps, 1)
    rooms = [-(-x.numel() // unit) * unit + gaps * int(torch.randint(4, ())) for x in matrices]
    *offsets, size = itertools.accumulate(rooms, initial=gaps)
    data = chip.nans(size, dtype=matrices[0].dtype)
    for x, offset in zip(matrices, offsets, strict=True):
        data[offset : offset + x.numel()].view(x.shape).copy_(x)
    dims = list(zip(*(x.shape for x in matrices), strict=True))
    shape = tuple(sum(each) if varies else each[0] for each, varies in zip(dims, varying, strict=True))
    arrays = [
        chip.indices(each, dtype) if varies else None for each, varies in zip(dims, varying, strict=True)
    ]
    starts = chip.indices(offsets, dtype) if gaps else None
    return ck.GroupedTensor(data, shape, *arrays, starts, groups=len(matrices))


def shapes_of(varying, sizes=SIZES):
    return list(zip(*(sizes[axis] if axis in varying else (48,) * 3 for axis in "mnk"), strict=True))


def wrap(chip, matrices, axes, varying, **options):
    return grouped(chip, matrices, tuple(axis in varying for axis in axes), **options)


def flat_product(chip, varying, shapes=None, dtypes=(torch.bfloat16,) * 2, transposes=(False, True), gaps=16):
    """A, B and an output of NaN."""
    shapes = shapes or shapes_of(varying)
    a, b = operands(chip, shapes, dtypes)
    return (
        wrap(chip, a, "mk", varying, transposed=transposes[0], gaps=gaps),
        wrap(chip, b, "kn", varying, transposed=transposes[1], gaps=gaps, dtype=torch.int32),
        wrap(chip, [chip.nans(m, n) for m, n, _ in shapes], "mn", varying, gaps=gaps),
    )


def unbound(x):
    return x.unbind() if isinstance(x, ck.GroupedTensor) else x


def expected_groups(a, b, **options):
    """One `reference` for each group."""
    a, b = unbound(a), unbound(b)
    options = {name: unbound(x) for name, x in options.items() if name != "out"}

    def share(name, x, index):
        if isinstance(x, list):
            return x[index].flatten() if name == "bias" else x[index]
        stacked = isinstance(x, torch.Tensor) and x.ndim in ((2,) if name == "bias" else (1, 3))
        return x[index] if stacked and len(x) == len(a) else x

    return [
        reference(a[i], b[i], **{name: share(name, x, i) for name, x in options.items()})
        for i in range(len(a))
    ]


def check_groups(a, b, **options):
    """Multiply, hold each group against the reference, and return the result."""
    expected = expected_groups(a, b, **options)
    result = ck.grouped_gemm(a, b, **options)
    for got, want in zip(unbound(result), expected, strict=True):
        if options.get("activation") in ("gelu", "silu", "swiglu"):
            rtol = max(torch.finfo(got.dtype).eps, 2e-5)
            torch.testing.assert_close(got, want.to(got.dtype), rtol=rtol, atol=2e-6)
        else:
            assert_exact(got, want)
    return result
