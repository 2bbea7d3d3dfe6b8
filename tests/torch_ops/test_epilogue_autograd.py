"""Gradients through `@epilogue(backward=...)`, against torch's autograd."""

import cutlass.cute as cute
import pytest
import torch
import torch.nn.functional as F
from support import assert_exact
from support.differentiable import affine, affine_in_torch, assert_near, leaves

import cute_kernels as ck
from cute_kernels.epilogues import Read, Reduce, Write, add_residual, clamped_swiglu, epilogue, geglu, swiglu

M, N, K = 24, 32, 16
ENDS = [9, 9, 20]


def groups_of(positions, device):
    return torch.searchsorted(torch.tensor(ENDS), torch.arange(positions), right=True).to(device)


def in_torch(form, a, b):
    """The product, and which of its elements are in a group."""
    if form == "dense":
        return a @ b, True
    if form == "counts":
        return a @ b, (torch.arange(M)[:, None] < torch.tensor(ENDS)[:, None, None]).to(a.device)
    each = torch.arange(3, device=a.device)[:, None, None]
    if form == "k":
        return (a * (groups_of(M, a.device) == each)) @ b, True
    groups = groups_of(M, a.device)[:, None] if form == "m" else groups_of(N, a.device)
    return (a @ b * (groups == each)).sum(0), groups < 3


@pytest.mark.parametrize(
    ("form", "shapes"),
    [
        ("dense", [(M, K), (K, N), (M, N)]),
        ("m", [(M, K), (3, K, N), (M, N)]),
        pytest.param("n", [(3, M, K), (K, N), (M, N)], marks=pytest.mark.slow),
        pytest.param("k", [(M, M), (M, N), (3, M, N)], marks=pytest.mark.slow),
        pytest.param("counts", [(3, M, K), (3, K, N), (3, M, N)], marks=pytest.mark.slow),
    ],
)
def test_every_gradient_is_exact(chip, form, shapes):
    given = leaves(chip, *shapes, (N,), (N,))
    (a, b, c, bias, scale), doubles = given, [x.detach().double().requires_grad_() for x in given]
    sums = chip.nans(M, dtype=torch.float32).detach()
    sizes = {} if form == "dense" else {"counts" if form == "counts" else "offs": chip.indices(ENDS)}
    product = ck.grouped_mm if sizes else ck.gemm
    d = product(a, b, c=c, bias=bias, epilogue=affine(scale=scale, shift=2.0, sums=sums), **sizes)

    x, live = in_torch(form, *doubles[:2])
    expected = affine_in_torch(x + doubles[2] + doubles[3], doubles[4], 2.0, live)
    seeds = [chip.integers(*x.shape, most=1, layout="packed") for x in expected]
    found = torch.autograd.grad([d, sums], given, [seeds[0], seeds[1].float()])
    wanted = torch.autograd.grad(expected, doubles, [x.double() for x in seeds])
    for pair in zip([d, sums, *found], [*expected, *wanted], strict=True):
        assert_exact(*(x.detach() for x in pair))


def clamped(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@pytest.mark.parametrize(
    ("unit", "function", "pair", "saves"),
    [
        (swiglu, lambda gate, up: F.silu(gate) * up, "halves", False),
        pytest.param(geglu, lambda gate, up: F.gelu(gate) * up, "halves", True, marks=pytest.mark.slow),
        pytest.param(clamped_swiglu, clamped, "adjacent", False, marks=pytest.mark.slow),
    ],
)
def test_the_gated_units(chip, unit, function, pair, saves):
    a, w = leaves(chip, (M, K), (N, K), most=2)
    saved = chip.nans(M, N) if saves else None
    d = ck.gemm(a, w.mT, epilogue=unit(pair=pair, saved=saved))
    x = a.double() @ w.double().mT
    expected = function(*(x.chunk(2, 1) if pair == "halves" else (x[:, ::2], x[:, 1::2])))
    seed = chip.integers(M, N // 2)
    found = torch.autograd.grad((d * seed).sum() + (saved.sum() if saves else 0), (a, w))
    assert_near(found, torch.autograd.grad((expected * seed).sum() + x.sum() * saves, (a, w)))


@pytest.mark.slow
def test_a_chain(chip):
    a, w, residual = given = leaves(chip, (M, K), (N, K), (M, N // 2))
    squares = torch.empty(M, device=chip.device)
    for _ in range(2):  # the second time, `squares` has a history
        d = ck.gemm(a, w.mT, epilogue=[swiglu(), add_residual(residual=residual, squares=squares)])
    gate, up = (a.double() @ w.double().mT).chunk(2, 1)
    y = F.silu(gate) * up + residual
    found = torch.autograd.grad(d.sum() + squares.sqrt().sum(), given)
    assert_near(found, torch.autograd.grad(y.sum() + y.norm(dim=1).sum(), given))


@epilogue(result=False, saved=Read("mn"), lse=Read("m"), d_lse=Read("m"), gradient=Write())
def softmax(x, saved, lse, d_lse):
    return dict(gradient=d_lse * cute.math.exp(saved - lse))


@epilogue(result=False, lse=Reduce("m", "logsumexp"), backward=softmax)
def logsumexp(x):
    return dict(lse=x)


@pytest.mark.slow
def test_an_epilogue_with_no_result(chip):
    a, b = leaves(chip, (M, K), (K, N))
    lse = torch.empty(M, device=chip.device)
    assert ck.gemm(a, b, epilogue=logsumexp(lse=lse)) is None
    expected = (a.double() @ b.double()).logsumexp(1)
    assert_near(torch.autograd.grad(lse.sum(), (a, b)), torch.autograd.grad(expected.sum(), (a, b)))


def test_a_training_loop_may_use_an_output_again(chip):
    a, w = leaves(chip, (M, K), (N, K))
    saved = chip.nans(M, N)
    first, second = (
        torch.autograd.grad(ck.gemm(a * a, w.mT, epilogue=geglu(saved=saved)).sum(), a)[0] for _ in range(2)
    )
    assert first.any() and torch.equal(first, second)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def differentiated(backward, pair=None, scale=None, kept=None, **options):
    """The result and the other output of a call whose `a` requires a gradient."""
    declare = epilogue(scale=Read("n"), kept=Write(), pair=pair, backward=backward)
    forward = declare(lambda x, *up, scale: (x, dict(kept=x)))
    scale, kept = meta(N) if scale is None else scale, meta(M, N) if kept is None else kept
    bound = forward(scale=scale, kept=kept)
    return ck.gemm(meta(M, K).requires_grad_(), meta(K, N), epilogue=bound, **options), kept


SAME = epilogue()(lambda x: x)
MISTAKES = {
    "has no backward=": lambda: differentiated(None),
    "no backward epilogue gives d_scale": lambda: differentiated(SAME, scale=meta(N).requires_grad_()),
    "kept of .* writes over it": lambda: differentiated(SAME, kept=meta(M, N).requires_grad_()),
    "written to out": lambda: differentiated(SAME, out=meta(M, N)),
    "does not read d_kept": lambda: differentiated(SAME)[1].sum().backward(),
    "no second derivatives": lambda: differentiated(SAME)[0].sum().backward(create_graph=True),
    "must declare result=False and gradient=": lambda: differentiated(SAME, pair="halves"),
    "other of .* must be named": lambda: differentiated(epilogue(other=Read("n"))(lambda x, other: x)),
    r"d_scale of .* must be Reduce\(axes='n', op='add'\)": lambda: differentiated(
        epilogue(d_scale=Reduce("n", "max"))(lambda x: (x, dict(d_scale=x)))
    ),
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("message", MISTAKES)
def test_a_gradient_that_is_not_given_raises(message):
    with ck.dry_run(compile=False), pytest.raises(ValueError, match=message):
        MISTAKES[message]()
