"""`cute-bench trace`."""

import json
from xml.etree import ElementTree

import pytest

import cute_kernels as ck
from cute_kernels.bench import contender, operands, target, timing
from cute_kernels.bench.cli import main
from cute_kernels.bench.commands import trace
from cute_kernels.bench.render.timeline import COLOURS

SKEWED = "trace --shape 1280x128x64 --sizes 64,1216 --op wgrad --tile 128x64x64 --cluster 1x1 --cluster-k 1"


class EagerClock:
    """Its graphs are lists of calls."""

    def capture(self, calls, repeats):
        return list(calls) * repeats

    def replay(self, graph, times):
        for call in graph * times:
            call()

    def pause(self, seconds):
        pass


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setattr(target.CompileTarget, "present", lambda: target.CompileTarget("sm_90a", 4, "A <GPU>"))
    monkeypatch.setattr(operands, "MAX_SETS", 1)
    monkeypatch.setattr(timing, "CudaClock", EagerClock)
    monkeypatch.setattr(timing, "median_times", lambda clock, calls: {"plain": 7.0, "traced": 8.0})
    monkeypatch.setattr(trace, "Race", lambda case, clock: contender.Race(case, clock, "cpu"))
    monkeypatch.setattr(trace, "WARM_UP_CALLS", 1)
    with ck.sim.simulate("sm_90a", sm_count=4):
        yield


def traced_rows(folder, capsys):
    """Run the command, check its files, and give each scheduler's figures."""
    outputs = f"--json {folder}/trace.json --svg {folder}/trace.svg"
    assert main(f"{SKEWED} --scheduler Persistent SplitK(2) {outputs}".split()) == 0
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    processes = {x["pid"]: x["args"]["name"] for x in events if x["name"] == "process_name"}
    stored = [(processes[x["pid"]].split()[0], x["args"]) for x in events if x["name"] == "store"]
    assert sorted((name, x["tile"], x["K steps"]) for name, x in stored if name == "Persistent") == [
        ("Persistent", 0, "0:1"),
        ("Persistent", 1, "0:19"),
    ]
    assert {x["split"] for name, x in stored if name != "Persistent" and x["tile"]} == {"1 of 2", "2 of 2"}

    panels = ElementTree.parse(folder / "trace.svg").findall("{*}g[@transform]")
    colours = [{path.get("stroke") for path in panel.findall("{*}path")} for panel in panels]
    whole, split = COLOURS[1]
    assert [(whole in x, split in x) for x in colours] == [(True, False)] * 2 + [(False, True)] * 2

    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "%" in line and ":" not in line]
    rows = {name: [float(cell.rstrip("%")) for cell in cells] for name, *cells in lines}
    assert list(rows) == ["Persistent", "SplitK(2)"]
    for row in rows.values():
        assert sum(row[:5]) == pytest.approx(100, abs=0.3) and 0 <= row[5] <= row[6]
    return rows


@pytest.mark.simulated
def test_it_prints_saves_and_draws_each_scheduler(simulated_gpu, tmp_path, capsys):
    assert traced_rows(tmp_path, capsys)["Persistent"][-2:] == [7, 8]


@pytest.mark.gpu
def test_on_a_gpu(tmp_path, capsys):
    for row in traced_rows(tmp_path, capsys).values():
        assert all(time > 1 for time in row[-3:])


@pytest.mark.simulated
def test_a_wrong_result_fails_and_writes_nothing(simulated_gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(trace, "call_library", lambda *args, **given: -operands.call_library(*args, **given))
    assert main(f"{SKEWED} --scheduler Persistent --svg {tmp_path}/trace.svg".split()) == 1
    assert "Persistent failed: relative error" in capsys.readouterr().err
    assert not (tmp_path / "trace.svg").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (SKEWED, "needs a GPU"),
        ("trace --family few-tiles --json {0}/trace.json", "one case"),
        (SKEWED + " --json {0}/trace --svg {0}/trace", "would overwrite"),
    ],
)
def test_mistakes_are_refused(command, message, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(target, "has_gpu", lambda: False)
    assert main(command.format(tmp_path).split()) == 2
    assert message in capsys.readouterr().err
