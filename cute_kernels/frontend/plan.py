"""All that a call's signature decides, worked out once, so that the next such call only launches."""

import dataclasses
from collections.abc import Callable
from operator import lt
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import _increment_version

from ..device import launcher
from ..device.epilogue.fixup import COUNTER_BYTES
from ..device.geometry.forms import Geometry, Masked, Ragged, Uniform, table_entries
from ..device.geometry.gather import Gathered
from ..device.spec import Matrix
from ..heuristics.choice import Choice, choose
from ..heuristics.config import Config
from ..heuristics.problem import Problem, Shape
from ..runtime import chips, targets
from ..schedulers import Dense, Persistent
from ..schedulers.dsl.watch import Watch
from . import checking, layouts, realign
from .call import Call, signature_of
from .options import EpilogueOptions, read_options, refuse_ambiguous_scales
from .shapes import FP8, MOST_EXTENT, read_output_type, read_shape, tf32_allowed
from .storage import reach

_TICKET_BYTES = 256
_C = Call._fields.index("c")


def product(call: Call) -> Tensor:
    """Validate a call, and launch it."""
    if not isinstance(call.a, Tensor):
        raise TypeError(f"a must be a tensor, not {type(call.a).__name__}")
    target = targets.target_of(call.a)
    rooms: list[int] = []
    try:
        plan = target.plans.get(call.signature(rooms))
    except (AttributeError, TypeError, RuntimeError):  # an argument of a wrong kind, which planning will name
        plan = None
    if plan is None or (plan.outdated and plan.outdated()) or any(map(lt, rooms, plan.reaches)):
        plan = CallPlan(call, target)
        target.remember(call.signature(rooms), plan)
    return plan.run(call)


def bare_product(a: Tensor, b: Tensor) -> Tensor:
    """`product(Call(a, b))`, which has `torch.mm`'s host time to beat."""
    target = targets.target_of(a)
    rooms: list[int] = []
    try:
        plan = target.plans.get(signature := (signature_of(a, rooms), signature_of(b, rooms)))
    except RuntimeError:  # a tensor with no address
        return product(Call(a, b))
    if (
        plan is None
        or (plan.outdated and plan.outdated())
        or rooms[0] < plan.reaches[0]
        or rooms[1] < plan.reaches[1]
    ):
        plan = CallPlan(Call(a, b), target)
        target.remember(signature, plan)
    return plan.run_bare(a, b)


class LoadedKernel:
    """A chosen kernel on a target, with the workspace that its scheduler needs."""

    def __init__(self, choice: Choice, target: targets.Target) -> None:
        spec = choice.spec
        self._choice = choice
        self._grid = choice.ctas, choice.workers, choice.quota
        self._target = target
        self._report = 0 if spec.geometry.even else target.report()
        self._launch = target.kernel(
            launcher.launch, lambda: (chips.kernel_for(spec), *launcher.fake_arguments(spec)), spec
        )
        counters = -(-choice.slots * spec.ctas * COUNTER_BYTES // 256) * 256
        partials = choice.partial_bytes
        self._partials_at = _TICKET_BYTES + counters
        self._zero_bytes = self._partials_at + partials * spec.scheduler.atomic
        if type(spec.scheduler) is Persistent and not choice.remapped:  # any other may draw tickets
            self._zero_bytes = 0
        self._scratch_bytes = partials * (not spec.scheduler.atomic)

    def launch(
        self, a: Tensor, b: Tensor, d: Tensor, sizes: Any, terms: Any, scales: Any, zero_ungrouped: int
    ) -> None:
        """The arguments are those of `launcher.launch`."""
        target, (ctas, workers, quota) = self._target, self._grid
        if target.choices is not None:
            target.choices.append(self._choice)
        # Once it is dropped, the scratch goes only to later work on this stream.
        scratch = target.scratch(self._scratch_bytes) if self._scratch_bytes else None
        zeros = target.zeros(self._zero_bytes) if self._zero_bytes else 0
        partials = zeros + self._partials_at if scratch is None else target.address(scratch)
        workspace = zeros, zeros + _TICKET_BYTES, partials, self._report
        try:
            self._launch(a, b, d, sizes, terms, scales, workspace, ctas, workers, quota, zero_ungrouped)
        finally:
            if zeros:
                target.launched(zeros)


class CallPlan:
    def __init__(self, call: Call, target: targets.Target) -> None:
        config = read_config(call.config)
        shape = read_shape(call)
        options = read_options(call, shape)
        refuse_ambiguous_scales(call, shape.groups, shape.m, shape.n)
        self._has_sizes = call.offs is not None or call.counts is not None
        self._target = target
        self._options = options
        self._shape = shape
        self._out_shape = shape.output(options.formula.columns.outputs(shape.n))
        self._out_dtype = read_output_type(call, self._out_shape)

        a, b, shape = self._read_operands(call, config)
        geometry = _geometry(call, shape, config)
        out = (
            torch.empty(self._out_shape, dtype=self._out_dtype, device="meta")
            if call.out is None
            else call.out
        )
        d = layouts.read_output(out, geometry.ragged, (a, b))
        problem = Problem(shape, a, b, d, geometry, options.formula, summation(call.a.dtype, options, config))
        choice = choose(problem, target, config, call.scheduler)
        self._kernel = LoadedKernel(choice, target) if out.numel() and shape.groups else None
        self._allocate = target.allocator(self._out_shape, self._out_dtype)
        self._clears = self._kernel is None or config.space is not None  # as a space may skip tiles
        self.reaches = [reach(x) for x in call.tensors().values()]
        self.outdated = outdating(call, call.a.dtype)
        inputs = call._replace(out=None).tensors()
        self._inputs = [(call._fields.index(name), reach(x)) for name, x in inputs.items()]
        self._out_reach = reach(out)

    def _read_operands(self, call: Call, config: Config) -> tuple[Matrix, Matrix, Shape]:
        """How the kernel sees A, B and their shape, after any copies."""
        shape = self._shape
        # The gated half of an N-major B would start where it may, and TMA needs a 16-byte boundary.
        odd_half = self._options.formula.columns.inputs > 1 and shape.n % 16 != 0
        # Along a contiguous K, a group's steps start at a 16-byte boundary, so earlier groups shift its sums.
        k_strided = config.batch_invariant and shape.ragged == "k"
        a, self._copy_a = layouts.read_operand(call.a, ("m", "k"), call.gather is not None, k_strided)
        b, self._copy_b = layouts.read_operand(call.b, ("k", "n"), odd_half, k_strided)
        if call.gather is not None and shape.k * a.size % 16:
            self._copy_a = layouts.padded
        self._aligned_depth = realign.aligned_depth(shape, a.size) * (k_strided and "k" in (a.minor, b.minor))
        if not self._aligned_depth:
            return a, b, shape
        if self._aligned_depth > MOST_EXTENT:
            raise ValueError(
                f"K is {self._aligned_depth} with its groups aligned, and the limit is {MOST_EXTENT}"
            )
        self._copy_a = self._copy_b = None
        a, b = (dataclasses.replace(x, minor="k") for x in (a, b))
        return a, b, dataclasses.replace(shape, k=self._aligned_depth)

    def run(self, call: Call) -> Tensor:
        if self._has_sizes and checking.is_on():
            checking.check_groups(call, self._shape)
        out = call.out
        if out is None:
            out = self._allocate().zero_() if self._clears else self._allocate()
        else:
            call = self._apart_from(out, call)
            _increment_version((out,))  # so that autograd notices if it had saved the old values
        if self._kernel is None:
            return out
        if self._aligned_depth:
            call = realign.aligned(call, self._aligned_depth)
        sizes = call.counts if call.offs is None else call.offs
        terms, scales = self._options.values(call, self._target.address)
        self._kernel.launch(
            call.a if self._copy_a is None else self._copy_a(call.a),
            call.b if self._copy_b is None else self._copy_b(call.b),
            out,
            sizes if call.gather is None else (sizes, call.gather),
            terms,
            scales,
            1 if call.out is None else 0,
        )
        return out

    def run_bare(self, a: Tensor, b: Tensor) -> Tensor:
        if self._kernel is None or self._copy_a or self._copy_b:
            return self.run(Call(a, b))
        out = self._allocate()
        self._kernel.launch(a, b, out, None, None, None, 0)
        return out

    def _apart_from(self, out: Tensor, call: Call) -> Call:
        """Copy any input that may share memory with `out`, except a C that is `out` itself."""
        begin = out.data_ptr()
        end = begin + self._out_reach
        for index, size in self._inputs:
            x: Any = call[index]
            if begin - size < x.data_ptr() < end and begin and not (index == _C and layouts.same(x, out)):
                call = Call._make([*call[:index], layouts.twin(x), *call[index + 1 :]])
        return call


def outdating(call: Call, dtype: torch.dtype) -> Callable[[], bool] | None:
    """Tells when a plan for operands of this type no longer holds. None if it always will.

    TF32 may be switched off, and a value that an author's code reads may change.
    """
    watch = Watch(call.activation, call.scheduler, call.config and call.config.space)
    if dtype == torch.float32:
        return lambda: not tf32_allowed() or watch.changed()
    return watch.changed if watch else None


def read_config(config: object) -> Config:
    if config is None:
        return Config()
    if not isinstance(config, Config):
        raise TypeError(
            f"config must be a cute_kernels.Config, such as Config(tile=(128, 256, 64)), not {config!r}"
        )
    return config


def summation(
    dtype: torch.dtype, options: EpilogueOptions, config: Config
) -> Literal["direct", "promoted", "block-scaled"]:
    if options.block_scales:
        return "block-scaled"
    return "promoted" if dtype in FP8 and not config.fast_accum else "direct"


def _geometry(call: Call, shape: Shape, config: Config) -> Geometry:
    sizes = call.counts if call.offs is None else call.offs
    if sizes is None:
        return Uniform(config.space or Dense, shape.batched)
    if config.space is not None:
        raise ValueError("config.space is for dense and batched products: leave it out with offs or counts")
    dtype, entries = layouts.DTYPES[sizes.dtype], table_entries(shape.groups)
    if call.gather is not None:
        return Gathered(dtype, entries, "m", layouts.DTYPES[call.gather.dtype])
    return Masked(dtype, entries) if shape.ragged is None else Ragged(dtype, entries, shape.ragged)
