"""A space with data: only the output blocks in a list on the device are computed, and the rest are zero."""

from dataclasses import dataclass

import torch
from cutlass import Int32
from torch import Tensor

import cute_kernels as ck
from cute_kernels.bench.timing import CudaClock, median_times
from cute_kernels.schedulers import Block, Dense, Product, SpaceBuilder, StreamK, Tiling


class Listed(Dense):
    def __init__(self, blocks: Tensor, tiling: Tiling, whole: Block, groups: Int32 | int) -> None:
        self.blocks = blocks
        super().__init__(tiling, whole, groups)

    def count(self) -> Int32:
        return self.blocks.shape[0]

    def place(self, index: Int32) -> tuple[Int32, Int32]:
        return self.blocks[index, 0], self.blocks[index, 1]


@dataclass(frozen=True)
class BlockSparse(SpaceBuilder):
    blocks: Tensor  # int32, (count, 2): the row and the column of each block

    def build(self, tiling: Tiling, block: Block, groups: Int32 | int) -> Listed:
        return Listed(self.blocks, tiling, block, groups)

    def bound(self, rows: int, columns: int) -> int:
        return len(self.blocks)


def sparse_product(a: Tensor, b: Tensor, blocks: Tensor, out: Tensor | None = None) -> Tensor:
    """A block is a cluster's tile of 256 x 256: two CTAs, one above the other."""
    config = ck.Config(tile=(128, 256, 64), cluster=(2, 1), space=BlockSparse(blocks))
    return ck.gemm(a, b, config=config, out=out)


def random_mask(side: int, share: float, device: str) -> Tensor:
    return (torch.randperm(side * side, device=device) < share * side * side).view(side, side)


def main(device: str) -> None:
    a, b = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in ((520, 64), (64, 600)))
    for share in 0.25, 0.5:  # the second list compiles nothing
        mask = random_mask(3, share, device)
        kept = mask.repeat_interleave(256, 0).repeat_interleave(256, 1)[:520, :600]
        result = sparse_product(a, b, mask.nonzero().int())
        assert torch.equal(result.double(), a.double() @ b.double() * kept)
        print(f"With {int(mask.sum())} of 9 blocks on {device}, the product is exact.")


def compare(size: int = 8192) -> None:
    a, b, out = torch.randn(3, size, size, device="cuda", dtype=torch.bfloat16)
    blocks = random_mask(size // 256, 0.25, "cuda").nonzero().int()
    calls = {
        "dense": lambda: ck.gemm(a, b.mT),
        "a quarter": lambda: sparse_product(a, b.mT, blocks),
        "a quarter, into out": lambda: sparse_product(a, b.mT, blocks, out),
    }
    for name, us in median_times(CudaClock(), {name: [call] for name, call in calls.items()}).items():
        print(f"{name}: {us:.0f} us")


if __name__ == "__main__":
    space = BlockSparse(random_mask(8, 0.25, "cpu").nonzero().int())
    ck.schedulers.check(StreamK(), Product(2048, 2048, 512, space=space), tiling=Tiling.of(256, 256, 64))
    if torch.cuda.is_available():
        main("cuda")
        compare()
    else:
        for arch in "sm_90a", "sm_100a":
            with ck.sim.simulate(arch):
                main("cpu")
