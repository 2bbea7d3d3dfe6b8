"""A product described by names, so that tests and the fuzzer can vary any of its aspects."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

import torch

import cute_kernels as ck
from cute_kernels.schedulers import Dynamic, HeavyFirst, Persistent, SplitK, StreamK

from .reference import check, spans

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int32": torch.int32,
    "int64": torch.int64,
}
SCHEDULERS = {
    "persistent": Persistent(),
    "dynamic": Dynamic(),
    "heavy-first": HeavyFirst(),
    "split-k": SplitK(3),
    "stream-k": StreamK(),
    "atomic": StreamK(deterministic=False),
}
# Blackwell has no pingpong or cluster_k, and runs those tiles plainly. Pairs along the MMA's M share an MMA.
FORMS = {
    "single": {"tile": (128, 64), "cluster": (1, 1)},
    "pair-m": {"tile": (128, 128), "cluster": (2, 1)},
    "pair-n": {"tile": (128, 64), "cluster": (1, 2)},
    "quad": {"tile": (128, 64), "cluster": (2, 2)},
    "swapped-row-of-four": {"tile": (96, 64), "cluster": (1, 4), "swap_ab": True},
    "pingpong": {"tile": (128, 32), "cluster": (1, 1), "pingpong": True},
    "pingpong-pair": {"tile": (128, 64), "cluster": (2, 1), "pingpong": True},
    "swapped": {"tile": (32, 128), "cluster": (1, 1), "swap_ab": True},
    "swapped-pair": {"tile": (64, 128), "cluster": (1, 2), "swap_ab": True, "pingpong": True},
    "cluster-k": {"tile": (128, 128), "cluster": (1, 1), "cluster_k": 2},
    "swapped-cluster-k": {"tile": (48, 64), "cluster": (1, 1), "swap_ab": True, "cluster_k": 3},
    "cluster-k-pairs": {"tile": (64, 64), "cluster": (1, 2), "pingpong": True, "cluster_k": 2},
}
EPILOGUES = {
    "plain": (),
    "alpha": ("alpha",),
    "beta": ("beta",),
    "per-group": ("alphas", "betas"),
    "accumulate": ("in-place",),
    "bias-relu": ("bias", "relu"),
    "biases-gelu": ("biases", "gelu"),
    "alphas-silu": ("alphas", "silu"),
    "swiglu": ("biases", "beta", "swiglu"),
    "own": ("alpha", "betas", "biases", "own"),
}


@dataclass(frozen=True)
class Size:
    """`cuts` are the offsets or counts as the device gets them. For a batch, only their number matters."""

    m: int
    n: int
    k: int
    cuts: tuple[int, ...] = (0,)

    def __str__(self):
        return f"{self.m}x{self.n}x{self.k}"


# For a GPU and for a simulator: more tiles than SMs, with partial tiles on each axis and empty groups.
_SKEWED = (0, 1033, 1034, 1034, 2101)
WIDE = {
    "dense": (Size(2120, 1160, 328), Size(264, 136, 136)),
    "batched": (Size(520, 1160, 328, (0,) * 4), Size(136, 72, 136, (0,) * 2)),
    "ragged-m": (Size(2200, 1160, 328, _SKEWED), Size(200, 72, 136, (0, 133, 134, 134, 185))),
    "ragged-k": (Size(520, 648, 1000, (0, 13, 700, 700, 901)), Size(136, 72, 200, (0, 13, 150))),
    "ragged-n": (Size(1160, 2200, 328, _SKEWED), Size(136, 104, 136, (0, 69, 70, 70, 91))),
    "masked": (Size(1040, 1160, 328, (1033, 0, 1, 1040)), Size(136, 72, 136, (133, 0, 1))),
}
# So few tiles, and so deep, that every scheduler which can cut K does.
DEEP = {
    "dense": (Size(264, 136, 8200), Size(24, 24, 1032)),
    "batched": (Size(136, 136, 8200, (0,) * 3), Size(24, 24, 1032, (0,))),
    "ragged-m": (Size(400, 136, 8200, (3, 3, 300, 371)), Size(32, 24, 1032, (0, 21, 21))),
    "ragged-k": (Size(136, 136, 9000, (0, 13, 8100, 8100, 8901)), Size(24, 24, 1200, (0, 13, 1150))),
    "ragged-n": (Size(136, 400, 8200, (3, 3, 300, 371)), Size(24, 32, 1032, (0, 21, 21))),
    "masked": (Size(264, 136, 8200, (3, 0, 261)), Size(32, 24, 1032, (0, 21))),
}
GEOMETRIES = tuple(WIDE)


def slope(x):
    """An author's activation, which works on the DSL's values and on tensors alike."""
    return x * 0.5 - 3.0


@dataclass(frozen=True)
class Case:
    """`a`, `b` and `out` are layouts. Without `out`, the call allocates its result."""

    geometry: str = "dense"
    dtype: str = "bf16"  # or two, as in "e4m3*e5m2"
    a: str = "row"
    b: str = "column"
    out: str | None = "row"
    out_dtype: str = "bf16"
    index: str = "int32"
    scheduler: str | None = "persistent"
    form: str | None = "single"
    epilogue: str = "plain"
    scales: str | None = (
        None  # "tensor", "group", "row", "rows" (of each group), "block" or "columns" (of blocks)
    )
    extras: str = "packed"  # the layout of offsets, C, bias, scales and coefficients
    fast_accum: bool = False
    gather: bool = False

    def __str__(self):
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Case, name)]
        return ",".join([self.geometry, *(text for text in changed if not text.startswith("geometry"))])

    @property
    def valid(self):
        """Whether the library offers this combination."""
        gated = self.epilogue == "swiglu"
        return not (
            (gated and self.geometry == "ragged-n")
            or (self.gather and self.geometry != "ragged-m")
            or (self.scales and not self.dtype.startswith("e"))
            or (self.scales == "block" and (gated or self.geometry == "ragged-n"))
            or (self.scales == "columns" and FORMS[self.form].get("swap_ab"))
        )

    @property
    def ctas(self):
        """The most that its cluster has on any chip."""
        return math.prod(FORMS[self.form]["cluster"]) * FORMS[self.form].get("cluster_k", 1)

    def check(self, chip, size=WIDE, **changes):
        """Run it against the reference. `changes` replace arguments of the call."""
        return check(**self.arguments(chip, size) | changes)

    def config(self, chip, **fields):
        form = {"pingpong": False, "swap_ab": False} | FORMS[self.form] if self.form else {}
        if form:
            form["tile"] = (*form["tile"], 128 // self._dtypes[0].itemsize)
            if not chip.hopper:
                form |= {"pingpong": False, "cluster_k": 1}
        return ck.Config(**form | fields, fast_accum=self.fast_accum)

    def arguments(self, chip, size=WIDE):
        """The call's arguments for a `Size`, or a table of them, with NaN where no group may read."""
        size = size if isinstance(size, Size) else chip.size(*size[self.geometry])
        groups = 1 if self.geometry == "dense" else len(size.cuts)
        batch = (groups,) * (self.geometry in ("batched", "ragged-k", "masked"))
        result = *batch, size.m, size.n // 2 if self.epilogue == "swiglu" else size.n
        arguments = self._operands(chip, size, groups) | self._scales(chip, size, groups)
        if self.out is None:
            arguments["out_dtype"] = DTYPES[self.out_dtype]
        else:
            arguments["out"] = chip.nans(*result, dtype=DTYPES[self.out_dtype], layout=self.out)
        for part in EPILOGUES[self.epilogue]:
            arguments |= self._epilogue(part, chip, (*batch, size.m, size.n), groups, arguments.get("out"))
        return arguments | {"scheduler": SCHEDULERS.get(self.scheduler), "config": self.config(chip)}

    @property
    def _dtypes(self):
        names = self.dtype.split("*")
        return DTYPES[names[0]], DTYPES[names[-1]]

    def _operands(self, chip, size, groups):
        stacked = self.geometry in ("batched", "masked")
        a_batch, b_batch = ((groups,) * (stacked or self.geometry == x) for x in ("ragged-n", "ragged-m"))
        a = chip.integers(*a_batch, size.m, size.k, dtype=self._dtypes[0], layout=self.a)
        b = chip.integers(*b_batch, size.k, size.n, dtype=self._dtypes[1], layout=self.b)
        if self.geometry in ("dense", "batched"):
            return {"a": a, "b": b}
        cuts = chip.indices(size.cuts, DTYPES[self.index], self.extras)
        if self.geometry == "masked":
            for matrix, count in zip(a, size.cuts, strict=True):
                matrix[min(max(count, 0), size.m) :] = math.nan
            return {"a": a, "b": b, "counts": cuts}
        if self.gather:  # with repeats, and with padding
            rows = torch.randint(-2, size.m // 2, (size.m,))
            a[size.m // 2 :] = math.nan
            gather = chip.indices(rows, DTYPES[self.index], self.extras)
            return {"a": a[: size.m // 2], "b": b, "offs": cuts, "gather": gather}
        extent = getattr(size, self.geometry[-1])
        end = spans(torch.tensor([0, *size.cuts]), extent)[-1].stop
        for rows in {"ragged-m": [a], "ragged-k": [a.mT, b], "ragged-n": [b.mT]}[self.geometry]:
            rows[end:] = math.nan
        return {"a": a, "b": b, "offs": cuts}

    def _scales(self, chip, size, groups):
        if self.scales is None:
            return {}
        k_blocks, n_blocks = -(-size.k // 128), -(-size.n // 128)
        each = (groups,) * (self.geometry != "dense")
        shapes = {
            "tensor": ((), (1,)),
            "group": [(groups, 1, 1) if groups == extent else (groups,) for extent in (size.m, size.n)],
            "row": ((size.m, 1), (1, size.n)),
            "rows": ((*each, size.m, 1), (*each, 1, size.n)),
            "block": ((size.m, k_blocks), (*each, k_blocks, n_blocks)),
            "columns": ((size.m, k_blocks), (*each, k_blocks, size.n)),
        }[self.scales]
        scale_a, scale_b = (chip.scales(*shape, layout=self.extras) for shape in shapes)
        return {"scale_a": scale_a, "scale_b": scale_b}

    def _epilogue(self, part, chip, shape, groups, out):
        def integers(*shape):
            return chip.integers(*shape, dtype=DTYPES[self.out_dtype], layout=self.extras)

        match part:
            case "alpha":
                return {"alpha": -0.25}
            case "alphas":
                return {"alpha": chip.scales(groups, layout=self.extras)}
            case "in-place" if out is not None:
                return {"beta": 1.0, "c": out.copy_(integers(*shape))}
            case "beta" | "in-place":
                return {"beta": 2.0, "c": integers(*shape)}
            case "betas":
                beta = chip.integers(groups, dtype=torch.float32, layout=self.extras)
                return {"beta": beta, "c": integers(*shape)}
            case "bias":
                return {"bias": integers(shape[-1])}
            case "biases":
                return {"bias": integers(groups, shape[-1])}
            case _:
                return {"activation": slope if part == "own" else part}


def pairwise(base=Case(), **aspects):
    """A few variations of `base`, among which any two values of different aspects meet if they can."""
    rows = (dict(zip(aspects, values, strict=True)) for values in itertools.product(*aspects.values()))
    pairs = {
        case: set(itertools.combinations(row.items(), 2))
        for row in rows
        if (case := dataclasses.replace(base, **row)).valid
    }
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        chosen.append(max(pairs, key=lambda case: len(pairs[case] & missing)))
        missing -= pairs.pop(chosen[-1])
    return chosen
