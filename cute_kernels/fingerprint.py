"""A text that changes whenever a value would compile to something else."""

import dataclasses
import functools
import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_COMPILED_IN = ("schedulers", "device", "hopper", "blackwell")
_STABLE_PACKAGES = {
    "cutlass",
    "torch",
    "numpy",
    "builtins",
}  # the first by its version; the others are not traced


@functools.cache
def library_source() -> str:
    """A digest of the library's own device code."""
    root = Path(__file__).parent
    files = sorted(file for folder in _COMPILED_IN for file in (root / folder).rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def describe(value: Any) -> str:
    """Fields by value, the library's code by name, and an author's code by its source and all it uses."""
    return _describe(value, set())


def _describe(value: Any, seen: set[int]) -> str:
    if isinstance(value, type | types.FunctionType | types.ModuleType):
        return _describe_code(value, seen)
    if isinstance(value, tuple | list):
        return "(" + ",".join(_describe(item, seen) for item in value) + ")"
    if isinstance(value, dict):
        return _describe(list(value.items()), seen)
    if isinstance(value, set | frozenset):
        return str(sorted(_describe(item, seen) for item in value))
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, value.keywords), seen)
    if isinstance(value, types.MethodType):
        return _describe((value.__self__, value.__func__), seen)
    if dataclasses.is_dataclass(value):
        return _describe(
            (type(value), [getattr(value, field.name) for field in dataclasses.fields(value)]), seen
        )
    if hasattr(value, "__dict__") and not _is_stable(type(value)):
        return _describe((type(value), vars(value)), seen)
    return repr(value)


def _describe_code(code: Any, seen: set[int]) -> str:
    name = getattr(code, "__qualname__", code.__name__)
    if _is_stable(code):
        return f"{_module_name(code)}.{name}"
    if id(code) in seen:
        return name
    seen.add(id(code))
    if isinstance(code, types.ModuleType):
        return _source(code)
    if isinstance(code, type):
        members = {key: _plain(x) for key, x in vars(code).items() if not key.startswith(("__", "_abc_"))}
        return name + _describe(
            (code.__bases__, members, vars(code).get("__init__"), vars(code).get("__call__")), seen
        )
    function = inspect.unwrap(code)
    if function not in _REFERENCES:  # read once: the file may be edited while this process runs
        written = getattr(function, "_original_code", function.__code__)  # the DSL swaps in a rewritten one
        _REFERENCES[function] = (
            _source(written),
            sorted(set(_names(written))),
            function.__closure__ or (),
        )
    source, names, cells = _REFERENCES[function]
    referred = list(_referred(function.__globals__, names, set()))
    defaults = function.__defaults__, function.__kwdefaults__
    return source + _describe((referred, [cell.cell_contents for cell in cells], defaults), seen)


def _referred(scope: dict[str, Any], names: list[str], opened: set[int]) -> Iterator[tuple[str, Any]]:
    """What the names may mean in a scope, or as attributes of the author's modules in it."""
    opened.add(id(scope))
    for name in filter(scope.__contains__, names):
        value = scope[name]
        yield name, value
        if isinstance(value, types.ModuleType) and not _is_stable(value) and id(vars(value)) not in opened:
            yield from _referred(vars(value), names, opened)


_REFERENCES: dict[Any, tuple[str, list[str], tuple[types.CellType, ...]]] = {}


def _plain(member: Any) -> Any:
    """The function inside a property, a static method or a class method."""
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _source(code: Any) -> str:
    try:
        source = inspect.getsource(code)
    except (OSError, TypeError):
        source = ""
    if isinstance(code, types.CodeType):  # lambdas may share a line, and generated functions have none
        constants = [x for x in code.co_consts if not isinstance(x, types.CodeType)]
        source += _describe((code.co_code, code.co_names, constants), set())
    return source


def _module_name(code: Any) -> str:
    return code.__name__ if isinstance(code, types.ModuleType) else code.__module__ or ""


def _is_stable(code: Any) -> bool:
    """Whether code is covered by `library_source`, the DSL's version or Python's."""
    module = _module_name(code)
    if (
        module == "cute_kernels"
        or module.startswith("cute_kernels.")
        or module.split(".")[0] in _STABLE_PACKAGES
    ):
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    in_stdlib = file is None or file.startswith(sysconfig.get_path("stdlib"))
    return module.split(".")[0] in sys.stdlib_module_names and in_stdlib
