"""grouped_gemm on two lists of matrices."""

import dataclasses
import itertools
import random

import pytest
import torch
from support import assert_exact
from support.groups import SMALL, SMALL_FP8, check_groups, expected_groups, operands

import cute_kernels as ck
from cute_kernels.schedulers import Dynamic, Persistent, SplitK, StreamK

SHAPES = [
    (130, 72, 136),
    (0, 8, 8),
    (5, 136, 64),
    (40, 24, 0),
    (33, 17, 21),
    (8, 0, 8),
    (1, 1, 1),
    (64, 64, 700),
]
FP8 = torch.float8_e4m3fn, torch.float8_e5m2
PLAIN = {"config": SMALL, "scheduler": Persistent()}


@pytest.mark.parametrize(
    "scheduler", [None, Persistent(), Dynamic(), SplitK(3), StreamK(), StreamK(False)], ids=str
)
def test_every_scheduler(chip, scheduler):
    result = check_groups(*operands(chip, SHAPES), scheduler=scheduler, config=scheduler and SMALL)
    assert [x.dtype for x in result] == [torch.bfloat16] * len(SHAPES)
    if chip.simulated:
        assert len(chip.simulator.launches) == 1


@pytest.mark.parametrize(
    ("config", "layouts"),
    [
        (ck.Config((128, 256, 64), (2, 1), swap_ab=False), ("row", "column")),
        (ck.Config((128, 128, 64), (2, 2), swap_ab=False), ("column", "row")),
        (ck.Config((32, 128, 64), (1, 2), swap_ab=True), ("row", "row")),
    ],
    ids=["wide", "square", "swapped"],
)
def test_a_cluster_never_spans_two_groups(chip, config, layouts):
    side = chip.size(1408, 136)
    shapes = [(side, side, 384), (side, 8, 256), (3, side + 128, 72), (300, 24, 8)]
    check_groups(*operands(chip, shapes, layouts=layouts), config=config, scheduler=Persistent())


def test_groups_in_mixed_layouts(chip):
    layouts = ["row", "column", "unaligned", "odd-row", "odd-column", "spread", "packed"]
    a = [chip.integers(70 if layout == "row" else 20, 27, layout=layout) for layout in layouts]
    b = [chip.integers(27, 90 if layout == "column" else 24, layout=layout) for layout in layouts[::-1]]
    a[-1] = a[-1][:1].expand(20, 27)
    out = [chip.nans(len(x), y.shape[1], layout=layout) for x, y, layout in zip(a, b, layouts, strict=True)]
    result = check_groups(a, b, out=out, **PLAIN)
    assert all(x is y for x, y in zip(result, out, strict=True))


def test_column_major_fp32_outputs_accumulate(chip):
    out = [chip.integers(m, n, dtype=torch.float32, layout="column") for m, n, _ in SHAPES]
    check_groups(*operands(chip, SHAPES, (torch.float16,) * 2), c=out, beta=1.0, out=out, **PLAIN)


def test_tf32(chip, tf32):
    check_groups(*operands(chip, SHAPES[:5], (torch.float32,) * 2), scheduler=Persistent())


def test_the_whole_epilogue_after_a_fixup(chip):
    groups = len(SHAPES)
    c = [chip.integers(m, n) for m, n, _ in SHAPES]
    beta = chip.scales(groups)
    beta[0], c[0][:] = 0, torch.nan
    bias = [chip.integers(n, layout="spread") for _, n, _ in SHAPES]
    options = {"c": c, "alpha": chip.scales(groups), "beta": beta, "bias": bias, "activation": "relu"}
    check_groups(*operands(chip, SHAPES), **options, config=SMALL, scheduler=StreamK())


@pytest.mark.parametrize("stacked", [False, True])
def test_a_bias_tensor_serves_groups_of_one_width(chip, stacked):
    bias = chip.integers(*(3,) * stacked, 24)
    check_groups(*operands(chip, [(3, 24, 8), (70, 24, 40), (9, 24, 0)]), bias=bias, **PLAIN)


@pytest.mark.parametrize("widths", [(16, 112, 48), (2, 70, 36)], ids=["aligned", "odd"])
def test_swiglu_halves_each_group(chip, widths):
    shapes = [(20 + n, n, 40) for n in widths]
    bias = [chip.integers(n) for n in widths]
    check_groups(*operands(chip, shapes, layouts=("row", "row")), bias=bias, activation="swiglu", **PLAIN)


@pytest.mark.parametrize("recipe", ["tensor", "group", "listed", "row", "block"])
def test_fp8(chip, recipe):
    shapes = [(70, 200, 300), (1, 1, 16), (0, 8, 8), (9, 40, 0), (33, 130, 129)]
    scale_a, scale_b = {
        "tensor": lambda: (chip.scales(1), chip.scales(1, 1)),
        "group": lambda: (chip.scales(5), chip.scales(5)),
        "listed": lambda: ([chip.scales(1) for _ in shapes], [chip.scales(1) for _ in shapes]),
        "row": lambda: ([chip.scales(m, 1) for m, _, _ in shapes], [chip.scales(1, n) for _, n, _ in shapes]),
        "block": lambda: (
            [chip.scales(m, -(-k // 128), layout="column") for m, _, k in shapes],
            [chip.scales(-(-k // 128), -(-n // 128)) for _, n, k in shapes],
        ),
    }[recipe]()
    a, b = operands(chip, shapes, FP8, ("column", "row") if recipe == "row" else ("row", "column"))
    options = {"scale_a": scale_a, "scale_b": scale_b, "out_dtype": torch.float32}
    check_groups(
        a, b, **options, config=SMALL_FP8, scheduler=StreamK() if recipe == "block" else Persistent()
    )


def test_swiglu_with_block_scales(chip):
    shapes = [(9, 256, 144), (3, 512, 16)]
    scale_a = [chip.scales(m, -(-k // 128)) for m, _, k in shapes]
    scale_b = [chip.scales(-(-k // 128), n // 128) for _, n, k in shapes]
    options = {"scale_a": scale_a, "scale_b": scale_b, "activation": "swiglu", "scheduler": Persistent()}
    check_groups(*operands(chip, shapes, FP8), **options)


def test_nothing_to_multiply(chip):
    assert ck.grouped_gemm([], []) == []
    check_groups(*operands(chip, [(0, 8, 8), (8, 0, 8)]), **PLAIN)
    check_groups(*operands(chip, [(24, 16, 0), (3, 5, 0)]), **PLAIN)


def test_an_output_may_be_another_groups_input(chip):
    a, b = operands(chip, [(64, 64, 64)] * 9)
    check_groups(a, b, out=a[1:] + a[:1], **PLAIN)


@pytest.mark.parametrize("stages", [2, None])
def test_descriptors_outlive_their_loads(chip, stages):
    """One CTA passes many groups of one step each, so it goes round its descriptor slots at full speed."""
    draw = random.Random(0).randint
    shapes = [(draw(0, 70), 8 * draw(1, 9), 8 * draw(0, 8)) for _ in range(chip.size(1500, 40))]
    a, b = operands(chip, shapes)
    config = dataclasses.replace(SMALL, stages=stages, sm_count=chip.size(4, 1))
    first = check_groups(a, b, config=config, scheduler=Persistent())
    flat = torch.cat([x.flatten() for x in first])
    sizes = [x.numel() for x in first]
    again = torch.empty_like(flat)
    out = [x.view(y.shape) for x, y in zip(again.split(sizes), first, strict=True)]

    def run():
        again.fill_(torch.nan)
        ck.grouped_gemm(a, b, out=out, config=config, scheduler=Persistent())

    repeat = run if chip.simulated else _captured(run).replay
    for _ in range(chip.size(1000, 1)):
        repeat()
        assert torch.equal(again, flat)


def _captured(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def test_a_graph_replays_after_other_calls(gpu):
    a, b = operands(gpu, SHAPES)
    out = [gpu.nans(m, n) for m, n, _ in SHAPES]
    graph = _captured(lambda: ck.grouped_gemm(a, b, out=out))
    others = operands(gpu, [(200, 304, 4096)] * 40)
    for _ in range(3):
        check_groups(*others)
        _captured(lambda: ck.grouped_gemm(*others)).replay()
        for x in itertools.chain(a, b):
            x.copy_(gpu.integers(*x.shape))
        graph.replay()
        for got, want in zip(out, expected_groups(a, b), strict=True):
            assert_exact(got, want)


def test_a_call_never_waits_for_the_gpu(gpu):
    a, b = operands(gpu, SHAPES)
    expected = check_groups(a, b)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [ck.grouped_gemm(a, b) for _ in range(50)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(x, y) for result in results for x, y in zip(result, expected, strict=True))


def test_torch_compile_steps_around_it(chip):
    a, b = operands(chip, SHAPES[:3])
    compiled = torch.compile(lambda a, b: [2 * x for x in ck.grouped_gemm(a, b, **PLAIN)], backend="eager")
    for got, want in zip(compiled(a, b), expected_groups(a, b), strict=True):
        assert_exact(got / 2, want)


def test_k_slices_share_each_groups_own_k(chip):
    config = dataclasses.replace(SMALL, cluster_k=3 if chip.hopper else 1)
    check_groups(*operands(chip, SHAPES), alpha=2.0, config=config, scheduler=Persistent())
