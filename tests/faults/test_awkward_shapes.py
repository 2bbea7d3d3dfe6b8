"""Faults that GEMM libraries have shipped around odd tiles, offsets, strides and layouts."""

import ast
import dataclasses
import itertools
import re

import pytest
import torch
from support import Case, Size, check
from support.candidates import CANDIDATE_CASES, candidates_of, share_of_candidates

import cute_kernels as ck

MAJORS = list(itertools.product(["row", "column"], repeat=2))


@pytest.mark.parametrize("tile", [(16, 64, 64), (32, 32, 64), (64, 40, 64), (128, 48, 32)], ids=str)
def test_an_odd_tile_is_right_or_refused_for_one_that_is(chip, tile):
    case = Case("ragged-m", "fp16", b="row", out_dtype="fp16")
    arguments = case.arguments(chip, chip.size(Size(2035, 48, 3584, (2035,)), Size(83, 48, 136, (83,))))
    try:
        check(**arguments | {"config": ck.Config(tile=tile)})
    except ValueError as refusal:
        assert arguments["out"].isnan().all()
        nearest = ast.literal_eval(re.search(r"nearest valid .* tile=(\(.*?\))", str(refusal))[1])
        check(**arguments | {"config": ck.Config(tile=nearest)})


@pytest.mark.parametrize(("a", "b"), MAJORS)
def test_fp8_dimensions_do_not_swap_with_the_layout(chip, a, b):
    for geometry in ("ragged-m", "ragged-k"):
        case = Case(geometry, "e4m3", a=a, b=b, scales="row")
        case.check(chip, Size(10, 48, 32, (3, 6)))
        case.check(chip, Size(10, 48, 32, (1, 10)))


@pytest.mark.parametrize(("a", "b"), MAJORS)
def test_unaligned_offsets_along_k(chip, a, b):
    options = {"config": Case().config(chip), "scheduler": ck.schedulers.Persistent()}
    for offs, sums in (([8, 24], [8, 16]), ([13, 64], [13, 51])):
        ones = chip.ones(16, 64, layout=a), chip.ones(64, 16, layout=b)
        result = ck.grouped_mm(*ones, offs=chip.indices(offs), **options)
        assert [group.unique().tolist() for group in result.float().cpu()] == [[total] for total in sums]


def test_a_group_at_each_edge_of_each_tile_width(chip):
    cuts = tuple(itertools.accumulate(width + more for width in range(0, 193, 16) for more in (0, 1)))
    config = ck.Config(tile=(192, 128, 64), cluster=(1, 1), swap_ab=True, pingpong=chip.hopper)
    Case("ragged-m").check(chip, Size(cuts[-1], chip.size(264, 72), 72, cuts), config=config)


def test_a_tiny_lora_rank_in_both_directions(chip):
    x, down, up = (chip.integers(*shape, layout="packed") for shape in ((4, 16), (3, 16, 2), (3, 2, 16)))
    offs = chip.indices([2, 2, 4])
    options = {"offs": offs, "config": Case().config(chip), "scheduler": ck.schedulers.Persistent()}
    hidden = check(x, down, **options)
    dy = chip.ones(1, 1).expand_as(check(hidden, up, **options))  # the gradient of a sum has no strides
    check(hidden.mT, dy, **options)
    check(x.mT, check(dy, up.mT, **options), **options)


@pytest.mark.parametrize("form", ["pair-m", "pair-n"])
def test_a_cluster_never_spans_two_groups(chip, form):
    side = chip.size(1408, 136 if form == "pair-n" else 128)  # an odd number of tiles
    Case("ragged-k", a="column", b="row", form=form).check(chip, Size(side, side, 640, (384, 640)))


def test_fp8_sums_are_promoted(chip):
    side, k = chip.size((128, 65536), (16, 4096))
    a, b = (chip.ones(side, k, dtype=torch.float8_e4m3fn) for _ in range(2))
    for scheduler in (None, ck.schedulers.Persistent()):
        assert (ck.gemm(a, b.mT, out_dtype=torch.float32, scheduler=scheduler) == k).all()
    options = {"out_dtype": torch.float32, "scheduler": ck.schedulers.Persistent()}
    assert (ck.grouped_mm(a, b.mT, offs=chip.indices([k]), **options) == k).all()
    assert (ck.grouped_gemm([a], [b.mT], **options)[0] == k).all()


@pytest.mark.parametrize("case", CANDIDATE_CASES, ids=str)
def test_every_selectable_config_is_right(chip, case):
    _check_configs(chip, case, share_of_candidates(case, chip.arch))


@pytest.mark.soak
@pytest.mark.timeout(3600, method="thread")
@pytest.mark.parametrize("case", CANDIDATE_CASES, ids=str)
def test_every_selectable_config_is_right_with_every_epilogue(chip, case):
    _check_configs(chip, case, candidates_of(case, chip.arch))


def _check_configs(chip, case, selections):
    for options in selections:
        m, n, _ = options["config"].tile
        extents = chip.size((4 * m + 8, 4 * n + 16, 1040), (m + 8, n + 16, 272))
        size = Size(*extents)
        if case.geometry != "dense":
            extent = getattr(size, case.geometry[-1] if "ragged" in case.geometry else "m")
            size = dataclasses.replace(size, cuts=(3, extent - 2))
        case.check(chip, size, **options)
