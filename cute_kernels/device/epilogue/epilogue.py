"""From a job's accumulators to the output: fixup, terms, activation, store. It runs once for each tile."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32

from ...schedulers import Traced
from ..params import Params
from ..scheduling.queue import Job
from ..spec import Spec
from .activations import Activation
from .fixup import EVERYTHING, AtomicFixup, Fixup
from .layout import Accumulator, Crew, Frame, Subtile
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
        return Frame(self._spec, self._crew, job, self._spec.geometry.columns(self._spec, self._params, job))

    def run(self, job: Job, accumulator: Accumulator) -> None:
        frame = self.frame(job)
        if self._fixup is None:
            self._finish(frame, accumulator, Int32(EVERYTHING))
        else:
            duty = self._fixup.arrive(frame, accumulator)
            tally = self._fixup.leave(frame)
            self._finish(frame, accumulator, duty)
            self._fixup.tidy(frame, tally)

    def close(self) -> None:
        self._store.close()

    @cute.jit
    def _finish(self, frame: Frame, accumulator: Accumulator, duty: Int32) -> None:
        if duty != 0:
            steps = self._prepare(frame)
            for subtile in frame.results:
                if frame.live(subtile) & frame.among(subtile, duty):
                    self._store.put(frame, subtile, self._result(frame, accumulator, steps, subtile))

    def _prepare(self, frame: Frame) -> list[Step]:
        terms = zip(self._spec.formula.terms, self._params.terms, strict=True)
        return [term.prepare(argument, frame) for term, argument in terms]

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
