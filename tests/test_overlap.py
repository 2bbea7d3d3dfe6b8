"""The tests for shared memory agree with a count of the elements."""

import random

import torch

from cute_kernels.frontend.description import Description
from cute_kernels.frontend.overlap import overlapping_pair, overlaps_itself

PLACES = torch.arange(4096, dtype=torch.int16)  # each element holds its own address


def any_view(draw, rank):
    shape, strides = ([draw.randrange(most) for _ in range(rank)] for most in (5, 24))
    return PLACES.as_strided(shape, strides, draw.randrange(48))


def test_one_tensor():
    draw = random.Random(0)
    for x in (any_view(draw, draw.choice([2, 3])) for _ in range(3000)):
        assert overlaps_itself(Description.of(x)) == (len(x.unique()) < x.numel()), (x.shape, x.stride())


def test_several_matrices():
    draw = random.Random(0)
    for matrices in ([any_view(draw, 2) for _ in range(3)] for _ in range(3000)):
        places = [set(x.flatten().tolist()) for x in matrices]
        pairs = [(i, j) for j in range(3) for i in range(j) if places[i] & places[j]]
        assert overlapping_pair(matrices) in (pairs or [None])


def test_thousands_of_blocks_of_columns():
    blocks = list(torch.empty(4, 4096 * 8).split(8, dim=1))
    assert overlapping_pair(blocks) is None
    assert overlapping_pair([*blocks, blocks[77][3:, 7:]]) == (77, 4096)
