"""The tuning file: the configs that `cute-bench tune` measured as fastest, per GPU and problem.

{"version": 1, "gpus": {"NVIDIA H100 80GB HBM3": {"<problem key>": {
    "config": {"tile": [128, 256, 64], "cluster": [2, 1]},
    "scheduler": {"name": "StreamK", "deterministic": true}}}}}
"""

import dataclasses
import fcntl
import functools
import json
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cute_kernels import schedulers
from cute_kernels.config import Config

VERSION = 1

Choice = tuple[Config, schedulers.Scheduler]
Table = dict[str, dict[str, Choice]]  # GPU name -> problem key -> choice


def path() -> Path:
    """Where the tuning file is, or would be."""
    if named := os.environ.get("CUTE_KERNELS_TUNING_FILE"):
        return Path(named).expanduser()
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return home / "cute-kernels" / "tuning.json"


def lookup(gpu_name: str, key: str) -> Choice | None:
    """The stored choice for a problem on a GPU. A process reads the file once."""
    return _load_once(path()).get(gpu_name, {}).get(key)


def load(file: Path) -> Table:
    """Every choice in `file`: none if it does not exist, a ValueError if it is malformed."""
    if not file.exists():
        return {}
    try:
        return _decode_table(json.loads(file.read_bytes()))
    except ValueError as error:
        raise ValueError(f"tuning file {file}: {error}. Correct the file or delete it.") from None


_load_once = functools.cache(load)


def store(gpu_name: str, choices: Mapping[str, Choice]) -> None:
    """Merge `choices` into the tuning file. A malformed file raises and stays as it is."""
    file = path().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    # The lock keeps two tuners from dropping each other's entries; the rename keeps readers safe.
    with open(f"{file}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        table = load(file)
        table.setdefault(gpu_name, {}).update(choices)
        gpus = {gpu: {key: _encode(*entries[key]) for key in entries} for gpu, entries in table.items()}
        draft = Path(f"{file}.tmp")
        draft.write_text(json.dumps({"version": VERSION, "gpus": gpus}, indent=1) + "\n")
        draft.replace(file)
    _load_once.cache_clear()


def scheduler_class(name: Any) -> type:
    """The built-in scheduler called `name`."""
    built_in = {
        key: value
        for key, value in vars(schedulers).items()
        if value in schedulers.Scheduler.__subclasses__()
    }
    if not isinstance(name, str) or name not in built_in:
        raise ValueError(f"unknown scheduler {name!r}; the built-in ones are {', '.join(sorted(built_in))}")
    return built_in[name]


def _encode(config: Config, scheduler: Any) -> dict[str, Any]:
    name, arguments = type(scheduler).__name__, dataclasses.asdict(scheduler)
    if scheduler_class(name) is not type(scheduler):
        raise ValueError(f"a tuning file holds only built-in schedulers, and this {name} is not one")
    return {
        "config": {key: value for key, value in dataclasses.asdict(config).items() if value is not None},
        "scheduler": {"name": name, **arguments},
    }


def _decode_table(document: Any) -> Table:
    version = _object(document, "the top level").get("version")
    if version != VERSION:
        raise ValueError(f'"version" is {version!r}, and this release reads version {VERSION}')
    table: Table = {}
    for gpu, entries in _object(document.get("gpus"), '"gpus"').items():
        table[gpu] = {}
        for key, entry in _object(entries, f'"{gpu}"').items():
            try:
                table[gpu][key] = _decode_choice(_object(entry, "the entry"))
            except (TypeError, ValueError) as error:
                raise ValueError(f'"{gpu}", "{key}": {error}') from None
    return table


def _decode_choice(entry: dict[str, Any]) -> Choice:
    arguments = dict(_object(entry.get("scheduler"), '"scheduler"'))
    kind = scheduler_class(arguments.pop("name", None))
    return _build(Config, _object(entry.get("config"), '"config"')), _build(kind, arguments)


def _build(kind: type, fields: dict[str, Any]) -> Any:
    for name, hint in typing.get_type_hints(kind).items():
        # A quoted "false" would otherwise read as true.
        if hint in (bool, bool | None) and not isinstance(fields.get(name), bool | None):
            raise ValueError(f'"{name}" must be true or false, not {fields[name]!r}')
    return kind(**fields)


def _object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{place} must be a JSON object")
    return value
