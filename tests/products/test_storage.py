"""A tensor whose storage has been freed or shrunk is refused, also by a call that has a plan."""

import pytest
import torch
from support import Chip

import cute_kernels as ck
from cute_kernels.runtime import targets


@pytest.fixture(autouse=True)
def launching_nothing():
    """Calls take CPU tensors, and compile and launch nothing."""
    target = targets.Dry("sm_90a", 4, compile=False)
    target.device = torch.device("cpu")
    with targets.use(target):
        yield


def view(*shape, dtype=torch.bfloat16):
    """A part of a flat buffer, as FSDP's parameters are."""
    return Chip("cpu", "sm_90a", 4).put(torch.zeros(shape), dtype, "packed")


def flat(a, rows, b, out, alpha):
    a, out = (ck.GroupedTensor(x, (16, 16), rows) for x in (a, out))
    return ck.grouped_gemm(a, ck.GroupedTensor(b, (16, 16)), out=out, alpha=alpha)


def lists(a, b, c, alpha):
    return ck.grouped_gemm([a], [b], c=[c], alpha=alpha)


def autocast(a, b):
    with torch.autocast("cpu"):
        return ck.gemm(a, b)


SQUARE, STACK, ONE = ((16, 16), torch.bfloat16), ((1, 16, 16), torch.bfloat16), ((1,), torch.float32)
INDEX, WIDE = ((1,), torch.int32), ((16, 16), torch.float32)
CALLS = {
    "bare": (ck.gemm, {"a": SQUARE, "b": SQUARE}),
    "options": (ck.gemm, {"a": SQUARE, "b": SQUARE, "c": SQUARE, "alpha": ONE, "out": SQUARE}),
    "grouped": (
        ck.grouped_mm,
        {"a": SQUARE, "b": STACK, "offs": INDEX, "gather": INDEX, "bias": ((16,), torch.float32)},
    ),
    "autocast": (autocast, {"a": WIDE, "b": WIDE}),
    "lists": (lists, {"a": SQUARE, "b": SQUARE, "c": SQUARE, "alpha": ONE}),
    "flat": (flat, {"a": SQUARE, "rows": INDEX, "b": STACK, "out": SQUARE, "alpha": ONE}),
    "experts": (
        lambda **given: ck.moe.experts(**given, activation="relu"),
        {
            "x": SQUARE,
            "ids": ((16, 2), torch.int32),
            "weights": ((16, 2), torch.float32),
            "up": STACK,
            "down": STACK,
        },
    ),
    "quantize": (ck.quantize_rows, {"x": SQUARE}),
    "launch": (lambda x: ck.launch(lambda x, stream: None, x), {"x": SQUARE}),
}


@pytest.mark.parametrize("shrunk", [False, True], ids=["freed", "shrunk"])
@pytest.mark.parametrize("name", CALLS)
def test_each_tensor_of_each_call(name, shrunk):
    function, forms = CALLS[name]
    for victim in forms:
        given = {key: view(*shape, dtype=dtype) for key, (shape, dtype) in forms.items()}
        function(**given)
        x = given[victim]
        x.untyped_storage().resize_(shrunk * (x.storage_offset() * x.itemsize + x.nbytes - 1))
        with pytest.raises(ValueError, match="has no memory for its elements"):
            function(**given)


def test_a_tensor_that_is_freed_between_the_two_passes():
    x, ids, up = view(16, 16).requires_grad_(), view(16, 2, dtype=torch.int32), view(1, 16, 16)
    weights, beta = view(16, 2), view(1, dtype=torch.float32)
    layer = ck.moe.experts(x, ids, weights, up, up, activation="relu")
    for freed, out in ((weights, layer), (beta, ck.gemm(up[0], up[0], c=x, beta=beta))):
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="saved for the backward pass has no memory"):
            out.sum().backward()


def test_packing_and_unbinding():
    x, rows = view(16, 16), view(1, dtype=torch.int32)
    grouped = ck.GroupedTensor(view(16, 16), (16, 16), rows)
    for freed, call in ((x, lambda: ck.GroupedTensor.pack([x])), (rows, grouped.unbind)):
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="has no memory"):
            call()


def test_a_storage_that_is_given_back_serves_again():
    a, b = view(16, 16), view(16, 16)
    size = b.untyped_storage().nbytes()
    b.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^b has no memory .* end at byte 1024 of a storage of 0"):
        ck.gemm(a, b)
    b.untyped_storage().resize_(size)
    assert ck.gemm(a, b).shape == (16, 16)
