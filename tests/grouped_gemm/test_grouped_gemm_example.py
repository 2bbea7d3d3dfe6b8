"""The example of an author's own activation."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_activation.py"


def test_own_activation(chip, capsys):
    runpy.run_path(str(EXAMPLE))["main"](chip.device.type)
    assert "all 2 groups are exact" in capsys.readouterr().out
