"""Hooks wait before a tile's loads, and announce its stores."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import ARCHES, DEEP, WIDE, Case, Size, assert_exact, multiply, reference, streams
from support.authored import Counting, Waiting

import cute_kernels as ck
from cute_kernels.schedulers import Hooks, Persistent, mutable


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        (Case(form="pingpong-pair", scheduler="dynamic"), WIDE),
        (Case("ragged-m", form="pair-m", scheduler="stream-k", gather=True), DEEP),
        (Case("batched", form="swapped-cluster-k", scheduler="split-k", out="odd-row"), DEEP),
    ],
    ids=lambda x: str(x) if isinstance(x, Case) else "",
)
@pytest.mark.sanitizer
def test_each_tile_is_announced_once(chip, case, sizes):
    counts = chip.indices([[0, 0]] * 400)
    for turn in 1, 2:  # the first leaves the counters at zero
        result = case.check(chip, sizes, config=case.config(chip, hooks=Counting(counts)))
        calls, elements = counts.T.tolist()
        tiles = 400 - calls.count(0)
        assert calls[:tiles] == [turn] * tiles
        assert sum(elements) == turn * int(result.isnan().logical_not().sum())


@dataclass(frozen=True)
class Chained(Hooks):
    """Each row of tiles waits until the row above it is complete."""

    done: torch.Tensor = mutable()
    width: int = 0

    def before_loads(self, tile, worker):
        worker.wait(self.done, tile.block.m.begin // 128, self.width)

    def after_stores(self, tile, worker):
        worker.signal(self.done, tile.block.m.begin // 128 + 1, tile.block.n.end - tile.block.n.begin)


def test_a_tile_reads_what_the_tiles_that_it_waited_for_stored(chip):
    """A is the output itself, 128 rows earlier. The host would refuse that, so its check is turned off."""
    steps, width = chip.size((40, 2048), (4, 128))
    rows = chip.nans(128 * (steps + 1), width, layout="packed")
    rows[:128] = chip.integers(128, width)
    shift = torch.eye(width, device=chip.device).roll(1, 1).bfloat16().mT.contiguous().mT
    done = chip.indices([width] + [0] * steps)
    config = Case().config(chip, hooks=Chained(done, width))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cute_kernels.frontend.plan.overwritten", lambda *arguments: [])
        ck.gemm(rows[:-128], shift, out=rows[128:], scheduler=Persistent(order="m", band=1), config=config)
    assert_exact(rows, torch.cat([rows[:128].roll(step, 1) for step in range(steps + 1)]))


def test_a_product_waits_for_another_stream(gpu):
    call = Case("batched").arguments(gpu, Size(520, 264, 328, (0,) * 3))
    expected, values = reference(**call), call["a"].clone()
    flags = gpu.indices([2] * 3)
    call["config"] = dataclasses.replace(call["config"], sm_count=8, hooks=Waiting(flags))
    square = gpu.integers(4096, 4096, layout="packed")
    multiply(**call), ck.gemm(square, square.mT)  # loading a kernel may wait for those that run
    call["a"][0].copy_(values[0]), flags[0].fill_(2), torch.cuda._sleep(1)
    call["a"].fill_(torch.nan), flags.fill_(1)
    first, second = streams.side_streams(2)
    with torch.cuda.stream(first):
        streams.stall()
        for group in 2, 0, 1:
            call["a"][group].copy_(values[group])
            flags[group].fill_(2)
    with torch.cuda.stream(second):
        result = multiply(**call)
        ck.gemm(square, square.mT)  # started early, it would take the SMs that the flags' writer needs
    torch.cuda.synchronize()
    assert_exact(result, expected)


@pytest.mark.parametrize("arch", ARCHES)
def test_the_next_launch_does_not_start_early_on_the_sms_that_hooks_leave_free(arch):
    a, flags = torch.empty(64, 64, dtype=torch.bfloat16, device="meta"), torch.zeros(1, dtype=torch.int32)
    with ck.dry_run(arch, compile=False) as choices:
        for hooks in None, Waiting(flags), Counting(flags.new_zeros(1, 2)):
            ck.gemm(a, a.mT, scheduler=Persistent(), config=ck.Config((128, 64, 64), (1, 1), hooks=hooks))
    assert ["launch_dependents" in choice.kernel.ptx for choice in choices] == [True, False, False]


def test_hooks_leave_the_choice_of_a_kernel_alone():
    a, flags = torch.empty(3000, 4096, dtype=torch.bfloat16, device="meta"), torch.zeros(1, dtype=torch.int32)
    with ck.dry_run(compile=False) as choices:
        ck.gemm(a, a.mT)
        ck.gemm(a, a.mT, config=ck.Config(hooks=[Waiting(flags), Counting(flags.new_zeros(9, 2))]))
    plain, hooked = choices
    assert dataclasses.replace(hooked.spec, hooks=()) == plain.spec and len(hooked.spec.hooks) == 2


def test_nothing_is_copied_before_the_wait():
    a, config = torch.ones(64, 64, dtype=torch.bfloat16), ck.Config(hooks=Waiting(torch.zeros(1).int()))
    with ck.dry_run(compile=False):
        odd = torch.empty(64, 65, dtype=torch.bfloat16, device="meta")[:, 1:]
        with pytest.raises(ValueError, match="a has a layout that TMA cannot read"):
            ck.gemm(odd, odd.clone(), config=config)
        with pytest.raises(ValueError, match="takes no hook before_loads"):
            ck.grouped_gemm([odd], [odd], config=config)
    with ck.sim.simulate("sm_90a"):
        with pytest.raises(ValueError, match="a shares memory with out"):
            ck.gemm(a, a.clone(), out=a, config=config)
        with pytest.raises(ValueError, match="a has negative strides"):
            ck.gemm(np.ones((64, 64), np.float16)[::-1], a.half(), config=config)
        with torch.autocast("cpu"), pytest.raises(ValueError, match="not of autocast's type"):
            ck.gemm(a.float(), a, config=config)


def test_the_backward_pass_runs_no_hook(hopper):
    a, b = hopper.integers(128, 64).clone().requires_grad_(), hopper.integers(64, 64, layout="column")
    counts = hopper.indices([[0, 0]])
    config = Case().config(hopper, hooks=Counting(counts))
    ck.gemm(a, b, activation="silu", config=config).sum().backward()
    assert counts.tolist() == [[1, 128 * 64]] and a.grad.isfinite().all()


@dataclass(frozen=True)
class Misspelt(Hooks):
    def before_load(self, tile, worker): ...


@dataclass(frozen=True)
class HalfMisspelt(Waiting):
    def after_store(self, tile, worker): ...


@pytest.mark.parametrize(
    ("hooks", "error", "words"),
    [
        (Persistent(), TypeError, "must be instances of"),
        (Misspelt(), TypeError, "must override before_loads"),
        (HalfMisspelt(torch.zeros(1).int()), TypeError, "after_store, which is never called"),
        (Waiting(torch.zeros(1).int(), seconds=0), ValueError, "seconds must be"),
    ],
)
def test_a_wrong_hook_is_named(hooks, error, words):
    a = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
    with ck.dry_run(), pytest.raises(error, match=words):
        ck.gemm(a, a, config=ck.Config(hooks=hooks))
