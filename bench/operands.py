"""The tensors of a case, our call on them, and the fp32 product that every result is held to."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.bench.suites.cases import Case

BLOCK = 128
ROTATED_BYTES = 150e6  # three times an H100's L2
MAX_SETS = 256

# Rounding to bf16 costs up to 0.004 on this scale. One K step of 64 lost from 65,536 costs about 0.1.
TOLERANCE = 0.02

Output = Tensor | list[Tensor]


@dataclass(frozen=True)
class Operands:
    """One input set, in the orientation of `a @ b`. In a list case, `a` and `b` are lists."""

    a: Any
    b: Any
    offs: Tensor | None = None  # the G ends of the groups
    bounds: Tensor | None = None  # the same after a leading zero
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None


def make_operands(case: Case, device: str, seed: int = 0) -> Operands:
    """Row-major random normal operands, with weights stored (N, K). The device may be "meta"."""
    # Not the default generator, which a contender that fails in mid-capture leaves unusable.
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        return torch.empty(shape, device=device).uniform_(0.5, 1.5, generator=generator)

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, dtype=output_dtype(case), device=device, generator=generator)
        return values.to(torch.float8_e4m3fn) if case.is_fp8 else values

    if case.op == "list":
        lefts = [normal(m, k) for m, _, k in case.problems]
        return Operands(lefts, [normal(n, k).mT for _, n, k in case.problems])
    if case.op == "dense":
        a, b = normal(case.m, case.k), normal(case.n, case.k).mT
        return Operands(a, b, None, None, *_scales(case, uniform))
    rows, groups = sum(case.sizes), len(case.sizes)
    if case.op == "forward":
        a, b = normal(rows, case.k), normal(groups, case.n, case.k).mT
    elif case.op == "dgrad":
        a, b = normal(rows, case.n), normal(groups, case.n, case.k)
    else:
        a, b = normal(rows, case.n).mT, normal(rows, case.k)
    bounds = torch.tensor([0, *itertools.accumulate(case.sizes)], dtype=torch.int32, device=device)
    return Operands(a, b, bounds[1:].clone(), bounds, *_scales(case, uniform))


def make_input_sets(case: Case, device: str) -> list[Operands]:
    """Enough sets that, taken in turn, none is still in the L2 when its turn comes again."""
    count = min(int(ROTATED_BYTES // case.input_bytes) + 1, MAX_SETS)
    return [make_operands(case, device, seed) for seed in range(count)]


def call_library(case: Case, operands: Operands, **options: Any) -> Output:
    """The public call that computes `case`."""
    if case.is_fp8:
        options.update(scale_a=operands.scale_a, scale_b=operands.scale_b)
    if case.op == "dense":
        return ck.gemm(operands.a, operands.b, **options)
    if case.op == "list":
        return ck.grouped_gemm(operands.a, operands.b, **options)
    return ck.grouped_mm(operands.a, operands.b, offs=operands.offs, **options)


def output_dtype(case: Case) -> torch.dtype:
    return torch.float16 if case.dtype == "fp16" else torch.bfloat16


def empty_output(case: Case, operands: Operands, dtype: torch.dtype | None = None) -> Output:
    def empty(a: Tensor, b: Tensor) -> Tensor:
        groups = (len(case.sizes),) if case.op == "wgrad" else ()
        return a.new_empty((*groups, a.shape[0], b.shape[-1]), dtype=dtype or output_dtype(case))

    return list(map(empty, operands.a, operands.b)) if case.op == "list" else empty(operands.a, operands.b)


def split_products(case: Case, a: Any, b: Any, out: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Views (a, b, out) of each matrix product, cut by the sizes that the host knows."""
    if case.op == "dense":
        return zip([a], [b], [out], strict=True)
    if case.op == "list":
        return zip(a, b, out, strict=True)
    if case.op == "wgrad":
        return zip(a.split(case.sizes, dim=1), b.split(case.sizes), out, strict=True)
    return zip(a.split(case.sizes), b, out.split(case.sizes), strict=True)


class Reference:
    """The product of one input set, summed in fp32."""

    def __init__(self, case: Case, operands: Operands) -> None:
        a, b = operands.a, operands.b
        if operands.scale_a is not None and operands.scale_b is not None:
            block = BLOCK if case.dtype == "fp8-block" else None
            a = _dequantise(a, operands.scale_a, 1, block or case.k)
            b = _dequantise(b, operands.scale_b, block or case.k, block or 1)
        product = empty_output(case, operands, torch.float32)
        for left, right, out in split_products(case, a, b, product):
            torch.mm(left.float(), right.float(), out=out)
        self.parts = _parts(product)

    def error(self, output: Output) -> float:
        """The largest |got - want| / (|want| + the matrix's RMS). Infinite for a NaN or a wrong shape."""
        parts = _parts(output)
        if [part.shape for part in parts] != [part.shape for part in self.parts]:
            return math.inf
        worst = torch.stack(list(map(_worst_error, parts, self.parts))).max().item()
        return math.inf if math.isnan(worst) else worst

    def consume(self, output: Output) -> float:
        """`error`, then NaN over the output: the allocator will hand this memory to the next contender."""
        error = self.error(output)
        for part in _parts(output):
            part.fill_(math.nan)
        return error


def _parts(output: Output) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else list(output)


def _worst_error(got: Tensor, want: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(want, dim=(-2, -1), keepdim=True)
    rms = norm / math.sqrt(want.shape[-2] * want.shape[-1]) + 1e-30
    return (want - got).abs_().div_(want.abs().add_(rms)).max()


def _scales(case: Case, uniform: Callable[..., Tensor]) -> tuple[Tensor | None, Tensor | None]:
    """FP8 scales, in the layouts that torch requires and that we accept too."""
    rows, groups = (sum(case.sizes), (len(case.sizes),)) if case.sizes else (case.m, ())
    if case.dtype == "fp8-row":
        return uniform(rows, 1), uniform(*groups, 1, case.n)
    if case.dtype == "fp8-block":
        n_blocks, k_blocks = math.ceil(case.n / BLOCK), math.ceil(case.k / BLOCK)
        return uniform(k_blocks, rows).mT, uniform(*groups, n_blocks, k_blocks).mT
    return None, None


def _dequantise(values: Tensor, scales: Tensor, block_rows: int, block_columns: int) -> Tensor:
    rows, columns = values.shape[-2:]
    spread = scales.repeat_interleave(block_rows, dim=-2).repeat_interleave(block_columns, dim=-1)
    return values.float().mul_(spread[..., :rows, :columns])
