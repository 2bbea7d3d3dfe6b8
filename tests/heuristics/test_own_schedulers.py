"""The choice of a kernel asks a scheduler or a space about itself, and never looks at its class."""

import dataclasses
import inspect
import runpy
import signal
from pathlib import Path

import cutlass
import cutlass.cute as cute
import numpy as np
import pytest
import torch
from support import Case, Size, assert_exact, multiply, reference

import cute_kernels as ck
from cute_kernels.runtime import targets
from cute_kernels.schedulers import Dense, Dynamic, HeavyFirst, Persistent, Scheduler, SplitK, StreamK, Work
from cute_kernels.schedulers.checker.count import count_tiles

EXAMPLES = Path(__file__).parents[2] / "examples"
SHAPES = [(1, 4096, 4096), (640, 1280, 512), (1536, 1536, 8192), (8192, 4096, 1024)]


@dataclasses.dataclass(frozen=True)
class Backwards(Scheduler):
    @cute.jit
    def run(self, space, worker, queue):
        for index in cutlass.range(worker.index, space.tiles, worker.count):
            queue.push(Work.whole(space.tile(space.tiles - 1 - index)))


@dataclasses.dataclass(frozen=True)
class DrawsUnannounced(Persistent):
    def run(self, space, worker, queue):
        Dynamic().run(space, worker, queue)


@dataclasses.dataclass(frozen=True)
class CutsUnannounced(Scheduler):
    def slots(self, workers, tiles):
        return 2 * workers

    def run(self, space, worker, queue):
        StreamK().run(space, worker, queue)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(scheduler):
    with ck.dry_run(compile=False) as choices:
        for m, n, k in SHAPES:
            ck.gemm(empty(m, k), empty(n, k).mT, scheduler=scheduler)
            ck.grouped_mm(
                empty(m, k), empty(8, n, k).mT, offs=empty(8, dtype=torch.int32), scheduler=scheduler
            )
    return [(x.config, x.workers, x.quota, x.ctas, x.slots, x.partial_bytes, x.rows) for x in choices]


@pytest.mark.parametrize(
    "original", [Persistent(), Dynamic(), HeavyFirst(), SplitK(3), SplitK(5000), StreamK()], ids=repr
)
def test_a_copy_and_a_subclass_get_the_originals_launch(original, tmp_path):
    kind, fields = type(original), dataclasses.asdict(original)
    source = inspect.getsource(inspect.getmodule(kind)).replace("from .", "from cute_kernels.schedulers.")
    (tmp_path / "mine.py").write_text(source)
    copy = runpy.run_path(str(tmp_path / "mine.py"))[kind.__name__]
    subclass = dataclasses.dataclass(frozen=True)(type("Mine", (kind,), {}))
    assert not issubclass(copy, kind)
    assert launches(copy(**fields)) == launches(subclass(**fields)) == launches(original)


def test_a_scheduler_that_declares_nothing_is_taken_for_a_static_one():
    assert launches(Backwards()) == launches(Persistent()) != launches(Dynamic())


@pytest.mark.parametrize(("name", "value"), [("load_balancing", "streamk"), ("equal_splits", 0)])
def test_a_wrong_declaration_is_refused(name, value):
    mine = dataclasses.dataclass(frozen=True)(type("Mine", (Backwards,), {name: value}))
    with pytest.raises(ValueError, match=f"{name} of scheduler Mine must be"):
        launches(mine())


@pytest.mark.parametrize("simulated", ["sm_90a"], indirect=True)
@pytest.mark.parametrize(
    ("scheduler", "sm_count", "remapped", "needs_zeros"),
    [
        (Backwards(), 4, False, False),
        (DrawsUnannounced(), 4, False, True),
        (DrawsUnannounced(), 132, True, True),
        (CutsUnannounced(), 132, False, True),
    ],
    ids=str,
)
def test_a_launch_gets_zeroed_memory_if_it_needs_any(
    simulated, monkeypatch, scheduler, sm_count, remapped, needs_zeros
):
    config = ck.Config((64, 16, 64), (1, 1), pingpong=False, swap_ab=False)
    call = Case().arguments(simulated, Size(640, 112, 64)) | {"config": config, "scheduler": scheduler}
    expected, asked = reference(**call), []
    with simulated.simulating(sm_count=sm_count):
        target = targets.target_of(call["a"])
        zeros = target.zeros
        monkeypatch.setattr(target, "zeros", lambda size: asked.append(size) or zeros(size))
        for _ in range(2):  # the second finds the counters as the first has left them
            call["out"].zero_()
            assert_exact(multiply(**call), expected)
    with ck.dry_run(sm_count=sm_count, compile=False) as choices:
        ck.gemm(empty(640, 64), empty(112, 64).mT, config=config, scheduler=scheduler)
    assert (choices[0].remapped, bool(asked)) == (remapped, needs_zeros)


class DeviceOnly(Dense):
    def count(self):
        return cute.arch.shuffle_sync(super().count(), 0)


def gram(space):
    with ck.dry_run(compile=False) as choices:
        ck.gemm(empty(2048, 16384), empty(2048, 16384).mT, config=ck.Config(space=space, shrink=False))
    return choices[0]


def test_a_space_that_skips_tiles_is_rated_by_those_it_keeps():
    space = runpy.run_path(str(EXAMPLES / "lower_triangle.py"))["LowerTriangle"]
    whole, half = gram(None), gram(space)
    product = ck.schedulers.Product(2048, 2048, 16384, space=space)
    planned = ck.schedulers.plan(half.scheduler, product, half.workers, half.spec.tiling)
    assert f" {planned.waves:.2f} waves" in half.reason
    # One wave of the whole product's tiles would leave half of the SMs idle.
    assert (half.spec.tile, half.scheduler) != (whole.spec.tile, whole.scheduler)


def test_a_space_that_cannot_be_counted_is_rated_as_dense():
    assert gram(DeviceOnly).reason == gram(None).reason


PART = 1


class Some(ck.schedulers.Dense):
    def count(self):
        return super().count() // PART


def test_the_choice_follows_a_value_that_a_space_reads(monkeypatch):
    whole = gram(Some).spec.tile
    monkeypatch.setitem(globals(), "PART", 16)
    assert gram(Some).spec.tile != whole


def test_a_space_is_counted_though_the_process_ignores_its_children():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert count_tiles(Some, np.array([[256, 512, 64, 128, 128, 64]])).tolist() == [8]
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_gpu_counts_a_space_as_a_dry_run_does(gpu):
    a = gpu.ones(64, 64)
    assert_exact(ck.gemm(a, a.mT, config=ck.Config(space=Some)), reference(a, a.mT))
    assert count_tiles(Some, np.array([[256, 512, 64, 128, 128, 64]])).tolist() == [8]


@dataclasses.dataclass(frozen=True)
class Choosy(Persistent):
    def slots(self, workers, tiles):
        assert tiles in (1, 1024)
        return 0


def test_a_scheduler_may_refuse_sizes_that_the_call_does_not_have():
    with ck.dry_run(compile=False) as choices:
        ck.gemm(empty(8, 64), empty(64, 64), scheduler=Choosy(), config=ck.Config(tile=(128, 64, 64)))
    assert choices[0].workers == 1
