"""Many launches, shapes, streams and graphs: the same bits, no hang, and flat memory."""

import gc
import random
import resource

import pytest
import torch
from cuda.bindings import driver
from support import DEEP, Case, Size, assert_exact, multiply, reference, streams

MIB = 2**20
SOAK = [pytest.mark.soak, pytest.mark.timeout(500, method="thread")]


@pytest.mark.parametrize("launches", [2_000, pytest.param(100_000, marks=SOAK)])
def test_stream_k_keeps_its_bits_over_two_streams_and_graph_replays(gpu, launches):
    call = Case("ragged-k", scheduler="stream-k", out=None, out_dtype="fp32").arguments(gpu, DEEP)
    call |= {name: gpu.noise(*call[name].shape, layout=getattr(Case, name)) for name in "ab"}
    first, expected = multiply(**call), reference(**call)
    assert (first - expected).norm() < 1e-4 * expected.norm()
    outs = torch.empty(2, 100, *first.shape, device="cuda")
    wrong = torch.zeros(2, dtype=torch.int64, device="cuda")

    def burst(lane):
        outs[lane].fill_(torch.nan)
        for out in outs[lane]:
            multiply(**call, out=out)
        wrong[lane].add_((outs[lane] != first).sum())

    graphs = [streams.capture(lambda lane=lane: burst(lane)) for lane in range(2)]
    pair = streams.side_streams(2)
    for turn in range(launches // 200):
        replayed, eager = (0, 1) if turn % 2 else (1, 0)
        with torch.cuda.stream(pair[replayed]):
            graphs[replayed].replay()
        with torch.cuda.stream(pair[eager]):
            burst(eager)
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]


def _device_memory():
    """In use by anyone, once torch has given back what it only caches."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def _host_memory():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


@pytest.mark.exclusive
@pytest.mark.parametrize("calls", [5_000, pytest.param(100_000, marks=SOAK)])
def test_memory_is_flat_over_calls_with_changing_shapes(gpu, calls):
    call = Case("ragged-m", scheduler="stream-k", out=None).arguments(
        gpu, Size(512, 256, 2048, (9, 200, 512))
    )
    shapes = [call | {"a": call["a"][:rows], "offs": call["offs"].clamp(max=rows)} for rows in range(1, 513)]
    for shape in shapes:
        multiply(**shape)
    device, host = _device_memory(), _host_memory()
    for shape in random.Random(0).choices(shapes, k=calls):
        multiply(**shape)
    assert _device_memory() - device <= 2 * MIB
    assert _host_memory() - host <= 8 * MIB


@pytest.mark.exclusive
@pytest.mark.parametrize("count", [100, pytest.param(1_000, marks=SOAK)])
def test_memory_is_flat_over_streams_and_graphs_that_are_dropped(gpu, count):
    """Each of them needs megabytes of zeroed workspace for the atomic sums."""
    call = Case(scheduler="atomic").arguments(gpu, DEEP)
    expected = reference(**call)

    def use_a_new_stream_and_graph():
        (handle,) = streams.call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        stream = torch.cuda.ExternalStream(int(handle))
        with torch.cuda.stream(stream):
            multiply(**call)
            graph = streams.capture(lambda: multiply(**call), stream)
            call["out"].fill_(torch.nan)
            graph.replay()
        stream.synchronize()
        streams.call(driver.cuStreamDestroy, handle)

    torch.cuda.synchronize()
    for _ in range(10):
        use_a_new_stream_and_graph()
    before = _device_memory()
    for _ in range(count):
        use_a_new_stream_and_graph()
    assert _device_memory() - before <= 128 * MIB
    assert_exact(call["out"], expected)
