"""A launch as it was measured. Times are nanoseconds since its first work record was dealt."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ..schedulers import Work

Phase = Literal["multiply", "join", "store", "load"]
PHASES: tuple[Phase, ...] = ("multiply", "join", "store", "load")
"""An SM that is in several at once counts as being in the first of them."""


class TracedWork(NamedTuple):
    """A work record in one CTA, with the time at which that reached each point. It holds plain ints."""

    sm: int
    cta: int
    turn: int
    work: Work
    dealt: int
    load: int
    loaded: int
    multiply: int
    multiplied: int
    joined: int
    stored: int


class Interval(NamedTuple):
    phase: Phase
    begin: int
    end: int
    record: TracedWork


@dataclass(frozen=True)
class Trace:
    records: list[TracedWork]  # by CTA, and then by turn

    @cached_property
    def length(self) -> int:
        return max(self.ends.values())

    @cached_property
    def ends(self) -> dict[int, int]:
        """When each SM that had work finished it."""
        return {sm: max(each.end for each in intervals) for sm, intervals in self.intervals.items()}

    @cached_property
    def intervals(self) -> dict[int, list[Interval]]:
        """By SM, the four phases of each record. Those of different warps overlap."""
        found: dict[int, list[Interval]] = defaultdict(list)
        for before, record in zip([None, *self.records], self.records, strict=False):
            found[record.sm] += _phases(record, before.multiplied if before and record.turn else 0)
        return dict(sorted(found.items()))

    def flattened(self, sm: int) -> list[Interval]:
        """An SM's intervals in order, cut so that none overlap. It is idle between them."""
        return list(_flatten(self.intervals.get(sm, [])))

    def shares(self, sm_count: int) -> dict[str, float]:
        """The part of `sm_count` SMs' time, over the launch's length, in each phase and "idle"."""
        if sm_count < len(self.intervals):
            raise ValueError(f"sm_count is {sm_count}, and the launch ran on {len(self.intervals)} SMs")
        spent = Counter[str]()
        for each in itertools.chain(*map(self.flattened, self.intervals)):
            spent[each.phase] += each.end - each.begin
        shares: dict[str, float] = {phase: spent[phase] / (sm_count * self.length or 1) for phase in PHASES}
        return shares | {"idle": 1 - sum(shares.values())}


def _phases(record: TracedWork, tensor_cores_free: int) -> list[Interval]:
    """A warp may reach "multiply" while the MMAs of the record before are still in flight."""
    multiply = min(max(record.multiply, record.load, tensor_cores_free), record.multiplied)
    return [
        Interval("load", record.load, record.loaded, record),
        Interval("multiply", multiply, record.multiplied, record),
        Interval("join", record.multiplied, record.joined, record),
        Interval("store", record.joined, record.stored, record),
    ]


def _flatten(intervals: list[Interval]) -> Iterator[Interval]:
    waiting = sorted(intervals, key=lambda each: each.begin, reverse=True)
    edges = sorted({time for each in intervals for time in (each.begin, each.end)})
    active: list[Interval] = []
    pieces = []
    for begin, end in itertools.pairwise(edges):
        while waiting and waiting[-1].begin <= begin:
            active.append(waiting.pop())
        active = [each for each in active if each.end > begin]
        pieces.append((min(active, key=lambda each: PHASES.index(each.phase), default=None), begin, end))
    for interval, group in itertools.groupby(pieces, key=lambda piece: piece[0]):
        if interval is not None:
            run = list(group)
            yield interval._replace(begin=run[0][1], end=run[-1][2])
