"""A range of K for each tile: L @ B for a lower-triangular L sums only up to the diagonal, half the work."""

import torch
from cutlass import Int32
from torch import Tensor

import cute_kernels as ck
from cute_kernels.bench.timing import CudaClock, median_times
from cute_kernels.schedulers import Dense, Dynamic, Scheduler, Span, StreamK, Tile


class UpToTheDiagonal(Dense):
    def k_steps(self, tile: Tile) -> tuple[int, Int32]:
        """Row i of L is zero after column i, so a tile's last row says where its sums end."""
        return 0, self.tiling.k.count(Span(Int32(0), tile.block.m.end))

    def place(self, index: Int32) -> tuple[Int32, Int32]:
        """From the bottom up, so that the shallow tiles come last and fill the gaps."""
        row, column = super().place(index)
        return self.tiling.m.count(self.block.m) - 1 - row, column


def triangular_product(lower: Tensor, b: Tensor, scheduler: Scheduler) -> Tensor:
    """The tiles on the diagonal are multiplied whole, so `lower` must hold its zeros there."""
    config = ck.Config(tile=(128, 256, 64), cluster=(2, 1), space=UpToTheDiagonal)
    out = lower.new_empty(len(lower), b.shape[1])  # this space keeps every tile, so none needs zeroing
    return ck.gemm(lower, b, scheduler=scheduler, config=config, out=out)


def main(device: str) -> None:
    full, b = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in ((520, 520), (520, 72)))
    lower = full.tril()
    expected = (lower.double() @ b.double()).bfloat16()
    lower[:256, 256:] = torch.nan  # which is never read
    for scheduler in Dynamic(), StreamK():
        assert torch.equal(triangular_product(lower, b, scheduler), expected)
        print(f"With {scheduler} on {device}, the product is exact.")


def compare(size: int = 8192) -> None:
    full, b = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    lower = full.tril()
    calls = {
        "dense": [lambda: ck.gemm(full, b.mT)],
        "triangular": [lambda: triangular_product(lower, b.mT, Dynamic())],
    }
    for name, us in median_times(CudaClock(), calls).items():
        print(f"{name}: {us:.0f} us")


if __name__ == "__main__":
    ck.schedulers.check(StreamK(), space=UpToTheDiagonal, problems=20)
    if torch.cuda.is_available():
        main("cuda")
        compare()
    else:
        for arch in "sm_90a", "sm_100a":
            with ck.sim.simulate(arch):
                main("cpu")
