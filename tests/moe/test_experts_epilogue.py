"""An epilogue as the activation of the experts layer."""

import pytest
import torch
from support.differentiable import assert_near, leaves

import cute_kernels as ck
from cute_kernels.epilogues import Read, Reduce, epilogue, swiglu


@epilogue(saved=Read("mn"), gain=Read("gn"), d_gain=Reduce("gn", "add"))
def amplify_backward(x, saved, gain):
    return x * gain, dict(d_gain=x * saved)


@epilogue(gain=Read("gn"), backward=amplify_backward)
def amplify(x, gain):
    return x * gain


def layer(ids, x, weights, up, down, bias, gain):
    activation = [swiglu(pair="adjacent"), amplify(gain=gain)]
    return ck.moe.experts(x, ids, weights, up.mT, down.mT, up_bias=bias, activation=activation)


def in_torch(ids, *given):
    x, weights, up, down, bias, gain = (each.double() for each in given)
    z = torch.einsum("th,tkwh->tkw", x, up[ids]) + bias[ids]
    h = torch.nn.functional.silu(z[..., ::2]) * z[..., 1::2] * gain[ids]
    return torch.einsum("tkw,tkhw,tk->th", h, down[ids], weights * (ids >= 0))


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_both_passes_follow_torch(hopper, compiled):
    given = leaves(hopper, (13, 32), (13, 2), (4, 32, 32), (4, 32, 16), (4, 32), (4, 16))
    ids, seed = torch.randint(-1, 3, (13, 2), device=hopper.device), hopper.integers(13, 32, layout="packed")
    ours = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    found, expected = (
        [y, *torch.autograd.grad(y, given, seed.to(y.dtype))]
        for y in (ours(ids, *given), in_torch(ids, *given))
    )
    assert_near(found, expected)
    with torch.no_grad():
        assert_near([ours(ids, *given)], expected[:1])
