"""`sweep` on a fake clock, and `fit` on times that other rates predict."""

import dataclasses
import itertools
import json
import runpy
import types
from pathlib import Path

import numpy as np
import pytest

from cute_kernels.bench.calibration import fitting
from cute_kernels.bench.calibration.rated_case import RatedCase
from cute_kernels.bench.calibration.sweep_file import Sweep
from cute_kernels.bench.cli import main
from cute_kernels.bench.commands import fit, sweep
from cute_kernels.bench.contender import Race
from cute_kernels.bench.precompile import Request, compile_for, describe
from cute_kernels.bench.results import describe_setup
from cute_kernels.bench.suites.cases import QUANTIZED_FORMATS, Case
from cute_kernels.bench.suites.draw import FAMILIES, draw_cases, draw_quantized
from cute_kernels.bench.suites.layer_products import draw_layer_products
from cute_kernels.bench.target import CompileTarget
from cute_kernels.heuristics import tuning
from cute_kernels.heuristics.config import Config
from cute_kernels.heuristics.cost_model import rates, rates_for
from cute_kernels.heuristics.cost_model.rates import H100
from cute_kernels.runtime.memory_systems import MemorySystem
from cute_kernels.schedulers import SplitK

TARGET = CompileTarget("sm_90a", 132)
SETUP = {"arch": "sm_90a", "sm_count": 132}


@pytest.fixture
def small_sweep(fake_gpu, monkeypatch, tmp_path):
    """Sweeps small dense cases. By its clock a compile takes 0.1 s, and a case `seconds_a_case`."""
    state = types.SimpleNamespace(now=0.0, seconds_a_case=0.1, compiled=[], file=tmp_path / "sweep.json")

    def compile_for(seconds, requests, jobs):
        requests = requests[: round(seconds / 0.1)]
        state.now += 0.1 * len(requests)
        state.compiled += [describe(x.config, x.options()["scheduler"]) for x in requests]
        return dict.fromkeys(requests)

    def race(case, clock):
        state.now += state.seconds_a_case
        return Race(case, clock, "cpu")

    def draw(families, count, seed):
        return [Case(f"{families[0]}-{i}", families[0], m=8 + 40 * i, n=64, k=128) for i in range(count)]

    for name, value in {"compile_for": compile_for, "Race": race, "draw_cases": draw}.items():
        monkeypatch.setattr(sweep, name, value)
    monkeypatch.setattr(sweep, "monotonic", lambda: state.now)
    monkeypatch.setattr(sweep, "KERNELS_A_CASE", 5)
    state.run = lambda seconds: main(["sweep", f"--json={state.file}", f"--seconds={seconds}", "--jobs=1"])
    return state


def test_a_sweep_times_compiled_kernels_and_shares_them(small_sweep, fake_gpu):
    fake_gpu.duration = lambda options: options["config"].tile[0] / 4
    assert small_sweep.run(seconds=20) == 0
    times = Sweep.load(small_sweep.file).times
    assert [case.family for case in times] == [*FAMILIES] * 4
    assert len(set(small_sweep.compiled)) == len(small_sweep.compiled) < 5 * len(times)
    for case, us in times.items():
        rated = RatedCase.of(case, TARGET)
        assert len(us) == 5 and set(us) <= set(small_sweep.compiled)
        assert rated.names[rated.predicted().argmin()] in us and Request(case, TARGET).describe() in us
        assert us == {name: pytest.approx(int(name.split("x")[0]) / 4) for name in us}


def test_a_tuned_kernel_that_is_no_candidate_changes_no_sweep(tmp_path, monkeypatch):
    case, target = Case("tuned", m=8, n=64, k=4096), dataclasses.replace(TARGET, name="A tuned GPU")
    untuned = sweep._wishes([case], target, seed=0)
    monkeypatch.setenv("CUTE_KERNELS_TUNING_FILE", str(tmp_path / "tuning.json"))
    key = RatedCase.of(case, target).problem.key
    tuning.store(target.name, {key: (Config((64, 16, 64), (1, 1)), SplitK(2))})
    assert "SplitK" in Request(case, target).describe()
    assert sweep._wishes([case], target, seed=0) == untuned


def test_a_sweep_can_take_the_suite_s_cases(small_sweep, monkeypatch):
    monkeypatch.setattr(sweep, "load_suite", lambda: [Case("listed", m=8, n=64, k=128)])
    assert main(["sweep", "--all", f"--json={small_sweep.file}", "--seconds=20", "--jobs=1"]) == 0
    assert [case.name for case in Sweep.load(small_sweep.file).times] == ["listed"]


def test_a_sweep_of_the_suite_refuses_turns(small_sweep, capsys):
    assert main(["sweep", "--all", "--turns=2", f"--json={small_sweep.file}"]) == 2
    assert "takes no --turns" in capsys.readouterr().err


def test_a_sweep_takes_the_families_cases_and_kernels_that_it_is_told(small_sweep):
    flags = "--family", "fp8", "few-tiles", "--turns=2", "--kernels=3"
    assert main(["sweep", *flags, f"--json={small_sweep.file}", "--jobs=1"]) == 0
    times = Sweep.load(small_sweep.file).times
    assert [(case.family, len(us)) for case, us in times.items()] == [("fp8", 3), ("few-tiles", 3)] * 2


@pytest.mark.slow
def test_compiling_for_a_time_stops_then_and_tells_what_failed():
    case = Case("small", m=8, n=64, k=128)
    wrong = [Request(case, TARGET, config=Config(tile=(24, 8 * n, 64))) for n in range(1, 100)]
    hasty, patient = compile_for(0, wrong, jobs=1), compile_for(60, [Request(case, TARGET), wrong[0]], jobs=1)
    assert list(hasty) == wrong[: len(hasty)] and len(hasty) < 10
    assert patient[Request(case, TARGET)] is None and "cannot work" in patient[wrong[0]]


def test_a_sweep_keeps_to_its_budget(small_sweep):
    small_sweep.seconds_a_case = 0.5
    assert small_sweep.run(seconds=2) == 0
    assert len(small_sweep.compiled) == 8
    assert len(Sweep.load(small_sweep.file).times) == 3


def test_a_wrong_result_is_reported_and_not_recorded(small_sweep, fake_gpu, capsys):
    fake_gpu.fault = lambda options: 100.0 * options["config"].swap_ab
    assert small_sweep.run(seconds=10) == 1
    assert "FAILED" in capsys.readouterr().out
    names = list(itertools.chain(*Sweep.load(small_sweep.file).times.values()))
    assert names and not any("swap_ab" in name for name in names)


def synthetic(cases, seed=0):
    """The times of a GPU whose rates are about 35% off ours, with 0.5% of noise."""
    rng, made = np.random.default_rng(seed), Sweep(SETUP)
    moved = [*fitting.STAGES["plain"], *rates.WIDENING]
    factors = np.exp(rng.normal(0, 0.3, len(moved)))
    true = dataclasses.replace(H100, **{x: getattr(H100, x) * y for x, y in zip(moved, factors, strict=True)})
    for case, specs in sweep._wishes(cases, TARGET, seed).items():
        rated = RatedCase.of(case, TARGET)
        us = rated.predicted(true)[0] * np.exp(rng.normal(0, 0.005, len(rated.kernels)))
        times = dict(zip(rated.names, us.tolist(), strict=True))
        names = [describe(x, x.scheduler) for x in specs[: sweep.KERNELS_A_CASE]]
        made.times[case] = {name: round(times[name], 3) for name in names}
    return made


def test_a_fit_recovers_the_ranking_of_cases_that_it_has_not_seen():
    samples = fitting.samples_of(synthetic(draw_cases([], 8, seed=0)))
    seen, unseen = samples[::2], samples[1::2]
    start, fitted = fitting.guesses("sm_90a"), fitting.fit(seen)
    before, after = (np.mean([x.regret(rates) for x in unseen]) for rates in (start, fitted))
    assert after < 0.01 < before and after < before / 3
    assert np.abs(np.hstack([x.errors(fitted) for x in unseen])).mean() < 0.03
    assert (fitted.gather, fitted.activation, fitted.full) == (start.gather, start.activation, start.full)


def test_fused_cases_alone_move_only_their_own_rates():
    fitted = fitting.fit(fitting.samples_of(synthetic(draw_layer_products(6, seed=0))))
    assert {name for name, x in vars(fitted).items() if x != getattr(H100, name)} == set(rates.FUSED)


def test_a_fit_of_some_rates_keeps_the_others():
    fitted = fitting.fit(fitting.samples_of(synthetic(draw_cases([], 2, seed=0))), only=["mma", "l2"])
    assert {name for name, x in vars(fitted).items() if x != getattr(H100, name)} == {"mma", "l2"}


def test_quantised_cases_move_only_their_own_rates():
    cases = draw_quantized(4, seed=0)
    assert {(case.op, case.weights) for case in cases} == set(
        itertools.product(("dense", "forward"), QUANTIZED_FORMATS)
    )
    fitted = fitting.fit(fitting.samples_of(synthetic(cases)))
    assert {name for name, x in vars(fitted).items() if x != getattr(H100, name)} == set(rates.WIDENING)


def test_a_sweep_of_layers_gives_every_form_its_kernels(small_sweep, monkeypatch):
    small = {"n": 64, "k": 64, "sizes": (8, 24)}
    forms = [{"op": "wgrad", "gather": True}] * 6 + [{"op": "forward", "activation": "swiglu"}]
    cases = [Case(str(number), **small, **form) for number, form in enumerate(forms)]
    monkeypatch.setattr(sweep, "draw_layer_products", lambda count, seed: cases)
    assert main(["sweep", "--layers", f"--json={small_sweep.file}", "--seconds=2", "--jobs=1"]) == 0
    times = Sweep.load(small_sweep.file).times
    assert list(times) == cases and min(map(len, times.values())) >= 4


def test_fit_reports_and_writes_the_same_rates_each_time(tmp_path, capsys):
    made = synthetic(draw_cases(["dense-decode"], 4, seed=0))
    next(iter(made.times.values()))["a kernel that is gone"] = 1.0
    made.save(file := tmp_path / "sweep.json")
    for name in "ab":
        assert main(["fit", str(file), "--rates", str(tmp_path / f"{name}.py")]) == 0
    out = capsys.readouterr().out
    assert "64 of the 65 times" in out and "held out" in out
    assert (tmp_path / "a.py").read_text() == (tmp_path / "b.py").read_text()
    written = runpy.run_path(str(tmp_path / "a.py"))["H100"]
    assert vars(written) == vars(fitting.fit(fitting.samples_of(made))) != vars(H100)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_committed_rates_are_the_fit_of_the_recorded_sweeps():
    """Another CPU rounds otherwise, and the fit then ends at another point that is about as good."""
    sweeps = [Sweep.load(file) for file in sorted(fitting.DATA.glob("h?00-*.json"), reverse=True)]
    samples = [sample for each in sweeps for sample in fitting.samples_of(each)]
    recorded = sum(len(us) for each in sweeps for us in each.times.values())
    assert sum(len(sample.us) for sample in samples) > 0.98 * recorded > 3000  # the rest are not candidates
    fitted = fitting.fit(samples)
    assert fitting.misfit(samples, H100) < 1.03 * fitting.misfit(samples, fitted)
    distances = np.abs(np.log([getattr(H100, name) / getattr(fitted, name) for name in fitting.FITTED]))
    assert np.median(distances) < 0.15


def test_the_present_rates_are_written_as_they_stand():
    assert fit.source_with(H100) == Path(rates.__file__).read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, '"version" is 2'),
        ({"kernels": []}, "result 1: each of"),
        ({"setup": {"arch": "sm_80", "sm_count": 108}}, "sm_80"),
        ({"setup": {}}, "arch"),
        ({"setup": SETUP | {"memory_system": {"bandwidth": 0, "l2_bytes": 1}}}, "a positive"),
        ({}, "too few times"),
    ],
)
def test_a_file_that_cannot_be_fitted_is_refused(change, message, tmp_path, capsys):
    Sweep(SETUP, {Case("one", m=8, n=8, k=8): {"kernel": 1.0}}).save(file := tmp_path / "sweep.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert main(["fit", str(file)]) == 2
    assert message in capsys.readouterr().err


def test_the_rates_may_replace_only_their_own_module(tmp_path, tuning_file, capsys):
    Sweep({"arch": "sm_100a", "sm_count": 148}).save(file := tmp_path / "empty.json")
    own = Path(rates.__file__).with_name("b200.py")
    for output in (tuning_file, rates.__file__, fit.GUESSES, own):
        assert main(["fit", str(file), "--rates", str(output)]) == 2
        assert ("too few times" if output == own else "would overwrite") in capsys.readouterr().err


def test_the_rates_may_not_overwrite_the_sweep(tmp_path, capsys):
    Sweep(SETUP).save(file := tmp_path / "sweep.json")
    assert main(["fit", str(file), "--rates", str(file)]) == 2
    assert "would overwrite the sweep" in capsys.readouterr().err


def slower_by(factor, target, name):
    """A sweep on a GPU with one rate that is not what the library takes it to be."""
    made = Sweep(describe_setup([], target, sweep.METHOD))
    present = rates_for(target.arch)
    true = dataclasses.replace(present, **{name: factor * getattr(present, name)})
    for case in draw_cases(["dense-decode"], 4, seed=0):
        rated = RatedCase.of(case, target)
        made.times[case] = dict(list(zip(rated.names, rated.predicted(true)[0].tolist(), strict=True))[::9])
    return made


def test_a_fit_on_blackwell_writes_its_own_file_with_the_memory_of_a_b200(tmp_path):
    target = CompileTarget("sm_103a", 148, memory_system=MemorySystem(4e12, 2**27))
    slower_by(1.3, target, "dram").save(file := tmp_path / "sweep.json")
    assert main(["fit", str(file), "--rates", str(tmp_path / "b200.py")]) == 0
    written = {"__package__": rates.__package__}
    exec((tmp_path / "b200.py").read_text(), written)
    assert written["B200"].dram == pytest.approx(1.3 * rates_for("sm_100a").dram, rel=0.08)
    assert written["B200"].l2_bytes == rates_for("sm_100a").l2_bytes


def test_sweeps_of_two_chips_are_not_fitted_together(tmp_path, capsys):
    for arch in ("sm_90a", "sm_100a"):
        slower_by(1, CompileTarget(arch, 132), "dram").save(tmp_path / arch)
    assert main(["fit", str(tmp_path / "sm_90a"), str(tmp_path / "sm_100a")]) == 2
    assert "fit them apart" in capsys.readouterr().err
