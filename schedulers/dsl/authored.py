"""Tells an author's code from code that a version covers, and reads what the author's refers to."""

import contextlib
import dis
import functools
import inspect
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import compiler

_STDLIB = sysconfig.get_path("stdlib")
_STABLE_PACKAGES = {
    "cutlass",
    "torch",
    "numpy",
    "builtins",
}  # the DSL by its version; the rest are not traced
_MOST_FILES = 50  # of an installed package that is followed as far as a user's own code
_UNTRACED_METHODS = {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}  # dataclasses make them


class Written(NamedTuple):
    """What a function's text says."""

    code: types.CodeType
    text: str
    names: list[str]  # of globals and of attributes
    strings: list[str]  # which `getattr` may take for names
    globals: set[str]
    cells: tuple[types.CellType, ...]
    imports: list[types.ModuleType]  # the author's modules that it imports in its body


def unwrap(function: types.FunctionType) -> Any:
    """Pass over a wrapper such as `cute.jit`'s. An author's own wrapper is code like any other."""
    return inspect.unwrap(function, stop=lambda x: not is_stable(x))


@functools.cache  # read once: the file may be edited while this process runs
def read(function: types.FunctionType) -> Written:
    code = getattr(function, "_original_code", function.__code__)  # the DSL swaps in a rewritten one
    steps = [x for each in _nested(code) for x in dis.get_instructions(each) if x.opname != "EXTENDED_ARG"]
    imports = []
    for level, wanted, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):  # the branch that imports it may never run
                imports.append(
                    __import__(step.argval, function.__globals__, None, wanted.argval, level.argval)
                )
    text = text_of(code)
    compiler.read_now(function)
    return Written(
        code,
        text,
        sorted({name for each in _nested(code) for name in each.co_names}),
        [x for each in _nested(code) for x in each.co_consts if isinstance(x, str)],
        {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")},
        function.__closure__ or (),
        [module for module in imports if not is_stable(module)],
    )


def variables(written: Written) -> dict[str, str | None]:
    """The environment variables that a function may read by name."""
    reads = "environ" in written.names or "getenv" in written.names
    return {name: os.environ.get(name) for name in written.strings if reads and name.isidentifier()}


def text_of(code: types.CodeType | types.ModuleType) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def members_of(kind: type) -> dict[str, Any]:
    """The members of a class that are its author's, and not Python's bookkeeping."""
    return {name: plain(x) for name, x in vars(kind).items() if _is_written(name, plain(x))}


def plain(member: Any) -> Any:
    """The function inside a property, a static method or a class method."""
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def module_name(code: Any) -> str:
    if isinstance(code, types.FunctionType):  # `functools.wraps` copies `__module__` from another function
        return code.__globals__.get("__name__", "")
    return code.__name__ if isinstance(code, types.ModuleType) else getattr(code, "__module__", None) or ""


def is_stable(code: Any) -> bool:
    """Whether code is covered by the digest of the library's source, the DSL's version or Python's."""
    module = module_name(code)
    package, *inner = module.split(".")
    if package in _STABLE_PACKAGES or (package == "cute_kernels" and inner[:1] != ["bench"]):
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    in_stdlib = file is None or file.startswith(_STDLIB)
    return package in sys.stdlib_module_names and in_stdlib


def is_bystander(code: Any) -> bool:
    """Whether code lies in a large installed package, in a module that imports neither the DSL nor us.

    A user's code may call into one, as to read a model's config, and all that it leads to may be most of
    the package. So readers follow the user's code into a bystander, and not on from there into another.
    """
    return not is_stable(code) and _is_bystander(module_name(code))


@functools.cache
def _is_bystander(name: str) -> bool:
    module = sys.modules.get(name)
    if not {"site-packages", "dist-packages"} & {*str(getattr(module, "__file__", "")).split(os.sep)}:
        return False
    if not _is_large(name.partition(".")[0]):
        return False
    code = (
        x for x in vars(module).values() if issubclass(type(x), type | types.ModuleType | types.FunctionType)
    )
    return not any(module_name(x).partition(".")[0] in ("cutlass", "cute_kernels") for x in code)


@functools.cache
def _is_large(package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    files = (file for folder in folders for file in Path(folder).rglob("*.py"))
    return any(itertools.islice(files, _MOST_FILES, None))


def _is_written(name: str, member: Any) -> bool:
    if name.startswith("_") and name.endswith("_"):
        return name == "__call__" or (
            isinstance(member, types.FunctionType) and name not in _UNTRACED_METHODS
        )
    return not name.startswith("_abc_")


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
