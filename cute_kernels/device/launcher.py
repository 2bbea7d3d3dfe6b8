"""The host function that is compiled with each kernel: it describes the tensors to TMA, and launches."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from .kernel import Kernel
from .memory import Mapped, Strided, fake_tensor
from .params import Params, Workspace
from .parts import Axis
from .spec import Spec

_NEIGHBOURS = 4  # up to this many neighbouring CTAs keep in step, and read an operand as if once


def fake_arguments(spec: Spec) -> tuple[Any, ...]:
    """Arguments to compile `launch` with. Every extent and stride is symbolic."""
    tensors = (fake_tensor(x.dtype, 2 + x.batched) for x in (spec.a, spec.b, spec.d))
    terms = tuple(term.fake for term in spec.epilogue.formula.terms) or None  # the DSL takes no empty tuple
    extras = tuple(fake for fake in _fake_extras(spec) if fake is not None) or None
    workspace = Workspace(*[Int64(0)] * len(Workspace._fields))
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return *tensors, spec.space.fake, terms, extras, workspace, *[Int32(0)] * 4, stream


def _fake_extras(spec: Spec) -> list[Any]:
    return [part.fake for part in (spec.a.source, spec.a.format, spec.b.source, spec.b.format)]


@cute.jit
def launch(
    kernel: cutlass.Constexpr[Kernel],
    a: cute.Tensor,
    b: cute.Tensor,
    d: cute.Tensor,
    sizes: Any,
    terms: tuple | None,
    extras: tuple | None,
    workspace: Workspace,
    ctas: Int32,
    workers: Int32,
    quota: Int32,
    zero_ungrouped: Int32,
    stream: Any,
) -> None:
    """`extras` has the arguments of A's source and format, and then B's, of those that take one."""
    params = _describe(kernel, a, b, d, sizes, terms, extras, workspace, workers, quota, zero_ungrouped)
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
    extras: tuple[Any, ...] | None,
    workspace: Workspace,
    workers: Int32,
    quota: Int32,
    zero_ungrouped: Int32,
) -> Params:
    spec, given = kernel.spec, iter(extras or ())
    a_source, a_format, b_source, b_format = (x if x is None else next(given) for x in _fake_extras(spec))

    def operand(tensor: cute.Tensor, argument: Any, axis: Axis, other: Axis) -> Any:
        extent = spec.space.typical(other, Int32(d.shape["mn".index(other) - 2]), sizes)
        readers = _NEIGHBOURS if spec.space.even and spec.slice_ctas == 1 else 1
        streamed = extent <= readers * getattr(spec.tiling, other).size
        return spec.operand(axis).source.describe(kernel.smem_tile(axis), tensor, argument, streamed)

    return Params(
        m=Int32(d.shape[-2]),
        n=Int32(d.shape[-1]),
        k=Int32(a.shape[-1]),
        groups=Int32(d.shape[0] if spec.d.batched else 1),
        a=operand(a, a_source, "m", "n"),
        b=operand(b, b_source, "n", "m"),
        d=Mapped.of(spec, d, "mn", spec.d, kernel.staging.box) if spec.d.tma else None,
        out=Strided.of(d),
        sizes=sizes,
        zero_ungrouped=zero_ungrouped,
        terms=terms or (),
        scales=tuple(x for x in (a_format, b_format) if x is not None),
        workspace=workspace,
        workers=workers,
        quota=quota,
    )
