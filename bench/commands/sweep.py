"""Time many kernels on drawn cases of every family, for `cute-bench fit`."""

import argparse
import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch

from cute_kernels.bench import timing
from cute_kernels.bench.calibration.rated_case import RatedCase
from cute_kernels.bench.calibration.sweep_file import Sweep
from cute_kernels.bench.commands import options
from cute_kernels.bench.contender import Race
from cute_kernels.bench.precompile import Request, compile_for, describe
from cute_kernels.bench.render.display import say
from cute_kernels.bench.results import describe_setup
from cute_kernels.bench.suites.cases import Case, load_suite
from cute_kernels.bench.suites.draw import FAMILIES, draw_cases, draw_quantized
from cute_kernels.bench.suites.layer_products import draw_layer_products
from cute_kernels.bench.target import CompileTarget
from cute_kernels.device.spec import Spec
from cute_kernels.heuristics import ranking
from cute_kernels.heuristics.choice import completed
from cute_kernels.heuristics.config import Config

MOST_SECONDS = 3600
SECONDS_A_CASE = 5  # of the budget, for one case of each family
SECONDS_A_QUANTIZED_TURN = 3
LAYER_CASES_A_SECOND = 1.2
COMPILING = 0.4  # the part of the budget for compiles
LAYERS_COMPILING = 0.5  # more, as each form has its own kernels
KERNELS_A_CASE = 16
EXPLORATION = 0.1  # the deviation of the noise that shuffles the predicted times, in their logarithm
LAYERS_EXPLORATION = 0.2
METHOD = timing.Method(rounds=3, burst_seconds=0.0005, pause_seconds=0.002)

Wishes = dict[Case, list[Spec]]  # each case's candidates, from the one most worth timing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", required=True, help="write the times here")
    parser.add_argument(
        "--seconds", type=options.up_to(MOST_SECONDS), default=300, help="with the compiles (default: 300)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the cases and their kernels (default: 0)")
    many = options.up_to(options.MOST_DRAWN)
    parser.add_argument("--turns", type=many, help="the cases of each family (default: by --seconds)")
    parser.add_argument("--kernels", type=many, default=KERNELS_A_CASE, help="for each case (default: 16)")
    cases = parser.add_mutually_exclusive_group()
    cases.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES, help="draw from these only")
    cases.add_argument("--all", action="store_true", help="time the suite's cases, not drawn ones")
    cases.add_argument("--layers", action="store_true", help="draw the fused products of experts layers")
    cases.add_argument("--quantized", action="store_true", help="draw products with quantised weights")
    options.add_jobs(parser)


def run(args: argparse.Namespace) -> int:
    start, target = monotonic(), CompileTarget.present()
    fitting = [case for case in _cases(args) if not target.memory or 2 * case.memory < target.memory]
    wishes = _wishes(fitting, target, args.seed, LAYERS_EXPLORATION if args.layers else EXPLORATION)
    wanted = _rank_by_rank(wishes, args.kernels)
    wanted = _form_by_form(wanted, fitting) if args.layers else wanted
    requests = {_request(case, target, spec): spec for spec, case in wanted.items()}
    allowed = start + (LAYERS_COMPILING if args.layers else COMPILING) * args.seconds - monotonic()
    compiled = compile_for(allowed, list(requests), args.jobs)
    ready = {requests[request] for request, failure in compiled.items() if not failure}
    failures = [f"{x.case.name}, {_name(requests[x])}: {why}" for x, why in compiled.items() if why]
    sweep, clock = Sweep(describe_setup(args.argv, target, METHOD)), timing.CudaClock()
    say(f"Timing up to {len(wishes)} cases, which share {len(ready)} kernels.")
    sweep.save(args.json)
    for case, specs in wishes.items():
        if monotonic() > start + args.seconds:
            break
        timed = itertools.islice(filter(ready.__contains__, specs), args.kernels)
        entries = [_request(case, target, x).contender(_name(x), None) for x in timed]
        outcomes = Race(case, clock).run(entries, _method(case))
        torch.cuda.empty_cache()
        failures += [f"{case.name}, {name}: {x.reason}" for name, x in outcomes.items() if not x.us]
        sweep.times[case] = {name: x.us for name, x in outcomes.items() if x.us}
        sweep.save(args.json)
    count = sum(map(len, sweep.times.values()))
    say(
        *(f"FAILED: {x}" for x in failures), f"{count} times from {len(sweep.times)} cases are in {args.json}"
    )
    return int(bool(failures))


def _cases(args: argparse.Namespace) -> list[Case]:
    """Drawn families take turns, so a sweep that is cut short has them all."""
    if args.all:
        if args.turns:
            raise ValueError("--all times each of the suite's cases once, so it takes no --turns")
        return load_suite()
    if args.quantized:
        return draw_quantized(args.turns or math.ceil(args.seconds / SECONDS_A_QUANTIZED_TURN), args.seed)
    if args.layers:
        return draw_layer_products(args.turns or math.ceil(LAYER_CASES_A_SECOND * args.seconds), args.seed)
    count = args.turns or math.ceil(args.seconds / SECONDS_A_CASE)
    turns = zip(*(draw_cases([family], count, args.seed) for family in args.family), strict=True)
    return [case for turn in turns for case in turn]


def _wishes(cases: Iterable[Case], target: CompileTarget, seed: int, noise: float = EXPLORATION) -> Wishes:
    """The model's best, then the shortlist's. Noise mixes the rest, so that underrated kernels get timed."""
    wishes, rng = {}, np.random.default_rng(abs(seed))
    for case in cases:
        rated = RatedCase.of(case, target)
        predicted = np.log(rated.predicted()[0])
        shuffled = predicted + rng.normal(0, noise, len(predicted))
        usual = ranking.winner(rated.problem, rated.limits).spec
        shuffled[rated.kernels.specs == usual] = predicted.min() - 1
        shuffled[predicted.argmin()] = -np.inf
        wishes[case] = list(rated.kernels.specs[shuffled.argsort(kind="stable")])
    return wishes


def _rank_by_rank(wishes: Wishes, ranks: int) -> dict[Spec, Case]:
    """Every case's first wish, then every case's second, and so on."""
    wanted: dict[Spec, Case] = {}
    for rank in range(ranks):
        for case, specs in wishes.items():
            wanted.setdefault(specs[min(rank, len(specs) - 1)], case)
    return wanted


def _form_by_form(wanted: dict[Spec, Case], cases: list[Case]) -> dict[Spec, Case]:
    """The forms take turns, so that a rare one has enough kernels too. A common one gets somewhat more."""
    sizes, taken = collections.Counter(case.kind for case in cases), collections.Counter[Any]()
    turns = {}
    for spec, case in wanted.items():
        taken[case.kind] += 1
        turns[spec] = taken[case.kind] / sizes[case.kind] ** 0.25
    return {spec: wanted[spec] for spec in sorted(turns, key=turns.__getitem__)}


def _method(case: Case) -> timing.Method:
    """A call that outlasts the burst gets a longer pause, so that the card rests as much."""
    longer = max(1, case.floor_us / 1e6 / METHOD.burst_seconds)
    return dataclasses.replace(METHOD, pause_seconds=longer * METHOD.pause_seconds)


def _name(spec: Spec) -> str:
    return describe(spec, spec.scheduler)


def _request(case: Case, target: CompileTarget, spec: Spec) -> Request:
    return Request(case, target, repr(spec.scheduler), completed(Config(), spec))
