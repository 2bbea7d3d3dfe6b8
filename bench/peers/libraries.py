"""torch's calls, and the table of all peers. Like ours, each allocates its output in the call."""

import functools
from collections.abc import Callable

import torch

from cute_kernels.bench.contender import Contender, Unsupported, Variants
from cute_kernels.bench.operands import Operands, Output, empty_output, split_products
from cute_kernels.bench.peers import quack_peer
from cute_kernels.bench.suites.cases import Case
from cute_kernels.bench.target import CompileTarget


def torch_variants(case: Case, target: CompileTarget) -> Variants:
    """torch's own call for the case."""
    if case.op == "list":
        raise Unsupported("torch has no product of lists")
    if case.op == "dense":
        return {"_scaled_mm": _scaled_mm} if case.is_fp8 else {"mm": lambda x: torch.mm(x.a, x.b)}
    if case.dtype == "fp8-block":
        raise Unsupported("torch has no grouped product with 128-block scales")
    if case.dtype == "fp16":
        raise Unsupported("torch's grouped kernel takes no fp16")
    if case.is_fp8:
        return {"_scaled_grouped_mm": _scaled_grouped_mm}
    return {"grouped_mm": lambda x: torch.nn.functional.grouped_mm(x.a, x.b, offs=x.offs)}


def loop_variants(case: Case, target: CompileTarget) -> Variants:
    """One cuBLAS call a group, with the sizes known on the host."""
    if case.op == "dense":
        raise Unsupported("a loop of one product is torch's call")
    if case.is_fp8:
        raise Unsupported("the loop is for 16-bit operands")
    return {"mm": functools.partial(_loop, case)}


PEERS: dict[str, Callable[[Case, CompileTarget], Variants]] = {
    "torch": torch_variants,
    "loop": loop_variants,
    "quack": quack_peer.variants,
}


def peer(name: str, case: Case, target: CompileTarget) -> Contender:
    try:
        return Contender(name, PEERS[name](case, target))
    except Unsupported as reason:
        return Contender(name, {}, excuse=str(reason))


def _scaled_mm(x: Operands) -> Output:
    assert x.scale_a is not None and x.scale_b is not None
    return torch._scaled_mm(x.a, x.b, x.scale_a, x.scale_b, out_dtype=torch.bfloat16, use_fast_accum=False)


def _scaled_grouped_mm(x: Operands) -> Output:
    assert x.scale_a is not None and x.scale_b is not None
    scales = x.scale_a.squeeze(1), x.scale_b.squeeze(1)
    return torch._scaled_grouped_mm(
        x.a, x.b, *scales, offs=x.offs, out_dtype=torch.bfloat16, use_fast_accum=False
    )


def _loop(case: Case, x: Operands) -> Output:
    output = empty_output(case, x)
    for a, b, out in split_products(case, x.a, x.b, output):
        if out.numel():
            torch.mm(a, b, out=out)
    return output
