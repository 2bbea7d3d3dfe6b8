"""Launches a product's kernel with the workspace that its scheduler needs."""

import copy
from typing import Any

import tvm_ffi
from torch import Tensor

from ..device import launcher
from ..device.epilogue.fixup import COUNTER_BYTES
from ..device.hooks import STORED_BYTES
from ..device.spec import Spec
from ..schedulers import guards
from ..schedulers.fields import without_shapes
from . import chips, jit
from .inspection import CompiledKernel
from .targets import Target

_TICKET_BYTES = 256


class Executor:
    """`authored` are the parts of the spec that may be a user's code.

    `grid` is the CTAs, the workers, and the workers that the GPC-aware remap gives each GPC, or zero. `room`
    is the `slots` and the `tiles` of a `Workspace`, and `partial_bytes` the size of all slots.
    """

    def __init__(
        self,
        target: Target,
        spec: Spec,
        authored: list[Any],
        grid: tuple[int, ...],
        room: tuple[int, int],
        partial_bytes: int,
    ) -> None:
        if authored:
            guards.register(spec.authored)
            spec = without_shapes(spec)
        self._target = target
        self._kernel = target.kernel(launcher.launch, spec, product_arguments, authored)
        self._grid = _, _, quota = grid
        self._wide = int(target.memory_system is None or target.memory_system.fetches_wide)
        self._constants = target.report() if self._kernel.asserts else 0, *room
        slots, tiles = room
        counters = slots * spec.ctas * COUNTER_BYTES + tiles * STORED_BYTES * bool(spec.hooks)
        self._partials_at = _TICKET_BYTES + -(-counters // 256) * 256
        self._zero_bytes = self._partials_at + partial_bytes * spec.scheduler.atomic
        self._only_tickets = not (counters or spec.splits or quota)
        self._has_tickets = True
        if self._only_tickets and not self._kernel.draws_tickets:
            self._zero_bytes = 0
        self._scratch_bytes = partial_bytes * (not spec.scheduler.atomic)
        # The last zeros' address, and their workspace. A tuple would be converted anew at each launch.
        self._last: tuple[int, Any] = 0, tvm_ffi.Array((0, 0, 0, *self._constants))

    @property
    def cancellable(self) -> bool:
        """Whether the kernel's scheduler can get all its work by cluster launch control."""
        return self._kernel.cancellable

    def with_launch_control(self, ctas: int) -> "Executor":
        """For a grid of that size. The lack of a counter tells the kernel to cancel clusters."""
        other = copy.copy(self)
        other._grid, other._has_tickets = (ctas, *self._grid[1:]), False
        other._zero_bytes = 0 if self._only_tickets else self._zero_bytes
        other._last = 0, tvm_ffi.Array((0, 0, 0, *self._constants))
        return other

    def launch(
        self, a: Tensor, b: Tensor, d: Tensor, sizes: Any, terms: Any, extras: Any, zero_ungrouped: int
    ) -> None:
        """The arguments are those of `launcher.launch`."""
        kernel, (ctas, workers, quota), (last_zeros, workspace) = self._kernel, self._grid, self._last
        launch = kernel if kernel.lacks_context() else kernel.launch_in_context
        if not self._zero_bytes:
            launch(a, b, d, sizes, terms, extras, workspace, ctas, workers, quota, self._wide, zero_ungrouped)
            return
        # Once it is dropped, the scratch goes only to later work on this stream.
        target = self._target
        scratch = target.scratch(self._scratch_bytes) if self._scratch_bytes else None
        zeros = target.zeros(self._zero_bytes)
        tickets = zeros if self._has_tickets else 0
        try:
            if scratch is not None:
                workspace = tickets, zeros + _TICKET_BYTES, target.address(scratch), *self._constants
            elif zeros != last_zeros:
                workspace = tvm_ffi.Array(
                    (tickets, zeros + _TICKET_BYTES, zeros + self._partials_at, *self._constants)
                )
                self._last = zeros, workspace
            launch(a, b, d, sizes, terms, extras, workspace, ctas, workers, quota, self._wide, zero_ungrouped)
        finally:
            target.launched(zeros)


def compiled(spec: Spec) -> CompiledKernel:
    """The kernel that an `Executor` of this spec launches. It is compiled now, if no cache has it."""
    spec = without_shapes(spec)
    key = jit.key_of(spec.arch, launcher.launch, spec)
    return CompiledKernel(jit.build(key, spec.arch, launcher.launch, lambda: product_arguments(spec)))


def product_arguments(spec: Spec) -> tuple[Any, ...]:
    return chips.kernel_for(spec), *launcher.fake_arguments(spec)
