"""The tuning file: the configs that `cute-bench tune` measured as fastest, per GPU and problem.

{"version": 1, "gpus": {"NVIDIA H100 80GB HBM3": {"<problem key>": {
    "config": {"tile": [128, 256, 64], "cluster": [2, 1]},
    "scheduler": {"name": "StreamK", "deterministic": true}}}}}
"""

import bisect
import collections
import dataclasses
import fcntl
import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import schedulers
from ..user_files import files, json_file
from .config import Config
from .problem import Problem
from .rounding import with_extents

VERSION = 1
EVERY_M = range(2**32)
_AROUND_M = re.compile(r"(\S+ \d+x)(\d{1,10})(x.*)", re.DOTALL)  # in a problem's key
_EXTENTS = re.compile(r"\S+ \d+x(?P<m>\d{1,10})x(?P<n>\d{1,10})x(?P<k>\d{1,10}) ")
_SCHEDULERS: dict[str, type[schedulers.Scheduler]] = {  # by the names that stored files hold
    "Dynamic": schedulers.Dynamic,
    "HeavyFirst": schedulers.HeavyFirst,
    "Persistent": schedulers.Persistent,
    "SplitK": schedulers.SplitK,
    "StreamK": schedulers.StreamK,
}

TunedChoice = tuple[Config, schedulers.Scheduler]
TuningTable = dict[str, dict[str, TunedChoice]]  # GPU name -> problem key -> choice


@dataclasses.dataclass
class _Document:
    gpus: dict[str, Any]


@dataclasses.dataclass
class _Entry:
    config: dict[str, Any]
    scheduler: dict[str, Any]


def path() -> Path:
    """Where the tuning file is, or would be."""
    return _path(*map(os.environ.get, ("CUTE_KERNELS_TUNING_FILE", "XDG_CONFIG_HOME", "HOME")))


@functools.lru_cache(maxsize=1)
def _path(named: str | None, config_home: str | None, home: str | None) -> Path:
    if named:
        return Path(named).expanduser()
    return Path(config_home or Path.home() / ".config") / "cute-kernels" / "tuning.json"


def lookup(gpu_name: str, key: str) -> TunedChoice | None:
    """The stored choice for a problem on a GPU. A process reads the file once."""
    return _load_once(path()).get(gpu_name, {}).get(key)


def near(gpu_name: str, problem: Problem) -> tuple[TunedChoice | None, range]:
    """A problem's stored choice, and the Ms around its own that would get the same answer."""
    stored = _stored_ms(path(), gpu_name)
    if not stored:
        return None, EVERY_M
    key, m = problem.key, problem.shape.m
    if tuned := lookup(gpu_name, key):
        return tuned, range(m, m + 1)
    others = [-1, *stored.get(_AROUND_M.sub(r"\1\3", key), ()), EVERY_M.stop]
    above = bisect.bisect(others, m)
    return None, range(min(others[above - 1] + 1, m), others[above])


def tuned_like(gpu_name: str, problem: Problem) -> list[Problem]:
    """The problem at each number of rows that has a stored choice."""
    axis, keys = problem.rows_axis, _load_once(path()).get(gpu_name, {})
    counts = {int(match[axis]) for match in map(_EXTENTS.match, keys) if match}
    alike = (with_extents(problem, **{axis: count}) for count in sorted(counts))
    return [each for each in alike if each.key in keys]


def load(file: Path) -> TuningTable:
    """Every choice in `file`: none if it does not exist, a ValueError if it is malformed."""
    return _read(file)[1]


_load_once = functools.cache(load)


@functools.cache
def _stored_ms(file: Path, gpu_name: str) -> dict[str, list[int]]:
    """For each key without its M: the Ms that have an entry, in order."""
    found: dict[str, list[int]] = collections.defaultdict(list)
    for match in filter(None, map(_AROUND_M.fullmatch, _load_once(file).get(gpu_name, {}))):
        bisect.insort(found[match[1] + match[3]], int(match[2]))
    return found


def store(gpu_name: str, choices: Mapping[str, TunedChoice]) -> None:
    """Merge `choices` into the tuning file, and keep all else in it. A malformed file raises and stays."""
    file = files.destination(path())
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(_lock_file(), "a") as lock:  # keeps two tuners from dropping each other's entries
        fcntl.flock(lock, fcntl.LOCK_EX)
        document, _ = _read(file)
        entries = document["gpus"].setdefault(gpu_name, {})
        for key, choice in choices.items():
            entries.setdefault(key, {}).update(_encode(*choice))
        files.write(file, json.dumps(document, indent=1) + "\n")
    _load_once.cache_clear()
    _stored_ms.cache_clear()


def require_storable() -> None:
    """Raise the OSError that `store` would, before the work of tuning."""
    files.require_writable(path())
    files.require_writable(_lock_file())


def scheduler_class(name: Any) -> type[schedulers.Scheduler]:
    """The built-in scheduler called `name`."""
    if not isinstance(name, str) or name not in _SCHEDULERS:
        raise ValueError(f"unknown scheduler {name!r}; the built-in ones are {', '.join(_SCHEDULERS)}")
    return _SCHEDULERS[name]


def _lock_file() -> Path:
    return Path(f"{files.destination(path())}.lock")


def _encode(config: Config, scheduler: Any) -> dict[str, Any]:
    kind, arguments = type(scheduler), dataclasses.asdict(scheduler)
    name = next((key for key, built_in in _SCHEDULERS.items() if built_in is kind), kind.__name__)
    if scheduler_class(name) is not kind:
        raise ValueError(f"a tuning file holds only built-in schedulers, and this {name} is not one")
    return {
        "config": {key: value for key, value in dataclasses.asdict(config).items() if value is not None},
        "scheduler": {"name": name, **arguments},
    }


def _read(file: Path) -> tuple[dict[str, Any], TuningTable]:
    """The file's JSON, and the choices in it."""
    if not file.exists():
        return {"version": VERSION, "gpus": {}}, {}
    try:
        document = json_file.read_versioned(file, VERSION)
        gpus = json_file.convert(document, _Document).gpus
        return document, {gpu: _decode_choices(gpu, entries) for gpu, entries in gpus.items()}
    except ValueError as error:
        raise ValueError(f"tuning file {file}: {error}. Correct the file or delete it.") from None


def _decode_choices(gpu: str, entries: Any) -> dict[str, TunedChoice]:
    with json_file.at(f'"{gpu}"'):
        entries = json_file.convert(entries, dict[str, Any])
    choices = {}
    for key, value in entries.items():
        with json_file.at(f'"{gpu}", "{key}"'):
            entry = json_file.convert(value, _Entry)
            kind = scheduler_class(entry.scheduler.get("name"))
            arguments = {name: x for name, x in entry.scheduler.items() if name != "name"}
            config = json_file.build(entry.config, Config, without=("space", "hooks"))
            choices[key] = config, json_file.build(arguments, kind)
    return choices
