"""The chips that tests run on, and the markers that select them."""

import os
import zlib

import pytest
import torch
from support import ARCHES, Chip
from support.quick import quick_part

import cute_kernels as ck
from cute_kernels.runtime import jit

SIMULATED = [pytest.param(arch, marks=pytest.mark.simulated) for arch in ARCHES]
GPU_TIMEOUT_S = 90

_MARKERS = {
    "gpu": "needs a Hopper or Blackwell GPU",
    "simulated": "runs in the simulator",
    "exclusive": "needs the GPU to itself, so it is skipped under xdist",
    "soak": "runs for long, and only when -m names it",
    "sanitizer": "belongs to the small set that runs under compute-sanitizer",
    "slow": "takes many seconds, so --quick leaves it out",
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a few minutes' sample of the CPU's tests")
    parser.addoption("--fuzz-cases", type=int, help="how many cases the fuzzer draws on each chip")
    parser.addoption("--fuzz-seed", type=int, default=0, help="the seed of the fuzzer's kernels and cases")


def pytest_configure(config):
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu"):
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))
            if not item.get_closest_marker("timeout"):  # a signal cannot interrupt a wait for a hung kernel
                item.add_marker(pytest.mark.timeout(GPU_TIMEOUT_S, method="thread"))
        if item.get_closest_marker("soak") and "soak" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="runs for long: select it with -m soak"))
        if item.get_closest_marker("exclusive") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run -m exclusive without -n"))
    if config.option.quick:
        left_out = set(items) - quick_part(items)
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), *SIMULATED])
def chip(request):
    """The GPU, and each simulated chip. Guard values are checked after the test."""
    yield from _chip(request.param, request)


@pytest.fixture(params=SIMULATED)
def simulated(request):
    """Each simulated chip."""
    yield from _chip(request.param, request)


@pytest.fixture
def hopper(chip):
    if not chip.hopper:
        pytest.skip("is for Hopper")
    return chip


@pytest.fixture
def blackwell(chip):
    if chip.hopper:
        pytest.skip("is for Blackwell")
    return chip


@pytest.fixture
def gpu(request):
    yield from _chip("gpu", request)


@pytest.fixture
def tf32():
    """Let fp32 inputs run as TF32."""
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """An empty kernel cache, in memory and on disk, that no other test sees. Gives its folder."""
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(jit, "_binaries", {})
    return tmp_path / "kernels"


def _chip(name, request):
    seed = zlib.crc32(request.node.name.encode())
    torch.manual_seed(seed)
    if name == "gpu":
        card = torch.cuda.get_device_properties()
        chip = Chip("cuda", f"sm_{card.major}{card.minor}a", card.multi_processor_count)
        yield chip
        chip.release()
        if torch.cuda.memory_reserved() > 2**30:  # other test processes share the card
            torch.cuda.empty_cache()
    else:
        with ck.sim.simulate(name, sm_count=4, seed=seed) as simulator:
            chip = Chip("cpu", name, simulator.sm_count, simulator)
            yield chip
        chip.release()
