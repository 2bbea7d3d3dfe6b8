"""Fits the cost model's rates to measured times, by robust least squares on their logarithms."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cute_kernels.bench.calibration.rated_case import RatedCase
from cute_kernels.bench.calibration.sweep_file import Sweep
from cute_kernels.heuristics.cost_model import rates_for
from cute_kernels.heuristics.cost_model.rates import FUSED, WIDENING, Rates, Thresholds
from cute_kernels.runtime.chips import KERNELS

DATA = Path(__file__).parent / "data"
GUESSES = DATA / "guesses.json"
FITTED = [field.name for field in dataclasses.fields(Rates)[len(dataclasses.fields(Thresholds)) :]]
STAGES = {
    "plain": [name for name in FITTED if name not in WIDENING],
    "fused": FUSED,
    "quantised": WIDENING,
}
"""The kinds of case, each with the rates that it decides."""

_LEVEL_WEIGHT = 0.3  # of an error that all of a case's kernels share, which changes no choice
_PRIOR_WEIGHT = 0.2  # of a rate's distance from its guess, which keeps one that the times say nothing of
_NOISE = 0.03  # an error beyond this counts in proportion, and no longer by its square
_REACH = np.log(4)  # how far the fit may move a rate
_MOST_EVALUATIONS = 15  # in each pass


class Stress(NamedTuple):
    """Of one pass of the fit."""

    regret: float  # the weight of the time that a case loses by the kernel which the rates would choose
    doubt: float  # predictions within about this part of the best share that choice, which makes it smooth
    step: float  # of the central differences: far above float32's rounding


# Regret is a rough function of the rates, in which a search soon stalls. So it comes in by degrees.
_PASSES = Stress(0, 0.03, 0.02), Stress(10, 0.03, 0.04), Stress(30, 0.02, 0.04), Stress(30, 0.01, 0.02)


class Sample(NamedTuple):
    rated: RatedCase
    us: np.ndarray  # measured, for each of its kernels

    @property
    def stage(self) -> str:
        case = self.rated.case
        return "quantised" if case.is_quantized else "fused" if case.gather or case.has_epilogue else "plain"

    def regret(self, rates: Rates) -> float:
        """The part by which the kernel with the best prediction is slower than the fastest."""
        return float(self.us[self.rated.predicted(rates)[0].argmin()] / self.us.min() - 1)

    def errors(self, rates: Rates) -> np.ndarray:
        return np.log(self.rated.predicted(rates).clip(1e-3) / self.us)

    def residuals(self, rates: Rates, stress: Stress = _PASSES[-1]) -> np.ndarray:
        """Each kernel's error beyond the case's, weighted towards the fastest; the case's; and its regret."""
        errors, weights = self.errors(rates), (self.us.min() / self.us) ** 2
        level = np.average(errors, axis=1, weights=weights)[:, None]
        losses = np.log(self.us / self.us.min())
        predicted = errors + losses
        chances = np.exp((predicted.min(axis=1, keepdims=True) - predicted) / stress.doubt)
        regret = (chances @ losses / chances.sum(axis=1))[:, None]
        shared = _LEVEL_WEIGHT * np.sqrt(len(self.us)) * level
        return np.hstack([weights * (errors - level), shared, stress.regret * regret])


def samples_of(sweep: Sweep) -> list[Sample]:
    """The cases with times for two or more kernels that are still candidates."""
    samples = []
    for case, times in sweep.times.items():
        rated = RatedCase.of(case, sweep.target)
        known = {index: times[name] for index, name in enumerate(rated.names) if name in times}
        if len(known) > 1:
            samples.append(Sample(rated.only(list(known)), np.array(list(known.values()))))
    return samples


def arch_of(samples: Sequence[Sample]) -> str:
    """One set of rates serves one kernel, so both Blackwells may be mixed, but not with Hopper."""
    arches = sorted({sample.rated.limits.arch for sample in samples})
    if len({KERNELS[arch] for arch in arches}) > 1:
        raise ValueError(f"the sweeps are from {' and '.join(arches)}, whose rates differ: fit them apart")
    return arches[0]


def guesses(arch: str) -> Rates:
    """From which every fit starts: round estimates for Hopper, and the present rates for Blackwell."""
    return Rates(**json.loads(GUESSES.read_text())) if arch == "sm_90a" else rates_for(arch)


def misfit(samples: Sequence[Sample], rates: Rates) -> float:
    """What the fit minimises."""
    start = guesses(arch_of(samples))
    distances = np.log([getattr(rates, name) / getattr(start, name) for name in FITTED])
    residuals = np.hstack([*(sample.residuals(rates)[0] for sample in samples), _PRIOR_WEIGHT * distances])
    return float((np.sqrt(1 + (residuals / _NOISE) ** 2) - 1).sum())


def fit(samples: Sequence[Sample], only: Sequence[str] = FITTED) -> Rates:
    """Each of the `STAGES` in turn, with the others' rates held. One without cases keeps the present ones.

    Fused cases count in the plain stage too, for some of its rates matter most to them.
    Rates that `only` leaves out keep their present values too.
    """
    rates = rates_for(arch_of(samples))
    for stage, names in STAGES.items():
        own, free = [x for x in samples if x.stage == stage], [name for name in names if name in only]
        if own and free:
            others = [x for x in samples if (stage, x.stage) == ("plain", "fused")]
            rates = _fit_some(own + others, free, rates)
    return rates


def _fit_some(samples: Sequence[Sample], names: Sequence[str], held: Rates) -> Rates:
    """To three digits. Its unknowns are the logarithms of each named rate over its guess."""
    try:
        from scipy.optimize import least_squares
    except ImportError:
        raise ValueError("the fit needs scipy: pip install 'cute-kernels[fit]'") from None
    start = guesses(arch_of(samples))
    origin = np.array([getattr(start, name) for name in names], float)

    def residuals(points: np.ndarray, stress: Stress) -> np.ndarray:
        """A row for each point. The model rates them all at once, in place of many values of M."""
        columns = (origin * np.exp(points)).T[:, None, :, None]
        rates = dataclasses.replace(held, **dict(zip(names, columns, strict=True)))
        return np.hstack([*(sample.residuals(rates, stress) for sample in samples), _PRIOR_WEIGHT * points])

    def jacobian(point: np.ndarray, stress: Stress) -> np.ndarray:
        steps = stress.step * np.eye(len(point))
        above, below = np.split(residuals(np.vstack([point + steps, point - steps]), stress), 2)
        return (above - below).T / (2 * stress.step)

    best = np.zeros(len(names))
    for stress in _PASSES:
        best = least_squares(
            lambda point, stress: residuals(point[None], stress)[0],
            best,
            jacobian,
            bounds=(-_REACH, _REACH),
            loss="soft_l1",
            f_scale=_NOISE,
            ftol=1e-4,
            max_nfev=_MOST_EVALUATIONS,
            args=(stress,),
        ).x
    values = (float(f"{value:.3g}") for value in origin * np.exp(best))
    return dataclasses.replace(held, **dict(zip(names, values, strict=True)))
