"""`launch` compiles an author's kernel for exactly the arguments that it is given."""

import cutlass
import cutlass.cute as cute
import pytest
import torch

import cute_kernels as ck


@cute.kernel
def write_length(out, constants: cutlass.Constexpr):
    out[0] = cutlass.Int32(len(str(constants)))


@cute.jit
def launcher(out, constants: cutlass.Constexpr, stream):
    write_length(out, constants).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


def test_equal_constants_of_different_types_are_different_kernels(chip):
    out = chip.indices([0])
    for constants in ((1,), (1.0,), (True,), (1,)):
        ck.launch(launcher, out, constants)
        assert out.item() == len(str(constants))


def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused(simulated):
    with pytest.raises(ValueError, match="resolve_neg"):
        ck.launch(launcher, torch._neg_view(simulated.indices([0])), (1,))


@cute.kernel
def keep(mask: cute.Tensor, data: cute.Tensor):
    index = cute.arch.thread_idx()[0]
    if not mask[index]:
        data[index] = cutlass.Uint8(0)


@cute.jit
def keep_masked(mask: cute.Tensor, data: cute.Tensor, stream):
    keep(mask, data).launch(grid=(1, 1, 1), block=(4, 1, 1), stream=stream)


def test_bool_and_uint8_tensors(simulated):
    data = torch.tensor([255, 1, 128, 7], dtype=torch.uint8)
    ck.launch(keep_masked, data > 100, data)
    assert data.tolist() == [255, 0, 128, 0]
