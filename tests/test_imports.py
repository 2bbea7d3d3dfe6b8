"""Imports run from bench to cute_kernels to schedulers, and device code knows no concrete scheduler."""

import ast
import importlib.util
import sys
from pathlib import Path

from cute_kernels import schedulers

PACKAGE = Path(schedulers.__file__).parents[1]
DEVICE_CODE = ("device", "hopper", "blackwell")


def sources(*folders):
    files = [file for folder in folders for file in (PACKAGE / folder).rglob("*.py")]
    assert files
    return files


def imports(file):
    """The full name of everything that a file imports, anywhere in it."""
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def offences(files, forbidden):
    return [f"{file.name} imports {name}" for file in files for name in imports(file) if forbidden(name)]


def test_schedulers_import_only_the_dsl():
    allowed = {*sys.stdlib_module_names, "cutlass", "numpy"}  # the DSL itself needs numpy

    def foreign(name):
        return name.split(".")[0] not in allowed and not name.startswith("cute_kernels.schedulers.")

    assert offences(sources("schedulers"), foreign) == []


def test_the_library_does_not_import_the_benchmark():
    library = set(sources(".")) - set(sources("bench"))
    assert offences(library, lambda name: "bench" in name.split(".")[:2]) == []


def test_device_code_knows_no_concrete_scheduler():
    concrete = [
        kind
        for kind in vars(schedulers).values()
        if isinstance(kind, type) and schedulers.Scheduler in kind.__mro__[1:]
    ]
    names = {name for kind in concrete for name in (kind.__name__, kind.__module__.split(".")[-1])}
    assert {"Persistent", "stream_k"} <= names
    assert offences(sources(*DEVICE_CODE), lambda name: names & set(name.split("."))) == []


def test_device_code_knows_neither_torch_nor_the_simulator():
    assert offences(sources(*DEVICE_CODE), lambda name: name.startswith(("torch", "cute_kernels.sim"))) == []


def test_shared_device_code_knows_no_chip():
    chips = "cute_kernels.hopper", "cute_kernels.blackwell"
    assert offences(sources("device"), lambda name: name.startswith(chips)) == []
