"""grouped_gemm on grouped tensors, whose sizes only the device knows."""

import pytest
import torch
from support import assert_exact
from support.groups import PLAIN, SMALL, SMALL_FP8, check_groups, expected_groups, flat_product, grouped

import cute_kernels as ck
from cute_kernels.schedulers import Dynamic, Persistent, SplitK, StreamK

FP8 = torch.float8_e4m3fn, torch.float8_e5m2


def assert_gaps_untouched(out):
    for matrix in out.unbind():
        matrix.fill_(torch.nan)
    assert out.data.isnan().all()


@pytest.mark.parametrize("varying", ["", "m", "n", "k", "mnk"], ids=lambda axes: axes or "uniform")
@pytest.mark.parametrize("transposes", [(a, b) for a in (False, True) for b in (False, True)], ids=str)
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_every_pattern_and_transpose(chip, varying, transposes, fp8):
    a, b, out = flat_product(
        chip, varying, dtypes=FP8 if fp8 else (torch.bfloat16,) * 2, transposes=transposes
    )
    options = {"scale_a": chip.scales(3), "scale_b": chip.scales(1), "config": SMALL_FP8} if fp8 else {}
    assert check_groups(a, b, out=out, **PLAIN | options) is out
    assert_gaps_untouched(out)


@pytest.mark.parametrize("scheduler", [None, Dynamic(), SplitK(2), StreamK()], ids=str)
def test_every_scheduler_with_the_whole_epilogue(chip, scheduler):
    shapes = [(70, 72, 640), (0, 8, 8), (9, 16, 0), (130, 8, 72)]
    a, b, out = flat_product(chip, "mnk", shapes)
    c = grouped(chip, [chip.integers(m, n) for m, n, _ in shapes], transposed=True)
    bias = grouped(chip, [chip.integers(1, n) for _, n, _ in shapes], (False, True), gaps=0)
    options = {"c": c, "alpha": chip.scales(4), "beta": chip.scales(4), "bias": bias, "activation": "relu"}
    check_groups(a, b, **options, out=out, scheduler=scheduler, config=scheduler and SMALL)


@pytest.mark.parametrize("transposes", [(False, True), (True, False)], ids=str)
def test_groups_off_alignment_are_right(chip, transposes):
    shapes = [(70, 13, 67), (16, 16, 16), (1, 1, 1), (3, 66, 5)]
    a, b, out = flat_product(chip, "mnk", shapes, transposes=transposes, gaps=1)
    check_groups(a, b, out=out, **PLAIN)
    assert_gaps_untouched(out)


@pytest.mark.parametrize("transposes", [(False, False), (True, True)], ids=str)
def test_equal_fp8_groups_that_are_not_k_major(chip, transposes):
    a, b, _ = flat_product(chip, "", [(24, 40, 144)] * 3, FP8, transposes, gaps=0)
    check_groups(a, b, config=SMALL_FP8, scheduler=Persistent())


def test_a_cluster_passes_aligned_and_unaligned_groups(chip):
    side = chip.size(1408, 136)
    a, b, out = flat_product(
        chip, "mnk", [(side, 72, 384), (9, 11, 13), (side, 8, 256)], transposes=(False, False)
    )
    check_groups(a, b, out=out, config=ck.Config((128, 64, 64), (2, 1)), scheduler=Persistent())


@pytest.mark.parametrize("varying", ["", "m", "n", "k"], ids=lambda axes: axes or "uniform")
def test_a_new_output_follows_the_operands(chip, varying):
    a, b, _ = flat_product(chip, varying, gaps=0)
    out = check_groups(a, b, **PLAIN)
    assert (out.shape, out.first_dims, out.last_dims) == ((a.shape[0], b.shape[1]), a.first_dims, b.last_dims)


def test_a_new_output_follows_c_where_both_dimensions_vary(chip):
    a, b, c = flat_product(chip, "mn")
    assert check_groups(a, b, c=c, **PLAIN).offsets is c.offsets


def test_accumulating_into_a_transposed_output(chip):
    a, b, _ = flat_product(chip, "k")
    out = grouped(chip, [chip.integers(48, 48, dtype=torch.float32) for _ in range(3)], (False, False), True)
    check_groups(a, b, c=out, beta=1.0, out=out, **PLAIN)


def test_the_output_may_be_an_input(chip):
    a, b, _ = flat_product(chip, "", [(16, 136, 136)] * 5)
    check_groups(a, b, out=a, **PLAIN)


@pytest.mark.parametrize("n", [48, 72])
def test_swiglu(chip, n):
    a, b, _ = flat_product(chip, "m", [(m, n, 24) for m in (3, 0, 70)], transposes=(False, False))
    check_groups(a, b, bias=chip.integers(3, n), activation="swiglu", **PLAIN)


@pytest.mark.parametrize("blocks", [False, True], ids=["row", "block"])
def test_scales_for_each_group(chip, blocks):
    rows, n, k = (70, 0, 5), 144, 272
    a, b, _ = flat_product(chip, "m", [(m, n, k) for m in rows], FP8)
    scale_a = grouped(chip, [chip.scales(m, 3 if blocks else 1) for m in rows], (True, False), gaps=1)
    scale_b = chip.scales(3, 3, 2) if blocks else chip.scales(1, n)
    check_groups(a, b, scale_a=scale_a, scale_b=scale_b, config=SMALL_FP8, scheduler=Persistent())


def test_more_groups_than_lanes(chip):
    shapes = [(i % 3, 8, 8) for i in range(chip.size(2000, 70))]
    check_groups(*flat_product(chip, "m", shapes, gaps=0)[:2], **PLAIN)


def test_no_groups_and_no_depth(chip):
    none = ck.GroupedTensor(chip.nans(0), (0, 8), first_dims=chip.indices([]))
    assert ck.grouped_gemm(none, ck.GroupedTensor(chip.nans(0), (8, 8))).unbind() == []
    check_groups(*flat_product(chip, "k", [(24, 16, 0)] * 3, gaps=0)[:2], **PLAIN)


def test_sizes_are_read_at_each_launch(chip):
    splits = chip.indices([3, 3])
    a = ck.GroupedTensor(chip.integers(10, 32, layout="packed"), (10, 32), first_dims=splits)
    b = ck.GroupedTensor(chip.integers(2, 16, 32, layout="packed"), (16, 32)).mT
    out = check_groups(a, b, **PLAIN)
    assert_exact(out.data.view(10, 16)[6:], torch.zeros(4, 16, device=chip.device))
    if not chip.simulated:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = ck.grouped_gemm(a, b, **PLAIN)
    for sizes in ([1, 9], [0, 0], [10, 0]):
        splits.copy_(torch.tensor(sizes))
        if chip.simulated:
            out = ck.grouped_gemm(a, b, **PLAIN)
        else:
            graph.replay()
        for got, want in zip(out.unbind(), expected_groups(a, b), strict=True):
            assert_exact(got, want)


def test_hints_steer_the_choice():
    rows = torch.empty(8, dtype=torch.int32, device="meta")
    a = ck.GroupedTensor(torch.empty(32768, 512, dtype=torch.bfloat16, device="meta"), (32768, 512), rows)
    b = ck.GroupedTensor(torch.empty(8, 1024, 512, dtype=torch.bfloat16, device="meta"), (1024, 512)).mT
    with ck.dry_run(compile=False) as choices:
        ck.grouped_gemm(a, b)
        ck.grouped_gemm(a, b, config=ck.Config(avg_m=4))
    assert [choice.problem.group_shapes[0] for choice in choices] == [(4096, 1024, 512), (4, 1024, 512)]
    assert choices[1].config.tile[0] < choices[0].config.tile[0]


@pytest.mark.parametrize("widths", [(128, 256, 136), (8, 128, 64)], ids=str)
def test_one_block_of_k_has_block_or_row_scales_though_n_varies(chip, widths):
    a, b, _ = flat_product(chip, "n", [(24, n, 128) for n in widths], FP8, gaps=0)
    blocks = [chip.scales(1, -(-n // 128)) for n in widths]
    for scales in (blocks, [chip.scales(1, n) for n in widths]):
        scale_b = grouped(chip, scales, (False, scales is not blocks or max(widths) > 128), gaps=0)
        options = {"scale_a": chip.scales(3, 24, 1), "scale_b": scale_b}
        check_groups(a, b, **options, config=SMALL_FP8, scheduler=Persistent())


def test_a_stack_of_single_scales(chip):
    a, b, _ = flat_product(chip, "m", dtypes=FP8)
    check_groups(
        a, b, scale_a=chip.scales(3, 1, 1), scale_b=chip.scales(3, 1, 1), **PLAIN | {"config": SMALL_FP8}
    )


def test_outputs_may_lie_in_any_order(chip):
    a, b, out = flat_product(chip, "m", [(i % 2, 8, 8) for i in range(70)])
    out.offsets.copy_(8 * (torch.arange(70) // 2 * 3 % 35))  # end to end, and the empty ones among them
    check_groups(a, b, out=out, **PLAIN)


def test_a_group_outside_the_data_has_no_view():
    outside = ck.GroupedTensor(torch.ones(16), (2, 2), offsets=torch.tensor([0, -8]))
    with pytest.raises(ValueError, match="group 1 is 2 x 2 at -8"):
        outside.unbind()


def test_pack_and_transpose():
    matrices = [torch.randn(m, 4) for m in (2, 0, 5)]
    packed = ck.GroupedTensor.pack(matrices)
    assert (len(packed), packed.shape, packed.fixed, packed.mT.fixed) == (3, (7, 4), (None, 4), (4, None))
    assert all(torch.equal(x, y.mT) for x, y in zip(packed.mT.unbind(), matrices, strict=True))
    assert all(torch.equal(x, y) for x, y in zip(packed.mT.mT.unbind(), matrices, strict=True))
