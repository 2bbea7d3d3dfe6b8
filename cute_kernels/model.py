"""A small model of a kernel's time on a problem, from wave fill, traffic and fixup."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .config import Config
from .device.spec import Spec
from .problem import Problem
from .schedulers import Persistent, Scheduler, StreamK

# The MMA's (M, N), and whether it runs in pingpong.
_MENU = {
    "sm_90a": [
        (128, 256, False),
        (128, 192, True),
        (128, 192, False),
        (128, 128, True),
        (128, 128, False),
        (128, 64, False),
        (64, 64, False),
        (64, 16, False),
    ],
    "sm_100a": [(128, columns, False) for columns in (256, 192, 128, 64, 32, 16)] + [(64, 64, False)],
}
_MENU["sm_103a"] = _MENU["sm_100a"]


@dataclass(frozen=True)
class Estimate:
    workers: int
    rating: float

    def __str__(self) -> str:
        return f"{self.rating:.0f} cycles"


def menu(problem: Problem, arch: str) -> Iterator[Config]:
    for rows, columns, pingpong in _MENU[arch]:
        for swap_ab in (False, True):
            m, n = (columns, rows) if swap_ab else (rows, columns)
            for cluster in ((1, 1), (1, 2) if swap_ab else (2, 1)):
                yield Config((m, n, problem.step), cluster, pingpong=pingpong, swap_ab=swap_ab)


def schedulers(problem: Problem, config: Config) -> list[Scheduler]:
    return [Persistent()] if config.batch_invariant else [Persistent(), StreamK()]


def estimate(problem: Problem, config: Config, spec: Spec, workers: int) -> Estimate:
    m, n, k = (problem.typical(axis, config) for axis in ("m", "n", "k"))
    (tm, tn, tk), (cm, cn) = spec.tile, spec.cluster
    tiles = problem.shape.groups * math.ceil(m / tm / cm) * math.ceil(n / tn / cn)
    step = max(tm * tn / 32, (tm / cn + tn / cm) * 128 / 36)
    depth = math.ceil(k / tk)
    waves = tiles / workers if spec.splits else math.ceil(tiles / workers)
    return Estimate(
        workers, waves * (depth + 2) * step + spec.splits * (4000 + tm * tn / 8 * workers / max(tiles, 1))
    )
