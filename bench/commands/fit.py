"""Fit the cost model's rates to the times of a sweep, and report how well they choose."""

import argparse
import collections
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cute_kernels.bench.calibration.fitting import (
    FITTED,
    GUESSES,
    STAGES,
    Sample,
    arch_of,
    fit,
    guesses,
    samples_of,
)
from cute_kernels.bench.calibration.sweep_file import Sweep
from cute_kernels.bench.commands import outputs
from cute_kernels.bench.render.display import Table, figure, say
from cute_kernels.heuristics.cost_model import Rates, b200, rates, rates_for
from cute_kernels.user_files import files, json_file

HELD_OUT = 4  # one case in so many of each family


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweeps", type=Path, nargs="+", metavar="FILE", help="what `cute-bench sweep` wrote")
    parser.add_argument("--rates", type=Path, metavar="FILE", help="write the new rates.py, or b200.py, here")
    parser.add_argument(
        "--only", nargs="+", choices=FITTED, default=FITTED, metavar="RATE", help="keep all other rates"
    )


def run(args: argparse.Namespace) -> int:
    sweeps, samples = [Sweep.load(file) for file in args.sweeps], []
    if args.rates:
        _check_output(args, sweeps[0].target.arch)
    for file, sweep in zip(args.sweeps, sweeps, strict=True):
        with json_file.at(str(file)):
            samples += samples_of(sweep)
    training, held_out = _split(samples)
    if not held_out:
        raise ValueError(f"there are too few times: a fit needs {HELD_OUT} cases of one family")
    arch, used = arch_of(samples), sum(len(sample.us) for sample in samples)
    recorded = sum(len(us) for sweep in sweeps for us in sweep.times.values())
    say(f"Fitting the rates to {used} of the {recorded} times, from {len(samples)} cases.")
    fitted = fit(samples, args.only)
    trials = [
        ("guessed", "held out", held_out, guesses(arch)),
        ("fitted to the rest", "held out", held_out, fit(training, args.only)),
        ("present", "all", samples, rates_for(arch)),
        ("fitted to all", "all", samples, fitted),
    ]
    rows = [
        [name, f"{stage}, {which}", *_scores(scored, tried)]
        for stage in STAGES
        for name, which, cases, tried in trials
        if (scored := [x for x in cases if x.stage == stage])
    ]
    Table(["rates", "cases", "mean regret %", "worst regret %", "time error %"], rows, text_columns=2).show()
    if args.rates:
        files.write(args.rates, source_with(fitted) if arch == "sm_90a" else blackwell_source_with(fitted))
    say("", f"The rates fitted to all are in {args.rates}" if args.rates else "Nothing was written.")
    return 0


def _check_output(args: argparse.Namespace, arch: str) -> None:
    """Of the library's modules, it may replace only the one that has this chip's rates."""
    files.require_writable(args.rates)
    own = Path((rates if arch == "sm_90a" else b200).__file__ or "")
    kept = [("the sweep", file) for file in args.sweeps] + [("the guesses", GUESSES)]
    kept += [(role, file) for role, file in outputs.in_use(args) if not files.same(file, own)]
    if not args.rates.exists() or args.rates.is_file():  # a device or a pipe holds nothing to lose
        outputs.refuse_overwriting("rates", args.rates, kept)


def source_with(fitted: Rates) -> str:
    """The text of the library's `rates.py`, with other numbers."""
    text = Path(rates.__file__).read_text()
    for name in FITTED:
        text = re.sub(
            rf"(?m)^(    {name}: float = )\S+", rf"\g<1>{float(f'{getattr(fitted, name):.3g}')}", text
        )
    return text


def blackwell_source_with(fitted: Rates) -> str:
    """A text to put in place of the library's `b200.py`."""
    lines = [f"    {name}={float(f'{value:.3g}')},\n" for name, value in vars(fitted).items()]
    docstring = '"""The rates for Blackwell, as `cute-bench fit` wrote them, with a B200\'s memory."""'
    return f"{docstring}\n\nfrom .rates import Rates\n\nB200 = Rates(\n{''.join(lines)})\n"


def _split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    seen: collections.Counter[str] = collections.Counter()
    training, held_out = list[Sample](), list[Sample]()
    for sample in samples:
        seen[family := sample.rated.case.family] += 1
        (training if seen[family] % HELD_OUT else held_out).append(sample)
    return training, held_out


def _scores(samples: Sequence[Sample], rates: Rates) -> list[str]:
    regrets = np.array([sample.regret(rates) for sample in samples])
    error = np.abs(np.hstack([sample.errors(rates) for sample in samples])).mean()
    return [figure(100 * x, 2) for x in (regrets.mean(), regrets.max(), error)]
