"""A text that changes whenever a value would compile to something else."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import hashlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..schedulers.dsl import authored
from ..schedulers.dsl.authored import is_stable


class Seen(dict[int, tuple[int, Any]]):
    """By id, each value that has been met: its number, and the value itself, which keeps the id its own."""

    beyond = False  # whether the last code on the way here is a bystander


# Types that are not the author's, and whose attributes are.
_HOLDERS = (types.SimpleNamespace, argparse.Namespace, torch.nn.Module, type(functools.cache(abs)))
_CONTAINERS = dict | list | np.ndarray | contextvars.ContextVar  # whose bound methods give what they hold


def describe(value: Any) -> str:
    """Fields by value, the library's code by name, and an author's code by its source and all it uses."""
    return _describe(value, Seen())


def _describe(value: Any, seen: Seen) -> str:
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, types.FunctionType | type | types.ModuleType):
        return _describe_code(value, seen)
    if isinstance(value, np.ndarray | torch.Tensor):
        return _describe_array(value, seen)
    if isinstance(value, contextvars.ContextVar):
        return _describe((value.name, _value_of(value)), seen)
    if isinstance(value, threading.local):
        return _mention(value, seen) or _describe((type(value), vars(value)), seen)
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, value.keywords), seen)
    if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, _CONTAINERS):
        return _describe((value.__self__, value.__name__), seen)
    if isinstance(value, types.MethodType):
        return _describe((value.__self__, value.__func__), seen)
    if seen.beyond and authored.is_bystander(type(value)):
        return _describe_code(type(value), seen)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        own = {} if is_stable(type(value)) else getattr(value, "__dict__", {})
        others = [item for item in own.items() if item[0] not in fields]
        return _describe((type(value), [*fields.values(), *others]), seen)
    if is_stable(type(value)) and not isinstance(value, _HOLDERS):
        return _describe_contents(value, seen) or repr(value)
    return _mention(value, seen) or (
        _describe((type(value), _attributes(value)), seen) + _describe_contents(value, seen)
    )


def _value_of(variable: contextvars.ContextVar[Any]) -> list[Any]:
    """Its value here, or else its default, or else nothing."""
    try:
        return [variable.get()]
    except LookupError:
        return []


def _describe_contents(value: Any, seen: Seen) -> str:
    """What a container holds, or what a number or a string is. It is empty for any other value."""
    if isinstance(value, tuple | list | collections.deque):
        return "(" + ",".join(_describe(item, seen) for item in value) + ")"
    if isinstance(value, dict | types.MappingProxyType):
        return _describe(list(value.items()), seen)
    if isinstance(value, set | frozenset):  # their order changes from process to process
        return str(sorted(_describe(item, copy.copy(seen)) for item in value))
    return repr(value) if isinstance(value, int | float | str) else ""


def _describe_array(array: np.ndarray | torch.Tensor, seen: Seen) -> str:
    """By its bytes, for a printed array is rounded and abridged."""
    if isinstance(array, np.ndarray):
        data = _describe(array.tolist(), seen).encode() if array.dtype.hasobject else array.tobytes()
    elif not array.is_cpu:  # whose values no kernel may hold
        data = b""
    elif type(array) not in (torch.Tensor, torch.nn.Parameter):
        return repr(array)
    else:
        values = array.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        data = values.view(torch.uint8).numpy().tobytes()
    return f"{array.dtype}{tuple(array.shape)}{hashlib.sha256(data).hexdigest()}"


def _attributes(value: Any) -> Any:
    """An object's own state, in its dictionary and its slots."""
    if isinstance(value, enum.Enum):
        return value.name, value.value
    has_state = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return object.__getstate__(value) if has_state else repr(value)


def _mention(value: Any, seen: Seen) -> str | None:
    """A reference to a value that has been met before. Its name would not do, for closures share theirs."""
    if id(value) in seen:
        return f"#{seen[id(value)][0]}"
    seen[id(value)] = len(seen), value
    return None


def _describe_code(code: Any, seen: Seen) -> str:
    is_function, beyond = isinstance(code, types.FunctionType), seen.beyond
    inner = authored.unwrap(code) if is_function else code
    seen.beyond = authored.is_bystander(inner)
    if beyond and seen.beyond:
        text = getattr(inner, "__qualname__", "") + _release_of(authored.module_name(inner))
    else:
        text = _describe_function(code, seen) if is_function else _describe_namespace(code, seen)
    seen.beyond = beyond
    return text


@functools.cache
def _release_of(module: str) -> str:
    """Its package's version, and a digest of its own text."""
    version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "")
    return f" {version} {hashlib.sha256(authored.text_of(sys.modules[module]).encode()).hexdigest()}"


def _describe_namespace(space: type | types.ModuleType, seen: Seen) -> str:
    name = getattr(space, "__qualname__", space.__name__)
    if is_stable(space):
        return f"{authored.module_name(space)}.{name}"
    if mention := _mention(space, seen):
        return mention
    if isinstance(space, types.ModuleType):
        return authored.text_of(space)
    return name + _describe((space.__bases__, authored.members_of(space)), seen)


def _describe_function(outermost: types.FunctionType, seen: Seen) -> str:
    function = authored.unwrap(outermost)
    if not isinstance(function, types.FunctionType):
        return _describe(function, seen)
    if is_stable(function):
        return f"{authored.module_name(function)}.{function.__qualname__}"
    if mention := _mention(outermost, seen):
        return mention
    written = authored.read(function)
    constants = [x for x in written.code.co_consts if not isinstance(x, types.CodeType)]
    # Lambdas may share a line of text, and generated functions have none.
    source = written.text + _describe((written.code.co_code, written.code.co_names, constants), Seen())
    scope = {name: function.__globals__[name] for name in written.globals if name in function.__globals__}
    enclosed = [cell.cell_contents for cell in written.cells]
    held = [*enclosed, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    modules = [x for x in (*written.imports, *held) if isinstance(x, types.ModuleType) and not is_stable(x)]
    referred = [list(_referred(each, written.names, set())) for each in (scope, *map(vars, modules))]
    attributes = {name: x for name, x in vars(outermost).items() if not name.startswith("_")}
    defaults = function.__defaults__, function.__kwdefaults__
    source += str(authored.variables(written) or "")
    return source + _describe((referred, enclosed, attributes, defaults), seen)


def _referred(scope: dict[str, Any], names: list[str], opened: set[int]) -> Iterator[tuple[str, Any]]:
    """What the names may mean in a scope, or as attributes of the author's modules in it."""
    opened.add(id(scope))
    for name in filter(scope.__contains__, names):
        value = scope[name]
        yield name, value
        if isinstance(value, types.ModuleType) and not is_stable(value) and id(vars(value)) not in opened:
            yield from _referred(vars(value), names, opened)
