"""Gradients of the products, against autograd's own of a loop in fp64."""

import itertools

import pytest
import torch
from support import assert_exact, multiply, spans
from torch.autograd import forward_ad
from torch.nn import functional

import cute_kernels as ck

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "swiglu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}
M, N, K, G = 24, 32, 16, 3
FORMS = {  # the shapes of a, b and the result, and the sizes; some of every ragged axis is in no group
    "dense": ((M, K), (K, N), (M, N), {}),
    "batched": ((G, M, K), (G, K, N), (G, M, N), {}),
    "rows": ((M, K), (G, K, N), (M, N), {"offs": [5, 5, 19]}),
    "depth": ((M, K), (K, N), (G, M, N), {"offs": [3, 3, 13]}),
    "columns": ((G, M, K), (K, N), (M, N), {"offs": [7, 7, 29]}),
    "counts": ((G, M, K), (G, K, N), (G, M, N), {"counts": [7, 0, 24]}),
    "gather": ((4, K), (G, K, N), (8, N), {"offs": [3, 3, 7], "gather": [2, -1, 2, 0, -4, 2, 0, 999]}),
}


def loop(a, b, offs=None, counts=None, gather=None, c=None, bias=None, alpha=1, beta=0, activation=None):
    """The product, from operations that torch can differentiate."""
    if gather is not None:
        a = torch.stack([a[i] if 0 <= i < len(a) else torch.zeros_like(a[0]) for i in gather.tolist()])
    (m, k), n, batched = a.shape[-2:], b.shape[-1], a.ndim == b.ndim and (a.ndim == 3 or offs is not None)
    groups = len(offs) if offs is not None else len(a) if batched else 1
    boxes = [[slice(0, m), slice(0, n), slice(0, k)] for _ in range(groups)]
    axis = 0 if b.ndim == 3 else 1 if a.ndim == 3 else 2
    for g, span in enumerate([] if offs is None else spans(offs, (m, n, k)[axis])):
        boxes[g][axis] = span
    for g, count in enumerate([] if counts is None else counts.tolist()):
        boxes[g][0] = slice(0, min(count, m))

    def of_group(x, g, rank):
        return x[g] if isinstance(x, torch.Tensor) and x.ndim == rank else x

    parts = []
    for g, (rows, columns, depth) in enumerate(boxes):
        d = of_group(alpha, g, 1) * (of_group(a, g, 3)[rows, depth] @ of_group(b, g, 3)[depth, columns])
        d = d if c is None else d + of_group(beta, g, 1) * of_group(c, g, 3)[rows, columns]
        d = d if bias is None else d + of_group(bias, g, 2)[columns]
        margins = columns.start, n - columns.stop, rows.start, m - rows.stop
        parts.append(functional.pad(ACTIVATIONS[activation](d), margins))
    return torch.stack(parts) if batched else sum(parts)


def check_gradients(chip, leaves, d_out=None, compare=assert_exact, **options):
    """Returns the result, with the gradients left in `leaves`."""
    twins = {name: x.detach().double().requires_grad_() for name, x in leaves.items()}
    result = multiply(**{name: x.requires_grad_() for name, x in leaves.items()}, **options)
    expected = loop(**twins, **options)
    d_out = chip.integers(*result.shape, most=1) if d_out is None else d_out
    result.backward(d_out)
    expected.backward(d_out.double())
    compare(result, expected)
    for name, x in leaves.items():
        compare(x.grad, twins[name].grad)
    return result


def problem(chip, form, layout="row"):
    a, b, out, sizes = FORMS[form]
    leaves = {"a": chip.integers(*a, layout=layout), "b": chip.integers(*b, layout=layout)}
    return leaves, {name: chip.indices(values) for name, values in sizes.items()}, out


def assert_near(result, expected):
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=0.02 * expected.abs().max().item())


@pytest.mark.parametrize("form", FORMS)
def test_every_form_differentiates_operands_bias_and_c(chip, form):
    leaves, sizes, out = problem(chip, form)
    groups = 1 if form == "dense" else G
    leaves |= {"c": chip.integers(*out), "bias": chip.integers(groups, N)}
    alpha, beta = chip.scales(groups), chip.scales(groups)
    check_gradients(chip, leaves, alpha=alpha, beta=beta, activation="relu", **sizes)


@pytest.mark.parametrize("form", ["rows", "depth", "columns", "counts"])
def test_transposed_operands_and_a_shared_bias(chip, form):
    leaves, sizes, _ = problem(chip, form, layout="column")
    check_gradients(chip, leaves | {"bias": chip.integers(N, dtype=torch.float32)}, **sizes)


@pytest.mark.parametrize("activation", ["gelu", "silu", "swiglu"])
def test_smooth_activations(chip, activation):
    leaves, sizes, _ = problem(chip, "rows")
    leaves["bias"] = chip.integers(N)
    check_gradients(chip, leaves, compare=assert_near, alpha=0.25, activation=activation, **sizes)


@pytest.mark.parametrize("form", ["rows", "counts"])
def test_nan_outside_the_groups_reaches_no_gradient(chip, form):
    leaves, sizes, out = problem(chip, form, layout="column")
    leaves["bias"], d_out = chip.integers(N, dtype=torch.float32), chip.integers(*out)
    dead = slice(19, None) if form == "rows" else (0, slice(7, None))
    leaves["a"][dead] = d_out[dead] = torch.nan
    check_gradients(chip, leaves, d_out, **sizes)


def test_a_weight_gradient_has_the_weight_s_layout(chip):
    weight, offs = chip.integers(G, N, K, layout="packed").requires_grad_(), chip.indices([5, 5, 19])
    result = ck.grouped_mm(chip.integers(M, K), weight.mT, offs=offs)
    assert torch.autograd.grad(result, weight, torch.ones_like(result))[0].is_contiguous()


def test_second_derivatives(chip):
    def penalty_gradient(product, a, b):
        (d_a,) = torch.autograd.grad(product(a, b), a, torch.ones(M, N).to(a), create_graph=True)
        return torch.autograd.grad(d_a.sum(), b)[0]

    a, b = chip.integers(M, K).requires_grad_(), chip.integers(K, N).requires_grad_()
    assert_exact(penalty_gradient(ck.gemm, a, b), penalty_gradient(torch.mm, a.double(), b.double()))


def test_no_depth_and_no_rows(chip):
    offs = chip.indices([0, 0, 0, 0])
    result = check_gradients(chip, {"a": chip.integers(224, 0), "b": chip.integers(0, 256)}, offs=offs)
    assert result.shape == (4, 224, 256) and not result.any()
    leaves = {"a": chip.integers(0, 64), "b": chip.integers(4, 64, 32)}
    assert check_gradients(chip, leaves, offs=offs).shape == (0, 32)
    assert not leaves["b"].grad.any()


def test_an_expert_without_tokens_gets_no_gradient(chip):
    sizes, k, n = chip.size(([162, 0, 2577, 446, 0, 83], 2048, 768), ([16, 0, 57, 6, 0, 3], 16, 32))
    leaves = {"a": chip.integers(sum(sizes), k), "b": chip.integers(6, k, n, layout="column")}
    check_gradients(chip, leaves, offs=chip.indices(list(itertools.accumulate(sizes))))
    assert leaves["b"].grad.flatten(1).any(1).tolist() == [size > 0 for size in sizes]


def test_rows_past_the_last_offset_are_zero_both_ways(chip):
    leaves = {"a": chip.integers(5, 8), "b": chip.integers(2, 8, 16)}
    result = check_gradients(chip, leaves, offs=chip.indices([2, 3]))
    assert not result[3:].any() and not leaves["a"].grad[3:].any()


@pytest.mark.parametrize("groups", [1024, 4096, 16384])
def test_thousands_of_groups(gpu, groups):
    sizes = torch.randint(3, (groups,), device=gpu.device)
    owners = torch.repeat_interleave(sizes)
    a, b = gpu.integers(len(owners), K).requires_grad_(), gpu.integers(groups, K, N).requires_grad_()
    result = ck.grouped_mm(a, b, offs=sizes.cumsum(0))
    expected = (a.double()[:, :, None] * b.double()[owners]).sum(1)
    d_out = gpu.integers(*result.shape)
    assert_exact(result, expected)
    wanted = torch.autograd.grad(expected, (a, b), d_out.double())
    for found, right in zip(torch.autograd.grad(result, (a, b), d_out), wanted, strict=True):
        assert_exact(found, right)


def test_65536_tiles_of_rows(gpu):
    rows = 65536 * 128
    a, b = (gpu.integers(*shape, most=1, layout="packed") for shape in ((rows, 8), (2, 8, 8)))
    check_gradients(gpu, {"a": a, "b": b}, offs=gpu.indices([77, rows]))


def test_lora_of_rank_two_from_a_plain_sum(chip):
    offs, shapes = chip.indices([2, 2, 4]), ((4, 16), (3, 16, 2), (3, 2, 16))
    ours = [chip.integers(*shape, most=1, layout="packed").requires_grad_() for shape in shapes]
    twins = [x.detach().double().requires_grad_() for x in ours]
    results = []
    for product, (x, down, up) in ((ck.grouped_mm, ours), (loop, twins)):
        results.append(product(product(x, down, offs=offs), up, offs=offs))
        results[-1].sum().backward()
    assert_exact(*results)
    for x, twin in zip(ours, twins, strict=True):
        assert_exact(x.grad, twin.grad)


def test_the_sm_budget_holds_in_the_backward_pass(simulated):
    a, b = simulated.integers(520, K).requires_grad_(), simulated.integers(K, N)
    ck.gemm(a, b, config=ck.Config(sm_count=1)).backward(simulated.integers(520, N))
    assert [launch.grid[0] for launch in simulated.simulator.launches] == [1, 1]


def test_gradients_that_are_not_offered_raise():
    a, b = torch.ones(8, 16, dtype=torch.bfloat16), torch.ones(16, 8, dtype=torch.bfloat16)
    live, fp8 = torch.ones(1, requires_grad=True), b.to(torch.float8_e4m3fn)
    for name in ("alpha", "beta", "scale_a", "scale_b"):
        with pytest.raises(ValueError, match=f"{name} requires a gradient"):
            ck.gemm(a, b, **{name: live})
    with pytest.raises(ValueError, match="b in FP8 requires a gradient"):
        ck.gemm(fp8.mT, fp8.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        ck.gemm(forward_ad.make_dual(a, a), b)
    a.requires_grad_()
    with pytest.raises(ValueError, match="only the built-in activations"):
        ck.gemm(a, b, activation=lambda x: x)
    with pytest.raises(ValueError, match="written to out"):
        ck.gemm(a, b, out=b.new_empty(8, 8))


@pytest.mark.parametrize(
    ("trained", "activation", "read"),
    [
        ("a", None, {"b", "alpha"}),
        ("b", "relu", {"a", "alpha"}),
        ("c", None, {"beta"}),
        ("bias", None, set()),
        ("a", "gelu", {"a", "b", "c", "bias", "alpha", "beta"}),
    ],
)
def test_only_what_the_wanted_gradients_read_is_saved(chip, trained, activation, read):
    leaves, sizes, out = problem(chip, "rows")
    leaves |= {"c": chip.integers(*out), "bias": chip.integers(G, N)}
    given = leaves | {"alpha": chip.scales(G), "beta": chip.scales(G)}
    twins = {name: x.double().requires_grad_(name == trained) for name, x in given.items()}
    given[trained].requires_grad_()
    saved, d_out = set(), chip.integers(*out, most=1)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.data_ptr()) or x, lambda x: x):
        result = multiply(**given, **sizes, activation=activation)
    assert {name for name, x in given.items() if x.data_ptr() in saved} == read
    for name in given.keys() - read:
        given[name].detach().fill_(torch.nan)
    (expected,) = torch.autograd.grad(loop(**twins, **sizes, activation=activation), twins[trained], d_out)
    (assert_near if activation == "gelu" else assert_exact)(
        *torch.autograd.grad(result, given[trained], d_out), expected
    )


def test_autograd_notices_that_out_overwrote_a_saved_tensor(chip):
    out, weight = chip.integers(M, N), chip.integers(M, N).requires_grad_()
    loss = (out * weight).sum()
    ck.gemm(chip.integers(M, K), chip.integers(K, N), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
