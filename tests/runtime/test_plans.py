"""A plan's validation and kernel serve a range of M, and the table of plans is bounded."""

import random

import pytest
import torch
from support import check

import cute_kernels as ck
from cute_kernels.epilogues import add_residual, swiglu
from cute_kernels.frontend import lowering
from cute_kernels.runtime import plans, targets
from cute_kernels.schedulers import Persistent

FP8, F32 = torch.float8_e4m3fn, torch.float32
SMALL = {"config": ck.Config(tile=(128, 64, 64), cluster=(1, 1)), "scheduler": Persistent()}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def offs():
    return meta(4, dtype=torch.int32)


CALLS = {
    "bare": lambda m: ck.gemm(meta(m, 512), meta(768, 512).mT),
    "epilogue": lambda m: ck.gemm(
        meta(m, 512), meta(512, 768), c=meta(m, 768), bias=meta(768), out=meta(m, 768)
    ),
    "own epilogue": lambda m: ck.gemm(
        meta(m, 512),
        meta(512, 768),
        epilogue=[
            swiglu(saved=meta(m, 768)),
            add_residual(residual=meta(m, 384), squares=meta(m, dtype=F32)),
        ],
    ),
    "ragged": lambda m: ck.grouped_mm(meta(m, 512), meta(4, 512, 768), offs=offs(), activation="swiglu"),
    "gather": lambda m: ck.grouped_mm(
        meta(m // 2 + 2, 512), meta(4, 512, 768), offs=offs(), gather=meta(m, dtype=torch.int32)
    ),
    "scales": lambda m: ck.gemm(
        meta(m, 512, dtype=FP8), meta(768, 512, dtype=FP8).mT, scale_a=meta(m, 1, dtype=F32)
    ),
}


def summary(choice):
    return choice.problem, choice.spec, choice.ctas, choice.workers, choice.quota, choice.slots


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_new_m_is_seldom_planned_and_gets_what_a_first_call_would(call, monkeypatch):
    planned, choose = [], lowering.choose
    monkeypatch.setattr(lowering, "choose", lambda *given: planned.append(given) or choose(*given))
    sizes = random.Random(0).sample(range(1, 1025), 1024)
    with ck.dry_run(compile=False) as choices:
        assert [call(m).shape[0] for m in sizes] == sizes
    assert len(planned) < 100
    for m, choice in list(zip(sizes, choices, strict=True))[::31]:
        with ck.dry_run(compile=False) as first:
            call(m)
        assert summary(choice) == summary(first[0])


def test_each_m_of_a_range_gives_the_product(chip):
    a, b = chip.integers(40, 72), chip.integers(3, 72, 24, layout="column")
    c, rows = chip.integers(40, 24), chip.indices([5 * i % 2 for i in range(40)])
    for m in (20, 21, 40, 1, 2, 3):
        check(a[:m], b[0], c=c[:m], out=chip.nans(40, 24)[:m], **SMALL)
        check(a[: m + 1], b, offs=chip.indices([0, 1, m]), gather=rows[:m], **SMALL)


def test_a_call_without_options_tells_apart_the_layouts_of_one_shape(chip):
    a, b = chip.integers(48, 80), chip.integers(80, 48)
    for m in (40, 41, 41):
        for first in (0, 1):
            check(a[:m, first : first + 64], b[:64, :32])
            check(a[:m, :64], b[:64, first : first + 32])
    with pytest.raises(ValueError, match="negation"):
        ck.gemm(torch._neg_view(a[:41, :64]), b[:64, :32])
    rows = a.new_empty(48, a.stride(0))[7:, :64]
    rows.untyped_storage().resize_(41 * a.stride(0) * 2)
    with pytest.raises(ValueError, match="freed or shrunk"):
        ck.gemm(rows, b[:64, :32])


def test_a_new_m_is_still_checked():
    b, shrunk = meta(4, 64, 32, dtype=FP8), meta(20, 64, dtype=FP8)
    shrunk.untyped_storage().resize_(19 * 64)
    with ck.dry_run(compile=False):
        for m in (3, 5, 17):
            ck.grouped_mm(meta(m, 64, dtype=FP8), b, offs=offs(), scale_a=meta(4, dtype=F32))
        ck.grouped_mm(meta(17, 64, dtype=FP8), b, offs=offs(), out=meta(17, 32))
        for a, options, words in [
            (meta(4, 64, dtype=FP8), {"scale_a": meta(4, dtype=F32)}, "as many groups as rows"),
            (meta(18, 64, dtype=FP8), {"scale_a": meta(18, dtype=F32)}, "must have shape"),
            (meta(18, 64, dtype=FP8), {"out": meta(17, 32)}, "must have shape"),
            (shrunk, {"out": meta(20, 32)}, "freed or shrunk"),
        ]:
            with pytest.raises(ValueError, match=words):
                ck.grouped_mm(a, b, offs=offs(), **options)


def test_scales_of_each_group_for_another_m_are_refused():
    b, options = meta(4, 64, 32, dtype=FP8), {"offs": offs(), "scale_a": meta(4, 20, 1, dtype=F32)}
    with ck.dry_run(compile=False):
        ck.grouped_mm(meta(20, 64, dtype=FP8), b, **options)
        with pytest.raises(ValueError, match="scale_a must have shape"):
            ck.grouped_mm(meta(21, 64, dtype=FP8), b, **options)


def test_an_output_whose_rows_interleave_is_checked_at_each_m():
    with ck.dry_run(compile=False):
        ck.gemm(meta(16, 64), meta(64, 32), out=meta(1024).as_strided((16, 32), (1, 16)))
        with pytest.raises(ValueError, match="share memory"):
            ck.gemm(meta(17, 64), meta(64, 32), out=meta(1024).as_strided((17, 32), (1, 16)))


def test_unused_plans_make_room_and_used_ones_stay(monkeypatch):
    monkeypatch.setattr(plans, "_GENERATION", 8)
    table, kept = plans.PlanTable(), plans.CachedPlan()
    table.add("kept", kept)
    for key in range(100):
        table.add(key, plans.CachedPlan())
        assert table.find("kept") is kept and len(table) <= 16
    assert table.find(0) is None


def test_the_plan_of_a_long_list_counts_by_its_length(monkeypatch):
    monkeypatch.setattr(plans, "_GENERATION", 16)
    with ck.dry_run(compile=False):
        for m in range(1, 20):
            ck.grouped_gemm([meta(m, 64)] * 128, [meta(64, 64)] * 128, **SMALL)
        assert len(targets.target_of(meta(1)).plans) <= 4
