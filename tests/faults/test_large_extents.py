"""Faults that GEMM libraries have shipped past 2^31 elements, and with very many groups or tiles."""

import pytest
import torch
from support import Case, Size, assert_exact, check, reference
from support.groups import SMALL, check_groups

import cute_kernels as ck
from cute_kernels.frontend.shapes import MOST_EXTENT, MOST_GROUPS
from cute_kernels.schedulers import Persistent, StreamK

big = pytest.mark.xdist_group("gigabytes")
FAR = 2**30 + 8


def _integers(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").random_(-2, 3)


@big
def test_the_last_of_38_large_experts(gpu):
    weights = _integers(38, 4096, 14336)
    check(gpu.integers(1, 4096), weights, offs=gpu.indices([0] * 37 + [1]))


@big
def test_a_million_rows_of_2048(gpu):
    rows, chunk = 2**20 + 1, 2**15
    a, b, offs = _integers(rows, 2048), gpu.integers(3, 2048, 2048), gpu.indices([1000, 2**20 - 1, rows])
    result = ck.grouped_mm(a, b, offs=offs)
    for start in range(0, rows, chunk):
        part = slice(start, start + chunk)
        assert_exact(result[part], reference(a[part], b, offs=offs - start))


@big
@pytest.mark.parametrize(
    "case",
    [
        *(Case(geometry, epilogue="own") for geometry in ("batched", "ragged-m", "ragged-n", "masked")),
        Case("ragged-m", epilogue="own", gather=True),
        Case("ragged-k", epilogue="own"),
    ],
    ids=str,
)
def test_strides_that_reach_past_2_to_the_31(chip, tmp_path, case):
    """The third index along each tensor's first axis lies beyond 2^31 elements."""
    inputs, output = (_vast(chip, 2 * FAR + 2**16, tmp_path / name) for name in ("inputs", "output"))
    arguments = case.arguments(
        chip, Size(3, 16, 3 if case.geometry in ("ragged-k", "ragged-n") else 16, (1, 1, 3))
    )
    if case.gather:
        arguments |= {"a": chip.integers(3, 16), "gather": chip.indices([2, 0, 2])}
    for place, name in enumerate(["a", "b", "c", "bias", "out"]):
        near, space = arguments[name], output if name == "out" else inputs
        strides = (FAR, 1) if near.ndim == 2 else (FAR, *near.stride()[1:])
        arguments[name] = space.as_strided(near.shape, strides, 4096 * place).copy_(near)
    check(**arguments)


@big
def test_groups_that_lie_past_2_to_the_31(chip, tmp_path):
    inputs, output = (_vast(chip, 2 * FAR + 2**16, tmp_path / name) for name in ("inputs", "output"))
    starts = chip.indices([2 * FAR, 0, FAR], torch.int64)
    a, out = (ck.GroupedTensor(space, (3, 16), offsets=starts) for space in (inputs, output))
    b = ck.GroupedTensor(inputs, (16, 16), offsets=starts + 4096)
    for matrix in a.unbind() + b.unbind():
        matrix.random_(-2, 3)
    options = {"config": SMALL, "scheduler": Persistent()}
    check_groups(a, b, out=out, **options)

    rows = inputs.as_strided((3, 16), (FAR, 1))  # the first row of each group of a
    check_groups([rows], b.unbind()[:1], out=[output.as_strided((3, 16), (FAR, 1))], **options)


def _vast(chip, elements, file):
    """On a CPU it is a sparse file, of which only the pages that are touched exist."""
    if not chip.simulated:
        return torch.empty(elements, dtype=torch.bfloat16, device=chip.device)
    space = torch.from_file(str(file), shared=True, size=elements, dtype=torch.bfloat16)
    file.unlink()
    return space


@pytest.mark.parametrize("groups", [1024, 4096, 16384])
@pytest.mark.parametrize(("geometry", "scheduler"), [("ragged-m", "stream-k"), ("ragged-k", "persistent")])
def test_thousands_of_groups(gpu, geometry, scheduler, groups):
    ends = torch.randint(4, (groups,)).cumsum(0).tolist()
    extents = {"m": 16, "n": 16, "k": 16} | {geometry[-1]: ends[-1] + 5}
    Case(geometry, scheduler=scheduler, out=None).check(gpu, Size(**extents, cuts=tuple(ends)))


@pytest.mark.parametrize("groups", [1024, 2100])
def test_thousands_of_groups_that_are_mostly_empty(simulated, groups):
    ends = tuple(3 * ((group + 1) // 512) + (group == groups - 1) for group in range(groups))
    Case("ragged-m").check(simulated, Size(16, 8, 8, ends))


@big
def test_65536_tiles_along_m(gpu):
    rows = 65536 * 128
    Case("ragged-m", a="packed", out="packed").check(gpu, Size(rows, 8, 8, (rows // 3, rows)))


@pytest.mark.parametrize("form", ["ragged-m", "ragged-k", "masked", "grouped tensors"])
def test_as_many_groups_as_the_limit(chip, form):
    groups, options = chip.size(MOST_GROUPS, 40), {"config": SMALL, "scheduler": Persistent()}
    sizes = (torch.arange(groups, device=chip.device) % 7 == (groups - 1) % 7).int()  # the last has a row
    x, w = chip.integers(groups, 1, 8, layout="packed"), chip.integers(groups, 8, 8, layout="packed")
    live = sizes.bool()
    rows, products = x[live, 0], (x.float().mT * w.float()).sum(1) * sizes[:, None]
    if form == "ragged-m":
        assert_exact(ck.grouped_mm(rows, w, offs=sizes.cumsum(0), **options), products[live])
    elif form == "ragged-k":
        outer = x.float().mT * x.float() * sizes[:, None, None]
        assert_exact(ck.grouped_mm(rows.mT, rows, offs=sizes.cumsum(0), **options), outer)
    elif form == "masked":
        assert_exact(ck.grouped_mm(x, w, counts=sizes, **options)[:, 0], products)
    else:
        a, b = ck.GroupedTensor(rows, rows.shape, sizes), ck.GroupedTensor(w, (8, 8))
        assert_exact(ck.grouped_gemm(a, b, **options).data.view(-1, 8), products[live])


def test_a_list_of_16384_groups(chip):
    groups = chip.size(16384, 40)
    a, b = chip.integers(groups, 2, 8), chip.integers(groups, 8, 8)
    result = ck.grouped_gemm(a.unbind(), b.unbind(), config=SMALL, scheduler=Persistent())
    assert_exact(torch.stack(result), a.double() @ b.double())


@big
@pytest.mark.parametrize("ragged", [False, True])
def test_as_many_rows_as_the_limit(chip, ragged):
    rows = chip.size(MOST_EXTENT, 200)
    a, b = chip.ones(1, 8).expand(rows, 8), chip.ones(2, 8, 1)
    b[1] = 2
    if ragged:
        result = ck.grouped_mm(a, b, offs=chip.indices([rows - 70, rows - 1]))
    else:
        result = ck.gemm(a, b[0])
    assert result[-70:, 0].tolist() == ([16] * 69 + [0] if ragged else [8] * 70)
    assert all((part == 8).all() for part in result[:-70].split(2**28))


@big
def test_as_deep_as_the_limit(chip):
    depth = chip.size(MOST_EXTENT, 1024)
    line = torch.zeros(depth, dtype=torch.bfloat16, device=chip.device)
    for value, place in enumerate((0, depth // 2 + 1, depth - 1), start=1):
        line[place : place + 1] = value
    a, options = line[None], {"config": SMALL, "scheduler": StreamK()}
    assert ck.gemm(a, a.mT, **options).item() == 1 + 4 + 9
    halves = ck.grouped_mm(a, a.mT, offs=chip.indices([depth - 3, depth]), **options)
    assert halves.flatten().tolist() == [1 + 4, 9]
