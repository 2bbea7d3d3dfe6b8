"""What a reduction holds at the edges, and that its bits repeat."""

import math

import cutlass
import cutlass.cute as cute
import pytest
import torch
from support import Case, Size, assert_exact
from support.epilogues import check_chain

import cute_kernels as ck
from cute_kernels.epilogues import Read, Reduce, Write, epilogue
from cute_kernels.schedulers import Dynamic, Persistent, SplitK

F32 = torch.float32


@epilogue(result=False, rows=Reduce("m", "logsumexp"), peaks=Reduce("m", "max"), lse=Reduce("m", "logsumexp"))
@cute.jit
def squashed(x):
    return dict(rows=cute.math.tanh(x), peaks=x, lse=x)


@epilogue(rows=Reduce("m", "add"), columns=Reduce("gn", "add"), total=Reduce("g", "logsumexp"))
def sums(x):
    return x, dict(rows=x * x, columns=x * x, total=x * 1e-3)


def test_padding_gives_no_term_and_values_that_are_not_finite_pass_on(chip):
    a, b, c = (
        chip.ones(4, 8),
        chip.put(torch.full((8, 130), -2.5), torch.bfloat16, "column"),
        chip.put(torch.zeros(4, 130)),
    )
    c[1, 129], c[2], c[3, 7] = math.nan, -math.inf, math.inf
    found = {name: chip.nans(4, dtype=F32) for name in squashed.arguments}
    config = ck.Config(tile=(64, 128, 64), cluster=(1, 1), swap_ab=False)
    assert ck.gemm(a, b, c=c, epilogue=squashed(**found), config=config) is None
    assert found["rows"][0].item() == pytest.approx(math.log(130) - 1, rel=1e-5)
    assert_exact(found["peaks"], a.new_tensor([-20, math.nan, -math.inf, math.inf]))
    assert_exact(found["lse"][1:], found["peaks"][1:])


def test_every_output_of_a_split_tile_is_that_of_the_whole_one(chip):
    @epilogue(bias=Read("n"), before=Write())
    def biased(x, bias):
        return x + bias, dict(before=x)

    a, b = chip.integers(128, 4096, most=1), chip.integers(4096, 128, layout="column", most=1)
    bias, before = chip.put(torch.arange(128.0)), chip.nans(128, 128, dtype=F32)
    config = ck.Config(tile=(128, 128, 64), cluster=(1, 1), swap_ab=False, pingpong=False)
    d = ck.gemm(
        a, b, epilogue=biased(bias=bias, before=before), scheduler=SplitK(4), config=config, out_dtype=F32
    )
    assert_exact(before, a.double() @ b.double())
    assert_exact(d, before + bias)


def test_with_batch_invariant_a_group_has_the_same_bits_in_any_batch_and_kernel(chip):
    x, w = chip.noise(120, 64), chip.noise(2, 64, 88, layout="column")

    def of_second_group(first, form, scheduler):
        found = {"rows": (120 - first,), "columns": (2, 88), "total": (2,)}
        found = {name: chip.nans(*shape, dtype=F32) for name, shape in found.items()}
        config = Case(form=form).config(chip, batch_invariant=True)
        offs = chip.indices([50 - first, 120 - first])
        ck.grouped_mm(x[first:], w, offs=offs, epilogue=sums(**found), config=config, scheduler=scheduler)
        return torch.cat([found["rows"][-70:], found["columns"][1], found["total"][1:]])

    bits = of_second_group(0, "single", Persistent())
    assert bits.isfinite().all()
    assert torch.equal(of_second_group(13, "single", Persistent()), bits)
    assert torch.equal(of_second_group(27, "swapped", Dynamic()), bits)


def test_without_terms_it_holds_its_neutral_value(chip):
    case = Case("ragged-m")
    for size in (
        Size(0, 16, 8, (0, 0)),
        Size(8, 0, 8, (3, 8)),
        Size(8, 16, 8, (0, 0)),
        Size(8, 16, 0, (0, 5)),
    ):
        check_chain(chip, case.arguments(chip, size), [sums])


def test_tiles_that_a_space_skips_give_no_term(chip):
    class FirstTile(ck.schedulers.Dense):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.tiles = cutlass.Int32(1)

    a, b = chip.integers(72, 16), chip.integers(16, 40, layout="column")
    found = {
        name: chip.nans(*shape, dtype=F32)
        for name, shape in {"rows": (72,), "columns": (1, 40), "total": (1,)}.items()
    }
    config = ck.Config(tile=(64, 32, 64), cluster=(1, 1), swap_ab=False, space=FirstTile)
    d = ck.gemm(a, b, epilogue=sums(**found), config=config).double()
    assert d[:64, :32].any() and not d[64:].any()
    assert_exact(found["rows"], (d * d).sum(1))
    assert_exact(found["columns"][0], (d * d).sum(0))
