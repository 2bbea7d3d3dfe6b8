"""Each GPU gets its architecture's rates, with its own memory."""

import types

import pytest
import torch

import cute_kernels as ck
from cute_kernels.heuristics import ranking
from cute_kernels.heuristics.choice import candidates, choose
from cute_kernels.heuristics.cost_model import Kernels, rates_for
from cute_kernels.heuristics.cost_model.rates import H100
from cute_kernels.runtime import chips, memory_systems, targets
from cute_kernels.schedulers import Persistent
from cute_kernels.sim import driver

FREE = ck.Config()


def choice_for(m, n, k, arch="sm_90a", sm_count=132, name=None, **options):
    a, w = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
    with ck.dry_run(arch, sm_count, compile=False, gpu_name=name) as choices:
        ck.gemm(a, w.mT, **options)
    return choices[0]


def predicted(choice):
    return ranking.rate(choice.problem, choice.limits, Kernels([choice.spec])).time.item()


@pytest.fixture
def hopper_with(monkeypatch):
    """Gives the target of a present GPU, of which only the description exists."""

    def make(megahertz, bus_bits, l2_mib, name="A GPU that no table has"):
        card = types.SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=132)
        card.memory_clock_rate, card.memory_bus_width = 1000 * megahertz, bus_bits
        card.L2_cache_size = l2_mib << 20
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
        return targets.Gpu(0)

    return make


@pytest.mark.parametrize("figures", [(2619, 5120, 50), (2600, 5120, 50), (0, 5120, 50)], ids=str)
def test_an_h100_and_a_driver_that_does_not_say_get_the_fitted_rates(hopper_with, figures):
    assert rates_for("sm_90a", hopper_with(*figures).memory_system) is H100


def test_faster_memory_changes_only_the_rates_of_memory(hopper_with):
    rates = rates_for("sm_90a", hopper_with(3201, 6016, 60).memory_system)
    ratios = {name: x / getattr(H100, name) for name, x in vars(rates).items() if x != getattr(H100, name)}
    assert ratios == pytest.approx({"dram": 3.35 / 4.8, "l2_bytes": 60 / 50}, rel=0.045)


def test_a_dry_run_by_name_chooses_as_the_device_does(hopper_with):
    device, changed = hopper_with(3201, 6016, 60), 0
    for shape in [(m, n, 8192) for m in (16, 256, 1024) for n in (1024, 24576)]:
        usual, named = choice_for(*shape), choice_for(*shape, name="NVIDIA H200")
        assert choose(usual.problem, device, FREE, None).spec == named.spec
        assert predicted(named) < predicted(usual) and named.problem.key == usual.problem.key
        changed += named.spec != usual.spec
    assert changed


def test_a_present_gpu_is_found_by_its_name_once_cuda_is_in_use(hopper_with, monkeypatch):
    device = hopper_with(2619, 6144, 60)
    assert memory_systems.named(device.name) is None
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert targets.Dry("sm_90a", 132, False, device.name).memory_system == device.memory_system is not None


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
def test_blackwell_is_rated_near_its_published_limits(arch):
    large, thin = choice_for(12288, 12288, 12288, arch, 148), choice_for(8, 65536, 8192, arch, 148)
    assert 1 < predicted(large) / (2 * 12288**3 / 2.25e9) < 1.3
    assert 1 < predicted(thin) / (2 * 65536 * 8192 / 7.7e6) < 1.3
    assert chips.kernel_for(large.spec).mma.paired and large.spec.mma_tile[1] == 256


def blackwell_time(tile, cluster=(1, 1), k=8192):
    config = ck.Config((*tile, 64), cluster, swap_ab=False)
    return predicted(choice_for(148 * 256, 4096, k, "sm_100a", 148, config=config, scheduler=Persistent()))


def test_a_pair_beats_a_multicast_and_64_rows_take_the_time_of_128():
    assert blackwell_time((128, 256), (2, 1)) < 0.9 * blackwell_time((128, 256), (1, 2))
    assert blackwell_time((64, 256)) > 1.6 * blackwell_time((128, 256))


def test_a_tile_with_one_accumulator_shows_its_epilogue():
    tall, usual = (blackwell_time((rows, 256), (2, 1), k=1024) for rows in (256, 128))
    assert tall > 1.03 * usual


@pytest.mark.parametrize("rows", [128, 256])
@pytest.mark.parametrize(("arch", "swap_ab"), [("sm_100a", False), ("sm_103a", True)])
def test_the_widest_2_cta_candidates_are_exact(arch, swap_ab, rows):
    a, w = torch.randint(-3, 4, (2, 600, 136), generator=torch.Generator().manual_seed(0)).bfloat16()
    order = -1 if swap_ab else 1
    wanted = (*(rows, 256)[::order], 64), (2, 1)[::order], swap_ab, Persistent()
    offered = candidates(choice_for(600, 600, 136, arch).problem, arch, 148)
    (config,) = [x for x, scheduler in offered if (x.tile, x.cluster, x.swap_ab, scheduler) == wanted]
    with ck.sim.simulate(arch):
        found = ck.gemm(a, w.mT, config=config, scheduler=Persistent())
    assert torch.equal(found, (a.float() @ w.float().mT).bfloat16())


@pytest.mark.parametrize(("name", "wide"), [("NVIDIA H100 80GB HBM3", True), ("NVIDIA H200", False)])
def test_only_a_card_that_gains_by_it_fetches_two_lines_for_one(name, wide, monkeypatch):
    promotions, encode = [], driver._encode_tensor_map
    monkeypatch.setattr(driver, "_encode_tensor_map", lambda *x: promotions.append(x[-2]) or encode(*x))
    monkeypatch.setattr(memory_systems, "named", lambda _: memory_systems.BY_NAME[name])
    a, w = torch.randint(-2, 3, (2, 16, 128)).bfloat16()
    with ck.sim.simulate("sm_90a", sm_count=4):
        assert torch.equal(ck.gemm(a, w.mT), a @ w.mT)
    assert [64 << (code - 1) for code in promotions] == [256 if wide else 128] * 2 + [128]


def test_stream_k_is_not_counted_on_to_meet_whole_waves_of_groups_that_the_host_cannot_see():
    """The mean sizes give 3.07 waves. Others leave many tiles to be cut, and their weights are read again."""
    a, w = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(512, 14336), (8, 4096, 14336)]
    )
    with ck.dry_run("sm_90a", compile=False) as choices:
        ck.grouped_mm(a, w.mT, offs=torch.empty(8, dtype=torch.int32, device="meta"))
    assert not choices[0].spec.splits
