"""Measure the host's time for one eager call, ours beside torch's."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch

import cute_kernels as ck
from cute_kernels.bench.operands import make_operands
from cute_kernels.bench.render.display import Table, figure, say
from cute_kernels.bench.suites.cases import Case
from cute_kernels.bench.target import CompileTarget
from cute_kernels.bench.timing import Call

DENSE = Case("gemm", "host", "dense", "bf16", m=256, n=256, k=256)
GROUPED = Case("grouped_mm", "host", "forward", "bf16", n=256, k=256, sizes=(32,) * 8)
ROUNDS = 15
CALLS = 200  # a round's launches fit in the driver's queue, so the host never waits for the GPU


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(args: argparse.Namespace) -> int:
    CompileTarget.present()
    dense, grouped = make_operands(DENSE, "cuda"), make_operands(GROUPED, "cuda")
    pairs: dict[str, list[Call]] = {
        "gemm": [lambda: ck.gemm(dense.a, dense.b), lambda: torch.mm(dense.a, dense.b)],
        "grouped_mm": [
            lambda: ck.grouped_mm(grouped.a, grouped.b, offs=grouped.offs),
            lambda: torch.nn.functional.grouped_mm(grouped.a, grouped.b, offs=grouped.offs),
        ],
    }
    rows = [[name, *map(figure, host_times(pair, torch.cuda.synchronize))] for name, pair in pairs.items()]
    say(f"{torch.cuda.get_device_name()}: host time of a call, median of {ROUNDS} rounds of {CALLS}")
    Table(["call", "ours us", "torch us"], rows).show()
    return 0


def host_times(
    calls: Sequence[Call], drain: Call, now: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Each call's median microseconds to return, once warm. `drain` waits for the device, untimed."""
    for call in calls:
        call()
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, rounds, strict=True):
            drain()
            start = now()
            for _ in range(CALLS):
                call()
            times.append(1e6 * (now() - start) / CALLS)
    return [statistics.median(times) for times in rounds]
