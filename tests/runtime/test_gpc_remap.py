"""Workers that are numbered by where they run: each number goes to one cluster, wherever they all land."""

import pytest
import torch
from support import Case, Size, assert_exact, multiply, reference, streams
from support.candidates import meta_arguments

import cute_kernels as ck
from cute_kernels.device.scheduling.gpc_remap import REMAP_SMS

LONE = {"tile": (64, 16, 64)}
PAIRS = {"tile": (64, 16, 64), "cluster": (2, 1)}
LAYERS = {"tile": (64, 16, 64), "cluster_k": 2}


def chosen(case, size, sm_count=REMAP_SMS, **fields):
    call = meta_arguments(case, "sm_90a", size)
    call["config"] = ck.Config(**{"pingpong": False, "swap_ab": False, "cluster": (1, 1)} | fields)
    with ck.dry_run(sm_count=sm_count, compile=False) as choices:
        multiply(**call)
    return choices[0]


@pytest.fixture
def full_chip(hopper):
    """A Hopper with as many SMs as the remap needs."""
    if not (hopper.simulated or hopper.sm_count == REMAP_SMS):
        pytest.skip(f"the remap is for a Hopper with {REMAP_SMS} SMs")
    return hopper


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("case", "size", "fields", "resident"),
    [
        (Case(), Size(640, 112, 64), LONE, None),  # GPCs with idle CTAs
        (Case(), Size(704, 208, 64), LONE, 7),  # every position, and a second wave
        (Case(), Size(640, 208, 64), PAIRS, 1),  # one of the larger GPCs' extra positions
        (Case(), Size(320, 128, 128), LAYERS, 20),
        (Case(scheduler="stream-k"), Size(128, 64, 1024), LONE, None),
        (Case("ragged-m"), Size(520, 176, 64, (0, 133, 134, 510)), PAIRS, 3),
    ],
    ids=str,
)
def test_each_tile_is_added_once_however_few_clusters_are_resident(full_chip, case, size, fields, resident):
    assert chosen(case, size, **fields).remapped
    call = case.arguments(full_chip, size) | {"config": case.config(full_chip, **fields)}
    expected = reference(**call | {"out": call["out"].zero_()})
    with full_chip.simulating(sm_count=REMAP_SMS, resident_clusters=resident):
        for _ in range(2):  # the second finds the counts as the first has left them
            multiply(**call, beta=1.0, c=call["out"])
    assert_exact(call["out"], 2 * expected)


@pytest.mark.parametrize("simulated", ["sm_90a"], indirect=True)
def test_each_tile_is_added_once_though_ctas_move_between_sms(simulated):
    size = Size(704, 208, 64)
    assert chosen(Case(), size, **LONE).remapped
    call = Case().arguments(simulated, size) | {"config": Case().config(simulated, **LONE)}
    expected = reference(**call)
    with simulated.simulating(sm_count=REMAP_SMS, preempt=True):
        assert_exact(multiply(**call, c=call["out"].zero_()), expected)


def test_with_few_workers_each_gpc_gets_its_share():
    choice = chosen(Case(), Size(640, 160, 64), **LONE)
    assert (choice.workers, choice.quota, choice.ctas) == (100, 13, REMAP_SMS)


@pytest.mark.parametrize(
    ("case", "size", "options"),
    [
        (Case(), Size(1024, 128, 64), {"sm_count": 114}),
        (Case(scheduler="dynamic"), Size(1024, 128, 64), {}),
        (Case(), Size(1024, 128, 64), {"cluster": (2, 2)}),
        (Case(), Size(64, 2048, 64), {}),  # a full wave whose tiles share only A
        (Case(), Size(256, 64, 64), {}),
    ],
    ids=str,
)
def test_where_the_remap_cannot_help_only_the_workers_are_launched(case, size, options):
    choice = chosen(case, size, **LONE | options)
    assert (choice.remapped, choice.ctas) == (False, choice.workers * choice.spec.ctas)


def _chain(gpu, rounds):
    """Launches of several kernels, remapped or not, that each add their product to an output of their own."""
    forms = [
        ("persistent", LONE),
        ("persistent", PAIRS),
        ("dynamic", LONE),
        ("stream-k", LONE),
        ("persistent", LAYERS),
    ]
    calls = []
    for scheduler, fields in forms:
        case = Case(scheduler=scheduler, out_dtype="fp32")
        call = case.arguments(gpu, Size(640, 160, 128)) | {"config": case.config(gpu, **fields)}
        calls.append(call | {"beta": 1.0, "c": call["out"].zero_()})
    products = torch.stack([reference(**call) for call in calls])

    def run():
        for call in calls * rounds:
            ck.gemm(**call)

    return run, lambda runs: assert_exact(torch.stack([x["out"] for x in calls]), runs * rounds * products)


def test_launches_that_overlap_never_draw_together(gpu):
    run, verify = _chain(gpu, rounds=100)
    run()
    graph = streams.capture(run)
    for _ in range(40):
        graph.replay()
    verify(41)


def test_streams_that_compete_for_sms_each_number_all_their_workers(gpu):
    chains = [_chain(gpu, rounds=50) for _ in range(3)]
    chains[0][0]()
    graphs = [streams.capture(run) for run, _ in chains]
    lanes = streams.side_streams(3)
    for _ in range(20):
        for stream, graph in zip(lanes, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for (_, verify), runs in zip(chains, (21, 20, 20), strict=True):
        verify(runs)
