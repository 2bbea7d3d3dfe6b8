"""Transformer MLP blocks in two products each, with the RMSNorm, the gate and the residual folded in.

    x = x + (silu(n @ gate) * (n @ up)) @ down,  where  n = x / rms(x) * weight

The norm's weight scales K, so it goes into the matrices, once. Its 1 / rms scales a row, so it can wait until
after the product. And the sums of squares come from the product that wrote x: that of the block before.
"""

import argparse
import contextlib

import cutlass.cute as cute
import torch
import torch.nn.functional as F
from cutlass import Float32
from torch import Tensor

import cute_kernels as ck
from cute_kernels.epilogues import Read, Reduce, epilogue, silu

EPSILON = 1e-6


@epilogue(pair="halves", squares=Read("m"), hidden=Read(""))
@cute.jit
def norm_and_gate(gate: Float32, up: Float32, squares: Float32, hidden: Float32) -> Float32:
    """Columns j and N / 2 + j arrive together, with their row's entry of `squares`."""
    scale = cute.math.rsqrt(squares / hidden + EPSILON)
    return silu(gate * scale) * (up * scale)


@epilogue(residual=Read("mn"), squares=Reduce("m", "add"))
@cute.jit
def add_and_measure(x: Float32, residual: Float32) -> tuple[Float32, dict[str, Float32]]:
    """The reduction keeps the axis m, so it sums along each row."""
    y = x + residual
    return y, dict(squares=y * y)


def block(x: Tensor, squares: Tensor, gate_up: Tensor, down: Tensor) -> None:
    """Updates x and its rows' sums of squares in place. `gate_up` holds the norm's weight."""
    h = ck.gemm(x, gate_up.mT, epilogue=norm_and_gate(squares=squares, hidden=x.shape[1]))
    ck.gemm(h, down.mT, out=x, epilogue=add_and_measure(residual=x, squares=squares))


def block_in_torch(x: Tensor, weight: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.linear(F.rms_norm(x, weight.shape, weight, EPSILON), gate_up).chunk(2, dim=1)
    return x + F.linear(F.silu(gate) * up, down)


def compare(tokens: int, hidden: int, width: int, device: str) -> None:
    x = 3 * torch.randn(tokens, hidden, device=device).bfloat16()
    expected = x.float()
    squares = expected.square().sum(1)  # only the first block needs this pass
    print("relative difference from torch in fp32")
    for index in range(3):
        weight = torch.rand(hidden, device=device) + 0.5
        gate_up = torch.randn(2 * width, hidden, device=device) / hidden**0.5
        down = 4 * torch.randn(hidden, width, device=device) / width**0.5
        block(x, squares, (gate_up * weight).bfloat16(), down.bfloat16())
        expected = block_in_torch(expected, weight, gate_up, down)
        print(f"block-{index}  {(x - expected).norm() / expected.norm():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--simulate", action="store_true", help="run tiny blocks in the simulator")
    simulate = parser.parse_args().simulate
    torch.manual_seed(0)
    with ck.sim.simulate("sm_90a") if simulate else contextlib.nullcontext():
        if simulate:
            compare(tokens=24, hidden=32, width=48, device="cpu")
        else:
            compare(tokens=4096, hidden=2048, width=6144, device="cuda")


if __name__ == "__main__":
    main()
