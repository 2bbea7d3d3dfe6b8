"""Every scheduler on every geometry, in every form of the kernel."""

import pytest
from support import DEEP, FORMS, GEOMETRIES, SCHEDULERS, WIDE, Case, pairwise

from cute_kernels.schedulers import Persistent, SplitK

HOPPERS = ["pingpong", "pingpong-pair", "cluster-k", "swapped-cluster-k", "cluster-k-pairs"]
SHARED = [form for form in FORMS if form not in HOPPERS]


@pytest.mark.parametrize("case", pairwise(geometry=GEOMETRIES, scheduler=SCHEDULERS, form=SHARED), ids=str)
def test_many_shallow_tiles_and_a_few_deep_ones(chip, case):
    _check_deep_and_wide(chip, case)


@pytest.mark.parametrize(
    "case", pairwise(geometry=GEOMETRIES[1:], scheduler=SCHEDULERS, form=HOPPERS), ids=str
)
def test_the_forms_that_only_hopper_has(hopper, case):
    _check_deep_and_wide(hopper, case)


def _check_deep_and_wide(chip, case):
    with chip.simulating(sm_count=max(4, 2 * case.ctas)):
        case.check(chip, DEEP)
        case.check(chip, WIDE)  # on the counters that the first launch left


@pytest.mark.sanitizer
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_whole_waves_and_a_split_rest_on_a_few_sms(gpu, geometry, scheduler):
    forms = list(FORMS)
    form = forms[(GEOMETRIES.index(geometry) + 3 * list(SCHEDULERS).index(scheduler)) % len(forms)]
    case = Case(geometry, scheduler=scheduler, form=form, out=None)
    for sizes in (DEEP, WIDE):
        case.check(gpu, sizes[geometry][1], config=case.config(gpu, sm_count=8))


@pytest.mark.parametrize(("geometry", "order", "band"), [("dense", "m", 2), ("ragged-m", "n", 3)])
def test_any_raster_reaches_every_tile(chip, geometry, order, band):
    Case(geometry, form="pingpong").check(chip, scheduler=Persistent(order, band))


@pytest.mark.parametrize("splits", [1, 40])
def test_split_k_with_one_split_or_more_splits_than_steps(chip, splits):
    Case("ragged-k").check(chip, scheduler=SplitK(splits))


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_default_choice(chip, geometry):
    for sizes in chip.size([WIDE, DEEP], [WIDE]):
        Case(geometry, scheduler=None, form=None, out=None).check(chip, sizes)
