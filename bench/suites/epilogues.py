"""The work that `cute-bench epilogues` times: a full-size read, a second output and a row reduction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from cutlass import Float32
from torch import Tensor

from cute_kernels import epilogues
from cute_kernels.bench.operands import Operands, call_library, make_operands
from cute_kernels.bench.suites.cases import Case
from cute_kernels.epilogues import Read, Reduce, Write, epilogue

Outputs = dict[str, Tensor]


class EpilogueWork(NamedTuple):
    case: Case
    x: Operands
    scale: Tensor
    bias: Tensor
    residual: Tensor
    before: Tensor
    squares: Tensor

    @staticmethod
    def of(case: Case, device: str) -> "EpilogueWork":
        x = make_operands(case, device)
        m, n = len(x.a), x.b.shape[-1]
        scale, squares = torch.rand(2, m, device=device)
        residual, before = torch.randn(2, m, n, device=device, dtype=x.a.dtype)
        return EpilogueWork(case, x, scale, residual[0].clone(), residual, before, squares)

    def product(self, **options: Any) -> Any:
        return call_library(self.case, self.x, **options)


@epilogue(scale=Read("m"), residual=Read("mn"), before=Write(), squares=Reduce("m", "add"))
def add_and_measure(x: Float32, scale: Float32, residual: Float32) -> Any:
    y = x * scale + residual
    return y, dict(before=x, squares=y * y)


@epilogue(residual=Read("mn"))
def add(x: Float32, residual: Float32) -> Float32:
    return x + residual


@epilogue(before=Write())
def save(x: Float32) -> Any:
    return x + x, dict(before=x)


@epilogue(squares=Reduce("m", "add"))
def measure(x: Float32) -> Any:
    return x, dict(squares=x * x)


@epilogue(bias=Read("n"))
def bias_gelu(x: Float32, bias: Float32) -> Float32:
    return epilogues.gelu(x + bias)


def unfused(x: Tensor, scale: Tensor, residual: Tensor) -> Outputs:
    """`add_and_measure` in torch."""
    y = x.float() * scale[:, None] + residual
    return dict(d=y.to(residual.dtype), before=x, squares=(y * y).sum(1))


class Row(NamedTuple):
    ours: Callable[[EpilogueWork], Outputs]
    expected: Callable[[EpilogueWork, Tensor], Outputs]  # from the fp32 product


def _fused(function: Any, inputs: str, outputs: str = "") -> Callable[[EpilogueWork], Outputs]:
    def call(work: EpilogueWork) -> Outputs:
        read, written = ({name: getattr(work, name) for name in names.split()} for names in (inputs, outputs))
        return dict(d=work.product(epilogue=function(**read, **written)), **written)

    return call


def _gelu(work: EpilogueWork, x: Tensor) -> Outputs:
    return dict(d=torch.nn.functional.gelu(x + work.bias))


ALL_THREE = "all three"
ROWS = {
    "none": Row(lambda work: dict(d=work.product()), lambda work, x: dict(d=x)),
    "bias and GELU, built in": Row(
        lambda work: dict(d=work.product(bias=work.bias, activation="gelu")), _gelu
    ),
    "bias and GELU, a user's": Row(_fused(bias_gelu, "bias"), _gelu),
    "a full-size read": Row(_fused(add, "residual"), lambda work, x: dict(d=x + work.residual)),
    "a second output": Row(_fused(save, "", "before"), lambda work, x: dict(d=x + x, before=x)),
    "a row reduction": Row(_fused(measure, "", "squares"), lambda work, x: dict(d=x, squares=(x * x).sum(1))),
    ALL_THREE: Row(
        _fused(add_and_measure, "scale residual", "before squares"),
        lambda work, x: unfused(x, work.scale, work.residual),
    ),
}
