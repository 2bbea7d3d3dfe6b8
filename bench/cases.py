"""Benchmark cases: what one is, what it costs at best, and the files that list them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cute_kernels.shapes import MAX_EXTENT

SUITE = Path(__file__).with_name("suite.json")

# The floor is drawn from an H100's measured rates, on every GPU. FP8 is taken as twice the flops.
PEAK_FLOPS = 800e12
PEAK_BYTES = 3.0e12

DTYPES = ("bf16", "fp16", "fp8-row", "fp8-block")
SHAPE_FIELDS = {
    "dense": ("m", "n", "k"),
    "forward": ("n", "k", "sizes"),
    "dgrad": ("n", "k", "sizes"),
    "wgrad": ("n", "k", "sizes"),
    "list": ("problems",),
}


@dataclass(frozen=True)
class Case:
    """One product. The ragged ops are those of a layer with weights (G, n, k) and `sizes` rows a group."""

    name: str
    family: str
    op: str
    dtype: str
    m: int = 0
    n: int = 0
    k: int = 0
    sizes: tuple[int, ...] = ()
    problems: tuple[tuple[int, int, int], ...] = ()

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("fp8")

    @property
    def products(self) -> list[tuple[int, int, int]]:
        """The (M, N, K) of each matrix product in the case."""
        match self.op:
            case "forward":
                return [(rows, self.n, self.k) for rows in self.sizes]
            case "dgrad":
                return [(rows, self.k, self.n) for rows in self.sizes]
            case "wgrad":
                return [(self.n, self.k, rows) for rows in self.sizes]
            case "list":
                return list(self.problems)
        return [(self.m, self.n, self.k)]

    @property
    def flops(self) -> int:
        return sum(2 * m * n * k for m, n, k in self.products)

    @property
    def input_bytes(self) -> int:
        """What must be read, which leaves out the weights of a group with no rows."""
        return sum((m + n) * k for m, n, k in self.products if m) * (1 if self.is_fp8 else 2)

    @property
    def bytes(self) -> int:
        return self.input_bytes + sum(2 * m * n for m, n, _ in self.products)

    @property
    def floor_us(self) -> float:
        peak_flops = PEAK_FLOPS * (2 if self.is_fp8 else 1)
        return 1e6 * max(self.flops / peak_flops, self.bytes / PEAK_BYTES)

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "family", "op", "dtype", *SHAPE_FIELDS[self.op])}

    @classmethod
    def from_json(cls, entry: Any) -> "Case":
        """The case that a suite entry describes, or a ValueError that names the wrong field."""
        if not isinstance(entry, dict):
            raise ValueError("a case must be a JSON object")
        fields: dict[str, Any] = {"family": "custom", "op": "dense", "dtype": "bf16"} | entry
        _check_labels(fields)
        shape = SHAPE_FIELDS[fields["op"]]
        if unknown := sorted(fields.keys() - {"name", "family", "op", "dtype", *shape}):
            raise ValueError(f'a {fields["op"]} case has {", ".join(shape)}, and no "{unknown[0]}"')
        case = cls(**fields | {key: _shape_field(key, fields.get(key)) for key in shape})
        if (extent := max(sum(case.sizes), *map(max, case.products))) > MAX_EXTENT:
            raise ValueError(f"an extent is {extent}, and the limit is {MAX_EXTENT}")
        return case


def load_suite(file: Path = SUITE) -> list[Case]:
    """The cases of a suite file: a JSON list like the one that ships with the package."""
    entries = read_json(file)
    if not isinstance(entries, list) or not entries:
        raise ValueError(f"{file}: a suite must be a JSON list of one or more cases")
    cases: dict[str, Case] = {}
    for number, entry in enumerate(entries, start=1):
        try:
            case = Case.from_json(entry)
        except ValueError as error:
            raise ValueError(f"{file}: case {number}: {error}") from None
        if cases.setdefault(case.name, case) is not case:
            raise ValueError(f"{file}: case {number}: an earlier case is also named {case.name!r}")
    return list(cases.values())


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file}: not valid JSON: {error}") from None


def _check_labels(fields: dict[str, Any]) -> None:
    for key in ("name", "family"):
        if not isinstance(fields.get(key), str) or not fields[key]:
            raise ValueError(f'"{key}" must be a string that is not empty, got {fields.get(key)!r}')
    for key, allowed in (("op", tuple(SHAPE_FIELDS)), ("dtype", DTYPES)):
        if fields[key] not in allowed:
            raise ValueError(f'"{key}" must be one of {", ".join(allowed)}, got {fields[key]!r}')
    if fields["dtype"].startswith("fp8") and fields["op"] not in ("dense", "forward"):
        raise ValueError(f'an FP8 case must have "op" dense or forward, got {fields["op"]!r}')


def _shape_field(key: str, value: Any) -> Any:
    if key == "sizes":
        if not _are_integers(value, least=0) or not any(value):
            raise ValueError(f'"sizes" must list the rows of each group, not all zero, got {value!r}')
        return tuple(value)
    if key == "problems":
        for problem in value if isinstance(value, list | tuple) and value else [value]:
            if not _are_integers(problem, least=1) or len(problem) != 3:
                raise ValueError(f'"problems" must list [m, n, k] in positive integers, got {problem!r}')
        return tuple(map(tuple, value))
    if not _are_integers([value], least=1):
        raise ValueError(f'"{key}" must be a positive integer, got {value!r}')
    return value


def _are_integers(values: Any, least: int) -> bool:
    return isinstance(values, list | tuple) and all(type(v) is int and v >= least for v in values)
