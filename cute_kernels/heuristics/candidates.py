"""Which kernels may serve a problem: the chip's candidates, or any valid one that a config asks for."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

from ..device.load.gather import GatherSource
from ..device.load.shrinking import ShrinkingSource
from ..device.parts import k_step
from ..device.spaces.forms import Uniform
from ..device.spaces.shrinking import Shrinking
from ..device.spec import BAND, BLOCK, Spec
from ..runtime import chips
from .config import Config

CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]
LARGEST_CLUSTER = 8  # that every CUDA device can run

# The MMA's M, the Ns that go with it, and whether it runs in pingpong.
_SHAPES = {
    "sm_90a": [
        (64, (16, 32, 48, 64, 80, 96, 112, 128), False),
        (128, (16, 32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256), False),
        (128, (128, 192), True),
        (256, (128, 144, 160, 176, 192), False),
    ],
    # In a cluster of two along the rows, a 2-CTA MMA has twice as many: 128 by 256 makes one of 256 by 256.
    "sm_100a": [
        (64, (16, 32, 64), False),
        (128, (16, 32, 64, 96, 128, 160, 192, 224, 256), False),
        (256, (128, 256), False),
    ],
}
# The MMA's M and its Ns, for clusters of four. TMA is slow to ask for rows that straddle L2's lines, and the
# CTAs of a cluster share that work. They leave some SMs idle, so only `misaligned` problems consider them.
_IN_FOURS = {"sm_90a": [(64, (64, 96, 128, 160)), (128, (96, 112, 128, 144, 160, 192))]}
# The MMA's M, its greatest Ns, and the clusters, of tiles that shrink. Smaller ones would lack stages.
_SHRINKING = {
    "sm_90a": [
        (128, (256,), CLUSTERS[:3]),
        (256, (160, 176), CLUSTERS[:3]),
        (128, (128, 192), CLUSTERS[3:]),
    ]
}
# More shapes for a gather, which is slow unless a tile has few of its rows for its size.
_GATHERING: dict[str, list[tuple[int, tuple[int, ...], bool]]] = {
    "sm_90a": [(128, (160,), True), (192, (128,), True)]
}
# And for an epilogue that needs many columns in one warp.
_WIDE: list[tuple[int, tuple[int, ...], bool]] = [(64, (128, 256), False)]
# The MMA's M, its Ns, and the CTAs along K, for products with too few tiles to fill the chip.
_CLUSTER_SPLIT_K = {
    "sm_90a": [
        (64, (16, 32, 48, 64), (2, 3)),
        (64, (80, 96, 112, 128), (2,)),
        (128, (16, 64), (2, 3)),
        (128, (80, 96, 112, 128, 144), (2,)),
    ]
}
# The same for quantised weights, which lie along the MMA's M.
_WIDENING: dict[str, list[tuple[int, tuple[int, ...], tuple[int, ...]]]] = {
    "sm_90a": [
        (64, (16, 32, 64), (1, 2, 3)),
        (64, (96, 128), (1, 2)),
        (128, (16, 32, 64), (1, 2, 3, 4)),
        (128, (96, 128), (1, 2)),
        (128, (160, 192), (1,)),
        (256, (16, 32, 64, 96, 128, 144, 160), (1,)),
    ],
    "sm_100a": [(64, (16, 32, 64), (1,)), (128, (16, 32, 64, 96, 128), (1,))],
}
_WIDENING_IN_PINGPONG = {"sm_90a": [(64, (16, 64)), (128, (128, 144))]}
_WIDENING["sm_103a"] = _WIDENING["sm_100a"]
_SHAPES["sm_103a"] = _SHAPES["sm_100a"]
_FORM = ("tile", "cluster", "pingpong", "swap_ab", "cluster_k", "shrink")
TILING = (*_FORM, "stages")  # the fields that a `Config` and a `Spec` share


def allowed_by(template: Spec, wishes: Config, most_ctas: int, misaligned: bool) -> list[Spec]:
    """The kernels with a template's parts that a config allows. If none, its error names the nearest."""
    forms = list(_default_forms(template, misaligned))
    found, _ = _fitting(template, wishes, most_ctas, forms)
    found = [spec for spec in found if not chips.kernel_for(spec).spills] or found
    if wishes.batch_invariant and template.widens:  # a helper adds the steps in another order
        found = [spec for spec in found if not chips.kernel_for(spec).helpers] or found
    if found:
        return found
    tiles = [wishes.tile] if wishes.tile else list(dict.fromkeys(form.tile for form in forms))
    clusters = [wishes.cluster] if wishes.cluster else CLUSTERS[:3]
    forms = _every_form(tiles, clusters, wishes.cluster_k or 1, bool(wishes.shrink))
    if template.widens or wishes.shrink:  # so that the first reason is not that of a form without `swap_ab`
        forms.sort(key=lambda form: not form.swap_ab)
    found, reasons = _fitting(template, wishes, most_ctas, forms)
    if found:
        return found
    given = {name: getattr(wishes, name) for name in TILING if getattr(wishes, name) is not None}
    if (nearest := _nearest(template, wishes, most_ctas)) is None:
        raise ValueError(f"no tile on {template.arch} can run this call: {reasons[-1]}")
    raise ValueError(
        f"config with {_show(given)} cannot work on {template.arch}: {reasons[0]}."
        f" The nearest valid one has {_show({name: getattr(nearest, name) for name in ('tile', *given)})}"
    )


def _default_forms(template: Spec, misaligned: bool) -> Iterator[Config]:
    step = k_step(template.a, template.b)
    if template.widens:
        yield from _widening_forms(template.arch, step)
        return
    more = _GATHERING.get(template.arch, []) if isinstance(template.a.source, GatherSource) else []
    more = more + _WIDE * (template.epilogue.formula.span * template.mapping("n").inputs >= BLOCK)
    for rows, widths, pingpong in _SHAPES[template.arch] + more:
        for columns, swap_ab, cluster in itertools.product(widths, (False, True), CLUSTERS[:3]):
            small = columns < 64 or (rows == 64 and template.arch == "sm_90a")  # a multicast saves too little
            if cluster == (1, 1) or not small:
                yield _form(rows, columns, step, swap_ab, cluster, pingpong)
    for rows, widths, depths in _CLUSTER_SPLIT_K.get(template.arch, []):
        if rows == BAND or not template.scaled:  # larger tiles have shown no gain with block scales
            for columns, swap_ab, k_slices in itertools.product(widths, (False, True), depths):
                yield _form(rows, columns, step, swap_ab, k_slices=k_slices)
    if template.a.bits == 16:
        for rows, widths, clusters in _SHRINKING.get(template.arch, []):
            for columns, cluster in itertools.product(widths, clusters):
                if misaligned or cluster in CLUSTERS[:3]:
                    yield _form(rows, columns, step, True, cluster, shrink=True)
    if misaligned:
        for rows, widths in _IN_FOURS.get(template.arch, []):
            for columns, swap_ab, cluster in itertools.product(widths, (False, True), CLUSTERS[3:]):
                yield _form(rows, columns, step, swap_ab, cluster)


def _form(
    rows: int,
    columns: int,
    step: int,
    swap_ab: bool,
    cluster: tuple[int, int] = (1, 1),
    pingpong: bool = False,
    k_slices: int = 1,
    shrink: bool = False,
) -> Config:
    """With `rows` along the MMA's M, and `columns` along its N."""
    m, n = (columns, rows) if swap_ab else (rows, columns)
    return Config(
        (m, n, step), cluster, pingpong=pingpong, swap_ab=swap_ab, cluster_k=k_slices, shrink=shrink
    )


def _widening_forms(arch: str, step: int) -> Iterator[Config]:
    for rows, widths, depths in _WIDENING[arch]:
        for columns, k_slices in itertools.product(widths, depths):
            shares = arch == "sm_90a" and k_slices == 1 and min(rows, columns) >= 128  # a large tile of A
            for cluster in [(1, 1), (1, 2)][: 1 + shares]:
                yield _form(rows, columns, step, True, cluster, k_slices=k_slices)
    for rows, widths in _WIDENING_IN_PINGPONG.get(arch, []):
        for columns in widths:
            yield _form(rows, columns, step, True, pingpong=True)


def _every_form(
    tiles: Iterable[tuple[int, int, int] | None],
    clusters: list[tuple[int, int]],
    k_slices: int = 1,
    shrink: bool = False,
) -> list[Config]:
    combinations = itertools.product(tiles, clusters, (False, True), (False, True))
    return [
        Config(tile, cluster, pingpong=p, swap_ab=s, cluster_k=k_slices, shrink=shrink)
        for tile, cluster, s, p in combinations
    ]


def _fitting(
    template: Spec, wishes: Config, most_ctas: int, forms: list[Config]
) -> tuple[list[Spec], list[str]]:
    """Of the forms that agree with the wishes: the kernels that work, and the rules that the others break."""
    found, reasons = [], []
    for form in forms:
        if all(getattr(wishes, name) in (None, getattr(form, name)) for name in _FORM):
            if form.shrink and not isinstance(template.space, Uniform):
                reasons.append("shrink is for dense and batched products")
                continue
            spec = _in_form(template, form, wishes.stages or 2)
            kernel = chips.kernel_for(spec)
            if not wishes.stages and spec.stages not in kernel.depths:
                kernel = chips.kernel_for(spec := dataclasses.replace(spec, stages=kernel.depths[0]))
            if reason := _cannot_launch(spec, most_ctas) or kernel.cannot_implement():
                reasons.append(reason)
            else:
                found.append(dataclasses.replace(spec, stages=wishes.stages or kernel.budget.most_stages))
    return found, reasons


def _in_form(template: Spec, form: Config, stages: int) -> Spec:
    fields = {name: getattr(form, name) for name in _FORM}
    if fields.pop("shrink"):
        fields["space"] = Shrinking(**vars(template.space))
        fields["a"] = dataclasses.replace(template.a, source=ShrinkingSource())
    return dataclasses.replace(template, stages=stages, **fields)


def _cannot_launch(spec: Spec, most_ctas: int) -> str | None:
    if spec.cluster not in CLUSTERS:
        return f"a cluster must be one of {CLUSTERS}"
    if spec.ctas > LARGEST_CLUSTER:
        return f"a cluster may have {LARGEST_CLUSTER} CTAs, counting those along k"
    if spec.ctas > most_ctas:
        return f"a cluster of {spec.ctas} does not fit on {most_ctas} SMs"
    return None


def _nearest(template: Spec, wishes: Config, most_ctas: int) -> Spec | None:
    sides, step = range(16, 257, 16), k_step(template.a, template.b)
    tiles = [(m, n, step) for m in sides for n in sides]
    tiles.sort(key=lambda tile: _distance(tile, wishes.tile or (128, 128, step)))
    each = (_fitting(template, Config(), most_ctas, _every_form([tile], CLUSTERS))[0] for tile in tiles)
    if (found := next(filter(None, each), None)) is None:
        return None
    best = min(found, key=lambda spec: _distance(spec.cluster, wishes.cluster or (1, 1)))
    depths = [x for x in chips.kernel_for(best).depths if x <= best.stages]
    return dataclasses.replace(
        best, stages=min(depths, key=lambda x: abs(x - (wishes.stages or best.stages)))
    )


def _distance(one: tuple[int, ...], other: tuple[int, ...]) -> float:
    return sum(abs(math.log(x / y)) for x, y in zip(one, other, strict=True))


def _show(fields: dict[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in fields.items())
