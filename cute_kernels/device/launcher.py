"""The host function that is compiled with each kernel: it describes the tensors to TMA, and launches."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from .epilogue.terms import FAKE_STRIDED
from .kernel import Kernel
from .memory import Mapped, Strided, fake_tensor
from .params import Grid, Params, Workspace
from .spec import Axis, Spec

_NEIGHBOURS = 4  # up to this many neighbouring CTAs keep in step, and read an operand as if once


def fake_arguments(spec: Spec) -> tuple[Any, ...]:
    """Arguments to compile `launch` with. Every extent and stride is symbolic."""
    terms = tuple(term.fake for term in spec.formula.terms) or None  # the DSL takes no empty tuple
    block_scales = (FAKE_STRIDED, FAKE_STRIDED) if spec.summation == "block-scaled" else None
    workspace = Workspace(*[Int64(0)] * len(Workspace._fields))
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return (
        *(fake_tensor(x.dtype, 2 + x.batched) for x in (spec.a, spec.b, spec.d)),
        spec.geometry.fake_sizes(),
        terms,
        block_scales,
        workspace,
        *[Int32(0)] * 4,
        stream,
    )


@cute.jit
def launch(
    kernel: cutlass.Constexpr[Kernel],
    a: cute.Tensor,
    b: cute.Tensor,
    d: cute.Tensor,
    sizes: Any,
    terms: tuple | None,
    block_scales: tuple | None,
    workspace: Workspace,
    ctas: Int32,
    workers: Int32,
    quota: Int32,
    zero_ungrouped: Int32,
    stream: Any,
) -> None:
    grid = Grid(workers, quota)
    params = _describe(kernel, a, b, d, sizes, terms, block_scales, workspace, grid, zero_ungrouped)
    gemm(kernel, params).launch(
        grid=(ctas, 1, 1),
        block=(kernel.threads, 1, 1),
        cluster=(kernel.spec.ctas, 1, 1) if cutlass.const_expr(kernel.spec.ctas > 1) else None,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def gemm(kernel: cutlass.Constexpr[Kernel], params: Params) -> None:
    kernel.body(params)


def _describe(
    kernel: Kernel,
    a: cute.Tensor,
    b: cute.Tensor,
    d: cute.Tensor,
    sizes: Any,
    terms: tuple[Any, ...] | None,
    block_scales: tuple[Strided, ...] | None,
    workspace: Workspace,
    grid: Grid,
    zero_ungrouped: Int32,
) -> Params:
    spec, ragged = kernel.spec, kernel.spec.geometry.ragged

    def operand(tensor: cute.Tensor, axes: str, axis: Axis, other: Axis) -> Mapped:
        extent = spec.geometry.typical(other, Int32(d.shape["mn".index(other) - 2]), sizes)
        readers = _NEIGHBOURS if spec.geometry.even and spec.slice_ctas == 1 else 1
        streamed = extent <= readers * getattr(spec.tiling, other).size
        smem_tile = kernel.smem_tile(axis)
        return Mapped.of(
            tensor,
            axes,
            spec.operand(axis),
            smem_tile.box,
            ragged,
            streamed,
            smem_tile.rows * smem_tile.trims,
        )

    params = Params(
        m=Int32(d.shape[-2]),
        n=Int32(d.shape[-1]),
        k=Int32(a.shape[-1]),
        groups=Int32(d.shape[0] if spec.d.batched else 1),
        a=operand(a, "mk", "m", "n"),
        b=operand(b, "kn", "n", "m"),
        d=Mapped.of(d, "mn", spec.d, kernel.staging.box, ragged) if spec.d.tma else None,
        out=Strided.of(d),
        sizes=sizes,
        zero_ungrouped=zero_ungrouped,
        terms=terms or (),
        block_scales=block_scales or (),
        workspace=workspace,
        grid=grid,
    )
    for mapped in (params.a, params.b, params.d):
        if spec.may_overfetch and mapped is not None and mapped.clipped:
            mapped.forbid_overfetch()
    return spec.geometry.complete(params, a)
