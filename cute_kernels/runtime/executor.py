"""Launches a product's kernel with the workspace that its scheduler needs."""

from typing import Any, NamedTuple

from torch import Tensor

from ..device import launcher
from ..device.epilogue.fixup import COUNTER_BYTES
from ..device.spec import Spec
from . import chips
from .targets import Target

_TICKET_BYTES = 256


class LaunchSize(NamedTuple):
    """The size of a launch."""

    ctas: int
    workers: int
    quota: int  # the workers that the GPC-aware remap gives each GPC, or zero
    slots: int  # for the partial sums of split tiles
    partial_bytes: int


class Executor:
    """`authored` are the parts of the spec that may be a user's code."""

    def __init__(self, target: Target, spec: Spec, size: LaunchSize, authored: tuple[Any, ...]) -> None:
        self._target = target
        self._kernel = target.kernel(
            launcher.launch, spec, lambda: (chips.kernel_for(spec), *launcher.fake_arguments(spec)), authored
        )
        self._grid = size.ctas, size.workers, size.quota
        self._report = target.report() if spec.asserts else 0
        self._no_workspace = 0, 0, 0, self._report
        self._partials_at = _TICKET_BYTES + -(-size.slots * spec.ctas * COUNTER_BYTES // 256) * 256
        self._zero_bytes = self._partials_at + size.partial_bytes * spec.scheduler.atomic
        if not (spec.splits or size.quota or self._kernel in target.drawing):
            self._zero_bytes = 0
        self._scratch_bytes = size.partial_bytes * (not spec.scheduler.atomic)

    def launch(
        self, a: Tensor, b: Tensor, d: Tensor, sizes: Any, terms: Any, extras: Any, zero_ungrouped: int
    ) -> None:
        """The arguments are those of `launcher.launch`."""
        target, (ctas, workers, quota) = self._target, self._grid
        if not self._zero_bytes:
            self._kernel(
                a, b, d, sizes, terms, extras, self._no_workspace, ctas, workers, quota, zero_ungrouped
            )
            return
        # Once it is dropped, the scratch goes only to later work on this stream.
        scratch = target.scratch(self._scratch_bytes) if self._scratch_bytes else None
        zeros = target.zeros(self._zero_bytes)
        partials = zeros + self._partials_at if scratch is None else target.address(scratch)
        workspace = zeros, zeros + _TICKET_BYTES, partials, self._report
        try:
            self._kernel(a, b, d, sizes, terms, extras, workspace, ctas, workers, quota, zero_ungrouped)
        finally:
            target.launched(zeros)
