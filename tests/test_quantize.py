"""The FP8 quantisers, alone and as the operands of a product."""

import pytest
import torch

import cute_kernels as ck

BLOCKS = {
    ck.quantize_tensor: (130, 300),
    ck.quantize_rows: (1, 300),
    ck.quantize_row_blocks: (1, 128),
    ck.quantize_blocks: (128, 128),
}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("quantize", BLOCKS)
def test_each_block_fills_the_types_range(quantize, dtype):
    torch.manual_seed(0)
    (rows, columns), x = BLOCKS[quantize], (torch.randn(2, 130, 300) * torch.rand(2, 130, 1)).bfloat16()
    values, scales = quantize(x, dtype)
    assert (values.dtype, values.shape, values.is_contiguous()) == (dtype, x.shape, True)
    assert scales.shape == (
        (2,) if quantize is ck.quantize_tensor else (2, -(-130 // rows), -(-300 // columns))
    )
    scales = scales.view(2, 1, 1) if scales.ndim == 1 else scales
    for i, row in enumerate(range(0, 130, rows)):
        for j, column in enumerate(range(0, 300, columns)):
            place, scale = (1, slice(row, row + rows), slice(column, column + columns)), scales[1, i, j]
            block, info = values[place].float(), torch.finfo(dtype)
            assert block.abs().max() == info.max
            torch.testing.assert_close(block, x[place].float() / scale, rtol=info.eps / 2, atol=info.tiny)


@pytest.mark.parametrize("quantize", BLOCKS)
@pytest.mark.parametrize("shape", [(3, 5), (0, 5), (3, 0)])
def test_zeros_and_empty_matrices(quantize, shape):
    values, scales = quantize(torch.zeros(shape))
    assert torch.equal(values.float(), torch.zeros(shape)) and (scales > 0).all()


@pytest.mark.parametrize(
    ("for_a", "for_b"),
    [(ck.quantize_rows, ck.quantize_rows), (ck.quantize_row_blocks, ck.quantize_blocks)],
    ids=["row", "block"],
)
def test_a_product_takes_them_as_they_come(chip, for_a, for_b):
    x, w = torch.randn(40, 272, device=chip.device), torch.randn(136, 272, device=chip.device)
    (a, scale_a), (b, scale_b) = for_a(x), for_b(w)
    result = ck.gemm(a, b.mT, scale_a=scale_a, scale_b=scale_b.mT)
    exact = x.double() @ w.double().mT
    assert (result - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("quantize", BLOCKS)
@pytest.mark.slow
def test_a_gradient_does_not_go_missing(quantize, compiled):
    torch.compiler.reset()
    w, expected = torch.full((4, 16), 2.0, requires_grad=True), quantize(torch.full((4, 16), 2.0))
    quantize = torch.compile(quantize, fullgraph=True, backend="aot_eager") if compiled else quantize
    values, scales = quantize(w)
    assert torch.equal(values.float(), expected[0].float()) and torch.equal(scales, expected[1])
    with pytest.raises(ValueError, match="b in FP8 requires a gradient"):
        ck.gemm(expected[0], values.mT)
    with pytest.raises(ValueError, match="quantising has no gradient"):
        (values.float() * scales).sum().backward()
    with torch.no_grad():
        assert not any(x.requires_grad for x in quantize(w))


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("quantize", BLOCKS)
@pytest.mark.slow
def test_extents_that_only_the_device_knows_compile(quantize, device, backend):
    def function(x, rows):
        return quantize(x[: rows.item()])

    torch.compiler.reset()
    compiled, x = (
        torch.compile(function, fullgraph=True, backend=backend),
        torch.randn(300, 136, device=device),
    )
    for rows in torch.tensor([130, 256, 1, 0], device=device):
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            (values, scales), (right_values, right_scales) = compiled(x, rows), function(x, rows)
        torch.testing.assert_close(scales, right_scales)
        x.requires_grad_(device == "cpu")
        torch.testing.assert_close(values.float(), right_values.float(), rtol=0.126, atol=2**-9)


@pytest.mark.slow
def test_a_partial_block_under_inductor():
    torch.compiler.reset()
    x = torch.randn(200, 200)
    (values, scales), right = torch.compile(ck.quantize_row_blocks)(x), ck.quantize_row_blocks(x)
    torch.testing.assert_close((values.float(), scales), (right[0].float(), right[1]), rtol=0.126, atol=2**-9)


def test_scales_of_a_batch_are_never_ambiguous():
    values, scales = ck.quantize_tensor(torch.empty(4, 4, 16, device="meta"))
    assert scales.shape == (4, 1, 1)
    assert ck.gemm(values, values.mT, scale_a=scales, scale_b=scales).shape == (4, 4, 4)


def test_bad_arguments():
    with pytest.raises(TypeError, match="floating-point"):
        ck.quantize_rows(torch.ones(2, 2, dtype=torch.int32))
    with pytest.raises(ValueError, match="a matrix or a batch"):
        ck.quantize_rows(torch.ones(2))
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        ck.quantize_rows(torch.ones(2, 2), torch.float16)
