"""Random cases from the suite's families, to show that a speed-up is not fitted to the suite's shapes."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from cute_kernels.bench.suites.cases import QUANTIZED_FAMILIES, QUANTIZED_FORMATS, Case, quantized_suite

Fields = dict[str, Any]
# A number of experts, and the least and the greatest side of their matrices.
_EXPERTS = [(8, 4096, 14336), (32, 2048, 7168), (64, 1024, 4096), (128, 768, 2048), (512, 512, 2048)]


def draw_cases(families: Sequence[str], count: int, seed: int) -> list[Case]:
    """`count` cases from each family, or from all if none is named. No family's draw affects another's."""
    cases = []
    for family in families or FAMILIES:
        if family not in FAMILIES:
            raise ValueError(f"there is no family {family!r}; there are {', '.join(FAMILIES)}")
        rng = random.Random(f"{family} {seed}")
        for number in range(1, count + 1):
            fields = FAMILIES[family](rng)
            cases.append(Case(f"{_name(fields)}-r{number}", family, **fields))
    return cases


def draw_quantized(count: int, seed: int) -> list[Case]:
    """So many turns, each with a forward product of the quantised suite's families, in the next format."""
    rng, cases = random.Random(f"quantized {seed}"), []
    for number, format in zip(range(1, count + 1), itertools.cycle(QUANTIZED_FORMATS)):
        for family in QUANTIZED_FAMILIES:
            fields = FAMILIES[family](rng)
            fields |= {"op": "forward"} if "sizes" in fields else {}
            cases += quantized_suite([Case(f"{_name(fields)}-r{number}", family, **fields)], [format])
    return cases


def _name(fields: Fields) -> str:
    dtype = fields.get("dtype", "bf16")
    if "problems" in fields:
        return f"{len(fields['problems'])}-matrices"
    if "sizes" in fields:
        rows, groups = sum(fields["sizes"]), len(fields["sizes"])
        return f"{dtype}-{rows}x{fields['n']}x{fields['k']}-g{groups}-{fields['op']}"
    return f"{dtype}-{fields['m']}x{fields['n']}x{fields['k']}"


def _extent(rng: random.Random, low: int, high: int, step: int = 1) -> int:
    """A multiple of `step`, uniform in the logarithm."""
    return step * max(1, round(math.exp(rng.uniform(math.log(low), math.log(high))) / step))


def _route(rng: random.Random, rows: int, groups: int, skew: float) -> list[int]:
    """Rows dealt to groups whose popularity follows a power law, in shuffled order."""
    weights = [rank**-skew for rank in range(1, groups + 1)]
    rng.shuffle(weights)
    counts = Counter(rng.choices(range(groups), weights, k=rows))
    return [counts[group] for group in range(groups)]


def _experts(rng: random.Random) -> tuple[int, Fields]:
    """A number of experts and a layer shape: the more there are, the smaller each is."""
    groups, low, high = rng.choice(_EXPERTS)
    return groups, {"n": _extent(rng, low, high, 128), "k": _extent(rng, low, high, 128)}


def _dense_large(rng: random.Random) -> Fields:
    m, n, k = (_extent(rng, low, 16384, 1024) for low in (4096, 4096, 2048))
    return {"m": m, "n": n, "k": k}


def _dense_awkward(rng: random.Random) -> Fields:
    step = rng.choice([8, 128])
    m, n = _extent(rng, 160, 3072, step), _extent(rng, 256, 8192, step)
    return {"m": m, "n": n, "k": _extent(rng, 2048, 32768, step)}


def _dense_decode(rng: random.Random) -> Fields:
    return {
        "m": _extent(rng, 1, 128),
        "n": _extent(rng, 2048, 28672, 64),
        "k": _extent(rng, 2048, 14336, 512),
    }


def _moe_train(rng: random.Random) -> Fields:
    groups, layer = _experts(rng)
    sizes = _route(rng, _extent(rng, 16384, 65536, 4096), groups, rng.choice([0.0, 0.5, 1.0]))
    return {"op": rng.choice(["forward", "dgrad", "wgrad"]), "sizes": sizes, **layer}


def _moe_decode(rng: random.Random) -> Fields:
    groups, layer = _experts(rng)
    sizes = _route(rng, _extent(rng, 2, 32 * groups, 2), groups, rng.choice([0.0, 0.5]))
    return {"op": "forward", "sizes": sizes, **layer}


def _few_tiles(rng: random.Random) -> Fields:
    if rng.random() < 0.3:  # the weight gradient of a few local experts
        sizes = _route(rng, _extent(rng, 32768, 65536, 4096), rng.choice([4, 8]), rng.choice([1.5, 3.0]))
        layer = {"n": _extent(rng, 512, 768, 128), "k": _extent(rng, 1024, 2048, 128)}
        return {"op": "wgrad", "sizes": sizes, **layer}
    sizes = _route(rng, _extent(rng, 2000, 16384), rng.choice([1, 2, 4, 8]), 1.0)
    adapter = {"n": rng.choice([16, 32, 48, 64]), "k": _extent(rng, 3072, 5120, 512)}
    return {"op": rng.choice(["forward", "wgrad"]), "sizes": sizes, **adapter}


def _fp8(rng: random.Random) -> Fields:
    shape = rng.choice([_dense_large, _dense_decode, _moe_train])(rng)
    if "sizes" in shape:
        return shape | {"op": "forward", "dtype": "fp8-row"}
    # torch's block-scaled product wants whole blocks of weights and rows in fours.
    padded = {"m": 16 * math.ceil(shape["m"] / 16), "n": 128 * math.ceil(shape["n"] / 128)}
    return shape | padded | {"dtype": rng.choice(["fp8-row", "fp8-block"])}


def _mixed_shapes(rng: random.Random) -> Fields:
    count, low, high = rng.choice([(32, 8, 512), (16, 64, 768), (8, 256, 4096)])
    problems = [[rng.randrange(low, high + 1, 8) for _ in "mnk"] for _ in range(count)]
    if count == 16:
        problems[0] = [128, 128, _extent(rng, 16384, 65536, 1024)]
    return {"op": "list", "problems": problems}


FAMILIES: dict[str, Callable[[random.Random], Fields]] = {
    "dense-large": _dense_large,
    "dense-awkward": _dense_awkward,
    "dense-decode": _dense_decode,
    "moe-train": _moe_train,
    "moe-decode": _moe_decode,
    "few-tiles": _few_tiles,
    "fp8": _fp8,
    "mixed-shapes": _mixed_shapes,
}
