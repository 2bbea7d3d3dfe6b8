"""What `--scheduler` takes: `auto`, `Name`, `Name(arguments)` or `file.py:Name(arguments)`."""

import ast
import contextlib
import importlib.machinery
import importlib.util
import re
import sys
import traceback
import types
import typing
from collections.abc import Iterator
from pathlib import Path

from cute_kernels.bench.render.text import explain
from cute_kernels.heuristics import tuning
from cute_kernels.schedulers import ContractError, Scheduler
from cute_kernels.schedulers.checker.plan import checked

AUTO = "auto"  # the scheduler that the library chooses

_SPEC = re.compile(r"(?:(.+\.py):)?(\w+)(?:\((.*)\))?")


def parse_scheduler(spec: str) -> Scheduler | None:
    """None for `auto`."""
    if spec == AUTO:
        return None
    match = _SPEC.fullmatch(spec.strip())
    if not match:
        raise ValueError(f"--scheduler {spec!r} is none of Name, Name(arguments) and file.py:Name")
    file, name, arguments = match.groups()
    kind = _class_in_file(Path(file), name) if file else tuning.scheduler_class(name)
    try:
        call = typing.cast(ast.Call, ast.parse(f"call({arguments or ''})", mode="eval").body)
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        values = list(map(ast.literal_eval, call.args))
    except Exception as error:  # the parser raises five kinds
        raise ValueError(f"--scheduler {spec!r}: {error}; arguments are literals, as in SplitK(4)") from None
    try:
        scheduler = checked(kind(*values, **keywords))
        hash(scheduler)  # its fields are compiled in
    except Exception as error:
        raise ValueError(f"--scheduler {spec!r}: {explain(error)}") from None
    return scheduler


def scheduler_file(spec: str) -> Path | None:
    match = _SPEC.fullmatch(spec.strip())
    return Path(match[1]) if match and match[1] else None


@contextlib.contextmanager
def blaming(spec: str) -> Iterator[None]:
    """If the scheduler is a user's, report what its code raises, or the DSL says of it, as their mistake."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ContractError | ValueError) or not scheduler_file(spec):
            raise
        raise ValueError(f"--scheduler {spec!r}: {explain(error)}") from None


def _class_in_file(file: Path, name: str) -> type[Scheduler]:
    kind = getattr(_module(file), name, None)
    if kind is None:
        raise ValueError(f"--scheduler: {file} defines no {name}")
    if not (isinstance(kind, type) and issubclass(kind, Scheduler)):
        raise ValueError(f"--scheduler: {name} in {file} is no subclass of cute_kernels.schedulers.Scheduler")
    return kind


def _module(file: Path) -> types.ModuleType:
    if not file.is_file():
        raise ValueError(f"--scheduler: there is no file {file}")
    name, source = f"cute_bench_scheduler_{file.stem}", str(file.resolve())
    if name in sys.modules and sys.modules[name].__file__ == source:
        return sys.modules[name]
    loader = importlib.machinery.SourceFileLoader(name, source)
    spec = typing.cast(importlib.machinery.ModuleSpec, importlib.util.spec_from_loader(name, loader))
    # Dataclasses and the DSL find a class's source through sys.modules.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == source]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise ValueError(f"--scheduler: {place}: {explain(error)}") from None
    return module
