"""What a benchmark run records, and its JSON file."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import math
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from cute_kernels import tuning
from cute_kernels.bench.cases import Case, read_json
from cute_kernels.bench.target import Target
from cute_kernels.bench.timing import Method

VERSION = 1


@dataclass(frozen=True)
class Outcome:
    """How one contender did on one case: a time, or the reason that there is none."""

    us: float | None = None  # the median of `rounds`
    variant: str | None = None
    rounds: list[float] = field(default_factory=list)
    reason: str | None = None
    rejected: dict[str, str] = field(default_factory=dict)  # variants that raised or were wrong

    def __post_init__(self) -> None:
        if self.us is not None and not (isinstance(self.us, int | float) and 0 < self.us < math.inf):
            raise ValueError(f'"us" must be a positive number, got {self.us!r}')

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if value}


@dataclass(frozen=True)
class CaseResult:
    case: Case
    ours: dict[str, Outcome]  # by scheduler
    peers: dict[str, Outcome]

    @property
    def best_peer(self) -> tuple[str, float] | None:
        """The fastest peer's name and time."""
        timed = [(name, outcome.us) for name, outcome in self.peers.items() if outcome.us]
        return min(timed, key=lambda entry: entry[1], default=None)

    def speedup(self, scheduler: str) -> float | None:
        ours = self.ours.get(scheduler, Outcome()).us
        return self.best_peer[1] / ours if self.best_peer and ours else None

    def to_json(self) -> dict[str, Any]:
        return {
            "case": self.case.to_json(),
            "ours": {name: outcome.to_json() for name, outcome in self.ours.items()},
            "peers": {name: outcome.to_json() for name, outcome in self.peers.items()},
        }

    @classmethod
    def from_json(cls, entry: Any) -> "CaseResult":
        ours, peers = ({name: Outcome(**o) for name, o in entry[side].items()} for side in ("ours", "peers"))
        return cls(Case.from_json(entry["case"]), ours, peers)


@dataclass(frozen=True)
class FamilyScore:
    family: str
    scheduler: str
    speedups: list[float]  # of the cases where both we and a peer have a time

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.speedups)


@dataclass(frozen=True)
class Run:
    setup: dict[str, Any]  # the GPU, versions, command and method
    results: list[CaseResult] = field(default_factory=list)

    @property
    def schedulers(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results for name in result.ours))

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results for name in result.peers))

    @property
    def failed(self) -> bool:
        """Whether a call of ours raised or gave a wrong result."""
        return any(outcome.us is None for result in self.results for outcome in result.ours.values())

    def scores(self) -> list[FamilyScore]:
        speedups: dict[tuple[str, str], list[float]] = {}
        for result in self.results:
            for scheduler in result.ours:
                if speedup := result.speedup(scheduler):
                    speedups.setdefault((result.case.family, scheduler), []).append(speedup)
        return [FamilyScore(family, scheduler, values) for (family, scheduler), values in speedups.items()]

    def save(self, file: Path) -> None:
        """Replace `file` in one step, so that a run that is cut off leaves a whole one."""
        lines = ",\n".join(json.dumps(result.to_json()) for result in self.results)
        text = f'{{"version": {VERSION},\n"setup": {json.dumps(self.setup)},\n"results": [\n{lines}\n]}}\n'
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(f"{file}.tmp")
        draft.write_text(text)
        draft.replace(file)

    @classmethod
    def load(cls, file: Path) -> "Run":
        document = read_json(file)
        if not isinstance(document, dict) or document.get("version") != VERSION:
            raise ValueError(f'{file}: not a results file with "version": {VERSION}')
        setup = document.get("setup")
        for key, kind in (("command", str), ("gpu", str), ("versions", dict)):
            if not isinstance(setup, dict) or not isinstance(setup.get(key), kind):
                raise ValueError(f'{file}: "setup" has no valid "{key}"')
        if not isinstance(document.get("results"), list):
            raise ValueError(f'{file}: "results" must be a list')
        run = cls(document["setup"])
        for number, entry in enumerate(document["results"], start=1):
            try:
                run.results.append(CaseResult.from_json(entry))
            except KeyError as error:
                raise ValueError(f"{file}: result {number}: {error} is missing") from None
            except (AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"{file}: result {number}: {error}") from None
        return run


def describe_setup(argv: Sequence[str], target: Target, method: Method) -> dict[str, Any]:
    """What a reader needs to repeat a run."""
    versions = {"torch": str(torch.__version__)}
    for package in ("cute-kernels", "nvidia-cutlass-dsl", "quack-kernels"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "command": shlex.join(["cute-bench", *argv]),
        "date": datetime.date.today().isoformat(),
        "gpu": target.name,
        "arch": target.arch,
        "sm_count": target.sm_count,
        "versions": versions,
        "method": dataclasses.asdict(method),
        "tuned_problems": len(tuning.load(tuning.path()).get(target.name, {})),
    }
