"""Faults that GEMM libraries have shipped when several CTAs share a tile, a cluster or the GPU."""

import pytest
import torch
from support import DEEP, SCHEDULERS, Case, Size, assert_exact, check, multiply, reference, streams

import cute_kernels as ck
from cute_kernels.schedulers import Persistent, SplitK, StreamK


@pytest.mark.parametrize("deterministic", [True, False])
def test_the_epilogue_waits_for_every_split(chip, tf32, deterministic):
    side, depths, sm_count = chip.size((1024, (4096, 4128, 16384), 114), (32, (1024,), 4))
    options = {"scheduler": StreamK(deterministic), "config": ck.Config(sm_count=sm_count)}
    for resident in chip.size([None], [1, 2, 4]):
        with chip.simulating(resident_clusters=resident, seed=resident):
            for k in depths:
                a, b = (chip.ones(side, k, dtype=torch.float32) for _ in range(2))
                assert (check(a, b.mT, **options) == k).all()


@pytest.mark.parametrize("epilogue", ["plain", "swiglu"])
@pytest.mark.slow
def test_the_largest_tile_adds_more_splits_than_it_has_registers_for(chip, epilogue):
    """Its first subtile loads a part of a split at a time, and its last ones two whole splits."""
    case = Case(scheduler="stream-k", form=None, epilogue=epilogue)
    config = ck.Config((256, 192, 64), (1, 1), swap_ab=False, sm_count=3)
    case.check(chip, Size(200, 192, chip.size(8192, 1536)), config=config)


@pytest.mark.parametrize("scheduler", ["dynamic", "split-k", "stream-k", "atomic"])
def test_no_scheduler_needs_two_clusters_resident(simulated, scheduler):
    with simulated.simulating(sm_count=6, resident_clusters=1):
        for _ in range(2):
            Case("ragged-k", scheduler=scheduler, form="pair-m").check(simulated, DEEP)


def _split_products(gpu, scheduler, count):
    """Calls that cut one deep tile and each fill an output of their own, with what that must hold."""
    case = Case(scheduler=scheduler, out_dtype="fp32")
    calls = [case.arguments(gpu, Size(128, 128, 16384)) for _ in range(count)]
    return calls, [reference(**call) for call in calls]


def _repeat(call, outs):
    for out in outs:
        ck.gemm(**call | {"out": out})


@pytest.mark.parametrize("scheduler", ["dynamic", "split-k", "stream-k", "atomic"])
@pytest.mark.parametrize("launch", ["eager", "graphs captured on one stream"])
def test_two_streams_share_no_counters(gpu, scheduler, launch):
    calls, expected = _split_products(gpu, scheduler, 2)
    outs = gpu.nans(2, 50, 128, 128, dtype=torch.float32)
    work = [lambda i=i: _repeat(calls[i], outs[i]) for i in range(2)]
    if launch != "eager":
        work[0]()
        (recorder,) = streams.side_streams(1)
        work = [streams.capture(each, recorder).replay for each in work]
    pair = streams.side_streams(2)
    for stalled in (False, True):
        outs.fill_(torch.nan)
        if stalled:  # so that both queues fill, and then start together
            torch.cuda._sleep(40_000_000)
        for stream, each in zip(pair, work, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                each()
        torch.cuda.synchronize()
        assert_exact(outs, torch.stack(expected)[:, None].expand_as(outs))


@pytest.mark.exclusive
@pytest.mark.parametrize("scheduler", ["stream-k", "atomic"])
def test_a_split_product_finishes_beside_a_kernel_that_holds_most_sms(gpu, scheduler):
    held, depth = gpu.sm_count - 4, 2**24
    line = torch.zeros(depth + 8 * 128 * held, dtype=torch.bfloat16, device="cuda")
    a, b = line.as_strided((128 * held, depth), (8, 1)), line.as_strided((depth, 256), (1, 8))
    hog = {"config": ck.Config(tile=(128, 256, 64), cluster=(1, 1)), "scheduler": Persistent()}
    (call,), (expected,) = _split_products(gpu, scheduler, 1)
    slow, quick = streams.side_streams(2)
    for _ in range(2):  # the first round compiles and allocates
        call["out"].fill_(torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(slow):
            ck.gemm(a, b, **hog)
        with torch.cuda.stream(quick):
            ck.gemm(**call)
        quick.synchronize()
        overtook = not slow.query()
        slow.synchronize()
    assert overtook
    assert_exact(call["out"], expected)


@pytest.mark.parametrize("scheduler", ["persistent", "dynamic"])
def test_a_cta_outlives_its_partners_signals(chip, scheduler):
    call = Case(scheduler=scheduler, form="pair-m").arguments(
        chip, chip.size(Size(2048, 1024, 64), Size(8, 8, 8))
    )
    expected = check(**call).clone()
    if chip.simulated:
        for _ in range(6):  # each in another random order
            ck.gemm(**call)
    else:
        call["out"].fill_(torch.nan)
        graph = streams.capture(lambda: _repeat(call, [call["out"]] * 200))
        for _ in range(10):
            graph.replay()
    assert_exact(call["out"], expected)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_sm_budget_bounds_the_grid(chip, scheduler):
    case = Case(scheduler=scheduler, form="pair-m")
    size, budgets = chip.size((Size(4096, 4096, 4096), (100, 7)), (Size(520, 8, 72), (3,)))
    for budget in budgets:
        call = case.arguments(chip, size) | {"config": case.config(chip, sm_count=budget)}
        check(**call)
        if chip.simulated:
            ctas = chip.simulator.launches[-1].grid[0]
        else:
            (ctas,) = streams.grids(lambda call=call: ck.gemm(**call))
        assert budget // 2 <= ctas <= budget


def test_many_short_groups_give_the_same_bits_every_time(chip):
    groups, repeats = chip.size((300, 1000), (9, 3))
    offs = chip.indices(torch.randint(40, (groups,)).cumsum(0))
    a, b = chip.noise(40 * groups, 200), chip.noise(groups, 200, 72, layout="column")
    results = [multiply(a, b, offs=offs).view(torch.int16) for _ in range(2)]
    differences = results[0] ^ results[1]
    for _ in range(repeats - 2):
        differences |= results[0] ^ multiply(a, b, offs=offs).view(torch.int16)
    assert not differences.any()
    expected = reference(a, b, offs=offs)
    assert (results[0].view(a.dtype) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("scheduler", [None, StreamK(), SplitK(4)], ids=str)
def test_split_sums_have_the_same_bits_every_time(chip, scheduler):
    k, runs = chip.size((7168, [None] * 100), (1024, [1, 2, 4, 4]))
    a, b = chip.noise(1, k), chip.noise(k, 32, layout="column")
    results = []
    for seed, resident in enumerate(runs):
        with chip.simulating(seed=seed, resident_clusters=resident):
            results.append(ck.gemm(a, b, out_dtype=torch.float32, scheduler=scheduler))
    assert_exact(torch.stack(results), results[0].expand(len(runs), -1, -1))


@pytest.mark.parametrize(
    ("dtype", "activation"),
    [(torch.bfloat16, None), (torch.float8_e4m3fn, None), (torch.float32, None), (torch.bfloat16, "swiglu")],
    ids=str,
)
def test_a_groups_bits_do_not_depend_on_where_its_k_starts(chip, tf32, dtype, activation):
    """All but the first must have K contiguous."""
    a, b = chip.noise(16, 416), chip.noise(416, 24, layout="column")
    a[:, 400:] = b[400:] = torch.nan
    options = {
        "config": ck.Config(batch_invariant=True),
        "out_dtype": torch.float32,
        "activation": activation,
    }
    products = []
    for start in (0, 5):
        shifted = a.roll(start, 1).to(dtype), b.mT.roll(start, 1).mT.to(dtype)
        offs = chip.indices([start, start, start + 397, start + 400])
        products.append(ck.grouped_mm(*shifted, offs=offs, **options)[1:])
    assert_exact(*products)
    expected = reference(*shifted, offs=offs, activation=activation)[1:]
    assert (products[1] - expected).norm() < 2e-3 * expected.norm()


def test_offsets_that_batch_invariance_moves_are_asserted_on_too(simulated):
    a = simulated.ones(16, 32, dtype=torch.float8_e4m3fn)
    for cuts in ([5, 4], [5, 33], [-1, 4]):
        with pytest.raises(ck.sim.DeviceAssertError, match=r"offs\[[01]\] is"):
            ck.grouped_mm(a, a.mT, offs=simulated.indices(cuts), config=ck.Config(batch_invariant=True))


@pytest.mark.parametrize("scheduler", [None, SplitK(4)], ids=str)
def test_a_rows_bits_do_not_depend_on_its_batch(chip, scheduler):
    k, batches = chip.size((7168, (4, 64, 257, 4096)), (512, (4, 64, 257)))
    a, b = chip.noise(batches[-1], k), chip.noise(k, 32, layout="column")
    options = {"config": ck.Config(batch_invariant=True), "scheduler": scheduler, "out_dtype": torch.float32}
    rows = [ck.gemm(a[-batch:], b, **options)[-1] for batch in batches]
    for start in (1, batches[-1] - 1):
        offs = chip.indices([start, batches[-1]])
        rows.append(ck.grouped_mm(a, torch.stack([-b.mT, b.mT]).mT, offs=offs, **options)[-1])
    assert_exact(torch.stack(rows), rows[0].expand(len(rows), -1))
