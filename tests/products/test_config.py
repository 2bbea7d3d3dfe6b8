"""What each field of a `Config` does to the choice of kernel. None of them changes the answer."""

import dataclasses

import numpy as np
import pytest
import torch
from cutlass import Int32
from support import ARCHES, GEOMETRIES, Case, Size, assert_exact, reference
from support.candidates import choice_of
from support.reference import dirty_memory

import cute_kernels as ck
from cute_kernels.frontend.lowering import Lowered
from cute_kernels.schedulers import Dense, Persistent, SplitK


def choice_for(geometry, size, arch, config=None):
    return choice_of(Case(geometry, scheduler=None, form=None, out=None), arch, size, config=config)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    "fields", [{"tile": (128, 80, 64)}, {"cluster": (2, 2)}, {"swap_ab": True}, {"stages": 3}], ids=str
)
def test_a_field_that_is_given_is_kept_and_the_others_are_chosen(arch, fields):
    chosen = choice_for("dense", Size(4096, 4096, 4096), arch, ck.Config(**fields)).config
    assert chosen == dataclasses.replace(chosen, **fields)
    assert None not in (chosen.tile, chosen.cluster, chosen.stages)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("axis", "mn")
def test_an_average_steers_the_tile(arch, axis):
    size = Size(**{"m": 4096, "n": 4096, "k": 4096} | {axis: 65536}, cuts=(0,) * 64)
    small, large = (
        choice_for(f"ragged-{axis}", size, arch, ck.Config(**{f"avg_{axis}": average})).spec.extent(axis)
        for average in (4, 1024)
    )
    assert small < large


@pytest.mark.parametrize("axis", "mnk")
def test_a_wrong_average_does_not_change_the_answer(chip, axis):
    for average in chip.size((1, 10**6), (1,)):
        case = Case(f"ragged-{axis}", scheduler=None, form=None)
        case.check(chip, config=ck.Config(**{f"avg_{axis}": average}))


@pytest.mark.parametrize("arch", ARCHES)
def test_batch_invariance_picks_one_way_to_cut_k_for_every_batch(arch):
    config = ck.Config(batch_invariant=True)
    chosen = {choice_for("dense", Size(m, 32, 7168), arch, config).scheduler for m in (1, 64, 257, 10**5)}
    assert len(chosen) == 1
    assert chosen.pop().batch_invariant


@pytest.mark.parametrize(
    "options",
    [
        {"scheduler": Persistent()},
        {"config": ck.Config(cluster=(1, 1))},
        {"config": ck.Config(batch_invariant=True)},
    ],
    ids=["scheduler", "cluster", "batch_invariant"],
)
def test_a_cluster_cuts_k_only_where_the_caller_leaves_it_open(options):
    a, w = (torch.empty(rows, 8192, dtype=torch.bfloat16, device="meta") for rows in (64, 2048))
    with ck.dry_run(compile=False) as choices:
        ck.gemm(a, w.mT)
        ck.gemm(a, w.mT, **options)
    assert [choice.config.cluster_k > 1 for choice in choices] == [True, False]


@pytest.mark.parametrize(
    ("arch", "fields", "rule"),
    [("sm_100a", {"cluster_k": 2}, "cluster_k must be 1"), ("sm_90a", {"cluster_k": 9}, "may have 8 CTAs")],
)
def test_k_slices_that_cannot_work_are_refused(arch, fields, rule):
    with pytest.raises(ValueError, match=f"{rule}.*nearest valid one has .*cluster_k=1"):
        choice_for("dense", Size(64, 64, 4096), arch, ck.Config(**fields))


@pytest.mark.parametrize("scheduler", ["persistent", "split-k"])
def test_a_k_slice_that_gets_no_step_still_scales_its_subtiles(chip, scheduler):
    case = Case("ragged-k", scheduler=scheduler, form="cluster-k", epilogue="per-group")
    case.check(chip, Size(24, 120, 200, (0, 2, 3, 190)))


@pytest.mark.parametrize("k_slices", [2, 5, 8])
def test_k_slices_with_one_subtile_or_fewer_steps_than_k_slices(chip, k_slices):
    config = ck.Config(tile=(64, 16, 64), cluster_k=k_slices if chip.hopper else 1, sm_count=2 * k_slices)
    with chip.simulating(sm_count=2 * k_slices):
        for k in (0, 72, 1000):
            Case(epilogue="bias-relu").check(chip, Size(130, 40, k), config=config)


@pytest.mark.parametrize("scheduler", ["dynamic", "stream-k"])
def test_any_sm_count_gives_the_answer(chip, scheduler):
    case = Case("ragged-m", scheduler=scheduler)
    for sm_count in chip.size((1, 3, 77, 10**4), (1, 3, 10**4)):
        case.check(chip, config=case.config(chip, sm_count=sm_count))


@pytest.mark.parametrize("form", ["pair-m", "pingpong"])
def test_the_shallowest_pipeline(chip, form):
    case = Case("ragged-k", form=form)
    case.check(chip, config=case.config(chip, stages=2))


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_default_choices_need_at_most_64_mib_of_workspace(arch, geometry):
    for extents in ((16, 16, 2**20), (1000, 1000, 2**16), (2**15, 2**14, 2**13)):
        choice = choice_for(geometry, Size(*extents, (0,) * 4), arch)
        (m, n, _), ctas = choice.spec.tile, choice.spec.ctas
        assert choice.slots * ctas * m * n * 4 <= 64 * 2**20


@pytest.mark.parametrize("k", [64, 64 * 63, 64 * 1000 + 1])
def test_splits_beyond_the_steps_take_little_workspace(k):
    a = torch.empty(16, k, dtype=torch.bfloat16, device="meta")
    with ck.dry_run(compile=False) as choices:
        ck.gemm(a, a.mT, scheduler=SplitK(2**40))
    assert k / 64 < choices[0].slots <= max(64, 4 * k / 64)


def test_the_value_and_type_of_alpha_make_no_new_plan():
    a = torch.empty(16, 16, dtype=torch.bfloat16, device="meta")
    with ck.dry_run(compile=False) as choices:
        for alpha in (0.5, 2, np.float32(3), np.float64(4), 1):
            ck.gemm(a, a, alpha=alpha)
    assert [choice is choices[0] for choice in choices] == [True] * 4 + [False]


def test_an_empty_operand_with_a_stride_that_tma_refuses_is_copied(monkeypatch):
    seen = []
    monkeypatch.setattr(Lowered, "launcher", lambda *given: lambda a, *others: seen.append(a.stride(0)))
    a = torch.empty_strided((16, 0), (2**40, 1), dtype=torch.bfloat16, device="meta")
    with ck.dry_run(compile=False):
        ck.gemm(a, a.mT)
    assert seen[0] < 2**33


class FirstTile(Dense):
    def count(self):
        return Int32(1)


def test_the_tiles_that_a_space_skips_are_zero(chip):
    call = Case(out=None).arguments(chip, Size(136, 72, 16))
    expected = torch.zeros(136, 72, device=chip.device)
    expected[:128, :64] = reference(**call)[:128, :64]
    with dirty_memory():
        assert_exact(ck.gemm(**call | {"config": Case().config(chip, space=FirstTile)}), expected)
