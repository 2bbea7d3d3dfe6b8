"""The work of `add_and_measure` in other libraries."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cute_kernels.bench.peers import quack_peer
from cute_kernels.bench.suites.cases import Case
from cute_kernels.bench.suites.epilogues import EpilogueWork, Outputs, unfused


def compiled(work: EpilogueWork) -> Callable[[], Outputs]:
    @torch.compile
    def function(a: Tensor, b: Tensor, offs: Tensor | None, scale: Tensor, residual: Tensor) -> Outputs:
        return unfused(a @ b if offs is None else torch._grouped_mm(a, b, offs=offs), scale, residual)

    return lambda: function(work.x.a, work.x.b, work.x.offs, work.scale, work.residual)


def quack(work: EpilogueWork, setting: quack_peer.Setting) -> Outputs:
    x, out = work.x, {"D": torch.empty_like(work.residual), "before": work.before}
    options: dict[str, Any] = {"out": out, "config": setting.config(), "tuned": False}
    options |= (
        {"scale": work.scale[None]} if x.offs is None else {"scale": work.scale, "cu_seqlens_m": x.bounds}
    )
    found = _quack_epilogue()(x.a, x.b, work.residual, **options)
    return dict(d=found["D"], before=found["before"], squares=found["squares"].flatten())


def compile_quack(case: Case, setting: quack_peer.Setting) -> None:
    """As `quack_peer.compile_only`."""
    with contextlib.suppress(Exception):
        quack(EpilogueWork.of(case, "meta"), setting)


def _add_and_measure(acc: Any, c: Any, scale: Any) -> Any:
    y = acc * scale + c
    return {"D": y, "before": acc, "squares": (y, y)}


@functools.cache
def _quack_epilogue() -> Any:
    from quack.epilogue import frontend, ops

    loads, sums = {"scale": ops.ColVecLoad("scale")}, {"squares": ops.ColVecReduce("squares", scaled=True)}
    return frontend.gemm_epilogue(outputs=("before",), ops=loads, reduces=sums)(_add_and_measure)
