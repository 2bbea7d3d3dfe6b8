"""Runs once for each work tile, and takes its accumulators through the fixup, terms, activation and store."""

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from ...schedulers import Traced
from ..hooks import HookCalls
from ..params import WorkTile
from .fixup import COUNTER_BYTES, EVERYTHING, AtomicFixup, Fixup
from .layout import Accumulator, OutputCoords, Subtile
from .store import Store
from .terms import Step


class Epilogue(Traced):
    def __init__(self, smem: SmemAllocator, store: Store) -> None:
        self._spec = spec = store.staging.spec
        self.params = store.params
        self._warpgroup = store.warpgroup
        self._store = store
        fixup = AtomicFixup if spec.scheduler.atomic else Fixup
        self._fixup = fixup(smem, store.warpgroup, store.params.workspace) if spec.splits else None
        self.hooks = HookCalls(
            spec, self.params, bool(spec.hooks) and (self._warpgroup.warp == 0) & (self._warpgroup.part == 0)
        )

    def coords(self, work_tile: WorkTile) -> OutputCoords:
        columns = self._spec.space.columns(self.params, work_tile)
        return OutputCoords(self._warpgroup, work_tile, columns)

    def run(self, work_tile: WorkTile, accumulator: Accumulator) -> None:
        coords = self.coords(work_tile)
        if self._fixup is None:
            self.hooks.at("joined", work_tile.dealt)
            self._finish(coords, accumulator, Int32(EVERYTHING))
        else:
            to_finish = self._fixup.arrive(coords, accumulator)
            counter = self._fixup.leave(coords)
            self.hooks.at("joined", work_tile.dealt)
            self._finish(coords, accumulator, to_finish)
            self._fixup.tidy(coords, counter)
        self.hooks.at("stored", work_tile.dealt)
        if self.hooks.announces:
            self._announce(work_tile)

    def close(self) -> None:
        self._store.close()

    @cute.jit
    def _announce(self, work_tile: WorkTile) -> None:
        """The tiles' counters follow those of the fixup."""
        workspace, shape = self.params.workspace, self._warpgroup.shape
        self._store.flush()
        self._warpgroup.sync()  # so that one thread's release covers everyone's stores
        if self._warpgroup.warp == 0:
            counters = workspace.counters + workspace.slots * (self._spec.ctas * COUNTER_BYTES)
            self.hooks.after_stores(work_tile, counters, self._spec.mma_tile[0] // shape.rows)

    @cute.jit
    def _finish(self, coords: OutputCoords, accumulator: Accumulator, to_finish: Int32) -> None:
        if to_finish != 0:
            terms = zip(self._spec.epilogue.formula.terms, self.params.terms, strict=True)
            steps = [term.prepare(argument, coords) for term, argument in terms]
            for subtile in coords.results:
                if coords.live(subtile) & coords.among(subtile, to_finish):
                    self._store.put(coords, subtile, self._result(coords, accumulator, steps, subtile))

    def _result(
        self, coords: OutputCoords, accumulator: Accumulator, steps: list[Step], subtile: Subtile
    ) -> list[Float32]:
        def linear(where: Subtile) -> list[Float32]:
            values = accumulator.read(where)
            if self._fixup is not None:
                values = self._fixup.total(coords, where, values)
            for step in steps:
                values = step(where, values)
            return values

        formula, values = self._spec.epilogue.formula, linear(subtile)
        if formula.activation is not None:
            values = [Float32(formula.activation(x)) for x in values]
        for which in range(1, formula.columns.inputs):
            others = linear(Subtile(subtile.row, subtile.column + which * self._spec.cut("n").size))
            values = [x * y for x, y in zip(values, others, strict=True)]
        return values
