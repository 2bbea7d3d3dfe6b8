"""The products under torch's own machinery: opcheck, torch.compile, autocast and CUDA graphs."""

import cutlass.cute as cute
import pytest
import torch
from support import assert_exact, reference
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import cute_kernels as ck
from cute_kernels.frontend import plan
from cute_kernels.schedulers import SplitK
from cute_kernels.torch_ops import ops

OPERATORS = torch.ops.cute_kernels
SHAPES = {
    "rows": ((24, 16), (3, 16, 32)),
    "depth": ((24, 16), (16, 32)),
    "columns": ((3, 24, 16), (16, 32)),
    "batched": ((3, 24, 16), (3, 16, 32)),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@cute.jit
def doubled(x):
    return x + x


def operands(chip, form):
    a, b = (chip.integers(*shape, layout="packed") for shape in SHAPES[form])
    return a, b, None if form == "batched" else chip.indices([8, 8, 16])


def gradients(result, *leaves):
    return [result, *torch.autograd.grad(result, leaves, torch.ones_like(result))]


@pytest.mark.parametrize("form", SHAPES)
def test_opcheck_of_grouped_mm(simulated, form):
    a, b, offs = operands(simulated, form)
    torch.library.opcheck(OPERATORS.grouped_mm, (a.requires_grad_(), b.requires_grad_(), offs))


@pytest.mark.parametrize(
    "schema",
    [
        "moe_sort(Tensor ids, SymInt experts) -> (Tensor, Tensor, Tensor, Tensor)",
        "moe_spread(Tensor x, Tensor rows) -> Tensor",
        "moe_combine(Tensor y, Tensor rows, Tensor? weights) -> Tensor",
        "moe_swiglu(Tensor z, Tensor pairs, Tensor weights) -> Tensor",
    ],
    ids=lambda schema: schema.partition("(")[0],
)
def test_the_layer_s_operators_take_what_stored_programs_pass(schema):
    stored = torch._C.parse_schema(f"cute_kernels::{schema}")
    assert torch._C._get_schema(stored.name, "").is_backward_compatible_with(stored)


def test_opcheck_of_gemm(chip):
    a, b, _ = operands(chip, "depth")
    torch.library.opcheck(OPERATORS.gemm_out, (chip.integers(24, 32, layout="packed"), a, b))
    options = {"bias": chip.integers(32).requires_grad_(), "activation": "relu"}
    torch.library.opcheck(OPERATORS.gemm, (a.requires_grad_(), b.requires_grad_()), options)


def test_one_compiled_graph_serves_every_size_both_ways(chip):
    def layer(x, weight, offs, gather):
        return ck.grouped_mm(x, weight.mT, offs=offs, gather=gather, config=ck.Config(cluster=(1, 1))) * 2

    counter = CompileCounterWithBackend(chip.size("inductor", "aot_eager"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for rows, groups in ((20, 3), (37, 5)):
        x, weight = (
            chip.integers(*s, layout="packed").requires_grad_() for s in ((rows, 16), (groups, 32, 16))
        )
        gather = torch.randint(rows, (rows + 7,), device=chip.device)
        given = x, weight, torch.arange(groups, device=chip.device) * 6, gather
        pairs = zip(gradients(compiled(*given), x, weight), gradients(layer(*given), x, weight), strict=True)
        for found, expected in pairs:
            assert_exact(found, expected)
    assert counter.frame_count == 1


def test_a_compiled_call_follows_its_scheduler_config_and_activation(simulated, monkeypatch):
    calls, product = [], plan.product
    monkeypatch.setattr(plan, "product", lambda call: calls.append(call) or product(call))
    a, b, _ = operands(simulated, "depth")

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def compiled(scheduler, config, alpha):
        return ck.gemm(a, b, scheduler=scheduler, config=config, alpha=alpha, activation=doubled)

    config = ck.Config(tile=(64, 64, 64))
    for given in (
        (SplitK(2), config, 2.0),
        (SplitK(3), config, 2.0),
        (SplitK(3), ck.Config(tile=(64, 64, 64), sm_count=2), 4.0),
    ):
        assert_exact(compiled(*given), reference(a, b, alpha=2 * given[2]))
        assert (calls[-1].scheduler, calls[-1].config, calls[-1].alpha) == given


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_out_under_compile(simulated, backend):
    a, b, offs = operands(simulated, "rows")
    out = simulated.integers(24, 32, layout="packed")
    expected = reference(a, b, offs=offs, c=out, beta=1.0, out=out)
    step = torch.compile(
        lambda: ck.grouped_mm(a, b, offs=offs, c=out, beta=1.0, out=out), fullgraph=True, backend=backend
    )
    assert step() is out
    assert_exact(out, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(chip, compiled):
    a, b = (chip.integers(*s, dtype=torch.float32, layout="packed").requires_grad_() for s in SHAPES["depth"])
    product = torch.compile(ck.gemm, fullgraph=True, backend="aot_eager") if compiled else ck.gemm
    with torch.autocast(chip.device.type, torch.bfloat16):
        result = product(a, b)
    assert result.dtype == torch.bfloat16
    for found, expected in zip(gradients(result, a, b), gradients(a @ b, a, b), strict=True):
        assert_exact(found, expected)


def test_autocast_leaves_a_call_with_out_alone(chip, tf32):
    a, b = chip.put([[1 + 2**-10] * 4]), chip.put(torch.eye(4), layout="column")
    with torch.autocast(chip.device.type, torch.bfloat16):
        assert_exact(ck.gemm(a, b, out=chip.nans(1, 4, dtype=torch.float32)), a)


def test_a_refused_call_under_autocast_leaves_the_version_of_out(simulated):
    a, b, _ = operands(simulated, "depth")
    out = simulated.nans(24, 24)
    version = out._version
    with torch.autocast("cpu"), pytest.raises(ValueError, match="out must have shape"):
        ck.gemm(a, b, out=out)
    assert out._version == version


def test_fake_tensors_launch_nothing():
    with FakeTensorMode():
        a, b = (
            torch.empty(24, 16, dtype=torch.float8_e4m3fn),
            torch.empty(3, 16, 32, dtype=torch.float8_e4m3fn),
        )
        offs, gather = torch.empty(3, dtype=torch.int32), torch.empty(7, dtype=torch.int32)
        result = ck.grouped_mm(a, b, offs=offs, gather=gather, activation="swiglu")
    assert (result.shape, result.dtype) == ((7, 16), torch.bfloat16)


def test_a_call_without_gradients_skips_the_dispatcher(chip, monkeypatch):
    monkeypatch.delattr(ops, "through_operator")
    a, b, _ = operands(chip, "depth")
    assert_exact(ck.gemm(a, b), reference(a, b))
    with torch.no_grad():
        assert_exact(ck.gemm(a, torch.nn.Parameter(b)), reference(a, b))


@pytest.mark.parametrize("form", SHAPES)
def test_torch_s_own_call_works(chip, form):
    a, b = (x[:2] if x.ndim == 3 else x for x in operands(chip, form)[:2])
    offs = None if form == "batched" else chip.indices([8, 16])
    given = {"mat_a": a, "mat_b": b, "offs": offs, "bias": None, "out_dtype": None}
    live = (..., slice(16), slice(16))  # torch leaves the rest unwritten
    assert_exact(ck.grouped_mm(**given)[live], functional.grouped_mm(**given)[live])


def test_operands_that_differ_in_k_are_refused_though_torch_takes_them(chip):
    a, b, offs = operands(chip, "depth")
    with pytest.raises(ValueError, match="b must have K"):
        ck.grouped_mm(a, torch.cat([b, b]), offs=offs)


def test_a_cuda_graph_of_both_passes_follows_new_offsets(gpu):
    a, b, offs = operands(gpu, "rows")

    def step():
        leaves = a.detach().requires_grad_(), b.detach().requires_grad_()
        return gradients(ck.grouped_mm(*leaves, offs=offs), *leaves)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    offs.copy_(gpu.indices([1, 22, 22]))
    graph.replay()
    for found, expected in zip(replayed, step(), strict=True):
        assert_exact(found, expected)
