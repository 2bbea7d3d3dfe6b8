"""A language model's cross-entropy loss that never stores the logits.

A token's loss is the logsumexp of its logits, less the logit of its target. Both are reductions along a row,
so the product needs no result. The backward pass computes the logits again, a slice of the vocabulary at a
time, and stores only their gradient for that slice.
"""

import argparse
import contextlib
from typing import Any

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32
from torch import Tensor

import cute_kernels as ck
from cute_kernels.epilogues import Index, Read, Reduce, epilogue

SLICES = 8


@epilogue(
    result=False, target=Read("m"), word=Index("n"), lse=Reduce("m", "logsumexp"), hit=Reduce("m", "add")
)
@cute.jit
def loss_terms(x: Float32, target: Int32, word: Int32) -> dict[str, Float32]:
    hit = Float32(0)
    if word == target:
        hit = x
    return dict(lse=x, hit=hit)


@epilogue(target=Read("m"), word=Index("n"), lse=Read("m"), d_loss=Read("m"))
@cute.jit
def logit_gradient(x: Float32, target: Int32, word: Int32, lse: Float32, d_loss: Float32) -> Float32:
    slope = cute.math.exp(x - lse)  # the softmax
    if word == target:
        slope -= 1.0
    return slope * d_loss


class CrossEntropy(torch.autograd.Function):
    """Each token's loss, from x (tokens, hidden), w (vocabulary, hidden) and int32 targets."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, targets: Tensor) -> Tensor:
        lse, hit = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
        ck.gemm(x, w.mT, epilogue=loss_terms(target=targets, lse=lse, hit=hit))
        ctx.save_for_backward(x, w, targets, lse)
        return lse - hit

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor, None]:
        x, w, targets, lse = ctx.saved_tensors
        d_x, d_w = torch.zeros_like(x, dtype=torch.float32), torch.empty_like(w)
        for words, d_words in zip(w.chunk(SLICES), d_w.chunk(SLICES), strict=True):
            d_logits = ck.gemm(x, words.mT, epilogue=logit_gradient(target=targets, lse=lse, d_loss=d_loss))
            ck.gemm(d_logits, words, c=d_x, out=d_x)
            ck.gemm(d_logits.mT, x, out=d_words)
            targets = targets - len(words)  # `word` counts from the slice's start
        return d_x.to(x.dtype), d_w, None


def compare(tokens: int, hidden: int, vocabulary: int, device: str) -> None:
    x = torch.randn(tokens, hidden, device=device).bfloat16().requires_grad_()
    w = (2 * torch.randn(vocabulary, hidden, device=device) / hidden**0.5).bfloat16().requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=device)
    ours = CrossEntropy.apply(x, w, targets.int())
    theirs = torch.nn.functional.cross_entropy(x.float() @ w.float().mT, targets, reduction="none")
    found, expected = ([loss, *torch.autograd.grad(loss.mean(), (x, w))] for loss in (ours, theirs))
    print("relative difference from torch in fp32")
    for name, one, other in zip(("loss", "x.grad", "w.grad"), found, expected, strict=True):
        print(f"{name:6}  {(one.float() - other).norm() / other.float().norm():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--simulate", action="store_true", help="run a tiny loss in the simulator")
    simulate = parser.parse_args().simulate
    torch.manual_seed(0)
    with ck.sim.simulate("sm_90a") if simulate else contextlib.nullcontext():
        if simulate:
            compare(tokens=24, hidden=32, vocabulary=192, device="cpu")
        else:
            compare(tokens=4096, hidden=2048, vocabulary=32000, device="cuda")


if __name__ == "__main__":
    main()
