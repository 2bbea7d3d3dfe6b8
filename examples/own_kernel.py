"""Your own kernel under our schedulers: column sums of ragged groups of rows, as for an MoE bias gradient."""

from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

import cute_kernels as ck
from cute_kernels.device import WarpWorker
from cute_kernels.schedulers import (
    Dynamic,
    Grouped,
    Offsets,
    Persistent,
    Scheduler,
    SplitK,
    StreamK,
    Tiling,
    Traced,
    Work,
    block_of,
)

# The sum is a row of ones times x: M is 1, a warp takes 32 columns, and K runs down the rows of a group.
TILING = Tiling.of(m=1, n=32, k=16)


class Summer(Traced):
    """A queue with no queue in it: the warp that pushes a record does the work at once."""

    def __init__(self, x: cute.Tensor, sums: cute.Tensor) -> None:
        self.x = x
        self.sums = sums

    @cute.jit
    def push(self, work: Work) -> None:
        block = work.tile.block
        rows = TILING.k.pieces(block.k, work.k_begin, work.k_count)
        column = block.n.begin + cute.arch.lane_idx()
        if column < block.n.end:
            total = Float32(0)
            for row in cutlass.range(rows.begin, rows.end):
                total += self.x[row, column]
            # Adding to zeros sums a tile's splits, so this kernel has no use for slots.
            cute.arch.atomic_add(self.sums.iterator + self.sums.layout((work.tile.group, column)), total)


@cute.kernel
def kernel(
    scheduler: cutlass.Constexpr[Scheduler],
    x: cute.Tensor,
    offs: cute.Tensor,
    sums: cute.Tensor,
    tickets: cute.Tensor,
) -> None:
    worker = WarpWorker(tickets.iterator.toint())
    table = SmemAllocator().allocate_tensor(Int32, cute.make_layout((3, 32)))
    sizes = Offsets(offs, "k", block_of(m=1, n=x.shape[1], k=x.shape[0]))
    scheduler.run(Grouped(TILING, sizes, table, worker), worker, Summer(x, sums))


@cute.jit
def launcher(
    scheduler: cutlass.Constexpr[Scheduler],
    x: cute.Tensor,
    offs: cute.Tensor,
    sums: cute.Tensor,
    tickets: cute.Tensor,
    workers: Int32,
    stream: Any,
) -> None:
    kernel(scheduler, x, offs, sums, tickets).launch(grid=(workers, 1, 1), block=(32, 1, 1), stream=stream)


def main(device: str) -> None:
    sizes = [3, 0, 400, 45]
    x = torch.randint(-2, 3, (sum(sizes), 80), device=device).float()
    offs = torch.tensor(sizes, device=device).cumsum(0)
    tickets = torch.zeros(1, dtype=torch.int32, device=device)
    for scheduler in Persistent(), Dynamic(), SplitK(3), StreamK():
        sums = torch.zeros(len(sizes), 80, device=device)
        ck.launch(launcher, scheduler, x, offs, sums, tickets, 5)
        assert torch.equal(sums, torch.stack([rows.sum(0) for rows in x.split(sizes)]))
        print(f"With {scheduler} on {device}, the sums are exact.")


if __name__ == "__main__":
    if torch.cuda.is_available():
        main("cuda")
    else:
        with ck.sim.simulate("sm_90a"):
            main("cpu")
