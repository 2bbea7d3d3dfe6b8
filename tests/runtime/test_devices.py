"""Nothing is tied to the first device."""

import contextlib
import itertools
import types

import pytest
import torch
from cuda.bindings import driver
from support import DEEP, Case, Chip

from cute_kernels.runtime import targets, workspace

CARDS = [("H100", 9, 0, 132), ("H100 PCIe", 9, 0, 114), ("B200", 10, 0, 148), ("A100", 8, 0, 108)]


@pytest.fixture
def target_on(monkeypatch):
    """Gives the target of a tensor on one of `CARDS`, of which nothing but the descriptions exists."""

    def properties(index):
        name, major, minor, sms = CARDS[index]
        return types.SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=sms)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(targets, "_gpus", {})
    return lambda index: targets.target_of(types.SimpleNamespace(is_cuda=True, get_device=lambda: index))


def test_each_device_has_its_own_arch_sm_count_and_plans(target_on):
    targets = [target_on(index) for index in range(3)]
    assert [(x.arch, x.sm_count, x.device.index) for x in targets] == [
        ("sm_90a", 132, 0),
        ("sm_90a", 114, 1),
        ("sm_100a", 148, 2),
    ]
    assert targets[0].plans is not targets[1].plans
    assert target_on(1) is targets[1]


def test_an_unsupported_gpu_is_named(target_on):
    with pytest.raises(ValueError, match=r"A100.*sm_90a"):
        target_on(3)


@pytest.fixture
def mock_driver(monkeypatch):
    """The current stream has the default's handle, and the id `stream`. Notes where blocks are allocated."""
    addresses, state = itertools.count(2**20, 2**20), types.SimpleNamespace(stream=1, allocated_on=[])

    def allocating(zeros):
        state.allocated_on.append(zeros._index)
        return contextlib.nullcontext()

    def block(size):
        return types.SimpleNamespace(size=size, address=next(addresses), claim=lambda: False)

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(driver, "cuStreamGetId", lambda handle: (driver.CUresult.CUDA_SUCCESS, state.stream))
    monkeypatch.setattr(workspace.Zeros, "_allocating", allocating)
    monkeypatch.setattr(workspace, "_Block", block)
    return state


def test_each_device_has_its_own_workspace_even_on_the_default_stream(target_on, mock_driver):
    first, second, first_again = (target_on(index).zeros(256) for index in (0, 1, 0))
    assert first == first_again != second
    assert mock_driver.allocated_on == [0, 1]


def test_streams_that_share_a_handle_do_not_share_a_workspace(target_on, mock_driver):
    first, second, first_again = [target_on(0).zeros(256) for mock_driver.stream in (1, 2, 1)]
    assert first == first_again != second


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(gpu):
    case, other = Case("ragged-m", scheduler="stream-k", out=None), Chip("cuda:1", gpu.arch, gpu.sm_count)
    case.check(gpu, DEEP)
    assert case.check(other, DEEP).device == other.device
    assert torch.cuda.current_device() == 0
    other.release()
