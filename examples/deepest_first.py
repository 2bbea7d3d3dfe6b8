"""A new scheduler: the groups with the deepest K go first, so that short tiles fill in at the end."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32

import cute_kernels as ck
from cute_kernels.schedulers import Product, Queue, Scheduler, Space, Work, Worker


@dataclass(frozen=True)
class DeepestFirst(Scheduler):
    """Takes the groups by falling depth, and hands out their tiles by ticket."""

    @cute.jit
    def run(self, space: Space, worker: Worker, queue: Queue) -> None:
        draws = space.tiles + worker.count  # each worker's last ticket is past the end
        ticket = worker.ticket(draws)
        passed, depth = Int32(0), space.deepest
        while ticket < space.tiles:
            shallower = Int32(0)
            for index in cutlass.range(space.groups):
                group = space.group(index)
                if group.depth == depth:
                    while ticket < passed + group.tiles:
                        queue.push(Work.whole(space.tile(group.first + ticket - passed)))
                        ticket = worker.ticket(draws)
                    passed += group.tiles
                elif group.depth < depth:
                    shallower = cutlass.max(shallower, group.depth)
            depth = shallower


def main(device: str) -> None:
    sizes = [70, 0, 130, 64, 600]
    offs = torch.tensor(sizes, device=device).cumsum(0)
    dy, x = (torch.randint(-2, 3, (sum(sizes), 64), device=device).bfloat16() for _ in range(2))
    dw = ck.grouped_mm(dy.mT, x, offs=offs, scheduler=DeepestFirst(), out_dtype=torch.float32)
    expected = [a.double().mT @ b.double() for a, b in zip(dy.split(sizes), x.split(sizes), strict=True)]
    assert torch.equal(dw.double(), torch.stack(expected))
    print(f"The weight gradient is exact on {device}.")


if __name__ == "__main__":
    ck.schedulers.check(DeepestFirst())
    skewed = Product(512, 512, 8192, offs=[512, 1024, 2048, 3072, 8192], axis="k")
    for scheduler in ck.schedulers.Persistent(), DeepestFirst():
        print(f"{scheduler} has balance {ck.schedulers.plan(scheduler, skewed, workers=28).balance:.2f}.")

    if torch.cuda.is_available():
        main("cuda")
    else:
        for arch in "sm_90a", "sm_100a":
            with ck.sim.simulate(arch):
                main("cpu")
