"""Spaces that skip tiles, and parts of their K."""

import dataclasses
import random

import pytest
import torch
from cutlass import Int32
from support import SCHEDULERS, Case, Size, assert_exact, multiply, reference
from support.authored import Sparse
from support.compiles import Compiles
from support.reference import dirty_memory

import cute_kernels as ck
from cute_kernels.schedulers import ContractError, Dense, Dynamic, Product, SplitK, StreamK, check, plan


def entries(rng, rows, columns, depth, share):
    """Some ranges are empty, backwards, or reach past K."""
    places = [(row, column) for row in range(rows) for column in range(columns)]
    ranges = [(0, depth), (-2, depth + 5), (1, 1), (3, 1)]
    ranges += [sorted(rng.sample(range(depth + 1), 2)) for _ in range(6)]
    return [[*place, *rng.choice(ranges)] for place in rng.sample(places, round(share * len(places)))]


@pytest.mark.parametrize(
    "case",
    [
        Case(out=None, scheduler="stream-k", form="pair-m", epilogue="bias-relu"),
        Case("batched", scheduler="dynamic", form="swapped", a="column"),
        Case(scheduler="split-k", form="cluster-k", dtype="e4m3", scales="row"),
        Case(scheduler="stream-k", dtype="e4m3", scales="block", out_dtype="fp32"),
    ],
    ids=str,
)
def test_each_listed_tile_sums_its_own_range(chip, case):
    config, rng = case.config(chip), random.Random(str(case))
    (m, n), step = (x * y for x, y in zip(config.tile[:2], config.cluster, strict=True)), config.tile[2]
    rows, columns, depth = chip.size((13, 17, 21), (3, 2, 7))
    size = Size(rows * m - 8, columns * n - 8, depth * step - 16, (0, 0))
    for turn, share in enumerate((0.7, 0.2, 0)):
        listed = entries(rng, rows, columns, depth, share)
        call = case.arguments(chip, size)
        call["config"] = dataclasses.replace(config, space=Sparse(chip.indices(listed).view(-1, 4)))
        a = call["a"]
        expected = torch.full((*a.shape[:-1], size.n), torch.nan if case.out else 0.0, device=chip.device)
        for first, end in {tuple(entry[2:]) for entry in listed}:
            k = torch.arange(size.k, device=chip.device) // step
            whole = reference(**call | {"a": (a.float() * ((k >= first) & (k < end))).to(a.dtype)})
            for row, column, *_ in (entry for entry in listed if entry[2:] == [first, end]):
                block = ..., slice(row * m, row * m + m), slice(column * n, column * n + n)
                expected[block] = whole[block].float()
        with Compiles() as compiles:
            assert_exact(multiply(**call), expected)
        assert not (turn and compiles.count)


@pytest.mark.parametrize("scheduler", [StreamK(), SplitK(3), Dynamic()], ids=str)
def test_the_shipped_schedulers_keep_the_contract_on_any_depths(scheduler):
    rng = random.Random(0)
    for rows, depth, batch in (1, 3, 1), (5, 40, 3), (30, 9, 1):
        space = Sparse(torch.tensor(entries(rng, rows, 20, depth, 0.8), dtype=torch.int32))
        check(scheduler, Product(128 * rows, 2560, 64 * depth - 1, batch=batch, space=space))


@pytest.mark.parametrize(("depths", "alike"), [([4] * 6, 0), ([4] * 8 + [9] * 4, 4), ([4] * 8 + [9] * 3, 1)])
def test_stream_k_s_teams_are_told_where_depths_change(depths, alike):
    space = Sparse(torch.tensor([[0, i, 0, depth] for i, depth in enumerate(depths)], dtype=torch.int32))
    result = plan(StreamK(), Product(128, 2560, 640, space=space), workers=8)
    assert ([tile.depth for tile in result.tiles], result.alike, result.deepest) == (
        depths,
        alike,
        max(depths),
    )


class Twice(Dense):
    def place(self, index):
        return super().place(index & -2)


class Beyond(Dense):
    def place(self, index):
        return Int32(0), index


class Understated(Dense):
    def __init__(self, *product):
        super().__init__(*product)
        self.cost -= 1


@pytest.mark.parametrize(
    ("space", "words"),
    [(Twice, "repeated tile"), (Beyond, "stray tile"), (Understated, "cost: ")],
)
def test_check_finds_a_wrong_space(space, words):
    with pytest.raises(ContractError, match=words):
        check(Dynamic(), space=space)


def test_check_holds_a_builder_to_its_bound():
    space = Sparse(torch.tensor([[0, 0, 0, 1], [0, 1, 0, 1]], dtype=torch.int32), spare=-1)
    with pytest.raises(ContractError, match=r"has 2 tiles, and bound\(\) allows 1"):
        check(Dynamic(), Product(128, 256, 64, space=space))


def test_the_bound_sizes_the_launch():
    a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    config = ck.Config((128, 128, 64), (1, 1), space=Sparse(torch.empty(7, 4, dtype=torch.int32)))
    with ck.dry_run(compile=False) as choices:
        for scheduler in "persistent", "split-k":
            ck.gemm(a, a.mT, scheduler=SCHEDULERS[scheduler], config=config)
    assert (choices[0].workers, choices[1].slots) == (7, 21)


class EvenRows(Dense):
    """It keeps the count, and skips a tile by putting it past the product's end."""

    def place(self, index):
        row, column = super().place(index)
        return row + 1000 * (row & 1), column


def test_a_new_result_is_zero_wherever_a_space_stores_nothing(simulated):
    case = Case(out=None)
    call = case.arguments(simulated, Size(256, 64, 64)) | {"config": case.config(simulated, space=EvenRows)}
    expected = reference(**call)
    expected[128:] = 0
    with dirty_memory():
        assert_exact(multiply(**call), expected)
