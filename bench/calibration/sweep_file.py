"""What `cute-bench sweep` records, and its JSON file. Kernels are named once, and then by their numbers."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cute_kernels.bench.suites.cases import Case
from cute_kernels.bench.target import CompileTarget
from cute_kernels.user_files import files, json_file

VERSION = 1


@dataclass
class _Setup:
    arch: str
    sm_count: int


@dataclass
class _Entry:
    case: dict[str, Any]
    us: list[tuple[int, float]]


@dataclass
class _Document:
    setup: _Setup
    kernels: list[str]
    results: list[_Entry]


@dataclass
class Sweep:
    setup: dict[str, Any]
    times: dict[Case, dict[str, float]] = field(
        default_factory=dict
    )  # microseconds, by a kernel's description

    @property
    def target(self) -> CompileTarget:
        return CompileTarget(self.setup["arch"], self.setup["sm_count"])

    def save(self, file: Path) -> None:
        numbers: dict[str, int] = {}
        results = [
            {"case": case.to_json(), "us": [(numbers.setdefault(x, len(numbers)), us[x]) for x in us]}
            for case, us in self.times.items()
        ]
        document = {"version": VERSION, "setup": self.setup, "kernels": list(numbers), "results": results}
        files.write(
            file, json.dumps(document, separators=(",", ":")).replace('{"case":', '\n{"case":') + "\n"
        )

    @classmethod
    def load(cls, file: Path) -> "Sweep":
        with json_file.at(str(file)):
            raw = json_file.read_versioned(file, VERSION)
            document, sweep = json_file.convert(raw, _Document), cls(raw["setup"])
            for number, entry in enumerate(document.results, start=1):
                with json_file.at(f"result {number}"):
                    if not all(0 <= x < len(document.kernels) and 0 < us < math.inf for x, us in entry.us):
                        raise ValueError('each of "us" must be a number in "kernels" and a positive time')
                    times = {document.kernels[x]: us for x, us in entry.us}
                    sweep.times[json_file.build(entry.case, Case)] = times
        return sweep
