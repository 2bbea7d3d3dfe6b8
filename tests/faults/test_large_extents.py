"""Faults that GEMM libraries have shipped past 2^31 elements, and with very many groups or tiles."""

import pytest
import torch
from support import Case, Size, assert_exact, check, reference

import cute_kernels as ck

big = pytest.mark.xdist_group("gigabytes")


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
@pytest.mark.parametrize("geometry", ["ragged-m", "batched"])
def test_strides_that_reach_past_2_to_the_31(chip, tmp_path, geometry):
    stride = 2**30 + 8
    inputs, output = (_vast(chip, 2 * stride + 2**16, tmp_path / name) for name in ("inputs", "output"))
    arguments = Case(geometry, epilogue="own").arguments(chip, Size(3, 16, 16, (1, 1, 3)))
    for place, name in enumerate(["a", "b", "c", "bias", "out"]):
        near, space = arguments[name], output if name == "out" else inputs
        arguments[name] = space.as_strided(near.shape, (stride, *near.stride()[1:]), 4096 * place).copy_(near)
    check(**arguments)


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
