"""The examples of epilogues, run as a user would: in the simulator, and at full size on a GPU."""

import runpy
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused_mlp.py", "cross_entropy.py"])
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--simulate"], id="simulated", marks=pytest.mark.simulated),
        pytest.param([], id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_an_example_agrees_with_torch(name, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *flags])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    differences = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(differences) == 3 and all(x < 0.015 for x in differences)
