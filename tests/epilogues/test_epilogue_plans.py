"""When a call with an epilogue compiles, and what its kernel looks like."""

import cutlass.cute as cute
import torch
from support import assert_exact

import cute_kernels as ck
from cute_kernels.epilogues import Read, Reduce, Write, epilogue
from cute_kernels.runtime import jit

SMALL = ck.Config(tile=(64, 16, 64), cluster=(1, 1), swap_ab=False)
OFFSET = 1.0


@epilogue(gain=Read(""), rows=Read("m"))
@cute.jit
def shifted(x, gain, rows):
    return x * gain + rows + OFFSET


def test_other_tensors_compile_nothing_and_a_changed_function_does(chip, monkeypatch):
    def check(m, gain):
        a, b, rows = chip.integers(m, 16), chip.integers(16, 16), chip.integers(m)
        d = ck.gemm(a, b, epilogue=shifted(gain=gain, rows=rows), config=SMALL)
        assert_exact(d, a.double() @ b.double() * gain + rows[:, None] + OFFSET)

    check(8, 2.0)
    compiled = len(jit._binaries)
    check(8, -1.0)
    check(24, 3)
    assert len(jit._binaries) == compiled
    monkeypatch.setitem(globals(), "OFFSET", 5.0)
    check(8, 2.0)


def test_it_works_inside_an_autograd_function(chip):
    class Shifted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b, rows):
            return ck.gemm(a, b, epilogue=shifted(gain=2.0, rows=rows), config=SMALL)

        @staticmethod
        def backward(ctx, d_out):
            return None, None, d_out.sum(1)

    a, b, rows = chip.integers(8, 16), chip.integers(16, 16), chip.integers(8).clone().requires_grad_()
    d = Shifted.apply(a, b, rows)
    assert_exact(d.detach(), a.double() @ b.double() * 2 + rows.detach()[:, None] + OFFSET)
    assert torch.autograd.grad(d.sum(), rows)[0].eq(16).all()


def test_a_heavy_epilogue_gets_a_kernel_that_hides_it():
    @epilogue(residual=Read("mn"), before=Write(), squares=Reduce("m", "add"))
    def heavy(x, residual):
        return x + residual, dict(before=x, squares=x * x)

    a, squares = (
        torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta"),
        torch.empty(4096, device="meta"),
    )
    with ck.dry_run(compile=False) as choices:
        ck.gemm(a[:, :2048], a[:, :2048].mT, epilogue=heavy(residual=a, before=a, squares=squares))
    assert choices[0].spec.pingpong
    assert choices[0].problem.key.endswith(" direct epilogue:heavy")
