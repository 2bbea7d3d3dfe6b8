"""A choice holds for the range of M that it names, and the cost model is seldom asked."""

import dataclasses
import random

import numpy as np
import pytest
import torch

import cute_kernels as ck
from cute_kernels.bench.suites.draw import draw_cases
from cute_kernels.heuristics import ranking, rounding, shortlist, tuning
from cute_kernels.heuristics.choice import candidates, choose, reachable
from cute_kernels.heuristics.cost_model import groups, resident
from cute_kernels.heuristics.rounding import with_extents
from cute_kernels.runtime.targets import Dry
from cute_kernels.schedulers import HeavyFirst, Persistent, SplitK

TARGET, FREE = Dry("sm_90a", 132, compile=False), ck.Config()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


A, B, EXPERTS, SIZES = (
    empty(64, 2048),
    empty(1536, 2048).mT,
    empty(8, 1536, 2048).mT,
    empty(8, dtype=torch.int32),
)
CALLS = {
    "dense": lambda: ck.gemm(A, B),
    "m-major": lambda: ck.gemm(empty(2048, 64).mT, B),
    "masked": lambda: ck.grouped_mm(empty(8, 64, 2048), EXPERTS, counts=SIZES),
    "ragged m": lambda: ck.grouped_mm(A, EXPERTS, offs=SIZES),
    "ragged n": lambda: ck.grouped_mm(EXPERTS.mT, B, offs=SIZES),
    "ragged k": lambda: ck.grouped_mm(empty(4096, 512).mT, empty(4096, 1024), offs=SIZES),
    "list": lambda: ck.grouped_gemm([A, A], [B, B]),
}


@dataclasses.dataclass(frozen=True)
class FewerSlotsAtTimes(Persistent):
    def slots(self, workers, tiles):
        return 4 if tiles % 5 == 0 else 2


def problem_of(name):
    with ck.dry_run(compile=False) as choices:
        CALLS[name]()
    return choices[0].problem


def list_of(count, seed):
    rng = random.Random(seed)
    shapes = tuple(tuple(rng.randrange(8, 2048, 8) for _ in "mnk") for _ in range(count))
    return dataclasses.replace(with_extents(problem_of("list"), groups=count), group_shapes=shapes)


def chosen(problem, scheduler=None, **extents):
    return choose(with_extents(problem, **extents), TARGET, FREE, scheduler)


def launch(choice):
    return choice.spec, choice.workers, choice.slots, choice.remapped, choice.quota


@pytest.fixture
def ratings(monkeypatch):
    """For each rating from now on: its kinds of group times its values of M times its kernels."""
    sizes, estimate = [], ranking.estimate

    def counted(*arguments):
        result = estimate(*arguments)
        sizes.append(result.load.time.size)
        return result

    monkeypatch.setattr(ranking, "estimate", counted)
    monkeypatch.setattr(shortlist, "estimate", counted)
    ranking._remembered.cache_clear()
    shortlist.shortlist.cache_clear()
    return sizes


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        *((name, None) for name in ("dense", "m-major", "masked", "ragged m")),
        ("dense", SplitK(3)),
        ("ragged m", FewerSlotsAtTimes()),
    ],
    ids=str,
)
def test_every_m_of_a_range_gets_the_same_launch_and_range(name, scheduler):
    problem, m = problem_of(name), 0
    while m < 2500:
        first = chosen(problem, scheduler, m=m)
        assert first.rows.start == m
        for other in first.rows[:700]:
            choice = chosen(problem, scheduler, m=other)
            assert (launch(choice), choice.rows) == (launch(first), first.rows)
        assert first.at(other) == choice
        m = first.rows.stop


def test_a_range_ends_where_the_product_grows_too_large():
    problem = with_extents(problem_of("dense"), n=2**20, k=2**20)
    choice = chosen(problem, m=1)
    with pytest.raises(ValueError, match="split it"):
        while True:
            assert launch(chosen(problem, m=choice.rows[-1])) == launch(choice)
            choice = chosen(problem, m=choice.rows.stop)
    assert launch(chosen(problem, m=choice.rows[-1])) == launch(choice)


def test_a_range_leaves_out_tuned_ms(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_TUNING_FILE", str(tmp_path / "tuning.json"))
    problem = problem_of("dense")
    rows = chosen(problem, m=4000).rows
    m, entry = rows[len(rows) // 2], (ck.Config((64, 16, 64), (1, 1)), SplitK(2))
    other_weight = with_extents(problem, m=m - 2, n=8)
    tuning.store(TARGET.name, {with_extents(problem, m=m).key: entry, other_weight.key: entry})
    below, at, above = (chosen(problem, m=each) for each in (m - 1, m, m + 1))
    assert (below.rows, at.rows, above.rows) == (
        range(rows.start, m),
        range(m, m + 1),
        range(m + 1, rows.stop),
    )
    assert (at.reason, at.scheduler) == ("tuned", SplitK(2))


@pytest.mark.parametrize(("name", "most_ranges"), [("dense", 80), ("masked", 120), ("ragged m", 150)])
def test_a_weight_is_rated_a_few_times_for_all_its_ms(name, most_ranges, ratings):
    problem, m, ranges = problem_of(name), 1, 0
    while m <= 8192:
        m, ranges = chosen(problem, m=m).rows.stop, ranges + 1
    assert ranges <= most_ranges
    assert len(ratings) <= 6 and sum(ratings) < 60_000  # two shortlists at most


@pytest.mark.parametrize("axis", "nk")
def test_new_token_counts_share_ratings(axis, ratings):
    problem = problem_of(f"ragged {axis}")
    for tokens in range(30_000, 32_000, 3):
        chosen(problem, **{axis: tokens})
    assert len(ratings) <= 7 and max(ratings[1:]) <= 10  # only the first rates all candidates


@pytest.mark.parametrize("name", ["dense", "ragged m", "ragged k"])
def test_earlier_calls_change_no_choice(name, ratings):
    problem, rng = problem_of(name), random.Random(0)
    sizes = [{"m": rng.randrange(1, 9000), "k": rng.choice([2048, 2056, 2304])} for _ in range(30)]
    forwards = [chosen(problem, **size) for size in sizes]
    ranking._remembered.cache_clear()
    shortlist.shortlist.cache_clear()
    assert [chosen(problem, **size) for size in reversed(sizes)] == forwards[::-1]


@pytest.mark.parametrize("name", ["dense", "ragged m"])
def test_rounding_m_costs_little(name):
    problem, rng, losses = problem_of(name), random.Random(0), []
    for m in (round(2 ** rng.uniform(0, 16)) for _ in range(60)):
        choice = chosen(problem, m=m)
        finalists = ranking.finalists(choice.problem, choice.limits)
        times = ranking.rate(choice.problem, choice.limits, finalists).time[0]
        assert times.dtype == np.float32  # one float64 term would double the time of all that follows it
        losses.append(times[list(finalists.specs).index(choice.spec)] / times.min())
    assert np.mean(losses) < 1.003 and max(losses) < 1.05


def every_kernel(problem, config=FREE, scheduler=None):
    """From 1 to 2^22 rows. The choice is the same between two marks, so the counts beside each will do."""
    counts = {
        mark + side for mark in rounding.marks_of_m(problem) if problem.rows_axis == "m" for side in (0, 1)
    }
    counts = {x for x in counts or {*rounding._COARSE, *range(1, 300, 7)} if 1 <= x <= 2**22}
    problems = (with_extents(problem, **{problem.rows_axis: count}) for count in counts)
    return {choose(each, TARGET, config, scheduler).spec for each in problems}


@pytest.mark.parametrize(
    ("name", "config", "scheduler"),
    [
        *((name, FREE, None) for name in ("dense", "masked", "ragged m", "ragged n", "ragged k")),
        ("ragged m", ck.Config(batch_invariant=True, avg_m=300), None),
        ("ragged k", FREE, SplitK(100)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_no_number_of_rows_picks_a_kernel_that_is_not_listed(name, config, scheduler):
    problem = problem_of(name)
    listed = reachable(problem, TARGET, config, scheduler)
    assert every_kernel(problem, config, scheduler) <= set(listed)
    assert listed == reachable(with_extents(problem, **{problem.rows_axis: 77}), TARGET, config, scheduler)


@pytest.mark.parametrize("name", ["dense", "ragged m", "ragged k"])
def test_tuned_kernels_are_listed(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_TUNING_FILE", str(tmp_path / "tuning.json"))
    problem = problem_of(name)
    before, rows = reachable(problem, TARGET), {problem.rows_axis: 1234}
    entries = {
        with_extents(problem, **rows).key: (ck.Config((64, 64, 64), (1, 1)), SplitK(2)),
        with_extents(problem, **rows, n=8).key: (ck.Config((64, 64, 64), (1, 1)), SplitK(3)),
    }
    tuning.store(TARGET.name, entries)
    assert reachable(problem, TARGET) == [*before, chosen(problem, **rows).spec]
    assert SplitK(2) not in [x.scheduler for x in reachable(problem, TARGET, ck.Config(batch_invariant=True))]


@pytest.mark.parametrize("name", ["dense", "m-major", "masked"])
def test_ten_kernels_serve_up_to_4096_rows_and_five_any_more(name):
    problem = problem_of(name)
    few, many = range(1, 4097, 3), [*range(4097, 20_000, 61), 2**20]
    assert len({chosen(problem, m=m).spec for m in few}) <= 10
    assert len({chosen(problem, m=m).spec for m in many}) <= 5
    assert chosen(problem, m=4096).rows.stop == chosen(problem, m=4097).rows.start == 4097


@pytest.mark.parametrize(
    ("name", "k", "most"), [("dense", 2048, 2), ("dense", 2056, 4), ("ragged m", 2056, 2)]
)
def test_only_misaligned_dense_products_consider_clusters_of_four(name, k, most):
    configs = [config for config, _ in candidates(with_extents(problem_of(name), k=k), "sm_90a", 132)]
    assert max(config.cluster[0] * config.cluster[1] for config in configs) == most


@pytest.mark.parametrize(("ctas", "clusters"), [(1, 132), (2, 66), (3, 39), (4, 30), (8, 15)])
def test_no_more_clusters_are_launched_than_an_h100_holds(ctas, clusters):
    assert resident(ctas, 132) == clusters


def test_only_groups_that_cut_k_consider_heavy_first():
    def considers(name):
        return HeavyFirst() in [scheduler for _, scheduler in candidates(problem_of(name), "sm_90a", 132)]

    assert [name for name in CALLS if considers(name)] == ["ragged k"]


def test_a_list_has_no_number_of_rows():
    with pytest.raises(ValueError, match="all of its shapes"):
        reachable(problem_of("list"), TARGET)


def predicted_loss(choice):
    """The choice's time over that of the best of all candidates."""
    every = ranking.kernels_for(choice.problem, choice.limits)
    times = ranking.rate(choice.problem, choice.limits, every).time[0]
    return times[list(every.specs).index(choice.spec)] / times.min()


def test_the_shortlist_costs_awkward_shapes_little():
    problem, cases = problem_of("dense"), draw_cases(["dense-awkward"], 200, seed=0)
    losses = np.array([predicted_loss(chosen(problem, m=x.m, n=x.n, k=x.k)) for x in cases])
    print(f"by the model, {losses.mean() - 1:.1%} on average, and {sum(losses > 1.1)} of 200 over 10%")
    assert losses.mean() < 1.025 and sum(losses > 1.1) <= 8


@pytest.mark.parametrize("name", ["ragged m", "ragged n", "ragged k"])
def test_a_ragged_problem_s_few_kernels_lose_little_to_all_candidates(name):
    problem = with_extents(problem_of(name), groups=32)
    assert len(reachable(problem, TARGET)) <= 7
    for rows in (2**power for power in range(3, 19)):
        assert predicted_loss(chosen(problem, **{problem.rows_axis: rows})) < 1.05


def test_a_long_list_is_rated_as_a_few_kinds_and_forgotten(ratings):
    problem = list_of(32768, seed=0)
    ratings.clear()
    assert len(chosen(problem).rows) == 1
    assert len(ratings) == 1 and ratings[0] <= 2000
    assert ranking._remembered.cache_info().currsize == 0


def test_the_kinds_of_a_list_choose_nearly_as_well_as_its_shapes(monkeypatch):
    choices, losses = [chosen(list_of(100, seed)) for seed in range(10)], []
    monkeypatch.setattr(groups, "_MOST_SHAPES", 100)
    for choice in choices:
        kernels = ranking.kernels_for(choice.problem, choice.limits)
        times = ranking.rate(choice.problem, choice.limits, kernels).time[0]
        losses.append(times[list(kernels.specs).index(choice.spec)] / times.min())
    assert np.mean(losses) < 1.01 and max(losses) < 1.05


@pytest.mark.parametrize("name", ["dense", "masked", "ragged m", "ragged n", "ragged k"])
@pytest.mark.filterwarnings("error")
def test_the_model_is_finite_at_the_extremes(name):
    problem, limits = problem_of(name), ranking.Limits("sm_90a", 132, FREE)
    kernels = ranking.kernels_for(problem, limits)
    for n, k, count in [(0, 0, 0), (0, 64, 8), (64, 0, 8), (1, 1, 1), (2**31 - 2**16, 2**31 - 2**16, 2**16)]:
        extreme = with_extents(problem, n=n, k=k, groups=count)
        times = ranking.rate(extreme, limits, kernels, [0, 1, 2**31]).time
        assert np.isfinite(times).all() and (times > 0).all()


@pytest.mark.parametrize(("n", "k", "groups"), [(48, 4608, 8), (64, 4096, 4), (32, 3584, 2)])
def test_a_few_narrow_groups_have_a_good_kernel_between_the_powers_of_two(n, k, groups):
    b = torch.empty(groups, n, k, dtype=torch.bfloat16, device="meta")
    offs = b.new_empty(groups, dtype=torch.int32)
    with ck.dry_run(compile=False) as choices:
        for rows in (1536, 3072, 6144, 12288):
            ck.grouped_mm(b.new_empty(rows, k), b.mT, offs=offs)
    assert max(map(predicted_loss, choices)) < 1.05
