"""Tiles that shrink along M until they fill the last wave."""

import dataclasses

import pytest
import torch
from support import Case, Size
from support.authored import CountTiles, InOrder
from support.candidates import choice_of

import cute_kernels as ck
from cute_kernels.device.spaces.shrinking import shrunk_height
from cute_kernels.schedulers import Dense, Persistent

FREE = Case(scheduler=None, form=None)
FORMS = {
    "single": {"tile": (96, 64), "cluster": (1, 1)},
    "two-bands": {"tile": (176, 256), "cluster": (1, 1)},
    "pair-m": {"tile": (64, 128), "cluster": (2, 1)},
    "pair-n": {"tile": (96, 128), "cluster": (1, 2)},
    "row-of-four": {"tile": (96, 64), "cluster": (1, 4)},
    "pingpong": {"tile": (64, 64), "cluster": (1, 1), "pingpong": True},
    "cluster-k": {"tile": (64, 64), "cluster": (1, 1), "cluster_k": 2},
}


def shrinking(form, step=64):
    return ck.Config(**FORMS[form] | {"tile": (*FORMS[form]["tile"], step)}, swap_ab=True, shrink=True)


@pytest.fixture
def hopper(chip):
    if not chip.hopper:
        pytest.skip("tiles shrink on Hopper")
    return chip


@pytest.mark.parametrize("form", FORMS)
def test_every_height_gives_the_answer(hopper, form):
    n, k = hopper.size((1160, 328), (136, 72))
    for m in hopper.size(range(1, 3000, 47), (1, 17, 100, 200, 330)):
        Case().check(hopper, Size(m, n, k), config=shrinking(form))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "case",
    [
        Case("batched", epilogue="bias-relu", scheduler="dynamic"),
        Case(b="row", epilogue="accumulate", out_dtype="fp32", scheduler="stream-k"),
        Case(out="odd-row", epilogue="swiglu", scheduler="split-k"),
        Case(dtype="e4m3", scales="block"),
    ],
    ids=str,
)
def test_they_mix_with_other_parts(hopper, case):
    case.check(hopper, config=shrinking("pair-n", step=128 if case.scales else 64))


def test_hooks_hear_of_each_tile_that_the_host_expects(hopper):
    size, counter = hopper.size(Size(1000, 1160, 72), Size(200, 64, 72)), CountTiles(hopper.indices([0]))
    Case().check(hopper, size, config=dataclasses.replace(shrinking("single"), hooks=counter))
    columns = -(-size.n // 64)
    rows = -(-size.m // shrunk_height(96, 1, size.m, columns, hopper.sm_count))
    assert rows > -(-size.m // 96) and counter.count.item() == rows * columns


@pytest.mark.parametrize(
    ("m", "columns", "height"),
    [
        (1152, 16, 144),  # 8 rows of tiles in place of 7 still fit one wave
        (1408, 16, 176),  # and these already fill it
        (1424, 16, 96),  # two waves hold 16 rows
        (200, 1, 80),  # three tiles, as of half the height
        (5, 16, 16),
    ],
)
def test_they_are_as_short_as_the_waves_allow(m, columns, height):
    assert shrunk_height(176, 1, m, columns, 132) == height


@pytest.mark.parametrize("form", FORMS)
def test_they_add_no_wave_and_stay_within_the_host_s_count(form):
    for m in range(1, 6000, 83):
        choice = choice_of(FREE, "sm_90a", Size(m, 2120, 512), config=shrinking(form))
        columns = -(-2120 // choice.tiling.n.size)
        tiles, unshrunk = (-(-m // x.m.size) * columns for x in (choice.tiling, choice.spec.tiling))
        assert choice.tiling.m.size <= choice.spec.tiling.m.size
        assert -(-tiles // choice.workers) == -(-unshrunk // choice.workers)
        assert choice.workers >= min(tiles, 30)


@pytest.mark.parametrize(
    "options",
    [
        {"scheduler": Persistent()},
        {"config": ck.Config(tile=(176, 256, 64))},
        {"config": ck.Config(cluster=(1, 1))},
        {"config": ck.Config(batch_invariant=True)},
    ],
    ids=["scheduler", "tile", "cluster", "batch_invariant"],
)
def test_they_shrink_only_where_the_caller_leaves_it_open(options):
    sizes = [Size(m, 4096, 8192) for m in range(256, 4096, 128)]
    assert any(choice_of(FREE, "sm_90a", size).config.shrink for size in sizes)
    assert not any(choice_of(FREE, "sm_90a", size, **options).config.shrink for size in sizes)


def test_a_scheduler_whose_data_may_count_tiles_is_refused():
    scheduler = InOrder(torch.empty(48, dtype=torch.int32, device="meta"))
    with pytest.raises(ValueError, match="the scheduler may hold no tensor"):
        choice_of(FREE, "sm_90a", Size(512, 512, 512), scheduler=scheduler, config=shrinking("single"))


class Everything(Dense):
    pass


@pytest.mark.parametrize(
    ("case", "fields", "arch", "rule"),
    [
        (Case(), {}, "sm_100a", "is for Hopper"),
        (Case("ragged-m"), {}, "sm_90a", "is for dense and batched products"),
        (Case(), {"swap_ab": False}, "sm_90a", "needs swap_ab"),
        (Case(a="column"), {}, "sm_90a", "needs a row-major a"),
        (Case(out="column"), {}, "sm_90a", "row-major outputs"),
        (Case(), {"space": Everything}, "sm_90a", "takes no space"),
    ],
    ids=["blackwell", "ragged", "unswapped", "column-a", "column-out", "space"],
)
def test_what_cannot_shrink_is_refused(case, fields, arch, rule):
    size = Size(512, 512, 512, (100, 512))
    with pytest.raises(ValueError, match=rule):
        choice_of(case, arch, size, config=ck.Config(shrink=True, **fields))
