"""Mistakes in a scheduler that show before it runs get an error that names the rule."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest
import torch
from support import Case, Size

import cute_kernels as ck
from cute_kernels.device import WarpWorker
from cute_kernels.schedulers import Persistent, Product, Scheduler, Work, check, plan

TILE = ck.Config((64, 16, 64), (1, 1), pingpong=False, swap_ab=False)


@dataclass(frozen=True)
class Mistaken(Scheduler):
    mistake: str

    @cute.jit
    def run(self, space, worker, queue):
        first = cute.arch.block_idx()[0] if cutlass.const_expr(self.mistake == "block") else worker.index
        for index in cutlass.range(first, space.tiles, worker.count):
            tile = space.tile(index)
            if cutlass.const_expr(self.mistake == "no slots"):
                queue.push(Work(tile, 0, 1, 2 * index, 0, 2))
                queue.push(Work(tile, 1, tile.depth - 1, 2 * index, 1, 2))
            else:
                queue.push(tile if cutlass.const_expr(self.mistake == "tile") else Work.whole(tile))


@dataclass(frozen=True)
class Queued(Persistent):
    depth: int = 4

    @property
    def lookahead(self):
        return self.depth


def compile_with(scheduler):
    a = torch.empty(64, 256, dtype=torch.bfloat16, device="meta")
    with ck.dry_run():
        ck.gemm(a, a.mT, scheduler=scheduler, config=TILE)


@pytest.mark.parametrize("use", [compile_with, check])
def test_pushing_a_tile(use):
    with pytest.raises(TypeError, match=r"Work\.whole\(tile\), not a Tile"):
        use(Mistaken("tile"))


def test_cutting_tiles_without_slots():
    with pytest.raises(ValueError, match=r"2 splits, but its slots\(\) is 0"):
        compile_with(Mistaken("no slots"))


def test_reading_the_hardware_on_the_host():
    with pytest.raises(ValueError, match=r"only a GPU has.*worker"):
        check(Mistaken("block"))
    assert len(plan(Mistaken("none"), Product(256, 256, 64), workers=2).work[0]) == 2


@pytest.mark.parametrize("depth", [0, -1, 257, 2.0])
def test_a_lookahead_out_of_range(depth):
    with pytest.raises((TypeError, ValueError), match="lookahead of scheduler Queued"):
        compile_with(Queued(depth=depth))


@pytest.mark.filterwarnings("ignore:This static loop")
@pytest.mark.parametrize(("depth", "form"), [(1, "pingpong"), (256, "single")])
def test_a_lookahead_at_either_end_of_its_range(simulated, depth, form):
    Case(form=form).check(simulated, Size(1100, 72, 72), scheduler=Queued(depth=depth))


@cute.kernel
def draw(tickets: cute.Tensor):
    WarpWorker(tickets.iterator.toint(), ctas=2).ticket(cutlass.Int32(2))


@cute.jit
def draw_in_pairs(tickets: cute.Tensor, stream):
    draw(tickets).launch(grid=(2, 1, 1), block=(32, 1, 1), cluster=(2, 1, 1), stream=stream)


def test_tickets_in_a_cluster_without_a_mailbox():
    with ck.dry_run(), pytest.raises(ValueError, match="must get the same ticket"):
        ck.launch(draw_in_pairs, torch.empty(1, dtype=torch.int32, device="meta"))
