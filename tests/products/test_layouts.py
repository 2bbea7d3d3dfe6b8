"""Every layout and type of the operands and the output, and any strides and alignment."""

import math

import pytest
import torch
from support import GEOMETRIES, LAYOUTS, WIDE, Case, Size, assert_exact, check, pairwise

import cute_kernels as ck

MAJORS = ("row", "column")
BATCH = Size(37, 43, 75, (0, 0))
RAGGED = Size(61, 43, 75, (3, 3, 40))


@pytest.mark.parametrize(
    "case",
    pairwise(
        geometry=GEOMETRIES,
        a=MAJORS,
        b=MAJORS,
        out=(*MAJORS, None),
        dtype=("bf16", "fp16"),
        out_dtype=("bf16", "fp16", "fp32"),
        form=("single", "pair-m", "swapped-pair"),
    ),
    ids=str,
)
def test_majors_and_types(chip, case):
    case.check(chip, chip.size(WIDE, Size(136, 104, 88, (3, 85))))


@pytest.mark.parametrize("geometry", ["batched", "ragged-m", "ragged-k"])
def test_any_strides_and_alignment(chip, geometry):
    size = BATCH if geometry == "batched" else RAGGED
    for layout in LAYOUTS[2:]:
        Case(geometry, a=layout, b=layout, out=layout, extras=layout).check(chip, size)


@pytest.mark.parametrize("case", pairwise(Case(dtype="fp32", out_dtype="fp32"), a=MAJORS, b=MAJORS), ids=str)
def test_tf32_in_each_layout(chip, tf32, case):
    case.check(chip)


@pytest.mark.parametrize(
    ("geometry", "form"), [("ragged-m", "swapped"), ("ragged-k", "pair-m"), ("ragged-n", "pingpong")]
)
def test_grouped_tf32(chip, tf32, geometry, form):
    Case(geometry, dtype="fp32", out_dtype="fp32", form=form, scheduler="stream-k").check(chip)


def test_tf32_keeps_more_bits_than_bf16(chip, tf32):
    a = chip.put(torch.full((16, 8), 1 + 2**-10))
    check(a, chip.ones(8, 16, dtype=torch.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_new_output_is_contiguous_and_has_the_inputs_type(chip, dtype):
    result = check(chip.integers(24, 40, dtype=dtype), chip.integers(40, 16, dtype=dtype, layout="column"))
    assert result.dtype == dtype
    assert result.is_contiguous()


def test_broadcast_operands(chip):
    case = Case("batched")
    a, b = chip.integers(1, 40, 72), chip.integers(1, 72, 24, layout="column")
    options = {"config": case.config(chip), "scheduler": ck.schedulers.Persistent()}
    check(a.expand(3, -1, -1), b.expand(3, -1, -1), **options)
    check(a[:, :1].expand(1, 40, -1), b[:, :, :1].expand(1, -1, 24), **options)
    check(a[:, :, :1].expand(1, -1, 72), b[:, :1].expand(1, 72, -1), **options)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 72, 136), (136, 1, 72), (72, 136, 1)], ids=str)
def test_an_extent_of_one(chip, shape):
    Case(a="packed", b="packed", out="packed").check(chip, Size(*shape))


def test_the_output_may_be_an_operand(chip):
    a, b = chip.integers(136, 136), chip.integers(136, 136, layout="column")
    check(a, b, out=a, config=Case().config(chip, sm_count=1), scheduler=ck.schedulers.Persistent())


@pytest.mark.parametrize("unit", [1, 8], ids=["by threads", "by TMA"])
def test_the_rows_of_an_outputs_matrices_may_weave_through_each_other(chip, unit):
    out = chip.nans(8 * unit).as_strided((3, 2, unit), (2 * unit, 3 * unit, 1))
    Case("batched").check(chip, Size(2, unit, 24, (0,) * 3), out=out)


def test_one_plan_serves_tensors_at_other_addresses_and_alignments(chip):
    flat, b = chip.integers(24 * 64 + 8), chip.integers(64, 16, layout="column")
    for start in (0, 8, 1, 4):
        check(flat[start : start + 24 * 64].view(24, 64), b)


def test_nan_and_infinity_reach_only_their_rows(chip):
    a, b = chip.ones(24, 72), chip.ones(72, 16, layout="column")
    a[3, 70], a[5, 0] = math.nan, math.inf
    expected = torch.full((24, 16), 72.0, device=chip.device)
    expected[3], expected[5] = math.nan, math.inf
    assert_exact(ck.gemm(a, b), expected)
