"""Traces in Chrome's JSON format, which Perfetto opens: a process for each SM, and a thread for each role."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..user_files import files
from .trace import Interval, Trace, TracedWork

Event = dict[str, Any]

_ROLES = {"load": ("load",), "multiply": ("multiply",), "epilogue": ("join", "store")}


def save_perfetto(file: str | os.PathLike[str], traces: Trace | Mapping[str, Trace]) -> None:
    """Write one trace, or several by name. Each starts at time zero."""
    named = {"": traces} if isinstance(traces, Trace) else traces
    if not isinstance(named, Mapping) or not all(isinstance(each, Trace) for each in named.values()):
        raise TypeError("traces must be what Recorder.read() gives, or a dict of those by name")
    events: list[Event] = []
    ids = itertools.count(1)  # Perfetto takes a thread with its process's id for the main one
    for name, trace in named.items():
        for sm, intervals in trace.intervals.items():
            events += _process(f"{name} SM {sm:03}".lstrip(), intervals, ids)
    files.write(Path(file), json.dumps({"displayTimeUnit": "ns", "traceEvents": events}) + "\n")


def _process(name: str, intervals: list[Interval], ids: Iterator[int]) -> Iterator[Event]:
    records = [each.record for each in intervals if each.phase == "load"]
    tracks = {"schedule": [_event("dealt", each.dealt, each) | {"ph": "i", "s": "t"} for each in records]}
    for role, phases in _ROLES.items():
        for index, lane in enumerate(_lanes([each for each in intervals if each.phase in phases])):
            tracks[f"{role} {index + 1}" if index else role] = [
                _event(x.phase, x.begin, x.record) | {"ph": "X", "dur": (x.end - x.begin) / 1e3} for x in lane
            ]
    process = {"pid": next(ids)}
    yield process | {"ph": "M", "name": "process_name", "args": {"name": name}}
    for role, events in tracks.items():
        thread = process | {"tid": next(ids)}
        yield thread | {"ph": "M", "name": "thread_name", "args": {"name": role}}
        yield from (thread | event for event in events)


def _lanes(intervals: list[Interval]) -> list[list[Interval]]:
    """A track cannot show intervals that overlap, as the two epilogues of pingpong may."""
    lanes: list[list[Interval]] = []
    for each in sorted(intervals, key=lambda each: (each.begin, each.end)):
        if free := next((lane for lane in lanes if lane[-1].end <= each.begin), None):
            free.append(each)
        else:
            lanes.append([each])
    return lanes


def _event(name: str, time: int, record: TracedWork) -> Event:
    work, tile = record.work, record.work.tile
    details = {
        "tile": tile.position,
        "group": tile.group,
        "m": f"{tile.block.m.begin}:{tile.block.m.end}",
        "n": f"{tile.block.n.begin}:{tile.block.n.end}",
        "K steps": f"{work.k_begin}:{work.k_begin + work.k_count}",
        "split": f"{work.rank + 1} of {work.peers}",
        "CTA": record.cta,
        "turn": record.turn,
    }
    return {"name": name, "ts": time / 1e3, "args": details}
