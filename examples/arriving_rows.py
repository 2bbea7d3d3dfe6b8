"""Hooks: a product starts on rows of A as another stream copies them in, and announces finished rows."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.schedulers import FieldAccess, Hooks, Persistent, Tile, mutable

CHUNK = 512  # rows for each flag: a multiple of a cluster's 256, so that no tile has two


@dataclass(frozen=True)
class Streaming(Hooks):
    arrived: Tensor  # int32: 1 once a chunk of A is there
    finished: Tensor = mutable()  # int32: the elements of a chunk of the result that have been stored

    def before_loads(self, tile: Tile, worker: FieldAccess) -> None:
        worker.wait(self.arrived, tile.block.m.begin // CHUNK)

    def after_stores(self, tile: Tile, worker: FieldAccess) -> None:
        m, n, _ = tile.block
        worker.signal(self.finished, m.begin // CHUNK, (m.end - m.begin) * (n.end - n.begin))


def multiply(a: Tensor, b: Tensor, hooks: Streaming) -> Tensor:
    config = ck.Config(tile=(128, 256, 64), cluster=(2, 1), hooks=hooks)
    return ck.gemm(a, b, scheduler=Persistent(order="m", band=2), config=config)  # chunk by chunk


def overlapped(host: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The product fills every SM while it waits, so the rows and flags come by copies, which need none."""
    a = torch.empty_like(host, device=b.device)
    arrived, finished = torch.zeros(2, -(-len(a) // CHUNK), dtype=torch.int32, device=b.device)
    one = torch.ones(1, dtype=torch.int32, pin_memory=b.is_cuda)
    here = torch.cuda.current_stream() if b.is_cuda else None
    copier = torch.cuda.Stream() if here else None  # the simulator has no streams, and copies at once
    if copier and here:
        copier.wait_stream(here)
    with torch.cuda.stream(copier):
        for target, source, flag in zip(a.split(CHUNK), host.split(CHUNK), arrived.split(1), strict=True):
            target.copy_(source, non_blocking=True)
            flag.copy_(one, non_blocking=True)
    return multiply(a, b, Streaming(arrived, finished)), finished


def main(device: str) -> None:
    host, b = (torch.randint(-2, 3, shape).bfloat16() for shape in ((1100, 64), (64, 72)))
    result, finished = overlapped(host.pin_memory() if device == "cuda" else host, b.to(device))
    assert torch.equal(result.cpu().double(), host.double() @ b.double())
    assert finished.tolist() == [512 * 72, 512 * 72, 76 * 72]
    print(f"On arriving rows, the product on {device} is exact.")


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start)


def compare(size: int = 8192) -> None:
    b = torch.randn(size, size, device="cuda", dtype=torch.bfloat16).mT
    host = torch.randn_like(b.mT).cpu().pin_memory()
    calls = {
        "copy alone": lambda: host.to("cuda", non_blocking=True),
        "copy, then multiply": lambda: ck.gemm(host.to("cuda", non_blocking=True), b),
        "overlapped": lambda: overlapped(host, b),
    }
    torch.testing.assert_close(overlapped(host, b)[0], ck.gemm(host.cuda(), b), rtol=0.02, atol=0.5)
    for name, call in calls.items():
        print(f"{name}: {statistics.median(microseconds(call) for _ in range(15)):.0f} us")


if __name__ == "__main__":
    if torch.cuda.is_available():
        main("cuda")
        compare()
    else:
        for arch in "sm_90a", "sm_100a":
            with ck.sim.simulate(arch):
                main("cpu")
