"""From a job's accumulators to the output: fixup, terms, activation, store. It runs once for each tile."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32

from ..schedulers import Traced
from .activations import Activation
from .fixup import AtomicFixup, Fixup
from .fragments import Accumulator, Crew, Frame, Subtile
from .params import Params
from .queue import Job
from .spec import Spec
from .store import Store
from .terms import Step, Term


@dataclass(frozen=True)
class Formula:
    """What is done to the sums. If `gated`, the activated first half of the columns multiplies the second."""

    terms: tuple[Term, ...] = ()
    activation: Activation | None = None
    gated: bool = False


class Epilogue(Traced):
    def __init__(self, spec: Spec, params: Params, crew: Crew, store: Store) -> None:
        self._spec = spec
        self._params = params
        self._crew = crew
        self._store = store
        fixup = AtomicFixup if spec.scheduler.atomic else Fixup
        self._fixup = fixup(spec, crew, params.workspace) if spec.splits else None

    def frame(self, job: Job) -> Frame:
        return Frame(self._spec, self._crew, job, self._params.n)

    @cute.jit
    def run(self, job: Job, accumulator: Accumulator) -> None:
        frame = self.frame(job)
        if self._completes_tile(frame, accumulator):
            self._finish(frame, accumulator)

    def close(self) -> None:
        self._store.close()

    def _completes_tile(self, frame: Frame, accumulator: Accumulator) -> Boolean:
        return Boolean(True) if self._fixup is None else self._fixup.arrive(frame, accumulator)

    def _finish(self, frame: Frame, accumulator: Accumulator) -> None:
        terms = zip(self._spec.formula.terms, self._params.terms, strict=True)
        steps = [term.prepare(argument, frame) for term, argument in terms]
        for subtile in self._crew.shape.subtiles:
            if subtile.column < self._spec.cut(self._spec.mma_axes[1]).size:
                self._emit(frame, accumulator, steps, subtile)

    @cute.jit
    def _emit(
        self,
        frame: Frame,
        accumulator: Accumulator,
        steps: cutlass.Constexpr[list[Step]],
        subtile: cutlass.Constexpr[Subtile],
    ) -> None:
        if frame.live(subtile):
            self._store.put(frame, subtile, self._result(frame, accumulator, steps, subtile))

    def _result(
        self, frame: Frame, accumulator: Accumulator, steps: list[Step], subtile: Subtile
    ) -> list[Float32]:
        def linear(where: Subtile) -> list[Float32]:
            values = accumulator.read(where)
            if self._fixup is not None:
                values = self._fixup.total(frame, where, values)
            for step in steps:
                values = step(where, values)
            return values

        formula, values = self._spec.formula, linear(subtile)
        if formula.activation is not None:
            values = [Float32(formula.activation(x)) for x in values]
        if formula.gated:
            gated = linear(Subtile(subtile.row, subtile.column + self._spec.cut("n").size))
            values = [x * y for x, y in zip(values, gated, strict=True)]
        return values
