"""An epilogue with every kind of gradient, which several tests share so that they share its kernels."""

import cutlass.cute as cute
import torch

from cute_kernels.epilogues import Read, Reduce, epilogue


@epilogue(saved=Read("mn"), scale=Read("n"), shift=Read(""), d_sums=Read("m"), d_scale=Reduce("n", "add"))
@cute.jit
def affine_backward(x, saved, scale, shift, d_sums):
    d_y = x + d_sums
    return d_y * scale, dict(d_scale=d_y * (saved + shift))


@epilogue(scale=Read("n"), shift=Read(""), sums=Reduce("m", "add"), backward=affine_backward)
@cute.jit
def affine(x, scale, shift):
    y = (x + shift) * scale
    return y, dict(sums=y)


def affine_in_torch(x, scale, shift, live=True):
    y = (x + shift) * scale * live
    return y, y.movedim(-2, 0).flatten(1).sum(1)


def leaves(chip, *shapes, most=1):
    return [chip.integers(*x, most=most, layout="packed").detach().requires_grad_() for x in shapes]


def assert_near(found, expected):
    """As near as a few roundings to bf16 leave them."""
    for x, y in zip(found, expected, strict=True):
        assert x.shape == y.shape
        assert torch.dist(x.double(), y.double()) < 0.01 * y.double().norm()
