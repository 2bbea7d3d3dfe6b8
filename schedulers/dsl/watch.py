"""Notices when a value that an author's code reads has changed, so that its kernel is not used again.

A fingerprint would tell too, but takes far longer than a call. So the places that the code can read are
found once: its globals and cells, the attributes whose names it mentions, and what containers hold.
"""

import collections
import contextvars
import ctypes
import functools
import operator
import os
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import authored

_ABSENT = object()
_IMPLIED = ("__call__", "__getitem__", "__getattr__", "__float__", "__index__", "__wrapped__")
_MODULE_SCOPES = ("_parameters", "_buffers", "_modules")  # where a torch module keeps attributes


class Watch:
    """Over schedulers, spaces, activations or launchers. It is false if there is nothing to watch."""

    def __init__(self, *parts: Any) -> None:
        self._bindings: list[tuple[Mapping[str, Any], str, Any]] = []
        self._tests: list[Callable[[], bool]] = []  # each is true while its place is unchanged
        self._names = {*_IMPLIED, *(name for part in parts for name in _entry_points(part))}
        self._seen: dict[int, Any] = {}
        self._owners: list[tuple[Any, set[str], bool]] = []  # of attributes, with the names looked up so far
        self._beyond = False  # whether the last function on the way here is a bystander
        self._visit_all(parts)
        while unread := [each for each in self._owners if len(each[1]) < len(self._names)]:
            for owner, read, self._beyond in unread:
                names = self._names - read
                read |= names
                self._read_attributes(owner, names)

    def __bool__(self) -> bool:
        return bool(self._bindings or self._tests)

    def changed(self) -> bool:
        for scope, name, value in self._bindings:
            if scope.get(name, _ABSENT) is not value:
                return True
        return bool(self._tests) and not all([test() for test in self._tests])

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                beyond, is_function = self._beyond, isinstance(value, types.FunctionType)
                code = authored.unwrap(value) if is_function else type(value)
                bystander = authored.is_bystander(code)
                if not (beyond and bystander):
                    self._beyond = bystander if is_function else beyond
                    self._visit(value)
                    self._beyond = beyond

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, functools.partial):
            ours = authored.module_name(value.func).startswith("cute_kernels.epilogues.")
            self._visit_all((value.func, value.args, None if ours else value.keywords))
        elif isinstance(value, types.MethodType):
            self._visit_all((value.__self__, value.__func__))
        elif isinstance(value, types.BuiltinMethodType):
            self._visit_all([value.__self__])
        elif isinstance(value, contextvars.ContextVar):
            self._hold(functools.partial(value.get, _ABSENT))
        elif isinstance(value, str):  # which `getattr` may take for a name
            self._names.add(value)
        elif isinstance(value, type | types.ModuleType):
            if not authored.is_stable(value):
                self._owners.append((value, set(), self._beyond))
                self._visit_all(value.__bases__ if isinstance(value, type) else ())
        elif hasattr(type(value), "__dlpack__"):
            state = _state_of(value)
            self._tests.append(lambda: _state_of(value) == state)
        else:
            self._visit_contents(value)
            self._visit_all([type(value)])
            self._owners.append((value, set(), self._beyond))

    def _visit_function(self, outermost: types.FunctionType) -> None:
        function = authored.unwrap(outermost)
        if not isinstance(function, types.FunctionType):
            self._visit_all([function])
        elif not authored.is_stable(function):
            written = authored.read(function)
            self._names.update(written.names, written.strings)
            self._bind(function.__globals__, written.globals)
            if variables := authored.variables(written):
                self._tests.append(lambda: authored.variables(written) == variables)
            for cell in written.cells:
                self._hold(functools.partial(getattr, cell, "cell_contents"))
            self._visit_all((*written.imports, function.__defaults__, function.__kwdefaults__))
            self._owners.append((outermost, set(), self._beyond))

    def _visit_contents(self, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            self._visit_all(value)
        elif isinstance(value, list | set | collections.deque | Mapping) and value is not os.environ:
            items = _items(value)
            self._tests.append(lambda: _are_same(_items(value), items))
            self._visit_all(items)

    def _read_attributes(self, owner: Any, names: set[str]) -> None:
        own = getattr(owner, "__dict__", {})
        if isinstance(owner, threading.local):  # whose dictionary is another in each thread
            for name in names & own.keys():
                self._hold(functools.partial(getattr, owner, name, _ABSENT))
        for scope in (own, *(own[name] for name in _MODULE_SCOPES if name in own)):
            self._bind(scope, names)
        for kind in owner.__mro__[1:] if isinstance(owner, type) else type(owner).__mro__:
            for name in () if authored.is_stable(kind) else (names & vars(kind).keys()) - own.keys():
                if isinstance(member := vars(kind)[name], types.MemberDescriptorType):
                    self._hold(functools.partial(getattr, owner, name, _ABSENT))
                elif not isinstance(authored.plain(member), types.FunctionType):
                    self._bindings.append((own, name, _ABSENT))  # the owner may come to hide it

    def _bind(self, scope: Mapping[str, Any], names: set[str]) -> None:
        for name in names & scope.keys():
            value = scope[name]
            if name != "__wrapped__" and not (
                isinstance(value, types.ModuleType) and authored.is_stable(value)
            ):
                self._bindings.append((scope, name, value))
            self._visit_all([value if isinstance(value, types.MethodType) else authored.plain(value)])

    def _hold(self, read: Callable[[], Any]) -> None:
        value = read()
        self._tests.append(lambda: read() is value)
        self._visit_all([value])


def _entry_points(part: Any) -> list[str]:
    """The library may use any member of a part's class. It constructs only a part that is a class."""
    kinds = [x for x in (part if isinstance(part, type) else type(part)).__mro__ if not authored.is_stable(x)]
    names = [name for kind in kinds for name in authored.members_of(kind)]
    return [name for name in names if name != "__init__" or isinstance(part, type)]


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _state_of(array: Any) -> Any:
    """An array's bytes. A torch tensor on a GPU gives none, since a compile may not read it."""
    if hasattr(array, "tobytes"):
        return array.tobytes()
    storage = getattr(array, "is_cpu", False) and array.untyped_storage()
    return storage and storage.data_ptr() and ctypes.string_at(storage.data_ptr(), storage.nbytes())
