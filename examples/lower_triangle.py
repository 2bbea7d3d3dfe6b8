"""A new space: only the tiles of A @ A.T that touch its lower triangle. Every scheduler works on it."""

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32

import cute_kernels as ck
from cute_kernels.schedulers import Dense, Persistent, Product, StreamK


class LowerTriangle(Dense):
    """Row by row, each up to the tile that holds the diagonal. Tiles need not be square."""

    @cute.jit
    def count(self) -> Int32:
        tiles = Int32(0)
        for row in range(self.tiling.m.count(self.block.m)):
            tiles += self.width(row)
        return tiles

    @cute.jit
    def place(self, index: Int32) -> tuple[Int32, Int32]:
        row, column = Int32(0), index
        while column >= self.width(row):
            column -= self.width(row)
            row += 1
        return row, column

    def width(self, row: Int32) -> Int32:
        """How many tiles it takes to reach the diagonal in the last line of a row of tiles."""
        lines = self.tiling.m.pieces(self.block.m, row)
        return self.tiling.n.count(self.block.n._replace(end=cutlass.min(lines.end, self.block.n.end)))


def main(device: str) -> None:
    a = torch.randint(-2, 3, (272, 192), device=device).bfloat16()
    expected = (a.double() @ a.double().mT).tril()
    for scheduler in Persistent(), StreamK():
        gram = torch.full((272, 272), torch.nan, device=device)
        ck.gemm(
            a,
            a.mT,
            out=gram,
            scheduler=scheduler,
            config=ck.Config((128, 128, 64), (1, 1), space=LowerTriangle),
        )
        assert torch.equal(gram.tril().double(), expected)
        assert gram[:128, 128:].isnan().all()
        print(f"With {scheduler} on {device}, the triangle is exact and the other tiles are untouched.")


if __name__ == "__main__":
    for space in Dense, LowerTriangle:
        plan = ck.schedulers.plan(StreamK(), Product(8192, 8192, 4096, space=space), workers=132)
        print(f"{space.__name__} has {len(plan.tiles)} tiles.")

    if torch.cuda.is_available():
        main("cuda")
    else:
        with ck.sim.simulate("sm_90a"):
            main("cpu")
