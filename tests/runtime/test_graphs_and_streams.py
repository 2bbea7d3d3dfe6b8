"""One launch on the current stream, with no host synchronisation, which a CUDA graph can capture."""

import concurrent.futures
import contextlib
import threading

import pytest
import torch
from cuda.bindings import driver
from support import DEEP, WIDE, Case, Size, assert_exact, check, multiply, reference, streams

import cute_kernels as ck
from cute_kernels.runtime import targets, workspace

CASES = [
    Case(scheduler=None, form=None, out=None),
    Case("batched", scheduler="atomic"),
    Case("ragged-m", scheduler="stream-k", epilogue="own", out=None),
    Case("ragged-m", "e4m3", scales="block", scheduler="dynamic"),
    Case("ragged-k", scheduler="split-k", epilogue="per-group"),
    Case("ragged-n", out=None),
    Case("masked", out=None),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_call_is_one_launch(chip, case):
    call = case.arguments(chip, DEEP)
    check(**call)
    assert len(chip.simulator.launches if chip.simulated else streams.grids(lambda: multiply(**call))) == 1


def test_no_call_waits_for_the_gpu(gpu):
    calls = [case.arguments(gpu, DEEP) for case in CASES]
    for call in calls:
        multiply(**call)
    streams.stall()
    stalled = torch.cuda.Event()
    stalled.record()
    for call in calls:
        multiply(**call)
    assert not stalled.query()


def test_a_call_runs_on_the_current_stream(gpu):
    call = Case("ragged-m", scheduler="stream-k").arguments(gpu, DEEP)
    late = {name: call[name].clone() for name in ("a", "offs")}
    expected = reference(**call)
    (stream,) = streams.side_streams(1)
    with torch.cuda.stream(stream):
        for name in late:
            call[name].zero_()
        multiply(**call)
        stream.synchronize()
        streams.stall()
        for name, values in late.items():
            call[name].copy_(values)
        assert_exact(multiply(**call), expected)


def test_a_launch_sees_what_the_launch_before_it_wrote(gpu):
    """Launches overlap their predecessors' ends, so a chain of them shows a read that comes too early."""
    x = gpu.integers(1024, 1024)
    shift = gpu.put(torch.eye(1024).roll(1, 1), torch.bfloat16, layout="column")
    for scheduler in ("persistent", "stream-k"):
        call = Case(scheduler=scheduler, out=None).arguments(gpu, Size(8, 8, 8)) | {"b": shift}
        ends = []

        def chain(call=call, ends=ends):
            y = x
            for _ in range(50):
                y = multiply(**call | {"a": y})
            ends.append(y)

        chain()
        streams.capture(chain).replay()
        for end in ends:
            assert_exact(end, x.roll(50, 1))


@pytest.mark.parametrize("geometry", ["ragged-m", "ragged-k", "ragged-n", "masked"])
def test_a_graph_replays_with_new_sizes(gpu, geometry):
    case = Case(geometry, scheduler=None, form=None, out=None)
    extents = {"m": 16, "n": 16, "k": 16} | {"m" if geometry == "masked" else geometry[-1]: 10}
    call, results = case.arguments(gpu, Size(**extents, cuts=(3, 6))), []
    multiply(**call)
    graph = streams.capture(lambda: results.append(multiply(**call)))
    for cuts in ((3, 6), (1, 10), (0, 0), (9, 9)):
        _refill(call, case.arguments(gpu, Size(**extents, cuts=cuts)))
        graph.replay()
        assert_exact(results[0], reference(**call))


def test_spare_rows_cost_nothing(simulated):
    """The simulator would need days for a product of all these rows."""
    call = Case("ragged-m", scheduler="stream-k").arguments(simulated, Size(6, 8, 4096, (3, 6)))
    a = torch.empty(2**22 * 8 + 4096, dtype=torch.bfloat16).as_strided((2**22, 4096), (8, 1))
    a[0].random_(-2, 3)
    a[5, -40:] = 1
    expected = reference(**call | {"a": a[:6]})
    out = torch.empty(2**22, 8, dtype=torch.bfloat16)
    assert_exact(multiply(**call | {"a": a, "out": out})[:6], expected)


@pytest.mark.parametrize("scheduler", ["dynamic", "split-k", "stream-k", "atomic"])
def test_a_larger_product_leaves_a_captured_workspace_alone(gpu, scheduler):
    case = Case("ragged-m", scheduler=scheduler)
    small = case.arguments(gpu, Size(40, 16, 4096, (3, 30))) | {"config": case.config(gpu, sm_count=4)}
    (stream,) = streams.side_streams(1)
    with torch.cuda.stream(stream):
        multiply(**small)
        graph = streams.capture(lambda: multiply(**small), stream)
        for cuts in ((17, 40), (0, 1)):
            case.check(gpu, WIDE)
            torch.cuda.empty_cache()
            litter = torch.full((2**22,), -1, device="cuda")
            _refill(small, case.arguments(gpu, Size(40, 16, 4096, cuts)))
            expected = reference(**small)
            graph.replay()
            assert_exact(small["out"], expected)
            assert (litter == -1).all()


def test_a_graph_may_capture_the_first_call_of_a_kernel(gpu):
    call = Case(scheduler="atomic", epilogue="alpha", out_dtype="fp16").arguments(gpu, DEEP)
    expected = reference(**call)
    streams.capture(lambda: multiply(**call)).replay()
    assert_exact(call["out"], expected)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_may_call_at_once(gpu, own_streams):
    cases = [Case("ragged-m", scheduler=name) for name in ("stream-k", "atomic")] * 2
    calls = [case.arguments(gpu, DEEP) for case in cases]
    expected = [reference(**call) for call in calls]

    def work(call, stream):
        with torch.cuda.stream(stream if own_streams else None):
            for _ in range(100):
                multiply(**call)

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(work, calls, streams.side_streams(len(calls))))
    torch.cuda.synchronize()
    for call, values in zip(calls, expected, strict=True):
        assert_exact(call["out"], values)


@contextlib.contextmanager
def per_thread_stream():
    with torch.cuda.stream(torch.cuda.ExternalStream(driver.CU_STREAM_PER_THREAD)):
        yield


@contextlib.contextmanager
def green_context():
    """Its default stream has the handle of every context's, and a third of the SMs."""
    (sms,) = streams.call(driver.cuDeviceGetDevResource, 0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    parts, *_ = streams.call(driver.cuDevSmResourceSplitByCount, 1, sms, 0, 40)
    (description,) = streams.call(driver.cuDevResourceGenerateDesc, parts, 1)
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    (green,) = streams.call(driver.cuGreenCtxCreate, description, 0, flags)
    streams.call(driver.cuCtxPushCurrent, *streams.call(driver.cuCtxFromGreenCtx, green))
    try:
        yield
    finally:
        streams.call(driver.cuCtxPopCurrent)


@pytest.mark.parametrize("scheduler", ["stream-k", "atomic"])
@pytest.mark.parametrize("place", [per_thread_stream, green_context])
def test_streams_that_share_a_handle_keep_their_own_counters(gpu, place, scheduler):
    """And their own partial sums, which torch's allocator would let them share."""
    case = Case("ragged-m", scheduler=scheduler, out_dtype="fp32")
    calls = [case.arguments(gpu, DEEP) | {"config": case.config(gpu, sm_count=32)} for _ in range(2)]
    expected = [200 * reference(**call | {"out": call["out"].zero_()}) for call in calls]
    together = threading.Barrier(len(calls))

    def work(call):
        # It outlives its launch, or else the other thread could be given its memory.
        spare = torch.empty_like(call["out"])
        outs = gpu.nans(20, 8, call["b"].shape[2])
        torch.cuda.synchronize()
        with place():
            multiply(**call | {"out": spare}, c=call["out"])
            together.wait(timeout=60)
            streams.stall()  # so that both have queued all their launches when the first runs
            for _ in range(200):
                multiply(**call, c=call["out"])
            lists = [ck.grouped_gemm([call["a"][:8]], [call["b"][0]], out=[out])[0] for out in outs]
            torch.cuda.current_stream().synchronize()
        assert_exact(torch.stack(lists), reference(call["a"][:8], call["b"][0]).expand(20, -1, -1))

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(work, calls))
    for call, values in zip(calls, expected, strict=True):
        assert_exact(call["out"], values)


def test_streams_that_come_and_go_use_few_blocks(gpu, monkeypatch):
    monkeypatch.setattr(workspace, "_MOST_STREAMS", 0)
    call = Case(scheduler="dynamic").arguments(gpu, DEEP)
    blocks = targets.target_of(call["a"])._zeros._blocks
    before, expected = len(blocks), reference(**call)
    for _ in range(20):
        call["out"].fill_(torch.nan)
        torch.cuda.synchronize()
        (handle,) = streams.call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
            multiply(**call)
        streams.call(driver.cuStreamDestroy, handle)
        torch.cuda.synchronize()
        assert_exact(call["out"], expected)
    assert len(blocks) <= before + 1


def _refill(call, source):
    for name, tensor in call.items():
        if isinstance(tensor, torch.Tensor):
            tensor.copy_(source[name])
