"""The host function that is compiled with each kernel: it describes the tensors to TMA, and launches."""

from abc import ABC, abstractmethod
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from ..schedulers import Traced
from .epilogue.layout import THREADS
from .epilogue.store import Staging
from .epilogue.terms import FAKE_STRIDED
from .l2_prefetch import prefetch_bytes
from .load.smem_tile import SmemTile
from .memory import Mapped, Strided, fake_tensor
from .params import Grid, Params, Workspace
from .spec import Axis, Spec

SMEM_BYTES = 227 * 1024
_BOOKKEEPING_BYTES = 1024  # barriers and the work tile queue
_NEIGHBOURS = 4  # so few lone CTAs in a row keep in step, and read an operand as if once
_MOST_STAGES = 12  # more would only share memory's bandwidth out less evenly


class Kernel(Traced, ABC):
    """What a chip brings: its rules, its shapes in shared memory, and its warp roles."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abstractmethod
    def cannot_implement(self) -> str | None:
        """The rule that the spec's tile, cluster or form breaks, or None if the chip can run it."""

    @property
    @abstractmethod
    def consumers(self) -> int:
        """The warpgroups that run epilogues."""

    @property
    @abstractmethod
    def staging(self) -> Staging: ...

    def smem_tile(self, axis: Axis) -> SmemTile:
        return SmemTile.multicast(self.spec, axis)

    @abstractmethod
    def body(self, params: Params) -> None:
        """The device code."""

    @property
    def threads(self) -> int:
        return THREADS * (1 + self.consumers)

    @property
    def side_load_bytes(self) -> int:
        """Shared memory for what a `SideLoad` copies with each stage."""
        return 0

    @property
    def own_bytes(self) -> int:
        """Shared memory for what only this chip's kernel has."""
        return 0

    @property
    def most_stages(self) -> int:
        """How many stages fit in shared memory."""
        return min(_MOST_STAGES, self._free_bytes // (self.stage_bytes + self.side_load_bytes))

    @property
    def prefetches(self) -> bool:
        """Whether the L2 prefetch suits the kernel, and the stages leave room for it."""
        return 0 < prefetch_bytes(self.spec) <= self._spare_bytes

    @property
    def stage_bytes(self) -> int:
        return self.smem_tile("m").bytes + self.smem_tile("n").bytes

    @property
    def _free_bytes(self) -> int:
        """Beside the two staging buffers that each consumer must have."""
        taken = _BOOKKEEPING_BYTES + self.spec.geometry.smem_bytes + self.own_bytes
        return SMEM_BYTES - taken - 2 * self.consumers * self.staging.bytes

    @property
    def _spare_bytes(self) -> int:
        return self._free_bytes - self.spec.stages * (self.stage_bytes + self.side_load_bytes)

    @property
    def _buffers(self) -> int:
        """Staging buffers of each consumer: what all else leaves, up to one for each subtile."""
        left = self._spare_bytes - self.prefetches * prefetch_bytes(self.spec)
        return max(2, min(len(self.staging.shape.subtiles), 2 + left // self.consumers // self.staging.bytes))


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
