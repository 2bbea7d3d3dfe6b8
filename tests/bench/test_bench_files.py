"""No command destroys a file, and one that cannot write its output says so before the work."""

import json
import os
import stat
import sys

import pytest

from cute_kernels.bench.cli import main
from cute_kernels.bench.commands import benchmark, tune, warm
from cute_kernels.bench.results import Run
from cute_kernels.heuristics import tuning
from cute_kernels.heuristics.config import Config
from cute_kernels.runtime import cache
from cute_kernels.schedulers import SplitK

RUN = "run --shape 8x8x8 --peers"
TUNE = "tune --shape 8x8x8 --candidates 1"
PLAN = "plan --shape 8x8x8"
OWN = "--scheduler mine.py:Mine(2)"


def cli(text):
    return main(text.split())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, fake_gpu, recorded):
    """The current folder, with one input of each kind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "suite.json").write_text('[{"name": "a", "m": 8, "n": 8, "k": 8}]')
    (tmp_path / "helper.py").write_text("from cute_kernels.schedulers import SplitK\n")
    (tmp_path / "mine.py").write_text("from helper import SplitK\n\nclass Mine(SplitK):\n    pass\n")
    tuning.store("H100", {"key": (Config(), SplitK(2))})
    yield tmp_path
    sys.modules.pop("helper", None)


@pytest.fixture
def no_work(monkeypatch):
    for command in (benchmark, tune, warm):
        monkeypatch.setattr(command, "precompile", lambda *args: pytest.fail("the work began"))


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["itself", "symlink", "hard link"])
@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("report run.json --svg", "run.json"),
        ("report run.json --svg", "config/tuning.json"),
        ("report run.json --csv", "run.json"),
        ("run --suite suite.json --json", "suite.json"),
        ("profile --suite suite.json --csv", "suite.json"),
        (f"profile --m 8 --n 8 --k 8 {OWN} --csv", "mine.py"),
        (f"{RUN} --json", "config/tuning.json"),
        (f"{RUN} {OWN} --json", "mine.py"),
        (f"{RUN} {OWN} --json", "helper.py"),
        ("tune --suite suite.json --json", "suite.json"),
        (f"{TUNE} --json", "config/tuning.json"),
        ("plan --suite suite.json --svg", "suite.json"),
        (f"{PLAN} {OWN} --svg", "mine.py"),
    ],
)
def test_an_output_that_is_an_input_is_refused(folder, command, victim, link, capsys):
    if link:
        link(victim, "alias")
    before = contents(folder)
    assert cli(f"{command} {'alias' if link else folder / victim}") == 2
    assert "would overwrite" in capsys.readouterr().err
    assert contents(folder) == before


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("output", ["new/tuning.json", "new", "new/tuning.json/run.json"])
def test_results_do_not_take_the_place_of_a_tuning_file_to_come(folder, output, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_TUNING_FILE", "new/tuning.json")
    assert cli(f"{TUNE} --json {output}") == 2
    assert not (folder / "new").exists()


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("output", ["config", "suite.json/out", "loop", "x" * 300], ids=lambda x: x[:14])
@pytest.mark.parametrize("command", [f"{RUN} --json", f"{TUNE} --json", f"{PLAN} --svg"])
def test_an_output_that_cannot_be_written_is_refused_at_once(command, output, capsys):
    os.symlink("loop", "loop")
    assert cli(f"{command} {output}") == 2
    printed = capsys.readouterr()
    assert f"cannot write {output}: " in printed.err and not printed.out


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    ("command", "variable"),
    [(TUNE, "CUTE_KERNELS_TUNING_FILE"), ("warm --shape 8x8x8", "CUTE_KERNELS_CACHE_DIR")],
)
def test_a_store_that_cannot_be_written_is_refused_at_once(command, variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, "suite.json/store")
    assert cli(command) == 2
    assert "cannot write suite.json/store" in capsys.readouterr().err


@pytest.mark.usefixtures("no_work")
def test_a_read_only_output_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(os, "access", lambda *args: False)  # a mode would not stop root
    assert cli(f"{RUN} --json run.json") == 2
    assert "Permission denied" in capsys.readouterr().err


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_results_go_through_a_link_and_keep_the_mode_and_the_neighbours(folder, recorded, link):
    link("run.json", "latest.json")
    recorded.chmod(0o640)
    (folder / "latest.json.tmp").write_text("mine")
    names = set(folder.iterdir())
    assert cli(f"{RUN} --json latest.json") == 0
    assert [result.case.name for result in Run.load(recorded).results] == ["bf16-8x8x8"]
    assert recorded.samefile("latest.json") and stat.S_IMODE(recorded.stat().st_mode) == 0o640
    assert set(folder.iterdir()) == names and (folder / "latest.json.tmp").read_text() == "mine"


def test_a_link_to_a_folder_that_is_not_there_yet_is_followed(folder):
    os.symlink("charts/today.svg", "latest.svg")
    assert cli("report run.json --svg latest.svg") == 0
    assert (folder / "charts/today.svg").read_text().startswith("<svg")


def test_a_pipe_takes_a_chart_and_is_never_replaced(folder):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert [cli(f"{RUN} --json pipe"), cli("report run.json --svg pipe")] == [2, 0]
        assert reader.read().startswith("<svg")
    assert (folder / "pipe").is_fifo()


def test_a_write_that_fails_leaves_the_old_file(folder, monkeypatch, capsys):
    def full(*args):
        raise OSError(28, "No space left on device")

    (folder / "chart.svg").write_text("old")
    before = contents(folder)
    monkeypatch.setattr(os, "replace", full)
    assert cli("report run.json --svg chart.svg") == 2
    assert "cannot write chart.svg: No space" in capsys.readouterr().err
    assert contents(folder) == before


def test_storing_a_tuning_keeps_the_mode_and_every_other_key(tuning_file):
    document = json.loads(tuning_file.read_text()) | {"owner": "serving"}
    entries = document["gpus"]["H100"]
    entries["key"]["note"] = "from the big run"
    entries["other"] = {"config": {"stages": None}, "scheduler": {"name": "StreamK"}, "us": 12.5}
    tuning_file.write_text(json.dumps(document))
    tuning_file.chmod(0o600)
    tuning.store("H100", {"key": (Config(), SplitK(5))})
    entries["key"]["scheduler"]["splits"] = 5
    assert json.loads(tuning_file.read_text()) == document
    assert stat.S_IMODE(tuning_file.stat().st_mode) == 0o600


def test_clearing_the_cache_deletes_only_its_own_files(cold_cache, capsys):
    whole, damaged = cache.key_of("whole"), cache.key_of("damaged")
    cold_cache.mkdir()
    (cold_cache / "models.kernel").mkdir()
    for name in (
        "moe.kernel.cu",
        "h100.kernels.json",
        "my.kernel",
        "a.kernel.lock",
        f"{whole}.kernel.original",
    ):
        (cold_cache / name).write_text("mine")
    theirs = set(cold_cache.iterdir())
    for key in (whole, damaged):
        with cache.building(key):
            cache.write(key, cache.Binary(b"launcher", b"ptx", b"cubin"))
    (cold_cache / f"{damaged}.kernel").write_text("")
    assert cli("cache --clear") == 0
    output = capsys.readouterr().out
    assert "Deleted: 2\n" in output and "Entries: 0 " in output
    assert set(cold_cache.iterdir()) == theirs


@pytest.mark.parametrize("flags", ["--json new.json", "--shape 8x8x8", "--all", "--sustain 1"])
def test_without_a_gpu_a_request_for_times_fails(flags, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "has_gpu", lambda: False)
    monkeypatch.setattr(benchmark.without_gpu, "check", lambda *args: 0)
    assert cli(flags) == 2
    assert "needs a GPU" in capsys.readouterr().err


def test_a_list_has_no_results_to_write(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("--list --json new.json")
    assert "not allowed with" in capsys.readouterr().err
