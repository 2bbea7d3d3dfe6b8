"""A text that changes whenever a value would compile to something else."""

import argparse
import collections
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

Seen = dict[int, tuple[int, Any]]
"""By id, each value that has been met: its number, and the value itself, which keeps the id its own."""

_COMPILED_IN = ("schedulers", "device", "hopper", "blackwell")
_STABLE_PACKAGES = {
    "cutlass",
    "torch",
    "numpy",
    "builtins",
}  # the first by its version; the rest are not traced
# Types that are not the author's, and whose attributes are.
_HOLDERS = (types.SimpleNamespace, argparse.Namespace, torch.nn.Module, type(functools.cache(abs)))
_UNTRACED_METHODS = {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}  # dataclasses make them


class _Written(NamedTuple):
    """What a function's text says."""

    source: str
    names: list[str]  # of globals and of attributes
    globals: set[str]
    cells: tuple[types.CellType, ...]
    imports: list[types.ModuleType]  # the author's modules that it imports in its body


_WRITTEN: dict[types.FunctionType, _Written] = {}


@functools.cache
def library_source() -> str:
    """A digest of the library's own device code."""
    root = Path(__file__).parent
    files = sorted(file for folder in _COMPILED_IN for file in (root / folder).rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def describe(value: Any) -> str:
    """Fields by value, the library's code by name, and an author's code by its source and all it uses."""
    return _describe(value, {})


def _describe(value: Any, seen: Seen) -> str:
    if isinstance(value, types.FunctionType):
        return _describe_function(value, seen)
    if isinstance(value, type | types.ModuleType):
        return _describe_namespace(value, seen)
    if isinstance(value, np.ndarray | torch.Tensor):
        return _describe_array(value, seen)
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, value.keywords), seen)
    if isinstance(value, types.MethodType):
        return _describe((value.__self__, value.__func__), seen)
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return _describe((type(value), fields), seen)
    if _is_stable(type(value)) and not isinstance(value, _HOLDERS):
        return _describe_contents(value, seen) or repr(value)
    return _mention(value, seen) or (
        _describe((type(value), _attributes(value)), seen) + _describe_contents(value, seen)
    )


def _describe_contents(value: Any, seen: Seen) -> str:
    """What a container holds, or what a number or a string is. It is empty for any other value."""
    if isinstance(value, tuple | list | collections.deque):
        return "(" + ",".join(_describe(item, seen) for item in value) + ")"
    if isinstance(value, dict | types.MappingProxyType):
        return _describe(list(value.items()), seen)
    if isinstance(value, set | frozenset):  # their order changes from process to process
        return str(sorted(_describe(item, dict(seen)) for item in value))
    return repr(value) if isinstance(value, int | float | str) else ""


def _describe_array(array: np.ndarray | torch.Tensor, seen: Seen) -> str:
    """By its bytes, for a printed array is rounded and abridged."""
    if isinstance(array, np.ndarray):
        data = _describe(array.tolist(), seen).encode() if array.dtype.hasobject else array.tobytes()
    elif array.is_meta or type(array) not in (torch.Tensor, torch.nn.Parameter):
        return repr(array)
    else:
        values = array.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
        data = values.view(torch.uint8).numpy().tobytes()
    return f"{array.dtype}{tuple(array.shape)}{hashlib.sha256(data).hexdigest()}"


def _attributes(value: Any) -> Any:
    """An object's own state, in its dictionary and its slots."""
    if isinstance(value, enum.Enum):
        return value.name, value.value
    return (
        object.__getstate__(value)
        if hasattr(value, "__dict__") or hasattr(value, "__slots__")
        else repr(value)
    )


def _mention(value: Any, seen: Seen) -> str | None:
    """A reference to a value that has been met before. Its name would not do, for closures share theirs."""
    if id(value) in seen:
        return f"#{seen[id(value)][0]}"
    seen[id(value)] = len(seen), value
    return None


def _describe_namespace(space: type | types.ModuleType, seen: Seen) -> str:
    name = getattr(space, "__qualname__", space.__name__)
    if _is_stable(space):
        return f"{_module_name(space)}.{name}"
    if mention := _mention(space, seen):
        return mention
    if isinstance(space, types.ModuleType):
        return _source(space)
    members = {key: _plain(x) for key, x in vars(space).items() if _is_written(key, _plain(x))}
    return name + _describe((space.__bases__, members), seen)


def _is_written(name: str, member: Any) -> bool:
    """Whether a member of a class is its author's, and not Python's bookkeeping."""
    if name.startswith("_") and name.endswith("_"):
        return name == "__call__" or (
            isinstance(member, types.FunctionType) and name not in _UNTRACED_METHODS
        )
    return not name.startswith("_abc_")


def _describe_function(outermost: types.FunctionType, seen: Seen) -> str:
    """A wrapper such as `cute.jit`'s is passed over. An author's own wrapper is code like any other."""
    function = inspect.unwrap(outermost, stop=lambda x: not _is_stable(x))
    if not isinstance(function, types.FunctionType):
        return _describe(function, seen)
    if _is_stable(function):
        return f"{_module_name(function)}.{function.__qualname__}"
    if mention := _mention(outermost, seen):
        return mention
    if function not in _WRITTEN:  # read once: the file may be edited while this process runs
        _WRITTEN[function] = _read(function)
    written = _WRITTEN[function]
    scope = {name: function.__globals__[name] for name in written.globals if name in function.__globals__}
    referred = [list(_referred(each, written.names, set())) for each in (scope, *map(vars, written.imports))]
    enclosed = [cell.cell_contents for cell in written.cells]
    attributes = {name: x for name, x in vars(outermost).items() if not name.startswith("_")}
    defaults = function.__defaults__, function.__kwdefaults__
    return written.source + _describe((referred, enclosed, attributes, defaults), seen)


def _read(function: types.FunctionType) -> _Written:
    code = getattr(function, "_original_code", function.__code__)  # the DSL swaps in a rewritten one
    steps = [x for each in _nested(code) for x in dis.get_instructions(each) if x.opname != "EXTENDED_ARG"]
    imports = []
    for level, wanted, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):  # the branch that imports it may never run
                imports.append(
                    __import__(step.argval, function.__globals__, None, wanted.argval, level.argval)
                )
    return _Written(
        _source(code),
        sorted({name for each in _nested(code) for name in each.co_names}),
        {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")},
        function.__closure__ or (),
        [module for module in imports if not _is_stable(module)],
    )


def _referred(scope: dict[str, Any], names: list[str], opened: set[int]) -> Iterator[tuple[str, Any]]:
    """What the names may mean in a scope, or as attributes of the author's modules in it."""
    opened.add(id(scope))
    for name in filter(scope.__contains__, names):
        value = scope[name]
        yield name, value
        if isinstance(value, types.ModuleType) and not _is_stable(value) and id(vars(value)) not in opened:
            yield from _referred(vars(value), names, opened)


def _plain(member: Any) -> Any:
    """The function inside a property, a static method or a class method."""
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _source(code: Any) -> str:
    try:
        source = inspect.getsource(code)
    except (OSError, TypeError):
        source = ""
    if isinstance(code, types.CodeType):  # lambdas may share a line, and generated functions have none
        constants = [x for x in code.co_consts if not isinstance(x, types.CodeType)]
        source += _describe((code.co_code, code.co_names, constants), {})
    return source


def _module_name(code: Any) -> str:
    if isinstance(code, types.FunctionType):  # `functools.wraps` copies `__module__` from another function
        return code.__globals__.get("__name__", "")
    return code.__name__ if isinstance(code, types.ModuleType) else getattr(code, "__module__", None) or ""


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
