"""A mistake in an epilogue raises before any launch, and names the field."""

import cutlass.cute as cute
import pytest
import torch

import cute_kernels as ck
from cute_kernels.epilogues import Index, Read, Reduce, Write, epilogue, swiglu

M, N = 32, 48
SMALL = ck.Config(tile=(64, 32, 64), cluster=(1, 1), swap_ab=False)


@epilogue(scale=Read("m"), residual=Read("mn"), before=Write(), squares=Reduce("m", "add"))
@cute.jit
def measure(x, scale, residual):
    y = x * scale + residual
    return y, dict(before=x, squares=y * y)


@epilogue(result=False, total=Reduce("", "add"))
def summed(x):
    return dict(total=x)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def bound(**changes):
    given = dict(scale=meta(M), residual=meta(M, N), before=meta(M, N), squares=meta(M, dtype=torch.float32))
    return measure(**given | changes)


def gemm(chain, n=N, compile=False, **options):
    with ck.dry_run(compile=compile):
        return ck.gemm(meta(M, 64), meta(n, 64).mT, epilogue=chain, **options)


def experts(activation):
    ids = meta(4, 1, dtype=torch.int32)
    return ck.moe.experts(meta(4, 8), ids, meta(4, 1), meta(2, 8, 8), meta(2, 8, 8), activation=activation)


TOTAL = summed(total=meta(dtype=torch.float32))
MISTAKES = {
    "axes of a Read must be": lambda: Read("nm"),
    "must include n": lambda: Read("m", pair="halves"),
    "pair must be": lambda: Write(pair="thirds"),
    "op of a Reduce": lambda: Reduce("m", "min"),
    "axis of an Index": lambda: Index("k"),
    "with the parentheses": lambda: epilogue(abs),
    "before must be a Read": lambda: epilogue(before=Write),
    "would store nothing": lambda: epilogue(result=False),
    r"must take \(x, scale\)": lambda: epilogue(scale=Read("m"))(lambda x: x),
    r"must take \(gate, up\)": lambda: epilogue(pair="halves")(lambda x: x),
    "measure is missing residual, before": lambda: measure(scale=1, squares=2),
    "takes no tensor extra": lambda: bound(extra=meta(M)),
    "by name": lambda: summed(meta()),
    r"pass epilogue=summed\(total=": lambda: gemm(summed),
    "not function": lambda: gemm(lambda x: x),
    "pass an epilogue as epilogue=": lambda: gemm(None, activation=bound()),
    "excludes activation": lambda: gemm(bound(), activation="relu"),
    rf"scale of measure must have shape \({M},\)": lambda: gemm(bound(scale=meta(M, 1))),
    "before of measure must have shape": lambda: gemm(bound(before=meta(N, M))),
    "squares of measure must be torch.float32": lambda: gemm(bound(squares=meta(M))),
    "before of measure must be torch.bfloat16": lambda: gemm(bound(before=meta(M, N, dtype=torch.int32))),
    "scale of measure must be a tensor": lambda: gemm(bound(scale=2.0)),
    "residual of measure is on cpu": lambda: gemm(bound(residual=torch.zeros(M, N))),
    "residual of measure must be a tensor, not list": lambda: gemm(bound(residual=[1.0])),
    "elements of before of measure share": lambda: gemm(bound(before=meta(N).expand(M, N))),
    "scale of measure requires a gradient": lambda: gemm(bound(scale=meta(M).requires_grad_())),
    "an input requires a gradient": lambda: gemm(bound(), bias=meta(N).requires_grad_()),
    "leave out out": lambda: gemm(TOTAL, out=meta(M, N)),
    "must be the last": lambda: gemm([TOTAL, bound()]),
    "only one epilogue of a chain": lambda: gemm([swiglu(), swiglu()]),
    "epilogue swiglu halves N": lambda: gemm(swiglu(), n=47),
    "offs may not cut": lambda: ck.grouped_mm(
        meta(2, M, 64), meta(64, N), offs=meta(2, dtype=torch.int32), epilogue=swiglu()
    ),
    "for gemm and grouped_mm": lambda: ck.grouped_gemm([meta(M, 64)], [meta(64, N)], epilogue=bound()),
    "scale of measure is Read.*along g and n": lambda: experts(bound()),
    "total of summed is Reduce": lambda: experts(TOTAL),
    "row of <lambda> is Index": lambda: experts(epilogue(row=Index("m"))(lambda x, row: x)()),
    "pass activation=summed": lambda: experts(summed),
    "with this epilogue up must have twice": lambda: experts(swiglu()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_declaration_or_a_call(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(
    ("pair", "function", "message"),
    [
        (None, lambda x: x, "declares the output kept"),
        (None, lambda x: (x, dict(kept=x, other=x)), "returns 'other'"),
        (None, lambda x: dict(kept=x), r"must return its result and dict\(kept="),
        (None, lambda x: (None, dict(kept=x)), "a number as its result"),
        (None, lambda x: (x, dict(kept=(x, x))), "a number as kept"),
        ("halves", lambda x: (x, dict(kept=x)), "a 2-tuple as kept"),
    ],
)
def test_a_function_that_returns_the_wrong_thing(pair, function, message):
    wrong = epilogue(kept=Write(pair))(function)
    with pytest.raises((TypeError, ValueError), match=message):
        gemm(wrong(kept=meta(M, 2 * N if pair else N)), compile=True, config=SMALL)


def test_an_epilogue_that_is_too_large_for_the_tile():
    names = [f"copy{i}" for i in range(6)]
    copies = epilogue(**dict.fromkeys(names, Write()))(lambda x: (x, dict.fromkeys(names, x)))
    chain = copies(**{name: meta(M, N) for name in names})
    with pytest.raises(ValueError, match=r"too large for the tile: with copy0, copy1.*nearest valid"):
        gemm(chain, config=ck.Config(tile=(256, 192, 64)))
    assert gemm(chain).shape == (M, N)


def test_only_a_full_size_read_may_be_out_and_nothing_else_may_overlap_an_output(chip):
    a, b, wide = chip.integers(M, 64), chip.integers(64, N, layout="column"), chip.integers(M, 2 * N)
    left, right = wide.chunk(2, 1)
    given = dict(scale=chip.ones(M), residual=left, before=right, squares=chip.nans(M, dtype=torch.float32))
    sums = a.double() @ b.double()
    expected = sums + left
    assert ck.gemm(a, b, out=left, epilogue=measure(**given), config=SMALL) is left
    assert torch.equal(left.double(), expected) and torch.equal(right.double(), sums)
    kept = wide.clone()
    for out, changes, message in [
        (None, {"before": left}, "before of measure shares memory with residual"),
        (None, {"before": a[:, :N]}, "before of measure shares memory with a"),
        (right, {}, "before of measure shares memory with out"),
        (
            left,
            {"residual": wide[:, 8 : N + 8], "before": chip.nans(M, N)},
            "out shares memory with residual",
        ),
        (left, {"scale": wide[:, 0]}, "out shares memory with scale"),
    ]:
        with pytest.raises(ValueError, match=message):
            ck.gemm(a, b, out=out, epilogue=measure(**given | changes), config=SMALL)
    assert torch.equal(wide, kept)
