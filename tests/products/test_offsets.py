"""Offsets and counts may cut anywhere, and what no group owns is left alone."""

import itertools

import pytest
import torch
from support import Case, Size, assert_exact, check, multiply, reference

import cute_kernels as ck
from cute_kernels.frontend import realign
from cute_kernels.schedulers import Persistent

CUT = ["ragged-m", "ragged-k", "ragged-n", "masked"]


@pytest.mark.sanitizer
@pytest.mark.parametrize("geometry", CUT)
def test_groups_that_end_around_a_tiles_edge(chip, geometry):
    cuts = (63, 127, 128, 129) if geometry == "masked" else (1, 64, 128, 257)
    extents = {"m": 24, "n": 24, "k": 24} | {"m" if geometry == "masked" else geometry[-1]: 264}
    Case(geometry).check(chip, Size(**extents, cuts=cuts))


def test_two_batches_without_counts_are_a_batched_product(chip):
    arguments = Case("batched").arguments(chip)
    expected = check(**arguments).clone()
    assert torch.equal(ck.grouped_mm(**arguments | {"out": None}), expected)


def test_offsets_may_lie_in_the_output(chip):
    a, b = chip.integers(chip.size(40_000, 600), 16), chip.integers(2, 16, 8)
    out = chip.nans(len(a), 8, dtype=torch.float32)
    offs = out[0, :2].view(torch.int32).copy_(torch.tensor([len(a) // 2, len(a)]))
    expected = reference(a, b, offs=offs, out_dtype=torch.float32)
    with chip.simulating(resident_clusters=1):
        assert_exact(multiply(a, b, offs=offs, out=out), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("form", ["swapped", "swapped-cluster-k"])
def test_offsets_that_the_launch_before_is_still_writing(chip, form):
    """A slow product adds nothing to C, whose bits are offsets. The next starts beside it, and guesses."""
    zeros = chip.integers(8, chip.size(2**16, 64)).zero_()
    bits = chip.nans(8, 8, dtype=torch.float32).zero_()
    a, b = chip.integers(96, 136), chip.integers(4, 136, 72)
    config, results = Case(form=form).config(chip), []
    ends = [chip.indices(cuts) for cuts in ((0, 5, 40, 96), (90, 91, 92, 93), (30, 30, 60, 61))]
    sources = [offs.repeat(8, 2).view(torch.float32) for offs in ends]
    for turn in range(chip.size(30, 2)):
        ck.gemm(zeros, zeros.mT, c=sources[turn % 3], beta=1.0, out=bits, scheduler=Persistent())
        offs = bits[0, :4].view(torch.int32)
        results.append(ck.grouped_mm(a, b, offs=offs, config=config, scheduler=Persistent()))
    expected = [reference(a, b, offs=offs) for offs in ends]
    for turn, result in enumerate(results):
        assert_exact(result, expected[turn % 3])


@pytest.mark.parametrize(("unit", "dtype"), [(8, torch.int32), (128, torch.int64)], ids=str)
@pytest.mark.sanitizer
def test_groups_along_k_move_to_multiples_of_a_unit(hopper, unit, dtype):
    """There are more groups than a warp has lanes, and places after the last."""
    sizes = torch.randint(4, (40,)) * torch.randint(70, (40,))
    k, gather = int(sizes.sum()) + 3, torch.randint(-1, 50, (int(sizes.sum()) + 3,))
    gather[0] = 2**32 + 1 if dtype == torch.int64 else 0
    depth = realign.aligned_depth(k, len(sizes), unit)
    found = realign.aligned_places(
        hopper.indices(sizes.cumsum(0), dtype), k, unit, depth, hopper.indices(gather, dtype)
    )
    groups = [[*x.tolist(), *[-1] * (-len(x) % unit)] for x in torch.arange(k - 3).split(sizes.tolist())]
    places = [place for group in groups for place in group]
    places += [-1] * (depth - len(places))
    assert found.ends.tolist() == list(itertools.accumulate(map(len, groups)))
    assert found.places.tolist() == places
    assert found.gathered.tolist() == [gather[x] if x >= 0 and gather[x] < 2**31 else -1 for x in places]
