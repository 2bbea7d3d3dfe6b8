"""Quantising by each format's definition, written apart from the library's, and comparison by bytes."""

import math

import torch
from torch.nn import functional

from .weights import E2M1, E4M3

BLOCKS = {"fp8_row": (1, 0), "fp8_1x128": (1, 128), "fp8_128x128": (128, 128)}
BLOCKS |= {"mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}


def _spread(x, block, shape):
    return x.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def _peaks(x, block):
    padded = functional.pad(x.abs(), (0, -x.shape[-1] % block[1], 0, -x.shape[-2] % block[0]))
    return padded.unflatten(-1, (-1, block[1])).amax(-1).unflatten(-2, (-1, block[0])).amax(-2)


def _nearest_e2m1(ratios):
    """The even code wins a tie."""
    halfway, magnitudes = (E2M1[:7] + E2M1[1:8]).float() / 2, ratios.abs().contiguous()
    down, up = (torch.bucketize(magnitudes, halfway, right=x).to(torch.uint8) for x in (False, True))
    codes = down.where(down % 2 == 0, up) | ratios.signbit().to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def quantized(x, format, outer=None, block=None, dtype=E4M3):
    """On the CPU. Zero columns of a `block` are all of K."""
    x, block = x.detach().float().cpu(), block or BLOCKS[format]
    peaks = _peaks(x, block := (block[0], block[1] or x.shape[-1]))
    most = 6 if "fp4" in format else torch.finfo(dtype).max
    if format.startswith("fp8"):
        scales = divisors = (peaks / torch.tensor(most)).clamp(min=2.0**-126)
    elif format == "nvfp4":
        outer = outer.cpu().expand(x.shape[:-1])[..., None]
        scales = (
            (peaks / torch.tensor(6.0) / outer).clamp(2.0**-9, 448).where(peaks.isfinite(), math.nan).to(E4M3)
        )
        divisors = scales.float() * outer
    else:
        powers = (peaks.double() / most).log2().ceil().clamp(min=-127).where(peaks.isfinite(), math.nan)
        scales, divisors = (powers + 127).nan_to_num(255).to(torch.uint8), (2**powers).float()
    ratios = x / _spread(divisors, block, x.shape)
    values = _nearest_e2m1(ratios) if "fp4" in format else ratios.clamp(-most, most).to(dtype)
    return dict(values=values, scales=scales)


def dequantized(x, format):
    """For the FP8 formats, in fp64."""
    found, (rows, columns) = quantized(x, format), BLOCKS[format]
    return found["values"].double() * _spread(
        found["scales"].double(), (rows, columns or x.shape[-1]), x.shape
    )


def assert_same_bytes(found, expected):
    """NaNs may have either sign. Under a scale that is NaN, 4-bit codes may be anything."""
    found = {name: found[name].cpu() for name in expected}
    assert {k: (x.shape, x.dtype) for k, x in found.items()} == {
        k: (x.shape, x.dtype) for k, x in expected.items()
    }
    scales = expected["scales"]
    for name, x in expected.items():
        ignored = x.float().isnan() & found[name].float().isnan()
        if name == "values" and x.dtype == torch.uint8:
            spoilt = scales == 255 if scales.dtype == torch.uint8 else scales.float().isnan()
            ignored = spoilt.repeat_interleave(x.shape[-1] // scales.shape[-1], -1)
        bits = torch.int32 if x.itemsize == 4 else torch.uint8
        wrong = (found[name].view(bits) != x.view(bits)) & ~ignored
        assert not wrong.any(), (
            name,
            wrong.nonzero()[:5],
            found[name].float()[wrong][:5],
            x.float()[wrong][:5],
        )


def awkward(*shape, dtype=torch.float32):
    """Rows of very different sizes, with zeros of both signs, subnormals, ties, a NaN and an infinity."""
    x = torch.randn(shape) * 4.0 ** torch.randint(-6, 6, (*shape[:-1], 1))
    rows = x.view(-1, shape[-1])
    rows[0], rows[1], rows[2, ::3] = 0, rows[1].sign() * 2.0**-133, -0.0
    rows[3], rows[4] = torch.randn(shape[-1]) * 2.0**-120, torch.randn(shape[-1]) * 2.0**100
    rows[5] = torch.arange(shape[-1]) % 25 / 4
    rows[6] = (torch.arange(shape[-1]) % 64 + 1) * 7 * 3
    rows[-1, 3], rows[-2, -1] = math.nan, -math.inf
    return x.to(dtype)
