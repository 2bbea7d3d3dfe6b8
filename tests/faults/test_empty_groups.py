"""Faults that GEMM libraries have shipped around groups and tiles that hold nothing."""

import math

import pytest
import torch
from support import SCHEDULERS, Case, Size, assert_exact, check
from support.groups import SMALL, check_groups, grouped, operands

import cute_kernels as ck


@pytest.mark.parametrize(
    "case",
    [
        Case("ragged-k", scheduler=None, form=None),
        Case("ragged-k", scheduler="stream-k", form="pair-m", epilogue="beta"),
        Case("ragged-k", scheduler="dynamic", form="pingpong"),
    ],
    ids=str,
)
def test_a_group_without_k_stores_no_stale_accumulator(chip, case):
    for sm_count in (None, 2):  # on few SMs, an empty tile also follows a full one within a launch
        config = case.config(chip, sm_count=sm_count)
        case.check(chip, Size(16, 16, 32, (8, 16, 24, 28, 32)), config=config)
        arguments = case.arguments(chip, Size(16, 16, 32, (0, 8, 16, 16, 32)))
        result = check(**arguments | {"config": config})
        rest = arguments["beta"] * arguments["c"] if "c" in arguments else torch.zeros_like(result)
        assert_exact(result[::3], rest[::3])


@pytest.mark.sanitizer
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_idle_ctas_and_the_step_after_the_last_tile_read_no_group(chip, scheduler):
    three = chip.size(Size(3072, 1024, 640, (1024, 2048, 3072)), Size(48, 16, 200, (16, 32, 48)))
    for size in (three, Size(16, 16, 64, (16,)), Size(16, 16, 64, (0, 0, 0))):
        Case("ragged-m", scheduler=scheduler).check(chip, size)


@pytest.mark.sanitizer
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_idle_ctas_and_the_step_after_the_last_tile_read_no_listed_group(chip, scheduler):
    options = {"config": SMALL, "scheduler": SCHEDULERS[scheduler]}
    for shapes in ([chip.size((1024, 1024, 640), (16, 16, 200))] * 3, [(16, 16, 64)], [(0, 16, 64)] * 3):
        a, b = operands(chip, shapes)
        check_groups(a, b, **options)
        check_groups(grouped(chip, a, (True, False)), grouped(chip, b, (False, False), True), **options)


def test_a_total_k_of_zero_gives_zeros(chip):
    m, n = chip.size((224, 256), (24, 16))
    result = check(chip.integers(m, 0), chip.integers(0, n), offs=chip.indices([0, 0, 0, 0]))
    assert_exact(result, result.new_zeros(4, m, n))


def test_a_dense_k_of_zero_leaves_the_rest_of_the_epilogue(chip):
    Case(epilogue="own").check(chip, Size(24, 16, 0))


@pytest.mark.parametrize(
    ("a", "b", "groups", "result"),
    [
        ((0, 64), (4, 64, 32), 4, (0, 32)),
        ((8, 64), (4, 64, 0), 4, (8, 0)),
        ((4, 8, 64), (64, 0), 4, (8, 0)),
        ((8, 64), (64, 32), 0, (0, 8, 32)),
        ((8, 64), (0, 64, 32), 0, (8, 32)),
    ],
    ids=str,
)
def test_no_rows_columns_or_groups(chip, a, b, groups, result):
    product = ck.grouped_mm(chip.integers(*a), chip.integers(*b), offs=chip.indices([0] * groups))
    assert_exact(product, product.new_zeros(result))


def test_an_expert_without_tokens_has_a_zero_weight_gradient(chip):
    sizes, k, n = chip.size(([162, 0, 2577, 446, 0, 83], 2048, 768), ([16, 0, 257, 44, 0, 8], 48, 24))
    x, dy = chip.integers(sum(sizes), k), chip.integers(sum(sizes), n)
    dw = check(x.mT, dy, offs=chip.indices(torch.tensor(sizes).cumsum(0)))
    assert not dw[1::3].any()


def test_rows_past_the_last_offset_are_zero_in_a_new_output_and_untouched_in_out(chip):
    case, size = Case("ragged-m", out=None), Size(5, 16, 8, (2, 3))
    assert not case.check(chip, size)[3:].any()
    assert case.check(chip, size, out=chip.nans(5, 16))[3:].isnan().all()


@pytest.mark.parametrize(
    "case",
    [
        Case("ragged-m"),
        Case("ragged-m", "e4m3", scales="block"),
        Case("ragged-m", "e4m3", scales="row", form="swapped"),
        Case("ragged-k"),
        Case("ragged-k", a="column", b="row"),
        Case("ragged-k", "e4m3", scales="rows"),
    ],
    ids=str,
)
@pytest.mark.parametrize("live", [0, 1])
def test_nan_in_a_neighbour_or_in_padding_does_not_leak(chip, case, live):
    cuts_rows = case.geometry == "ragged-m"
    arguments = case.arguments(chip, Size(48, 24, 264, (1, 34)) if cuts_rows else Size(24, 24, 48, (1, 34)))
    expected = check(**arguments).clone()

    own, other = [slice(0, 1), slice(1, 34)][:: -1 if live else 1]
    if cuts_rows:
        arguments["a"][other] = arguments["b"][1 - live] = math.nan
    else:
        arguments["a"][:, other] = arguments["b"][other] = math.nan
    if case.scales:
        arguments["scale_a"][other if cuts_rows else 1 - live] = math.nan
    if case.scales and cuts_rows:
        arguments["scale_a"][34:] = math.nan
    kept = own if cuts_rows else live
    assert_exact(ck.grouped_mm(**arguments)[kept], expected[kept])


def test_c_is_not_read_where_beta_is_zero(chip):
    a, b, c = chip.ones(2, 16, 16), chip.ones(2, 16, 16), chip.ones(2, 16, 16)
    c[0] = math.nan
    result = ck.gemm(a, b, c=c, beta=chip.put([0.0, 1.0]))
    assert (result[0] == 16).all()
    assert (result[1] == 17).all()
    assert (ck.gemm(a, b, c=c, beta=0.0) == 16).all()


@pytest.mark.parametrize("geometry", ["ragged-m", "ragged-k", "ragged-n", "masked"])
def test_a_groups_c_is_not_read_where_its_beta_is_zero(chip, geometry):
    arguments = Case(geometry, epilogue="own").arguments(chip, Size(24, 24, 24, (9, 24)))
    first = {"ragged-m": slice(9), "ragged-n": (..., slice(9))}.get(geometry, 0)
    arguments["c"][first] = math.nan
    result = check(**arguments | {"beta": chip.put([0.0, 1.0]), "out": None})
    assert not result.isnan().any()
