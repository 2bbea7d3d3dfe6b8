"""What grouped_gemm and GroupedTensor refuse, before any launch."""

import dataclasses

import pytest
import torch
from support.groups import SMALL, check_groups

import cute_kernels as ck
from cute_kernels.schedulers import Dense

FP8, FP32 = torch.float8_e4m3fn, torch.float32


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def flat(rows, columns, varying="", dtype=torch.bfloat16, groups=2):
    arrays = [empty(groups, dtype=torch.int32) if side in varying else None for side in "rc"]
    return ck.GroupedTensor(empty(groups * rows * columns, dtype=dtype), (rows, columns), *arrays)


A, B = [empty(4, 256), empty(6, 16)], [empty(256, 8), empty(16, 5)]
A8, B8 = ([x.to(FP8) for x in each] for each in (A, B))
GA, GB = flat(8, 256, "r"), flat(256, 24)
GA8, GB8 = flat(8, 256, "r", FP8), flat(256, 24, dtype=FP8)


def scales(*shapes):
    return [empty(*shape, dtype=FP32) for shape in shapes]


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (empty(2, 4, 4), B, {}, TypeError, "list of matrices or a GroupedTensor"),
        (A, GB, {}, TypeError, "b must be a list"),
        (A, B[:1], {}, ValueError, "b must hold 2"),
        (A, [B[0], None], {}, TypeError, r"b\[1\] must be a tensor"),
        (A, [B[0], B[1].half()], {}, TypeError, "a list has one type"),
        (A, [B[0], torch.empty(16, 5)], {}, ValueError, r"b\[1\] is on cpu"),
        (A, [B[0], B[1].mT], {}, ValueError, "group 1: .*K = 16"),
        (A, [B[0], empty(16)], {}, ValueError, "group 1: .*2-D"),
        (A, B, {"offs": None}, TypeError, "no option 'offs'"),
        (A, B, {"c": [empty(4, 8), empty(5, 6)]}, ValueError, r"c\[1\] must have shape \(6, 5\)"),
        (A, B, {"bias": empty(8)}, ValueError, r"bias\[1\] must have shape \(5,\)"),
        (A, B, {"alpha": empty(3, dtype=FP32)}, ValueError, r"alpha must have shape .*\(2,\)"),
        (A, B, {"out": [empty(4, 8), empty(6, 1).expand(6, 5)]}, ValueError, "group 1: .*share memory"),
        (A, B, {"out_dtype": FP8}, TypeError, "out_dtype must be"),
        (A, B, {"activation": "swiglu"}, ValueError, "must be even, such as 6, not 5"),
        (A, B, {"config": ck.Config(space=Dense)}, ValueError, "config.space"),
        (A, B, {"scale_a": scales((4, 1), (6, 1))}, TypeError, "for FP8"),
        (A8, B8, {"scale_a": scales((4, 2), (6, 1))}, ValueError, "come in pairs"),
        (A8, B8, {"scale_a": scales((4, 1), (7, 1))}, ValueError, r"scale_a\[1\] .*\(6, 1\)"),
        (A, [B[0], empty(16, 5).requires_grad_()], {}, ValueError, "b requires a gradient"),
        (GA, B, {}, TypeError, "b must be a GroupedTensor"),
        (GA, flat(256, 24, groups=3), {}, ValueError, "b must hold 2"),
        (GA, GB.mT, {}, ValueError, "256 rows, not 24"),
        (GA, GB, {"out": flat(8, 16, "r")}, ValueError, "out must have 24 columns"),
        (GA, GB, {"bias": empty(3, 24)}, ValueError, r"\(2, N\)"),
        (GA, GB, {"bias": empty(24).requires_grad_()}, ValueError, "bias requires a gradient"),
        (GA, flat(256, 24, "c"), {}, ValueError, "pass out"),
        (GA, flat(256, 24, "c"), {"activation": "swiglu"}, ValueError, "N must be fixed"),
        (GA8, GB8, {"scale_a": flat(8, 2, "r", FP32)}, ValueError, "both must be block"),
        (A, B, {"beta": 2.0}, ValueError, "beta multiplies c"),
        (GA, GB, {"beta": empty(2, dtype=FP32)}, ValueError, "beta multiplies c"),
        ([A8[0]] * 4, [B8[0]] * 4, {"scale_a": empty(4, dtype=FP32)}, ValueError, "as many groups as rows"),
        (flat(2, 256, dtype=FP8), GB8, {"scale_a": empty(2, dtype=FP32)}, ValueError, r"\(2, 1, 1\)"),
        (GA8, GB8, {"scale_b": empty(3, dtype=FP32)}, ValueError, r"scale_b .*\(2,\)"),
    ],
)
def test_bad_calls(a, b, options, error, message):
    with ck.dry_run(compile=False) as choices, pytest.raises(error, match=message):
        ck.grouped_gemm(a, b, **options)
    assert not choices


def test_weights_that_require_gradients_serve_under_no_grad():
    with ck.dry_run(compile=False), torch.no_grad():
        result = ck.grouped_gemm(A, [x.clone().requires_grad_() for x in B])
    assert [x.shape for x in result] == [(4, 8), (6, 5)]


def test_two_groups_may_not_share_an_element(simulated):
    x, wide = simulated.integers(8, 8), simulated.nans(16, 24)

    def multiply(*corners):
        outs = [wide[row : row + 8, column : column + 8] for row, column in corners]
        check_groups([x] * 3, [x] * 3, out=outs, config=SMALL)

    for corner in [(0, 0), (0, 7), (7, 0), (7, 7)]:
        multiply((0, 0), (8, 16), (0, 8))  # their addresses interleave, and one plan serves all these
        wide.fill_(torch.nan)
        with pytest.raises(ValueError, match=r"out\[0\] and out\[2\] lie in the same memory"):
            multiply((0, 0), (8, 16), corner)
        assert wide.isnan().all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"data": [1.0]}, TypeError, "data must be a tensor"),
        ({"data": empty(8, 8).mT}, ValueError, "contiguous"),
        ({"shape": (8,)}, TypeError, "two ints"),
        ({"shape": (-8, 8)}, ValueError, "from 0 to"),
        ({"shape": (5, 5)}, ValueError, "pass groups"),
        ({"groups": 5}, ValueError, "must hold 80 elements"),
        ({"first_dims": [2, 2]}, TypeError, "first_dims must be a tensor"),
        ({"offsets": empty(2, 2, dtype=torch.int64)}, ValueError, "offsets must be 1-D"),
        ({"last_dims": torch.tensor([2, 2])}, ValueError, "last_dims is on cpu"),
        ({"offsets": empty(2, dtype=torch.int64), "groups": 3}, ValueError, "one entry for each group"),
    ],
)
def test_bad_grouped_tensors(arguments, error, message):
    with pytest.raises(error, match=message):
        ck.GroupedTensor(**{"data": empty(64), "shape": (4, 4)} | arguments)


@pytest.mark.parametrize("part", ["data", "first_dims"])
def test_a_plan_does_not_serve_a_grouped_tensor_whose_memory_holds_its_negation(part):
    negated = dataclasses.replace(GA, **{part: torch._neg_view(getattr(GA, part))})
    with ck.dry_run(compile=False):
        ck.grouped_gemm(GA, GB)
        with pytest.raises(ValueError, match=rf"a\.{part}\.resolve_neg"):
            ck.grouped_gemm(negated, GB)
