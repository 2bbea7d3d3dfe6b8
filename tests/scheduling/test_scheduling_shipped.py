"""The shipped schedulers keep the contract, and each does what it is for."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import cutlass.cute as cute
import pytest

from cute_kernels.schedulers import (
    TILE_CHARGE,
    Dynamic,
    HeavyFirst,
    Persistent,
    Product,
    SplitK,
    StreamK,
    Tiling,
    check,
    plan,
)
from cute_kernels.schedulers.checker.check import random_launch
from cute_kernels.schedulers.checker.plan import LaunchSetup, plans
from cute_kernels.schedulers.checker.rules import violations

SHIPPED = [Persistent(), Dynamic(), HeavyFirst(), SplitK(3), StreamK()]
TILING = Tiling.of(128, 128, 64)
SKEWED = Product(512, 1024, 65536, offs=[13978, 18848, 58027, 65536], axis="k")


@pytest.mark.parametrize("scheduler", SHIPPED, ids=repr)
@pytest.mark.slow
def test_it_keeps_the_contract(scheduler):
    check(scheduler, problems=60)


@pytest.mark.parametrize("scheduler", SHIPPED, ids=repr)
@pytest.mark.slow
def test_it_keeps_the_contract_on_thousands_of_groups(scheduler):
    offs = list(itertools.accumulate(random.Random(0).choices([0, 1, 64, 65, 3000], k=3000)))
    result = plan(scheduler, Product(100, 100, offs[-1], offs=offs, axis="k"), workers=132)
    assert len(result.tiles) == 3000
    assert list(violations(result)) == []


def test_persistent_deals_whole_tiles_in_turn():
    result = plan(Persistent(), Product(256, 512, 640), workers=3)
    assert [[work.tile.position for work in records] for records in result.work] == [
        [0, 3, 6],
        [1, 4, 7],
        [2, 5],
    ]
    assert (result.loads, result.waves, result.split_tiles) == ([36, 36, 24], 8 / 3, 0)
    assert result.balance == pytest.approx(32 / 36)


def test_a_ticket_goes_to_the_least_loaded_worker():
    rng = random.Random(0)
    for result in plans(Dynamic(), [random_launch("k", rng) for _ in range(30)], TILING):
        loads = [0] * len(result.work)
        for tile in result.tiles:
            loads[loads.index(min(loads))] += tile.depth + TILE_CHARGE
        assert sorted(result.loads) == sorted(loads)


@pytest.mark.parametrize(
    ("sizes", "order"),
    [
        ([64, 64, 800, 128], [2, 3, 0, 1]),
        ([800, 64, 0, 64], [0, 1, 2, 3]),
        ([64, 6400, 0, 6400], [3, 0, 1, 2]),
    ],
)
def test_heavy_first_starts_at_the_deepest_group_and_wraps_around(sizes, order):
    product = Product(256, 128, sum(sizes), offs=list(itertools.accumulate(sizes)), axis="k")
    (records,) = plan(HeavyFirst(), product, workers=1).work
    assert [work.tile.group for work in records] == [group for group in order for _ in range(2)]


def test_heavy_first_leaves_no_deep_group_for_the_end():
    sizes = [*[128] * 120, 12_000, *[128] * 7]
    product = Product(1024, 512, sum(sizes), offs=list(itertools.accumulate(sizes)), axis="k")
    dynamic, heavy_first = (plan(each, product, workers=66).balance for each in (Dynamic(), HeavyFirst()))
    assert dynamic < 0.85 and heavy_first > 0.98


@pytest.mark.parametrize(("depth", "counts"), [(0, [0]), (2, [1, 1]), (3, [1, 1, 1]), (11, [4, 4, 3])])
def test_split_k_cuts_as_evenly_as_it_can(depth, counts):
    result = plan(SplitK(3), Product(1, 1, 64 * depth), workers=1)
    assert [work.k_count for work in result.work[0]] == counts


@pytest.mark.parametrize("form", ["dense", "m", "k", "shapes"])
@pytest.mark.slow
def test_stream_k_is_near_an_even_share(form):
    """Teams may idle a tenth of the workers, and a share pays for the charges of its cut tiles."""
    rng = random.Random(form)
    launches = [random_launch(form, rng) for _ in range(150)]
    for launch, result in zip(launches, plans(StreamK(), launches, TILING), strict=True):
        share = sum(tile.depth + TILE_CHARGE for tile in result.tiles) / launch.workers
        dealt_in_turn = form in ("k", "shapes") and all(4 * tile.depth <= share for tile in result.tiles)
        assert max(result.loads) <= share * (2 if dealt_in_turn else 1 / 0.9) + 8, launch


def test_stream_k_leaves_whole_waves_whole():
    result = plan(StreamK(), Product(128 * 10, 128 * 10, 8192), workers=33)
    cut = {work.tile.position for records in result.work for work in records if work.peers > 1}
    assert cut == {99}


def test_stream_k_balances_skewed_experts():
    assert plan(Persistent(), SKEWED, 132).balance < 0.45
    assert plan(StreamK(), SKEWED, 132).balance > 0.95


def test_one_compile_serves_all_sizes_and_worker_counts(monkeypatch):
    plan(StreamK(), SKEWED, 132)
    monkeypatch.delattr(cute, "compile")
    launches = [LaunchSetup(Product(1, 300, 999, offs=[5] * count, axis="k"), count) for count in (1, 2, 500)]
    assert [len(result.tiles) for result in plans(StreamK(), launches, TILING)] == [3, 6, 1500]


@pytest.mark.slow
def test_planning_needs_no_torch_and_no_kernel():
    script = (
        "import sys, schedulers as s; s.plan(s.StreamK(), s.Product(1, 1, 999), 4);"
        "assert not {'torch', 'cute_kernels'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: plan(StreamK, SKEWED, 4), TypeError, "instance of a Scheduler"),
        (lambda: plan(StreamK(), (1, 1, 1), 4), TypeError, "must be a Product"),
        (lambda: plan(StreamK(), SKEWED, 0), ValueError, "workers must be at least 1"),
        (lambda: Product(1, -1, 1), ValueError, "from 0"),
        (lambda: Product(1, 1, 1, offs=[1], counts=[1]), ValueError, "neither each other"),
        (lambda: Product(1, 1, 1, offs=[1], axis="x"), ValueError, "axis"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
