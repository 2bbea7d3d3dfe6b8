"""Draws a kernel that mixes features, and sizes that suit it."""

import dataclasses
import math
from dataclasses import dataclass

import cute_kernels as ck

from .cases import Case
from .draws import PAIRS, draw_epilogue, draw_kernel, draw_size
from .weights import KINDS

FEATURES = ("weights", "pair", "gather-k", "epilogue", "out_format", "scheduler", "space", "shrink")
FP8_FORMATS = ("fp8_row", "fp8_1x128", "fp8_128x128")
OUT_COLUMNS = {"fp8_1x128": 1, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}  # a result has a multiple of these


@dataclass(frozen=True)
class Mix:
    """All that is compiled in."""

    case: Case
    features: tuple[str, ...]
    config: ck.Config
    a_format: str | None  # these two are names in `KINDS`
    b_format: str | None
    out_format: str | None
    declared: object  # an own epilogue, or None

    def __str__(self):
        own = self.declared and (self.declared.pair, self.declared.result, self.declared.fields)
        config = {name: x for name, x in vars(self.config).items() if x is not None}
        formats = self.a_format, self.b_format, self.out_format
        return f"{self.features}, {self.case!r}, {config}, formats {formats}, epilogue {own}"

    @property
    def paired(self):
        return self.case.epilogue == "swiglu" or bool(self.declared and self.declared.pair)

    @property
    def ctas(self):
        return math.prod(self.config.cluster or (2, 2)) * (self.config.cluster_k or 1)


def draw_mix(rng, chip, wanted):
    """With the `wanted` features, and now and then others."""
    offered = [name for name in FEATURES if chip.hopper or name != "shrink"]
    while True:
        features = tuple(name for name in offered if name in wanted or rng.random() < 0.25)
        case = _suited(rng, draw_kernel(rng), features)
        if case.valid and _is_offered(case, features):
            break
    a_format = rng.choice(FP8_FORMATS) if "pair" in features else None
    b_format = rng.choice(list(KINDS)) if "weights" in features else a_format and rng.choice(FP8_FORMATS)
    out_format = rng.choice(list(OUT_COLUMNS)) if "out_format" in features else None
    declared = _draw_own(rng, case, bool(b_format), bool(out_format)) if "epilogue" in features else None
    mix = Mix(case, features, case.config(chip), a_format, b_format, out_format, declared)
    config = _draw_config(rng, chip, mix)
    if "shrink" in features:
        config = dataclasses.replace(config, swap_ab=True, shrink=True)
    return dataclasses.replace(mix, config=config)


def _suited(rng, case, features):
    changes = {}
    if {"weights", "pair", "gather-k"} & set(features):
        dtype = "e4m3" if "pair" in features else rng.choice(["bf16", "fp16"])
        changes |= {"dtype": dtype, "scales": None, "fast_accum": False}
    if "epilogue" in features:
        changes["epilogue"] = rng.choice(["plain", "alpha", "beta", "per-group"])
    if "out_format" in features:
        changes |= {"out": None, "out_dtype": "fp32"}
    return dataclasses.replace(case, **changes)


def _is_offered(case, features):
    geometries = {
        "weights": ("dense", "batched", "ragged-m", "masked"),
        "gather-k": ("ragged-k",),
        "out_format": ("dense", "batched", "ragged-m", "ragged-k", "masked"),
        "space": ("dense", "batched"),
        "shrink": ("dense", "batched"),
    }
    if "shrink" in features and {"scheduler", "space"} & set(features):  # their data is for fixed tiles
        return False
    fitting = all(case.geometry in geometries[name] for name in features if name in geometries)
    return fitting and len({"weights", "pair", "gather-k"} & set(features)) <= 1


def _draw_own(rng, case, quantized, needs_result):
    """The sum of a whole product of quantised operands would not be exact in fp32."""
    pairs = (
        [None]
        if case.geometry == "ragged-n"
        else [x for x in PAIRS if (x, case.scales) != ("halves", "block")]
    )
    reductions = ("max", "logsumexp") if quantized or case.scales else ("add", "max", "logsumexp")
    while True:
        declared = draw_epilogue(rng, rng.choice(pairs), reductions)
        if declared.result or not needs_result:
            return declared


def _draw_config(rng, chip, mix):
    """The library may refuse it. Run-time data is made for a known tile."""
    if not {"scheduler", "space"} & set(mix.features) and rng.random() < 0.15:
        return ck.Config()
    if "weights" in mix.features:
        tile, swap_ab = (rng.choice([16, 32, 48, 128]), rng.choice([64, 128, 256]), 128), True
    elif mix.out_format:
        widths = [128, 256] if mix.out_format == "fp8_1x128" else [32, 64, 96, 128, 192]
        tile, swap_ab = (rng.choice([64, 128]), rng.choice(widths), mix.config.tile[2]), False
    else:
        return mix.config
    return dataclasses.replace(mix.config, tile=tile, swap_ab=swap_ab)


def draw_mix_size(rng, chip, mix):
    unrounded = dataclasses.replace(mix.case, out="odd-row")  # for which `draw_size` leaves N as it is
    size = draw_size(rng, unrounded if mix.out_format else mix.case, chip)
    n_unit, k = OUT_COLUMNS.get(mix.out_format, 1) * (2 if mix.paired else 1), size.k
    if mix.b_format:
        kind = KINDS[mix.b_format]
        k_unit = 1 if kind.format in FP8_FORMATS else kind.block[1] or 32
        k = max(k + -k % k_unit, k_unit)
    return dataclasses.replace(size, n=size.n + -size.n % n_unit, k=k)
