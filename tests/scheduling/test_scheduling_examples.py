"""The examples, run as a user would run copies of them."""

import ast
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cute_kernels as ck

ROOT = Path(__file__).parents[2]
EXACT_RESULTS = {  # on a GPU, and in the simulator
    "arriving_rows": (1, 2),
    "block_sparse": (2, 4),
    "deepest_first": (1, 2),
    "lower_triangle": (2, 2),
    "own_kernel": (4, 4),
    "triangular": (2, 4),
}


def tree_of(name):
    return ast.parse((ROOT / "examples" / f"{name}.py").read_text())


@pytest.mark.parametrize("name", EXACT_RESULTS)
@pytest.mark.parametrize(
    "where", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.simulated)]
)
@pytest.mark.slow
def test_it_runs_outside_the_checkout(name, where, tmp_path):
    shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path)
    (tmp_path / "cute_kernels").symlink_to(Path(ck.__file__).parent)  # the one name that the wheel installs
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if where == "cpu" else {})
    done = subprocess.run(
        [sys.executable, f"{name}.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    exact = [line for line in done.stdout.splitlines() if "exact" in line and f"on {where}" in line]
    assert len(exact) == EXACT_RESULTS[name][where == "cpu"]


@pytest.mark.parametrize("name", EXACT_RESULTS)
def test_it_imports_only_public_names(name):
    imports = [node for node in ast.walk(tree_of(name)) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith("cute_kernels")]
    assert ours
    for node in ours:
        assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


@pytest.mark.parametrize("name", EXACT_RESULTS)
def test_it_takes_under_a_hundred_lines(name):
    assert tree_of(name).body[-1].end_lineno < 100


def test_the_new_scheduler_takes_at_most_thirty_lines():
    (scheduler,) = [node for node in tree_of("deepest_first").body if isinstance(node, ast.ClassDef)]
    assert scheduler.end_lineno - scheduler.decorator_list[0].lineno < 30


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ([3], TypeError, "must include a tensor"),
        ([torch.zeros(1, dtype=torch.float64)], TypeError, "not torch.float64"),
        ([torch.zeros(1), torch.zeros(1, device="meta")], ValueError, "share a device"),
        ([torch.zeros(1)], ValueError, "must be on a GPU"),
    ],
)
def test_launch_names_a_mistake(arguments, error, words):
    with pytest.raises(error, match=words):
        ck.launch(print, *arguments)
