"""The host's side is the same for every chip, so these tests use one simulated chip."""

import pytest

HOPPER = pytest.param("sm_90a", marks=pytest.mark.simulated)


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), HOPPER])
def chip(chip):
    return chip


@pytest.fixture(params=[HOPPER])
def simulated(simulated):
    return simulated
