"""A user's text stays text wherever it is shown."""

import io
import json
import re
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from cute_kernels.bench.cli import main
from cute_kernels.bench.commands import warm
from cute_kernels.heuristics import tuning
from cute_kernels.heuristics.config import Config
from cute_kernels.schedulers import Dynamic

NAME = "a|b\\|c\n\x1b[2J\x00\ud800\u202e <i>&amp; *d* _e_ `f` ``[g](h) ~~i~~ [/red] :smile: é"
SHOWN = r"a|b\|c\n\x1b[2J\x00\ud800\u202e <i>&amp; *d* _e_ `f` ``[g](h) ~~i~~ [/red] :smile: é"
CASE = {"name": NAME, "family": NAME, "m": 8, "n": 8, "k": 8}


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "suite.json").write_text(json.dumps([CASE]))
    return str(tmp_path / "suite.json")


def words_in(svg):
    return " ".join(ElementTree.parse(svg).getroot().itertext())


def test_a_report_and_its_chart_show_every_name_as_it_is(tmp_path, capsys):
    result = {"case": CASE, "ours": {NAME: {"us": 1}}, "peers": {NAME: {"us": 2}, "b": {"reason": NAME}}}
    setup = {"command": NAME, "gpu": NAME, "versions": {NAME: NAME}}
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, "setup": setup, "results": [result]}))
    assert main(["report", f"{tmp_path}/run.json", "--svg", f"{tmp_path}/chart.svg"]) == 0
    html = MarkdownIt().enable(["table", "strikethrough"]).render(capsys.readouterr().out)
    page = ElementTree.fromstring(f"<body>{html}</body>")
    assert "".join(page.find("p").itertext()) == f"{SHOWN} on {SHOWN}, with {SHOWN} {SHOWN}."
    assert [[cell.text for cell in row[:2]] for row in page.iterfind(".//tbody/tr")] == [[SHOWN, SHOWN]] * 2
    assert f"{SHOWN} us" in [cell.text for cell in page.iter("th")]
    assert [item.text for item in page.iter("li")] == [f"No time for b: {SHOWN} ({SHOWN})"]
    assert words_in(tmp_path / "chart.svg").count(SHOWN) == 3


def test_a_plan_and_its_picture_show_the_name(suite, tmp_path, capsys):
    kernel = "--tile 128x128x64 --cluster 1x1 --arch sm_90a --scheduler Persistent"
    assert main(f"plan --suite {suite} {kernel} --svg {tmp_path}/plan.svg".split()) == 0
    assert capsys.readouterr().out.startswith(f"{SHOWN} on ")
    assert SHOWN in words_in(tmp_path / "plan.svg")


@pytest.mark.parametrize("terminal", ["0", "1"])
@pytest.mark.parametrize(
    ("command", "count"), [("--list", 2), ("--peers loop", 3), ("tune --candidates 1", 1)]
)
def test_tables_and_lines_show_the_name(fake_gpu, suite, command, count, terminal, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.setenv("FORCE_COLOR", "1" * int(terminal))
    assert main([*command.split(), "--suite", suite]) == 0
    output = re.sub(r"\x1b\[\d+m", "", capsys.readouterr().out)  # the bold header
    assert output.count(SHOWN) == count and "\x1b" not in output
    assert ("─" in output) == (terminal == "1")


def test_failures_errors_and_the_tuning_files_names_are_shown(suite, monkeypatch, capsys):
    tuning.store(NAME, {"key": (Config(), Dynamic())})
    monkeypatch.setattr(warm, "precompile", lambda requests, jobs: dict.fromkeys(requests, "refused"))
    assert [main(["cache"]), main(["warm", "--suite", suite])] == [0, 1]
    assert capsys.readouterr().out.count(SHOWN) == 2
    assert main(["--suite", suite, "--family", "other", "--list"]) == 2
    assert capsys.readouterr().err.endswith(f"it has {SHOWN}\n")


def test_a_name_with_wildcards_selects_its_case_in_any_locale(suite, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["--list", "--suite", suite, "--case", NAME]) == 0
    assert rb":smile: \xe9" in sys.stdout.buffer.getvalue()
