"""`profile` and `launch`, and CSV."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cute_kernels.bench import contender
from cute_kernels.bench.cli import main
from cute_kernels.bench.commands import launch, profile
from cute_kernels.bench.precompile import Request
from cute_kernels.bench.results import Run
from cute_kernels.bench.target import CompileTarget

SHAPE = "--shape 16x32x64"


def cli(text):
    try:
        return main(text.split())
    except SystemExit as error:
        return error.code


def rows(file="out.csv", library="cute-kernels"):
    with open(file, newline="", encoding="utf-8") as stream:
        return [x for x in csv.DictReader(stream, quoting=csv.QUOTE_NONNUMERIC) if x["library"] == library]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_lists_and_ranges_of_sizes_are_multiplied(fake_gpu):
    assert cli("profile --m 1,3 8:40:x2 --m 8 --n 16:33:16 --k 8:9 --rounds 1 --csv out.csv") == 0
    expected = [(m, n, k) for m in (1, 3, 8, 16, 32) for n in (16, 32) for k in (8, 9)]
    assert [(x["m"], x["n"], x["k"]) for x in rows()] == expected
    assert {(x["status"], x["us"], x["speedup"]) for x in rows()} == {("ok", 0.5, 2)}
    assert [x["us"] for x in rows(library="torch")] == [1] * len(expected)


def test_each_config_gets_its_own_time_or_reason(fake_gpu, monkeypatch, capsys):
    monkeypatch.setattr(profile, "AT_ONCE", 3)
    fake_gpu.duration = lambda options: options["config"].stages or 9
    kernels = "--tile 64x32x64,64x24x64 --stages auto,2:3 --scheduler Persistent StreamK --no-swap-ab"
    assert cli(f"profile {SHAPE} {kernels} --csv out.csv --json out.json") == 0
    times = [("64x32x64", "", 9), ("64x32x64", 2, 2), ("64x32x64", 3, 3)]
    times += [("64x24x64", stages, "") for stages in ("", 2, 3)]
    expected = [(scheduler, *each) for scheduler in ("Persistent", "StreamK") for each in times]
    assert [(x["scheduler"], x["tile"], x["stages"], x["us"]) for x in rows()] == expected
    assert all(x["status"] == "refused" and "16" in x["reason"] for x in rows() if not x["us"])
    assert all(x["scheduler"] in x["kernel"] and x["swap_ab"] == "off" for x in rows() if x["us"])
    assert capsys.readouterr().out.count(" refused ") == 6
    assert cli("report out.json --csv again.csv") == 0
    assert capsys.readouterr().out.count("| refused |") == 6
    assert Path("again.csv").read_text() == Path("out.csv").read_text()


def test_a_combination_that_is_no_case_is_a_row(fake_gpu):
    flags = "--groups 2 --op forward,dgrad --dtype bf16,fp8-row --activation none,swiglu --peers"
    assert cli(f"profile --shape 16x33x64 {flags} --json out.json") == 0
    assert cli("report out.json --csv out.csv") == 0
    assert [x["status"] for x in rows()] == ["ok"] * 4 + ["refused"] * 3
    assert ["FP8" in x["reason"] for x in rows()[4:]] == [True, False, False]
    assert all("odd number" in x["reason"] for x in rows()[5:])


def test_a_wrong_result_gets_no_time_and_the_rest_go_on(fake_gpu):
    fake_gpu.fault = lambda options: 5.0 * (options["config"].stages == 2)
    assert cli(f"profile {SHAPE} --stages 2,3 --bias off,on --csv out.csv") == 1
    expected = [(bias, *each) for bias in (0, 1) for each in [("failed", ""), ("ok", 0.5)]]
    assert [(x["bias"], x["status"], x["us"]) for x in rows()] == expected
    assert rows()[0]["reason"].startswith("WrongResult")


def test_a_sweep_in_which_nothing_can_run_fails(fake_gpu):
    assert cli(f"profile {SHAPE} --cluster 3x1 --csv out.csv") == 1
    assert [x["status"] for x in rows()] == ["refused"]


def test_cases_beyond_the_memory_are_rows(fake_gpu, monkeypatch):
    def race(case, clock):
        if case.m == 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return contender.Race(case, clock, "cpu")

    monkeypatch.setattr(profile, "Race", race)
    monkeypatch.setattr(CompileTarget, "present", lambda: CompileTarget("sm_90a", 132, "Small GPU", 2**20))
    assert cli("profile --m 1000000,16,8 --n 8 --k 8 --csv out.csv") == 0
    assert [x["status"] for x in rows()] == ["refused", "refused", "ok"]
    assert "Small GPU" in rows()[0]["reason"] and "out of memory" in rows()[1]["reason"]


def test_a_lost_gpu_ends_the_sweep_and_keeps_its_rows(fake_gpu, monkeypatch, capsys):
    def synchronize():
        raise RuntimeError("unspecified launch failure")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert cli("profile --m 8,16 --n 8 --k 8 --csv out.csv") == 1
    assert len(rows()) == 1 and "unspecified launch failure" in capsys.readouterr().out


def test_an_interrupted_sweep_keeps_its_rows(fake_gpu, monkeypatch):
    def race(case, clock):
        if case.m == 16:
            raise KeyboardInterrupt
        return contender.Race(case, clock, "cpu")

    monkeypatch.setattr(profile, "Race", race)
    assert cli("profile --m 8,16 --n 8 --k 8 --csv out.csv") == 130
    assert [x["m"] for x in rows()] == [8]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--m 1:1000 --n 1:1000 --k 1:1000", "1000000000 combinations, and the limit is 10000"),
        ("--all --stages 2:12 --sm-count 1:16", "the limit is 10000"),
        (f"--m 1:{10**30} --n 8 --k 8", "the limit is 10000"),
        (f"--m 1:{2**40}:x2 --n 8 --k 8", f"the limit is {2**31 - 2**16}"),
        ("--m 1:100 --n 8 --k 8 --groups 1000000", f"the limit is {2**22}"),
        *((f"--m {text} --n 8 --k 8", "must rise") for text in ("8:4", "0:8:x2", "1:8:x1", "1:8:0")),
        ("--m 1:8:y2 --n 8 --k 8", "FIRST:LAST"),
        ("--m 8,,16 --n 8 --k 8", "positive integer"),
        ("--m 8 --n 8", "all three"),
        ("", "name some cases"),
        (f"{SHAPE} --tile 64x64", "tile must be 3 ints"),
        (f"{SHAPE} --pingpong maybe", "off, on, auto"),
        (f"{SHAPE} --op wgrad", "needs --groups"),
        ("--all --dtype fp16", "there is none"),
        (f"{SHAPE} --json out --csv ./out", "would overwrite the output of --"),
        (f"{SHAPE} --csv /dev/null", "regular file"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_refused_before_the_gpu_is_looked_for(flags, cause, monkeypatch, capsys):
    monkeypatch.setattr(CompileTarget, "present", lambda: pytest.fail("the work began"))
    assert cli(f"profile {flags}") == 2
    assert cause in capsys.readouterr().err


def test_names_stay_text_in_a_spreadsheet(fake_gpu):
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1", "007", "1e5", "3/4", "TRUE", "mar-1", "'a"]
    names = {name: f"'{name}" for name in risky} | {x: x for x in ('a,"b";=1', "é", "8x8", "marlin-int")}
    names |= {"\t=1": "'\\t=1", "a\r\n=1": "a\\r\\n=1"}
    suite = [{"name": name, "family": name, "m": 8, "n": 8, "k": 8} for name in names]
    Path("suite.json").write_text(json.dumps(suite))
    Path("=mine.py").write_text("from cute_kernels.schedulers import Persistent\n")
    assert cli("run --suite suite.json --scheduler =mine.py:Persistent --peers --csv out.csv") == 0
    assert [x["case"] for x in rows()] == [x["family"] for x in rows()] == list(names.values())
    assert {x["scheduler"] for x in rows()} == {"'=mine.py:Persistent"}


def test_a_file_from_before_forms_opens_whole():
    case = {"name": "a", "family": "f", "op": "wgrad", "dtype": "fp16", "n": 100, "k": 50, "sizes": [1, 99]}
    ours = {"auto": {"us": 2.0, "variant": "v", "rounds": [2.0]}, "StreamK": {"reason": "wrong"}}
    result = {"case": case, "ours": ours, "peers": {"loop": {"us": 3.0, "rejected": {"x": "y"}}}}
    document = {"version": 1, "setup": {"command": "c", "gpu": "g", "versions": {}}, "results": [result]}
    Path("old.json").write_text(json.dumps(document))
    Run.load(Path("old.json")).save(Path("new.json"))
    assert json.loads(Path("new.json").read_text()) == document
    assert cli("report old.json --csv out.csv") == 0
    first, second = rows()
    assert [first[key] for key in ("m", "groups", "a_layout", "out_dtype")] == [100, 2, "column", "fp16"]
    assert [first[key] for key in ("tflops", "gb_per_s", "speedup")] == [0.5, 25, 1.5]
    assert (second["scheduler"], second["status"], second["reason"]) == ("StreamK", "failed", "wrong")


@pytest.fixture
def events(fake_gpu, monkeypatch):
    """All that `launch` does on the fake GPU, in order."""
    log, launches, check, on_meta = [], Request.launches, contender.check, launch.call_library

    def call_library(case, x, **options):
        if x.a.is_meta:
            return on_meta(case, x, **options)
        log.append("call")
        return contender.Reference(case, x).parts[0] + fake_gpu.fault(options)

    monkeypatch.setattr(launch, "DEVICE", "cpu")
    monkeypatch.setattr(launch, "call_library", call_library)
    monkeypatch.setattr(
        Request, "launches", lambda x, compile=False: log.append("compile") if compile else launches(x)
    )
    monkeypatch.setattr(contender, "check", lambda *args: log.append("check") or check(*args))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("wait"))
    monkeypatch.setattr(torch.cuda.profiler, "start", lambda: log.append("start"))
    monkeypatch.setattr(torch.cuda.profiler, "stop", lambda: log.append("stop"))
    return log


def test_the_profiler_sees_one_call_that_was_compiled_and_checked_before(events, capsys):
    assert cli(f"launch {SHAPE} --tile 64x32x64 --scheduler StreamK --bias --d-layout column") == 0
    assert events == ["compile", "call", "check", "wait", "start", "call", "wait", "stop", "check"]
    assert "64x32x64" in capsys.readouterr().out


def test_a_wrong_kernel_is_not_profiled(events, fake_gpu):
    fake_gpu.fault = lambda options: 50.0
    assert cli(f"launch {SHAPE}") == 1
    assert "start" not in events


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{SHAPE} 8x8x8", "one case"),
        (f"{SHAPE} --scheduler Persistent StreamK", "one scheduler"),
        ("--shape 16x32x63", "copies an operand"),
        (f"{SHAPE} --dtype fp8-row --b-layout row", "copies an operand"),
    ],
)
def test_more_than_one_launch_is_refused(events, flags, cause, capsys):
    assert cli(f"launch {flags}") == 2
    assert cause in capsys.readouterr().err and not events


def test_the_real_commands_on_tiny_shapes(gpu, tmp_path):
    def command(text):
        line = [sys.executable, "-m", "cute_kernels.bench", *text.split()]
        done = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    form = "--bias --c --activation gelu --cluster 1x1 --scheduler Persistent"
    lists = "--d-layout row,column --out-dtype bf16,fp32 --tile 128x128x64,128x128x48"
    command(f"profile --m 64:128:x2 --n 128 --k 256 {form} {lists} --rounds 1 --csv {tmp_path}/out.csv")
    assert [x["status"] for x in rows()] == ["ok", "refused"] * 8
    assert [(x["status"], x["reason"]) for x in rows(library="torch")] == [("ok", "")] * 8
    assert "matches the fp32 product" in command(f"launch --shape 64x128x256 {form} --tile 128x128x64")
