"""Tracing a launch with `ck.tracing`."""

import collections
import itertools
import json

import pytest
import torch
from support import DEEP, WIDE, Case, assert_exact, check
from support.authored import CountTiles

import cute_kernels as ck
from cute_kernels.schedulers import Product, Work, plan
from cute_kernels.tracing import Recorder, Trace, TracedWork, save_perfetto

CASES = [
    (Case("ragged-k", scheduler="stream-k"), DEEP),
    (Case(form="pingpong"), WIDE),
    (Case(scheduler="stream-k", form="pair-m"), DEEP),
    (Case(scheduler="dynamic", form="cluster-k"), WIDE),
]


def run(chip, case, size, hooks, **fields):
    """Check a call's result, and give its arguments."""
    arguments = case.arguments(chip, size) | {"config": case.config(chip, hooks=hooks, **fields)}
    check(**arguments)
    return arguments


def planned(chip, case, size):
    """The plan of the call without hooks, and the CTAs in its clusters."""
    arguments, size = case.arguments(chip, size), chip.size(*size[case.geometry])
    meta = {
        name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor)
    }
    with ck.dry_run(chip.arch, chip.sm_count, compile=False) as choices:
        (ck.grouped_mm if "offs" in meta else ck.gemm)(**arguments | meta)
    (choice,) = choices
    groups = {"offs": list(size.cuts), "axis": "k"} if "offs" in meta else {}
    product = Product(size.m, size.n, size.k, **groups)
    return plan(choice.scheduler, product, choice.workers, choice.tiling), choice.spec.ctas


@pytest.mark.parametrize(("case", "size"), CASES, ids=[str(case) for case, _ in CASES])
def test_a_trace_has_the_plans_records_with_their_points_in_order(chip, case, size):
    recorder = Recorder.on(chip.device)
    run(chip, case, size, recorder)
    trace, (expected, ctas) = recorder.read(), planned(chip, case, size)

    by_cta = [[x.work for x in each] for _, each in itertools.groupby(trace.records, lambda x: x.cta)]
    if case.scheduler == "dynamic":
        assert sorted(itertools.chain(*by_cta)) == sorted([*itertools.chain(*expected.work)] * ctas)
    else:
        assert sorted(by_cta) == sorted([records for records in expected.work if records] * ctas)
    assert (expected.split_tiles > 0) == (case.scheduler == "stream-k")

    for x in trace.records:
        assert 0 <= x.dealt <= x.load <= x.loaded <= trace.length
        assert x.dealt <= x.multiply and x.dealt <= x.multiplied <= x.joined <= x.stored <= trace.length
        issues_mmas = chip.hopper or x.cta % ctas == 0
        if issues_mmas and x.work.k_count >= ctas:
            assert x.load <= x.multiply <= x.multiplied
    assert set(trace.intervals) <= set(range(chip.sm_count))
    shares = trace.shares(chip.sm_count)
    assert shares["multiply"] > 0 and shares["store"] > 0 and 0 <= shares["idle"] < 1


def test_a_list_is_traced_beside_other_hooks(chip):
    a = [chip.integers(m, 64) for m in (130, 8)]
    b = [chip.integers(64, n, layout="column") for n in (64, 72)]
    recorder, counter = Recorder.on(chip.device), CountTiles(chip.indices([0]))
    config = ck.Config(tile=(128, 64, 64), cluster=(1, 1), cluster_k=1, hooks=(counter, recorder))
    results = ck.grouped_gemm(a, b, scheduler=ck.schedulers.Persistent(), config=config)
    for result, left, right in zip(results, a, b, strict=True):
        assert_exact(result, left.double() @ right.double())
    assert sorted(x.work.tile.group for x in recorder.read().records) == [0, 0, 1, 1]
    assert counter.count.item() == 4


def test_a_recorder_that_is_too_small_says_how_much_it_needs(chip):
    case, size = CASES[1]
    needed = max(map(len, planned(chip, case, size)[0].work))
    run(chip, case, size, small := Recorder.on(chip.device, records=needed - 1))
    with pytest.raises(ValueError, match=rf"room for {needed - 1}: .*records={needed}\)"):
        small.read()
    run(chip, case, size, enough := Recorder.on(chip.device, records=needed))
    assert max(x.turn for x in enough.read().records) == needed - 1


def test_a_recorder_holds_one_launch(chip):
    (case, size), recorder = CASES[1], Recorder.on(chip.device, records=512)
    with pytest.raises(ValueError, match="is empty"):
        recorder.read()
    run(chip, case, size, recorder)
    run(chip, case, size, recorder, sm_count=2)
    with pytest.raises(ValueError, match="several launches"):
        recorder.read()
    recorder.clear()
    run(chip, case, size, recorder, sm_count=3)
    assert {x.cta for x in recorder.read().records} == {0, 1, 2}


@pytest.mark.parametrize(("records", "error"), [(0, ValueError), (2**20, ValueError), (2.5, TypeError)])
def test_the_room_is_checked(records, error):
    with pytest.raises(error, match="records"):
        Recorder.on("cpu", records)


@pytest.fixture
def overlapping():
    """One SM, whose second record multiplies while the first is stored."""
    first, second = (Work.of_words([tile, 0, 0, 8, 0, 8, 0, 64, 1, 0, 0, 1, 0, 0, 1, 0]) for tile in (0, 1))
    return Trace(
        [
            TracedWork(5, 0, 0, first, 0, 10, 30, 20, 50, 55, 85),
            TracedWork(5, 0, 1, second, 5, 30, 60, 45, 70, 80, 100),
        ]
    )


def test_each_moment_counts_for_one_phase(overlapping):
    assert [x[:3] for x in overlapping.flattened(5)] == [
        ("load", 10, 20),
        ("multiply", 20, 50),
        ("multiply", 50, 70),
        ("join", 70, 80),
        ("store", 80, 85),
        ("store", 85, 100),
    ]
    expected = {"multiply": 0.25, "join": 0.05, "store": 0.1, "load": 0.05, "idle": 0.55}
    assert overlapping.shares(2) == pytest.approx(expected)
    assert (overlapping.length, overlapping.ends) == (100, {5: 100})


def test_perfetto_gets_a_track_for_each_role_and_another_for_overlaps(overlapping, tmp_path):
    save_perfetto(tmp_path / "trace.json", {'a "b"': overlapping})
    process, *events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert process["args"] == {"name": 'a "b" SM 005'}
    names = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    tracks = collections.defaultdict(list)
    for x in events:
        if x["ph"] != "M":
            tracks[names[x["tid"]]].append((x["name"], x["args"]["tile"], x["ts"], x.get("dur")))
    assert tracks == {
        "schedule": [("dealt", 0, 0, None), ("dealt", 1, 0.005, None)],
        "load": [("load", 0, 0.01, 0.02), ("load", 1, 0.03, 0.03)],
        "multiply": [("multiply", 0, 0.02, 0.03), ("multiply", 1, 0.05, 0.02)],
        "epilogue": [("join", 0, 0.05, 0.005), ("store", 0, 0.055, 0.03)],
        "epilogue 2": [("join", 1, 0.07, 0.01), ("store", 1, 0.08, 0.02)],
    }
    with pytest.raises(TypeError, match=r"Recorder\.read"):
        save_perfetto(tmp_path / "trace.json", Recorder.on("cpu", 1))
