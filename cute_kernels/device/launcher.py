"""The host function that is compiled with each kernel: it describes the tensors to TMA, and launches."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from ..schedulers.fields import TYPES, fields_of
from .epilogue.chain import conclude_ports, describe_ports
from .kernel import Kernel
from .memory import Mapped, fake_tensor
from .naming import named, words_of
from .params import Params, Strided, Workspace
from .parts import Axis, Reading
from .spec import Spec

_NEIGHBOURS = 4  # up to this many neighbouring CTAs keep in step, and read an operand as if once
_FEW = 48  # rows of a group. The output of more would push the operand out of L2 before it is used


def fake_arguments(spec: Spec) -> tuple[Any, ...]:
    """Arguments to compile `launch` with. Every extent and stride is symbolic."""
    tensors = (fake_tensor(x.holder, 2 + x.batched) for x in (spec.a, spec.b, spec.d))
    fakes = (port.fake for port in spec.epilogue.formula.ports)
    terms = tuple(fake for fake in fakes if fake is not None) or None  # the DSL takes no empty tuple
    fields = [fake_tensor(TYPES[field.kind], field.ndim) for field in fields_of(spec.authored)]
    extras = (*(fake for fake in _fake_extras(spec) if fake is not None), *fields) or None
    workspace = Workspace(*[Int64(0)] * len(Workspace._fields))
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return *tensors, spec.space.fake, terms, extras, workspace, *[Int32(0)] * 5, stream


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
    wide_fetches: Int32,
    zero_ungrouped: Int32,
    stream: Any,
) -> None:
    """`extras` has the arguments of A's source and format, and then B's, of those that take one.

    The tensor fields of `spec.authored` follow.
    """
    spec = kernel.spec
    a_source, a_format, b_source, b_format, fields = _spread(spec, extras)
    m, n = Int32(d.shape[-2]), Int32(d.shape[-1])
    height = spec.space.height(spec, d, workers)
    a_reading = Reading(_read_once(spec, "n", n, sizes), wide_fetches != 0, height)
    b_reading = Reading(_read_once(spec, "m", m, sizes), wide_fetches != 0)
    params = Params(
        m=m,
        n=n,
        k=_depth(spec, a, b),
        groups=Int32(d.shape[0] if spec.d.batched else 1),
        a=spec.a.source.describe(kernel.smem_tile("m"), a, a_source, a_reading),
        b=spec.b.source.describe(kernel.smem_tile("n"), b, b_source, b_reading),
        d=Mapped.of(spec, d, "mn", spec.d, kernel.staging.box) if spec.d.tma else None,
        out=Strided.of(d),
        sizes=sizes,
        height=height,
        zero_ungrouped=zero_ungrouped,
        terms=describe_ports(kernel.staging.shape, terms, d),
        scales=tuple(x for x in (a_format, b_format) if x is not None),
        fields=fields,
        workspace=workspace,
        workers=workers,
        quota=quota,
    )
    named(gemm, *words_of(spec))(kernel, params).launch(
        grid=(ctas, 1, 1),
        block=(kernel.threads, 1, 1),
        cluster=(spec.ctas, 1, 1) if spec.ctas > 1 else None,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )
    conclude_ports(kernel.staging.shape, params, stream)


@cute.kernel
def gemm(kernel: cutlass.Constexpr[Kernel], params: Params) -> None:
    kernel.body(params)


def _depth(spec: Spec, a: cute.Tensor, b: cute.Tensor) -> Int32:
    """Where groups cut K, a gather may pick it from more columns of A."""
    if spec.space.ragged == "k":
        return Int32(b.shape[-2] * spec.b.per_holder)
    return Int32(a.shape[-1] * spec.a.per_holder)


def _spread(spec: Spec, extras: tuple[Any, ...] | None) -> list[Any]:
    """The `extras`, with None in the place of each source or format that has none, and then the fields."""
    given = iter(extras or ())
    return [*[None if fake is None else next(given) for fake in _fake_extras(spec)], tuple(given)]


def _read_once(spec: Spec, across: Axis, extent: Int32, sizes: Any) -> Boolean:
    """Whether a launch reads an operand only once, given the output's `extent` on the axis that it lacks."""
    readers = _NEIGHBOURS if spec.space.even and spec.slice_ctas == 1 else 1
    most = readers * getattr(spec.tiling, across).size
    grouped = across == spec.space.ragged and not spec.space.even
    return spec.space.typical(across, extent, sizes) <= (min(most, _FEW) if grouped else most)
