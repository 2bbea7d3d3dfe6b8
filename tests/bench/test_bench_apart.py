"""Short cases are timed a second way, with another kernel between the calls."""

import csv
import json
from pathlib import Path

import pytest

from cute_kernels.bench import timing
from cute_kernels.bench.cli import main
from cute_kernels.bench.results import CaseResult, Outcome, Run
from cute_kernels.bench.suites.cases import Case

STORED = Path(__file__).with_name("results_without_times_apart.json")  # as version 0.1.0 wrote it


def test_a_call_loses_its_overlap_and_the_spacer_is_subtracted(clock):
    made = []

    def overlapping():
        clock.spent += 7 if made[-1:] == ["ours"] else 9
        made.append("ours")

    made.append("ours")
    assert timing.median_times(clock, {"ours": [overlapping] * 2}) == {"ours": pytest.approx(8)}
    spacer = clock.lasting(3, lambda: made.append("spacer"))
    spacer()
    times = timing.time_apart(clock, {"ours": [overlapping] * 2, "peer": [clock.lasting(12)]}, spacer)
    assert times == {"ours": pytest.approx([10] * 7), "peer": pytest.approx([12] * 7)}


def timed(tmp_path, *flags):
    files = f"--json={tmp_path}/run.json", f"--csv={tmp_path}/run.csv"
    assert main(["--shape", "64x64x256", *files, *flags]) == 0
    return Run.load(tmp_path / "run.json").results[0]


def test_a_short_case_has_both_figures_in_every_output(fake_gpu, tmp_path, capsys):
    fake_gpu.duration = lambda options: 4
    result = timed(tmp_path, "--peers", "torch", "loop")
    assert [x.apart_us for x in (result.ours["auto"], *result.peers.values())] == [4, 1, None]
    assert result.ours["auto"].apart_rounds == [4] * 7
    assert capsys.readouterr().out.count("speed-up apart") == 2
    ours = next(csv.DictReader((tmp_path / "run.csv").read_text().splitlines()))
    assert (ours["apart_us"], ours["speedup_apart"]) == ("4.0", "0.25")


@pytest.mark.parametrize(("us", "flags"), [(100, ()), (4, ("--sustain=1",))])
def test_a_long_case_and_a_sustained_load_have_one(fake_gpu, tmp_path, capsys, us, flags):
    fake_gpu.duration = lambda options: us
    assert timed(tmp_path, *flags, "--peers").ours["auto"].apart_us is None
    assert "apart" not in capsys.readouterr().out


def test_another_peer_may_be_the_fastest_apart():
    peers = {"torch": Outcome(8, apart_us=12), "quack": Outcome(9, apart_us=10)}
    result = CaseResult(Case("a", m=8, n=8, k=8), {"auto": Outcome(4, apart_us=8)}, peers)
    assert (result.speedup("auto"), result.speedup_apart("auto")) == (2, 1.25)


def test_a_file_without_such_times_opens_whole_and_gains_none(tmp_path, capsys):
    Run.load(STORED).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(STORED.read_text())
    assert main(["report", str(STORED)]) == 0
    assert "apart" not in capsys.readouterr().out
