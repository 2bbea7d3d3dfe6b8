"""The fuzzer, on mixes of quantised operands and results, own epilogues, a gather along K and run-time data.

pytest tests/products/test_fuzz_features.py -m gpu -n auto --fuzz-cases 10000 --fuzz-seed 1
"""

import dataclasses
import math
import random

import pytest
import torch
from support.draws import draw_strides
from support.feature_checks import check_mix
from support.feature_draws import FEATURES, draw_mix, draw_mix_size

# What the first kernels have at least. Each later one is drawn around one feature.
QUICK_KERNELS = (("weights", "scheduler"), ("pair", "out_format", "space"), ("epilogue", "gather-k"))
MOST_REFUSALS = 100


def kernel_count(cases):
    """Features meet in a kernel, so a short run has few cases for each."""
    return max(len(QUICK_KERNELS), min(cases, math.ceil(4 * math.sqrt(cases))))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("kernel", range(kernel_count(metafunc.config.option.fuzz_cases or 0)))


@pytest.mark.slow
@pytest.mark.timeout(600, method="thread")  # on a GPU, the references of quantised results take minutes
def test_random_mixes_of_features_equal_the_reference(chip, tf32, kernel, pytestconfig):
    seed, cases = pytestconfig.option.fuzz_seed, pytestconfig.option.fuzz_cases
    left = math.ceil(cases / kernel_count(cases)) if cases else chip.size(20, 2)
    rng = random.Random(f"{seed} {kernel} {chip.arch}")
    torch.manual_seed(rng.getrandbits(32))
    wanted = QUICK_KERNELS[kernel] if kernel < len(QUICK_KERNELS) else [FEATURES[kernel % len(FEATURES)]]
    for _ in range(MOST_REFUSALS):
        family = draw_mix(rng, chip, wanted)
        while left and ran_a_problem(rng, chip, family, seed):
            left -= 1
        if not left:
            return
    pytest.fail(f"the library refused {MOST_REFUSALS} configs with {wanted}")


def ran_a_problem(rng, chip, family, seed):
    """False if the library refuses the config."""
    sm_count = rng.choice([None, rng.randint(family.ctas, max(family.ctas, chip.sm_count))])
    config = dataclasses.replace(family.config, sm_count=sm_count)
    mix = dataclasses.replace(family, case=draw_strides(rng, family.case), config=config)
    size = draw_mix_size(rng, chip, mix)
    if chip.simulated:
        chip.simulator.resident_clusters = rng.choice([None, 1, 2])
    try:
        check_mix(rng, chip, mix, size)
        chip.release()
    except Exception as error:
        if isinstance(error, ValueError) and "cannot work" in str(error):
            return False
        error.add_note(f"with --fuzz-seed {seed}: {mix}, {size!r}")
        raise
    return True
