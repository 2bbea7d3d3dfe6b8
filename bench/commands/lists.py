"""Flags that take lists and ranges of values, and the product of those lists."""

import argparse
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

MOST_ROWS = 10_000  # of a sweep, and so the most values of a flag
_SWITCH = {"off": False, "on": True}
_RANGE = re.compile(r"(\d+):(\d+)(?::(x?)(\d+))?")


class Values(list[Any]):
    """What a flag declared here was given. None in it leaves a field of Config to the library."""


def declare(group: Any, flag: str, **form: Any) -> None:
    """Add `flag`, which `form` describes for one value, so that it takes many."""
    dest = form.get("dest", flag[2:].replace("-", "_"))
    words: dict[str, Any] = {choice: choice for choice in form.get("choices", ())}
    is_switch = form.get("action") is argparse.BooleanOptionalAction
    words |= _SWITCH if is_switch else {}
    metavar = form.get("metavar") or f"{{{','.join(words)}}}"
    words |= {"auto": None} if dest.startswith("config_") else {}
    parse = functools.partial(_parse, words, form.get("type"))
    shared = {"dest": dest, "action": _Collect}
    nargs = "*" if is_switch else "+"
    group.add_argument(
        flag, **shared, type=parse, nargs=nargs, const=True, metavar=metavar, help=form.get("help")
    )
    if is_switch:
        group.add_argument(f"--no-{flag[2:]}", **shared, nargs=0, const=False, help=f"{flag} off")


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Values]:
    return {name: values for name in names if isinstance(values := getattr(args, name, None), Values)}


def size(axes: Mapping[str, Values]) -> int:
    return math.prod(map(len, axes.values()))


def product(args: argparse.Namespace, axes: Mapping[str, Values]) -> Iterator[argparse.Namespace]:
    """Copies of `args`, each with one value on every axis. The last axis changes fastest."""
    for values in itertools.product(*axes.values()):
        yield argparse.Namespace(**vars(args) | dict(zip(axes, values, strict=True)))


def spell(value: Any) -> str:
    """A value as it is typed."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


class _Collect(argparse.Action):
    """Gathers the values of all of a flag's words and repeats, each once."""

    def __call__(self, parser: Any, args: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        values = itertools.chain(getattr(args, self.dest) or (), *(words or [[self.const]]))
        setattr(args, self.dest, Values(dict.fromkeys(values)))


def _parse(words: Mapping[str, Any], one: Callable[[str], Any] | None, text: str) -> list[Any]:
    values = []
    for part in map(str.strip, text.split(",")):
        if part in words:
            values.append(words[part])
        elif one is None:
            raise argparse.ArgumentTypeError(f"expected some of {', '.join(words)}, got {part!r}")
        else:
            values += map(one, map(str, _range(part)) if ":" in part else [part])
    return values


def _range(text: str) -> list[int]:
    match = _RANGE.fullmatch(text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected FIRST:LAST, with :STEP or :xFACTOR, got {text!r}")
    first, last, times, step = int(match[1]), int(match[2]), bool(match[3]), int(match[4] or 1)
    if not 0 < first <= last or step < 1 + times:
        raise argparse.ArgumentTypeError(
            f"{text!r} must rise from 1 or more, by a step of at least 1 or a factor of at least 2"
        )
    endless = (first * step**i if times else first + step * i for i in itertools.count())
    values = list(itertools.islice(itertools.takewhile(last.__ge__, endless), MOST_ROWS + 1))
    if len(values) > MOST_ROWS:
        raise argparse.ArgumentTypeError(f"{text!r} has too many values: the limit is {MOST_ROWS}")
    return values
