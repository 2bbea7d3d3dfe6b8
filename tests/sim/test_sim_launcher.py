"""The compiled launcher and the mock driver."""

import dataclasses
import gc
import weakref

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass.cute.nvgpu import cpasync
from cutlass.experimental.cuda import tensor_map as driver_maps
from sim_support import build, fake_like, stream

from cute_kernels import sim
from cute_kernels.sim import driver, tensor_map


@cute.kernel
def scale_kernel(x, factor, address):
    i = cute.arch.block_idx()[0] * 32 + cute.arch.thread_idx()[0]
    bias = cute.make_tensor(
        cute.make_ptr(cutlass.Float32, address, cutlass.AddressSpace.gmem), cute.make_layout(1)
    )
    if i < x.shape[0]:
        x[i] = x[i] * factor + bias[0]


@cute.kernel
def negate_first_kernel(x):
    x[0] = -x[0]


@cute.jit
def scale(operands, address, stream):
    x, factor = operands
    grid = (cute.ceil_div(x.shape[0], 32), 1, 1)
    scale_kernel(x, factor, address).launch(grid=grid, block=(32, 1, 1), stream=stream)
    negate_first_kernel(x).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


@pytest.fixture(scope="module")
def binary():
    x = cute.runtime.make_fake_tensor(cutlass.Float32, (cute.sym_int(),), (cute.sym_int64(),))
    return build("sm_90a", scale, (x, cutlass.Float32(0)), cutlass.Int64(0), stream())


def test_a_launcher_of_two_kernels_runs_both_in_order(binary):
    simulator, x, bias = sim.Simulator("sm_90a"), torch.ones(40, 2), torch.ones(1)
    simulator.expose(bias)
    binary.load(simulator)((x[:, 1], 2.0), bias.data_ptr())
    assert x.tolist() == [[1, -3]] + [[1, 3]] * 39
    assert [(launch.grid, launch.block) for launch in simulator.launches] == [
        ((2, 1, 1), (32, 1, 1)),
        ((1, 1, 1), (1, 1, 1)),
    ]


def test_exposure_lasts_for_one_call(binary):
    simulator, x, bias = sim.Simulator("sm_90a"), torch.ones(4), torch.ones(1)
    launch = binary.load(simulator)
    simulator.expose(bias)
    launch((x, 2.0), bias.data_ptr())
    with pytest.raises(sim.MemoryAccessError):
        launch((x, 2.0), bias.data_ptr())


def test_an_empty_grid_is_refused(binary):
    with pytest.raises(sim.LaunchError, match="grid is empty"):
        binary.load()((torch.ones(0), 2.0), 0)


@pytest.mark.slow
def test_the_launcher_checks_its_own_arguments(binary):
    with pytest.raises(ValueError, match="dtype"):
        binary.load()((torch.ones(4).half(), 2.0), 0)


def test_a_kernel_for_another_chip_is_refused(binary):
    with pytest.raises(sim.LaunchError, match="compiled for sm_90a, and the device is sm_100a"):
        binary.load(sim.Simulator("sm_100a"))


def test_without_a_c_compiler(binary, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(sim.SimulationError, match="needs a C compiler"):
        driver.link.__wrapped__(binary.path.read_bytes(), "launch")


@pytest.mark.parametrize(
    "options", [{"arch": "sm_80"}, {"sm_count": 0}, {"resident_clusters": 0}], ids=lambda x: next(iter(x))
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        sim.Simulator(**{"arch": "sm_90a"} | options)


@cute.kernel
def prefetch_kernel(inline, encoded: cutlass.GridConstant[driver_maps.TensorMap]):
    cpasync.prefetch_descriptor(inline)
    cute.arch.inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[encoded.get_ptr().toint()])


@cute.jit
def describe_twice(x, stream):
    columns_first = cute.make_tensor(x.iterator, cute.select(x.layout, [2, 1, 0]))
    box = (32, 8, 2)
    layout = cute.make_composed_layout(cute.make_swizzle(2, 4, 3), 0, cute.make_layout(box))
    inline = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), columns_first, layout, box)[0]
    encoded = driver_maps.create_tensor_map_tiled(
        x.iterator.toint(),
        cutlass.BFloat16,
        list(columns_first.shape),
        [x.stride[1] // 8, x.stride[0] // 8],
        list(box),
        swizzle=driver_maps.TensorMapSwizzle.s64b,
    )
    prefetch_kernel(inline, encoded).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


def test_the_mock_driver_encodes_what_the_dsl_builds_inline():
    x, simulator = torch.zeros(3, 20, 48, dtype=torch.bfloat16)[:, :, :40], sim.Simulator("sm_90a")
    build("sm_90a", describe_twice, fake_like(x), stream()).load(simulator)(x)
    inline, encoded = map(tensor_map.decode, simulator.launches[0].parameters)
    assert inline == encoded
    assert (inline.address, inline.shape, inline.strides) == (x.data_ptr(), (40, 20, 3), (96, 1920))
    assert (inline.element.name, inline.box, inline.swizzle_span) == ("bf16", (32, 8, 2), 64)


@pytest.mark.slow
def test_a_kernel_is_forgotten_once_many_others_have_run(binary):
    def run(number):
        simulator, x, bias = sim.Simulator("sm_90a"), torch.ones(8), torch.zeros(1)
        simulator.expose(bias)
        launcher = dataclasses.replace(binary, ptx=f"// {number}\n{binary.ptx}").load(simulator)
        launcher((x, 2.0), bias.data_ptr())
        assert x.tolist() == [-2] + [2] * 7
        return weakref.ref(simulator.launches[0].kernel)

    first, *_, last = map(run, range(100))
    gc.collect()
    assert first() is None
    assert run(99)() is last() is not None
