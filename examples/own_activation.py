"""A new activation: squared ReLU with a ceiling. It runs in the epilogue, on each fp32 sum."""

import cutlass.cute as cute
import torch
from cutlass import Float32

import cute_kernels as ck

CEILING = 100.0  # compiled in: the cache's key covers the function's source and the globals it names


@cute.jit
def squared_relu(x: Float32) -> Float32:
    y = Float32(0)
    if x > 0:
        y = cute.arch.fmin(x * x, CEILING)
    return y


def main(device: str) -> None:
    shapes = [(100, 64, 32), (7, 200, 96)]
    a = [torch.randint(-2, 3, (m, k), device=device).bfloat16() for m, _, k in shapes]
    b = [torch.randint(-2, 3, (k, n), device=device).bfloat16() for _, n, k in shapes]
    results = ck.grouped_gemm(a, b, activation=squared_relu)  # gemm and grouped_mm take it too
    for x, w, result in zip(a, b, results, strict=True):
        assert torch.equal(result.double(), (x.double() @ w.double()).relu().square().clamp(max=CEILING))
    print(f"On {device}, all {len(results)} groups are exact.")


if __name__ == "__main__":
    if torch.cuda.is_available():
        main("cuda")
    else:
        with ck.sim.simulate("sm_90a"):
            main("cpu")
