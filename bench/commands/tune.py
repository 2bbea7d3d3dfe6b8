"""Time our candidate configs on your shapes, and store the winners for later calls."""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch

from cute_kernels.bench import timing
from cute_kernels.bench.commands import options
from cute_kernels.bench.contender import Race
from cute_kernels.bench.precompile import Request, describe, precompile
from cute_kernels.bench.render import tables
from cute_kernels.bench.render.display import Table, figure, progress, say
from cute_kernels.bench.results import CaseResult, Run, describe_setup
from cute_kernels.bench.suites.cases import Case
from cute_kernels.bench.target import CompileTarget
from cute_kernels.heuristics import choice, tuning

MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Search:
    """The choices to try on one case, by description. The first is what a call gets today."""

    case: Case
    target: CompileTarget
    key: str
    choices: dict[str, tuning.TunedChoice]

    @classmethod
    def plan(cls, case: Case, target: CompileTarget, count: int) -> "Search":
        launch = Request(case, target).launches()[0]
        candidates = choice.candidates(launch.problem, target.arch, target.sm_count)[:count]
        choices = {describe(*each): each for each in [(launch.config, launch.scheduler), *candidates]}
        return cls(case, target, launch.problem.key, choices)

    @property
    def requests(self) -> dict[str, Request]:
        return {
            name: Request(self.case, self.target, repr(scheduler), config)
            for name, (config, scheduler) in self.choices.items()
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_jobs(parser)
    parser.add_argument("--candidates", type=options.positive, default=12, help="a case (default: 12)")
    parser.add_argument("--rounds", type=options.up_to(MOST_ROUNDS), default=5, help="of timing (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every candidate's time here")
    parser.add_argument("--no-store", action="store_true", help="leave the tuning file as it is")


def run(args: argparse.Namespace) -> int:
    cases = options.selected_cases(args)
    tuning.load(tuning.path())  # a malformed file stops the command before the work, not after
    if not args.no_store:
        tuning.require_storable()
    target, method = CompileTarget.present(), timing.Method(rounds=args.rounds)
    target.require_room_for(cases)
    record = Run(describe_setup(args.argv, target, method))
    searches = [Search.plan(case, target, args.candidates) for case in cases]
    failures = precompile([request for each in searches for request in each.requests.values()], args.jobs)

    clock = timing.CudaClock()
    for search in progress(searches, "Tuning"):
        entries = [
            request.contender(name, failures.get(request)) for name, request in search.requests.items()
        ]
        result = CaseResult(search.case, Race(search.case, clock).run(entries, method), peers={})
        torch.cuda.empty_cache()
        record.results.append(result)
        if args.json:
            record.save(args.json)
        if (name := winner(result)) and not args.no_store:
            tuning.store(target.name, {search.key: search.choices[name]})
    _conclude(record)
    stored = not args.no_store and any(map(winner, record.results))
    say(f"The winners are in {tuning.path()}" if stored else "Nothing was stored.")
    return int(record.failed)


def winner(result: CaseResult) -> str | None:
    """The fastest candidate that gave the right result."""
    times = {name: outcome.us for name, outcome in result.ours.items() if outcome.us}
    return min(times, key=times.__getitem__, default=None)


def _conclude(record: Run) -> None:
    rows, gains = [], []
    for result in record.results:
        name = winner(result)
        before = next(iter(result.ours.values())).us
        after = result.ours[name].us if name else None
        gain = before / after if before and after else None
        gains += [gain] if gain else []
        rows.append([result.case.name, name or "FAILED", figure(before), figure(after), figure(gain, 2)])
    Table(["case", "winner", "before us", "winner us", "gain"], rows, text_columns=2).show()
    say("", *tables.notes(record))
    if gains:
        say(f"Geometric mean of the gains: {statistics.geometric_mean(gains):.3f}")
