"""The timing method: CUDA-graph replays in short bursts, with the contenders taking turns.

captured = {name: capture(clock, calls) for name, calls in contenders.items()}
times = time_interleaved(clock, captured)  # name -> microseconds a call, in each round
"""

import math
import statistics
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

__all__ = ["CudaClock", "median_times"]  # for timing your own calls by the same method

Call = Callable[[], object]

# A graph is long enough to hide the gap between two replays, and short enough to capture quickly.
GRAPH_SECONDS = 1e-3
GRAPH_CALLS = 64
SHORT_US = 100  # a case that takes less is also timed apart


@dataclass(frozen=True)
class Method:
    """The pause and the short burst keep the card below its power limit."""

    rounds: int = 7
    burst_seconds: float = 0.003
    pause_seconds: float = 0.020

    @classmethod
    def sustained(cls, seconds: float) -> "Method":
        return cls(rounds=3, burst_seconds=seconds, pause_seconds=0.0)


STANDARD = Method()
SCREENING = Method(rounds=2, burst_seconds=0.001, pause_seconds=0.005)
FINALISTS, MARGIN = 3, 0.08  # screening keeps so many, if they are within this much of the fastest


@dataclass(frozen=True)
class Eager:
    """Stands in for the graph of calls that cannot be captured. Any wait for the host counts."""

    calls: Sequence[Call]

    def replay(self) -> None:
        for call in self.calls:
            call()


class CudaClock:
    """CUDA graphs and events on the current GPU. The graphs share memory, so they must take turns."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    def capture(self, calls: Sequence[Call], repeats: int) -> torch.cuda.CUDAGraph:
        """A graph that makes `calls` in order, `repeats` times."""
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            for call in calls:  # libraries set up their workspaces per stream, on first use
                call()
            torch.cuda.synchronize()
            # torch.cuda.graph would also empty the allocator's cache, which takes longer than the timing.
            pool = other.pool() if other else None
            graph.capture_begin(pool, capture_error_mode="relaxed")  # a stray finaliser must not end it
            try:
                for call in list(calls) * repeats:
                    call()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph

    def replay(self, graph: torch.cuda.CUDAGraph | Eager, times: int) -> float:
        """The device's seconds for `times` replays, back to back."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(300_000)  # cycles: the graph is queued by the time that the start is stamped
        start.record()
        for _ in range(times):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)


@dataclass(frozen=True)
class Replayable:
    """A captured contender."""

    graph: torch.cuda.CUDAGraph | Eager
    calls: int
    seconds: float  # of one replay, roughly


def capture(clock: CudaClock, calls: Sequence[Call], expected_us: float = 1e3) -> Replayable:
    """Capture one contender. `calls` has a call for each input set, of about `expected_us` each."""
    wanted = min(GRAPH_SECONDS * 1e6 / expected_us, GRAPH_CALLS)
    repeats = math.ceil(wanted / len(calls))
    graph = clock.capture(calls, repeats)
    clock.replay(graph, 1)  # the first replay uploads the graph
    return Replayable(graph, len(calls) * repeats, clock.replay(graph, 1))


def uncaptured(clock: CudaClock, calls: Sequence[Call]) -> Replayable:
    """In place of `capture`, for a contender that no graph can hold."""
    eager = Eager(calls)
    clock.replay(eager, 1)  # fills the allocator's cache
    return Replayable(eager, len(calls), clock.replay(eager, 1))


def time_interleaved(
    clock: CudaClock, contenders: Mapping[str, Replayable], method: Method = STANDARD
) -> dict[str, list[float]]:
    """Each contender's microseconds a call, in every round."""
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(method.rounds):
        for position in range(len(names)):
            name = names[(turn + position) % len(names)]  # a different one goes first in each round
            contender = contenders[name]
            replays = max(1, round(method.burst_seconds / contender.seconds))
            clock.pause(method.pause_seconds)
            times[name].append(1e6 * clock.replay(contender.graph, replays) / (replays * contender.calls))
    return times


def time_apart(
    clock: CudaClock, contenders: Mapping[str, Sequence[Call]], spacer: Call, method: Method = STANDARD
) -> dict[str, list[float]]:
    """Like `time_interleaved`, with `spacer` after every call, and less its own time in the same round.

    Calls that follow each other directly can overlap, which a product in a model seldom can.
    """
    spaced = {
        name: capture(clock, [each for call in calls for each in (call, spacer)], expected_us=1)
        for name, calls in contenders.items()
    }
    times = time_interleaved(clock, {**spaced, "": capture(clock, [spacer], expected_us=1)}, method)
    alone = times.pop("")
    return {name: [2 * us - own for us, own in zip(x, alone, strict=True)] for name, x in times.items()}


def screen(clock: CudaClock, variants: Mapping[str, Replayable]) -> list[str]:
    """The variants that a quick race finds worth the full rounds."""
    if len(variants) <= 1:
        return list(variants)
    best = {name: min(times) for name, times in time_interleaved(clock, variants, SCREENING).items()}
    ranked = sorted(best, key=best.__getitem__)
    return [name for name in ranked[:FINALISTS] if best[name] <= best[ranked[0]] * (1 + MARGIN)]


def median_times(clock: CudaClock, contenders: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """The standard method from start to end: each contender's median microseconds a call."""
    captured = {name: capture(clock, calls) for name, calls in contenders.items()}
    return medians(time_interleaved(clock, captured))


def medians(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(rounds) for name, rounds in times.items()}
