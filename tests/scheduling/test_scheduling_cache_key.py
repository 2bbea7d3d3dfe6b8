"""An author's scheduler is part of the cache key: its source, its fields and all that it refers to."""

import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from cute_kernels import schedulers
from cute_kernels.runtime import jit

SOURCE = """
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute

from cute_kernels.schedulers import Scheduler, Work

SHIFT = 1


@cute.jit
def rotated(index, tiles, *, by=1):
    return (index + SHIFT * by) % tiles


@dataclass(frozen=True)
class Mine(Scheduler):
    unroll: int = 1

    def order(self, index, tiles):
        return rotated(index, tiles)

    @cute.jit
    def run(self, space, worker, queue):
        for index in cutlass.range(worker.index, space.tiles, worker.count, unroll=self.unroll):
            queue.push(Work.whole(space.tile(self.order(index, space.tiles))))
"""


@pytest.fixture
def load(tmp_path_factory, monkeypatch):
    """Import a source afresh, as a new process would, and give its scheduler."""

    def load(source):
        file = tmp_path_factory.mktemp("author") / "mine.py"
        file.write_text(source)
        spec = importlib.util.spec_from_file_location("mine", file)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "mine", module)
        spec.loader.exec_module(module)
        return module.Mine()

    return load


def planned(scheduler):
    schedulers.plan(scheduler, schedulers.Product(300, 300, 64), workers=2)
    return scheduler


@pytest.mark.parametrize("prepare", [lambda scheduler: scheduler, planned], ids=["fresh", "planned"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("range(worker.index,", "range(worker.count - 1 - worker.index,"),
        ("return rotated(index, tiles)", "return tiles - 1 - rotated(index, tiles)"),
        ("index + SHIFT", "index + 2 * SHIFT"),
        ("SHIFT = 1", "SHIFT = 2"),
        ("by=1", "by=2"),
        ("unroll: int = 1", "unroll: int = 2"),
    ],
    ids=["run", "method", "helper", "constant", "default", "field"],
)
@pytest.mark.slow
def test_an_edit_changes_the_key(load, prepare, old, new):
    assert jit.key_of(prepare(load(SOURCE))) != jit.key_of(prepare(load(SOURCE.replace(old, new))))


def test_a_constant_that_a_helper_module_imports_changes_the_key(load, monkeypatch):
    helpers = types.ModuleType("helpers")
    helpers.helpers = helpers  # modules may refer to each other in a circle
    monkeypatch.setitem(sys.modules, "helpers", helpers)
    source = SOURCE.replace("SHIFT = 1", "import helpers").replace("+ SHIFT", "+ helpers.SHIFT")
    keys = set()
    for shift in 1, 2, 2:
        helpers.SHIFT = shift
        keys.add(jit.key_of(load(source)))
    assert len(keys) == 2


def test_planning_first_does_not_change_the_key(load):
    assert jit.key_of(load(SOURCE)) == jit.key_of(planned(load(SOURCE)))


@pytest.mark.slow
def test_a_second_process_gets_the_same_key(load, tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    script = "import mine; from cute_kernels.runtime import jit; print(jit.key_of(mine.Mine()))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert printed.strip() == jit.key_of(load(SOURCE))
