"""Products of two FP8 `Quantized` operands, and `precision="fp8"`, which quantises for each product."""

import itertools

import pytest
import torch
from support import assert_exact, multiply, reference
from support.authored import Counting, Waiting
from support.quantizing import dequantized
from support.reference import spans
from support.weights import weights
from torch.fx.experimental.proxy_tensor import make_fx

import cute_kernels as ck

F32 = torch.float32
FORMATS = ["fp8_row", "fp8_1x128", "fp8_128x128"]
TILED = dict(config=ck.Config((128, 64, 128), (1, 1), swap_ab=False), scheduler=ck.schedulers.Persistent())


@pytest.fixture(autouse=True)
def one_thread():
    """The simulator stands in only for the thread that started it."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMATS, repeat=2)))
def test_any_two_formats_with_gathered_rows(hopper, first, second):
    (a, plain_a), (b, plain_b) = weights(hopper, first, 140, 272), weights(hopper, second, 2, 136, 272)
    options = dict(offs=hopper.indices([5, 30]), gather=hopper.indices(torch.randint(-1, 140, (33,))))
    found = ck.grouped_mm(a.mT, b, out_dtype=F32, **options, **TILED)
    assert_exact(found, reference(plain_a.mT, plain_b, **options))


def assert_close(found, exact):
    """Hopper's tensor cores sum each step of 128 in fewer bits than fp32."""
    assert (found.double().cpu() - exact).norm() <= 2**-8 * exact.norm()


def by_rows(x):
    return dequantized(x, "fp8_1x128")


def by_blocks(x):
    return dequantized(x, "fp8_128x128")


@pytest.mark.sanitizer
def test_all_three_products_follow_the_recipe(chip):
    x, w = chip.noise(60, 136).requires_grad_(), chip.noise(3, 144, 136).requires_grad_()
    offs, gather = chip.indices([44, 44, 190]), chip.indices(torch.randint(60, (200,)), torch.int64)
    y = ck.grouped_mm(x, w.mT, offs=offs, gather=gather, precision="fp8")
    y.backward(d_y := chip.noise(200, 144))
    rows, offs, groups = x[gather].cpu(), offs.cpu(), spans(offs, 200)
    assert y.dtype == x.dtype
    assert_close(y, reference(by_rows(rows), by_blocks(w).mT, offs=offs))
    d_rows = reference(by_rows(d_y), by_blocks(w), offs=offs)
    assert_close(x.grad, torch.zeros(60, 136).double().index_add(0, gather.cpu(), d_rows))
    for found, group in zip(w.grad, groups, strict=True):
        empty = group.start == group.stop
        assert_close(
            found, torch.zeros(144, 136) if empty else by_rows(d_y[group].mT) @ by_rows(rows[group].mT).mT
        )


def test_no_scale_of_a_weight_s_gradient_mixes_two_groups(hopper):
    x, d_y, offs = hopper.ones(70, 16), hopper.ones(70, 24), hopper.indices([44, 64])
    x[:44], x[64:], d_y[64:] = 2.0**40, torch.nan, torch.nan
    found = ck.grouped_mm(x.mT, d_y, offs=offs, precision="fp8")
    assert [each.unique().tolist() for each in found] == [[44 * 2.0**40], [20]]


def test_a_changed_weight_is_never_used_stale(hopper):
    x, w = hopper.ones(128, 128).requires_grad_(), hopper.ones(128, 128).zero_().requires_grad_()
    for value in (0, 1):
        w.data.fill_(value)  # which autograd does not hear of
        y = ck.gemm(x, w.mT, precision="fp8")
        found = torch.autograd.grad(y, [x, w], torch.ones_like(y))
        assert [each.unique().tolist() for each in (y, *found)] == [[128 * value], [128 * value], [128]]


def test_a_graph_replays_with_a_changed_weight(gpu):
    x, w = gpu.ones(128, 128), gpu.ones(128, 128).zero_()
    ck.gemm(x, w.mT, precision="fp8")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ck.gemm(x, w.mT, precision="fp8")
    w.fill_(1)
    graph.replay()
    assert y.unique().tolist() == [128]


def test_quantised_weights_and_halves_that_cut_their_blocks(hopper):
    (b, plain), x = weights(hopper, "fp8_128x128", 272, 136), hopper.noise(20, 136, dtype=torch.float16)
    found = ck.gemm(x, b, precision="fp8", activation="swiglu", alpha=2**-6)
    assert found.dtype == torch.float16
    assert_close(found, reference(by_rows(x), plain.cpu(), activation="swiglu", alpha=2**-6))


@pytest.mark.slow
def test_compile_without_a_break_forward_and_backward(hopper):
    def function(x, w):
        return ck.gemm(x, w.mT, precision="fp8")

    given = [hopper.noise(128, 128, layout="packed").requires_grad_() for _ in range(2)]
    results = [
        each(*given) for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager"))
    ]
    eager, compiled = ([y, *torch.autograd.grad(y, given, y.detach())] for y in results)
    assert all(map(torch.equal, eager, compiled))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_mistakes():
    x, w = meta(4, 128), meta(64, 128)
    rows, mx, int4 = (ck.Quantized.from_float(w, name) for name in ("fp8_1x128", "mxfp8", "int4"))
    for a, b, options, error, message in [
        (x, w.mT, dict(precision="fp4"), ValueError, "None or one of fp8, mxfp8"),
        (x, w.mT, dict(precision="mxfp8"), TypeError, "needs Quantized weights"),
        (x.float(), w.mT.float(), dict(precision="fp8"), TypeError, "bfloat16 or float16, not torch.float32"),
        (x.byte(), w.mT, dict(precision="fp8"), TypeError, "bfloat16 or float16, not torch.uint8"),
        ([1], w.mT, dict(precision="fp8"), TypeError, "a must be a tensor"),
        (x, w, dict(precision="fp8"), ValueError, "K = 128 rows"),
        (x, int4.mT, dict(precision="fp8"), TypeError, "no chip multiplies fp8_1x128 by int4"),
        (x, mx.mT, dict(precision="mxfp8"), TypeError, "Hopper multiplies fp8_1x128 by fp8_128x128"),
        (rows, rows.mT, dict(precision="fp8"), TypeError, "quantises a 16-bit a"),
        (rows, w.mT, {}, TypeError, "needs a Quantized b"),
        (rows, ck.Quantized.from_float(w, "fp8_128x128").mT, dict(epilogue=3), TypeError, "epilogue must be"),
        (rows.mT, rows.mT, {}, ValueError, "pass a itself"),
        (rows, mx.mT, {}, TypeError, "Blackwell also mxfp8 by mxfp8"),
    ]:
        with ck.dry_run(compile=False), pytest.raises(error, match=message):
            multiply(a, b, **options)


def test_no_launch_of_ours_slips_past_a_hook():
    x, index = meta(4, 128), meta(4, dtype=torch.int32)
    rows, w = (
        ck.Quantized.from_float(x, "fp8_1x128"),
        ck.Quantized.from_float(meta(4, 64, 128), "fp8_128x128").mT,
    )
    waiting, counting = (
        ck.Config(hooks=x) for x in (Waiting(index), Counting(meta(8, 2, dtype=torch.int32)))
    )
    with ck.dry_run(compile=False):
        assert ck.grouped_mm(rows, w, offs=index, config=waiting).shape == (4, 64)
        for a, options, message in [
            (x, dict(precision="fp8", config=waiting), "before_loads"),
            (rows, dict(gather=index, config=waiting), "before_loads"),
            (x, dict(out_format="mxfp8", config=counting), "after_stores"),
        ]:
            with pytest.raises(ValueError, match=message):
                ck.grouped_mm(a, w, offs=index, **options)


@pytest.mark.parametrize("format", ["fp8_row", "fp8_128x128"])
@pytest.mark.parametrize("width", [192, 768, 2880])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_layer_of_any_width_has_kernels(arch, width, format):
    up, down = (ck.Quantized.from_float(meta(8, *x), format).mT for x in ((2 * width, 512), (512, width)))
    with ck.dry_run(arch, compile=False) as choices:
        ck.moe.experts(
            meta(128, 512), meta(128, 2, dtype=torch.int32), meta(128, 2), up, down, precision="fp8"
        )
    assert [x.spec.a.dtype.width for x in choices] == [8, 8]


@pytest.mark.parametrize("format", ["fp8_1x128", "nvfp4"])
def test_from_float_can_be_traced(format):
    def function(x):
        return ck.Quantized.from_float(x, format, outer=x[0, 0] if format == "nvfp4" else None).buffers

    x = torch.rand(4, 128) + 1
    for traced in (
        make_fx(function, tracing_mode="fake")(x),
        torch.compile(function, fullgraph=True, backend="eager"),
    ):
        assert all(map(torch.equal, traced(x), function(x)))


@pytest.mark.parametrize("line", ["row", "column"])
def test_a_group_s_index_past_the_end_fails_as_in_16_bits(simulated, line, monkeypatch):
    if not simulated.hopper:
        pytest.skip("the check is the same on both chips")
    x, gather = simulated.ones(4, 16), simulated.indices([0, -1, 4, 2**32], torch.int64)
    a, b = (x, simulated.ones(2, 24, 16).mT) if line == "row" else (x.mT, simulated.ones(4, 24))

    def run(*ends):
        return ck.grouped_mm(a, b, offs=simulated.indices(ends), gather=gather, precision="fp8")

    assert run(1, 2).unique().tolist() == [0, 16 if line == "row" else 1]
    with pytest.raises(RuntimeError, match=f"past the last {line} of a"):
        run(1, 3)
    monkeypatch.setenv("CUTE_KERNELS_CHECK", "1")
    for ends, message in [((1, 3), r"gather\[2\] is 4"), ((2, 1), r"offs\[1\] is 1")]:
        with pytest.raises(ValueError, match=message):
            run(*ends)


def test_a_lone_short_group_of_k_has_the_bits_that_it_has_beside_others(blackwell):
    x, d_y = blackwell.noise(200, 16), blackwell.noise(200, 16)
    options = dict(precision="fp8", out_dtype=F32, config=ck.Config(batch_invariant=True))
    alone = ck.grouped_mm(x[:100].mT, d_y[:100], offs=blackwell.indices([100]), **options)
    assert torch.equal(alone[0], ck.grouped_mm(x.mT, d_y, offs=blackwell.indices([100, 200]), **options)[0])


def test_no_groups_of_k(hopper):
    x = hopper.ones(300, 16)
    assert ck.grouped_mm(x.mT, x, offs=hopper.indices([]), precision="fp8").shape == (0, 16, 16)


def test_operands_that_were_checked_before_may_have_been_freed(hopper):
    x, gather = hopper.ones(4, 16), torch.zeros(4, dtype=torch.int64, device=hopper.device)
    w, options = hopper.ones(2, 24, 16).mT, dict(offs=hopper.indices([1, 2]), gather=gather, precision="fp8")
    ck.grouped_mm(x, w, **options)
    gather.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="gather has no memory"):
        ck.grouped_mm(x, w, **options)


class Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_arrays_of_another_library(hopper):
    (a, plain_a), (b, plain_b) = weights(hopper, "fp8_row", 33, 272), weights(hopper, "fp8_row", 2, 136, 272)
    options = dict(offs=hopper.indices([5, 30]), gather=hopper.indices(torch.randperm(33)))
    foreign = {name: Foreign(x) for name, x in options.items()}
    found = ck.grouped_mm(a.mT, b, out_dtype=F32, **foreign, **TILED)
    assert_exact(found, reference(plain_a.mT, plain_b, **options))
    x, w, outer = hopper.ones(33, 16), hopper.ones(2, 32, 16).mT, hopper.put([1 / 6])
    found = ck.grouped_mm(Foreign(x), w, precision="fp8", out_format="nvfp4", outer=Foreign(outer), **foreign)
    assert found.dequantize(torch.bfloat16).unique().tolist() == [0, 16]
