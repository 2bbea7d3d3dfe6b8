"""A case as the cost model sees it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cute_kernels.bench.precompile import Request, describe
from cute_kernels.bench.suites.cases import Case
from cute_kernels.bench.target import CompileTarget
from cute_kernels.heuristics import cost_model, ranking
from cute_kernels.heuristics.config import Config
from cute_kernels.heuristics.problem import Problem


@dataclass(frozen=True)
class RatedCase:
    case: Case
    problem: Problem
    groups: cost_model.Groups
    kernels: cost_model.Kernels
    sm_count: int

    @classmethod
    def of(cls, case: Case, target: CompileTarget) -> "RatedCase":
        """With all candidates."""
        problem = Request(case, target).launches()[0].problem
        kernels = ranking.kernels_for(problem, ranking.Limits(target.arch, target.sm_count, Config()))
        return cls(case, problem, cost_model.groups_of(problem, Config()), kernels, target.sm_count)

    @property
    def names(self) -> list[str]:
        return [describe(spec, spec.scheduler) for spec in self.kernels.specs]

    def only(self, indices: Sequence[int]) -> "RatedCase":
        return dataclasses.replace(self, kernels=self.kernels.take(indices))

    def predicted(self, rates: cost_model.Rates = cost_model.H100) -> np.ndarray:
        """A column for each kernel. Rates that are arrays of shape (1, n, 1) give n rows, and others one."""
        return cost_model.estimate(self.problem, self.groups, self.kernels, self.sm_count, rates).time
