"""`cute-bench plan` and `cute-bench crowded`."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import ARCHES

import cute_kernels as ck
from cute_kernels.bench.cli import main
from cute_kernels.bench.commands import crowded

EXAMPLE = Path(__file__).parents[2] / "examples" / "deepest_first.py"
SKEWED = "--shape 1280x256x128 --sizes 64,64,1152 --op wgrad --tile 128x128x64 --cluster 1x1"
FOUR_SMS = "--arch sm_90a --gpu-sms 4"
LAZY = """
from dataclasses import dataclass
import cutlass.cute as cute
from cute_kernels.schedulers import Scheduler, Work

@dataclass(frozen=True)
class Lazy(Scheduler):
    @cute.jit
    def run(self, space, worker, queue):
        queue.push(Work.whole(space.tile(worker.index)))
"""


def rows_of(output):
    return {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}


def test_plan_prints_and_draws_each_scheduler(tmp_path, capsys):
    own, file = f"{EXAMPLE}:DeepestFirst", tmp_path / "plan.svg"
    assert (
        main([*f"plan {SKEWED} {FOUR_SMS} --svg {file} --scheduler Persistent SplitK(3)".split(), own]) == 0
    )
    rows = rows_of(capsys.readouterr().out)
    assert rows["Persistent:"][0] == "128x128x64"
    assert rows["Persistent"] == ["4", "6", "1.50", "0", "23", "57%", "57%"]
    assert rows["DeepestFirst"] == ["4", "6", "1.50", "0", "20", "65%", "65%"]
    assert rows["SplitK(3)"][3] == "2"
    panels = ElementTree.parse(file).findall("{*}g")
    assert [len(panel.findall("{*}rect[@x]")) for panel in panels] == [6, 10, 6]


def test_plan_counts_sms_that_get_no_worker_as_idle(capsys):
    one_tile = "--shape 128x128x64 --tile 128x128x64 --cluster 1x1"
    assert main(f"plan {one_tile} {FOUR_SMS} --scheduler Persistent".split()) == 0
    assert rows_of(capsys.readouterr().out)["Persistent"][-2:] == ["100%", "25%"]


def test_plan_refuses_a_scheduler_that_breaks_the_contract(tmp_path, capsys):
    (tmp_path / "lazy.py").write_text(LAZY)
    assert main(f"plan {SKEWED} {FOUR_SMS} --scheduler {tmp_path}/lazy.py:Lazy".split()) == 1
    assert "nobody gets tile 4" in capsys.readouterr().err


def test_plan_draws_one_case(tmp_path, capsys):
    assert main(f"plan --family few-tiles --svg {tmp_path}/plan.svg".split()) == 2
    assert "one case" in capsys.readouterr().err


@pytest.mark.parametrize("arch", ARCHES)
def test_the_holder_compiles(arch):
    with ck.dry_run(arch):
        ck.launch(crowded.hold, torch.zeros(32, dtype=torch.int32, device="meta"), 1000)
    assert any(b"%globaltimer" in x.ptx and arch.encode() in x.ptx for x in ck.runtime.jit._binaries.values())


@pytest.mark.gpu
@pytest.mark.exclusive
def test_dynamic_beats_persistent_on_a_crowded_gpu(capsys):
    assert main(["crowded"]) == 0
    assert float(rows_of(capsys.readouterr().out)["Dynamic"][-1]) >= 1.25
