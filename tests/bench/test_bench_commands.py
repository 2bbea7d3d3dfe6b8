import dataclasses
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import cute_kernels as ck
from cute_kernels.bench import operands
from cute_kernels.bench.cli import main
from cute_kernels.bench.commands import benchmark
from cute_kernels.bench.precompile import Request
from cute_kernels.bench.results import Run
from cute_kernels.bench.suites.cases import Case
from cute_kernels.bench.target import CompileTarget
from cute_kernels.heuristics import tuning
from cute_kernels.heuristics.config import Config
from cute_kernels.runtime import cache, jit, targets
from cute_kernels.schedulers import SplitK, StreamK

SHAPE = "--shape 64x64x256 --groups 2"


def cli(text):
    return main(text.split())


def in_subprocess(text):
    done = subprocess.run(
        [sys.executable, "-m", "cute_kernels.bench", *text.split()],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_schedulers_are_timed_side_by_side(fake_gpu, tmp_path, capsys):
    fake_gpu.duration = lambda options: 0.25 if options["scheduler"] == StreamK() else 2
    assert cli(f"{SHAPE} --scheduler Persistent StreamK --peers torch --json {tmp_path}/run.json") == 0
    record = Run.load(tmp_path / "run.json")
    (result,) = record.results
    assert (result.speedup("Persistent"), result.speedup("StreamK")) == (0.5, 4)
    assert "StreamK" in result.ours["StreamK"].variant
    assert (record.setup["gpu"], record.setup["method"]["rounds"]) == ("Test GPU", 7)
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert ["custom", "StreamK", "1", "4.00", "4.00", "4.00"] in map(str.split, output.splitlines())


def test_a_wrong_result_of_ours_fails_the_run_and_gets_no_time(fake_gpu, capsys):
    fake_gpu.fault = lambda options: 5.0
    assert cli(f"{SHAPE} --peers loop") == 1
    assert "No time for ours (auto): WrongResult" in capsys.readouterr().out


def test_a_run_that_is_cut_off_keeps_its_results(fake_gpu, tmp_path):
    file = tmp_path / "run.json"

    def interrupt_once_saved(options):
        if file.exists():
            raise KeyboardInterrupt
        return 1

    fake_gpu.duration = interrupt_once_saved
    assert cli(f"--shape 8x8x8 16x16x16 --peers --json {file}") == 130
    assert [result.case.m for result in Run.load(file).results] == [8]


def test_tune_stores_the_fastest_candidate_that_is_right(fake_gpu, tmp_path):
    seen = []

    def rank(options):
        if options not in seen:
            seen.append(options)
        return seen.index(options)

    fake_gpu.duration = lambda options: 100 - rank(options)
    fake_gpu.fault = lambda options: 5.0 * (rank(options) >= 2)
    assert cli(f"tune {SHAPE} --candidates 4") == 1
    assert list(tuning.load(tuning.path())["Test GPU"].values()) == [
        (seen[1]["config"], seen[1]["scheduler"])
    ]


def test_a_tuned_kernel_is_the_one_to_precompile():
    case, choice = Case("a", "test", "dense", "bf16", 512, 512, 512), (Config(tile=(64, 32, 64)), SplitK(3))
    here, elsewhere = (Request(case, CompileTarget("sm_90a", 132, name)) for name in ("here", "elsewhere"))
    tuning.store("here", {here.launches()[0].problem.key: choice})
    assert here.describe().startswith("64x32x64") and here.describe().endswith("SplitK(splits=3)")
    assert elsewhere.describe() != here.describe()
    assert dataclasses.replace(here, config=Config()).describe() == here.describe()


def test_tune_leaves_a_malformed_file_alone(fake_gpu, tuning_file, capsys):
    tuning_file.parent.mkdir()
    tuning_file.write_text("{")
    assert cli(f"tune {SHAPE}") == 2
    assert str(tuning_file) in capsys.readouterr().err
    assert tuning_file.read_text() == "{"


def test_report_prints_markdown_and_draws_the_chart(recorded, tmp_path, capsys):
    recorded.write_text(recorded.read_text(), encoding="utf-16", newline="\r\n")
    assert cli(f"report {recorded} --svg {tmp_path}/chart.svg") == 0
    lines = capsys.readouterr().out.splitlines()
    assert "| dense | 2 | 2.00 | 0.50 | 8.00 |" in lines
    assert "| ahead | 10.0 | 200.0 | 600 | 2.5 | 90.0 | 80.0 | 8.00 |" in lines
    assert "- No time for quack: not installed (behind, alone)" in lines
    svg = ElementTree.parse(tmp_path / "chart.svg").getroot()
    ahead, behind = (float(dot.get("cx")) for dot in svg.findall("{*}circle"))
    bar = svg.findall("{*}rect")[1]
    start, width = float(bar.get("x")), float(bar.get("width"))
    assert (behind, ahead) == pytest.approx((start - width, start + 3 * width), abs=0.5)


def test_the_default_selection_is_short_and_has_dense_and_moe(capsys):
    assert cli("--list") == 0
    families = [line.split()[1] for line in capsys.readouterr().out.strip().splitlines()[1:]]
    assert len(families) == 5 and {"dense-large", "moe-train"} <= set(families)


@pytest.mark.slow
def test_without_a_gpu_both_chips_are_checked_and_nothing_is_timed(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "has_gpu", lambda: False)
    assert cli("--scheduler StreamK") == 0
    output = capsys.readouterr().out
    assert output.count("matches the fp32 product") == 2
    assert "Nothing was timed" in output and "TFLOP" not in output


@pytest.mark.slow
def test_warm_fills_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    kernel = "--tile 128x128x64 --cluster 1x1 --scheduler Persistent --arch sm_90a"
    output = in_subprocess(f"warm --shape 256x256x256 512x256x256 --jobs 1 {kernel}")
    assert "with 132 SMs: 2" in output
    assert cli("cache") == 0
    assert "Entries: 1 " in capsys.readouterr().out


@pytest.mark.slow
def test_after_warm_a_tuned_call_compiles_nothing(cold_cache, monkeypatch):
    case = Case("a", "test", "dense", "bf16", 64, 64, 512)
    choice = Config(tile=(64, 32, 64), cluster=(1, 1)), SplitK(3)
    tuning.store("H100", {Request(case, CompileTarget("sm_90a", 4)).launches()[0].problem.key: choice})
    warm = "warm --shape 64x64x512 --jobs 1 --arch sm_90a --gpu-sms 4 --gpu-name H100"
    assert "No tuned choice" not in in_subprocess(warm)
    assert len(cache.entries()) == 1

    monkeypatch.setattr(jit, "_compile", lambda *arguments: pytest.fail("a kernel was compiled"))
    with ck.sim.simulate("sm_90a", sm_count=4) as simulator:
        given = operands.make_operands(case, "cpu")
        targets.target_of(given.a).name = "H100"
        operands.call_library(case, given)
    assert len(simulator.launches) == 1


def test_warm_says_when_it_followed_no_tuning(monkeypatch, capsys):
    tuning.store("H100", {"key": (Config(), StreamK())})
    monkeypatch.setattr("cute_kernels.bench.commands.warm.precompile", lambda *args: {})
    assert cli(f"warm {SHAPE} --gpu-name H10") == 0
    assert "pass --gpu-name 'H100'" in capsys.readouterr().out
