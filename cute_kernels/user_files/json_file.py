"""Reads the JSON files that users edit. Every fault in one is a ValueError that says what and where.

msgspec checks the types. It is imported at the first check, so a process that reads no such file needs none.
"""

import contextlib
import dataclasses
import functools
import json
import typing
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@dataclasses.dataclass
class _Versioned:
    version: int


def read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error}" if error.doc.strip() else "it is empty") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"not Unicode text, so save it as UTF-8: {error}") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def read_versioned(file: Path, version: int) -> dict[str, Any]:
    """A JSON object whose "version" is the one given."""
    document = read(file)
    if (found := convert(document, _Versioned).version) != version:
        raise ValueError(f'"version" is {found}, and this release reads version {version}')
    return document


def convert(value: Any, kind: type[T]) -> T:
    """`value` as a `kind`. A dataclass passes over keys that it has no field for."""
    import msgspec

    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def build(value: Any, kind: type[T], without: tuple[str, ...] = ()) -> T:
    """`value` as the dataclass `kind`. An unknown key is refused, for it may be a misspelt field.

    The fields named in `without` are not stored in files, and keep their defaults.
    """
    stored = _stored_form(typing.cast(Any, kind), without) if without else kind
    known = {field.name for field in dataclasses.fields(typing.cast(Any, stored))}
    for key in convert(value, dict[str, Any]):
        if key not in known:
            raise ValueError(f"Object contains unknown field `{key}`")
    return kind(**vars(convert(value, stored))) if without else convert(value, kind)


@functools.cache
def _stored_form(kind: Any, without: tuple[str, ...]) -> Any:
    fields = [(x.name, x.type, x.default) for x in dataclasses.fields(kind) if x.name not in without]
    return dataclasses.make_dataclass(kind.__name__, fields)


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Put `place` before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two values under one key, `json` would silently drop the first."""
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'an object has the key "{key}" more than once')
    return result
