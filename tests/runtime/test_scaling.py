"""Ten times the work takes at most eleven times as long. Run with `-s`, it prints the times."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.bench.timing import CudaClock, median_times


def noise(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def product(form, groups, rows, n, k):
    """A call in which each of `groups` groups has `rows` rows."""
    x, offs = noise(groups * rows, k), rows * torch.arange(1, groups + 1, device="cuda")
    a, b = (noise(groups * rows, n).mT, x) if form == "wgrad" else (x, noise(groups, n, k).mT)
    return lambda: ck.grouped_mm(a, b, offs=offs)


@pytest.mark.exclusive
@pytest.mark.parametrize("form", ["forward", "wgrad"])
@pytest.mark.parametrize(
    ("small", "large", "layer"),
    [
        ((12, 256), (120, 256), (2048, 2048)),
        ((1600, 16), (16000, 16), (256, 256)),
        ((8, 512), (8, 5120), (2048, 2048)),
    ],
    ids=["groups", "thousands of groups", "rows"],
)
def test_time_grows_no_faster_than_the_work(gpu, form, small, large, layer):
    calls = {"small": [product(form, *small, *layer)], "large": [product(form, *large, *layer)]}
    times = median_times(CudaClock(), calls)
    print(f"{form}, {small} to {large}: {times['small']:.1f} us to {times['large']:.1f} us")
    assert times["large"] <= 11 * times["small"]
