"""What the parts of a kernel spec declare, and what the kernel makes of it. Only one test traces a kernel."""

import dataclasses

import cutlass
import pytest
import torch
from support import ARCHES

import cute_kernels as ck
from cute_kernels.device import kernel
from cute_kernels.device.columns import IDENTITY, Halves
from cute_kernels.device.epilogue.terms import Coefficient, Scale
from cute_kernels.device.resources import MOST_REGISTERS, SMEM_BYTES, Budget, Needs
from cute_kernels.device.spec import k_step
from cute_kernels.runtime.chips import kernel_for
from cute_kernels.schedulers import Persistent

KIB = 1024


def spec_of(arch, compile=False, **options):
    a = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
    config = ck.Config(tile=(128, 128, 64), cluster=(1, 1), pingpong=False, swap_ab=False)
    with ck.dry_run(arch, compile=compile) as choices:
        ck.gemm(a, a.mT, config=config, **{"scheduler": Persistent()} | options)
    return choices[0].spec


def with_term(spec, needs):
    class Needy(Scale):
        def needs(self, spec):
            return needs

    formula = dataclasses.replace(spec.formula, terms=(Needy(Coefficient("never")),))
    return dataclasses.replace(spec, formula=formula)


def test_a_budget_serves_the_stages_then_the_prefetch_then_more_buffers():
    def budget(stages, prefetch):
        return Budget(Needs(3 * KIB, 32 * KIB), stages, 2, 8 * KIB, subtiles=4, prefetch_bytes=prefetch)

    assert budget(2, 0).most_stages == 6
    assert [budget(stages, 0).buffers for stages in (2, 5, 6)] == [4, 4, 2]
    assert [budget(stages, KIB).prefetches for stages in (5, 6)] == [True, False]
    assert budget(5, KIB).buffers == 3
    assert budget(6, KIB).bytes == SMEM_BYTES
    assert "6 fit" in budget(7, 0).cannot_implement()


@pytest.mark.parametrize("arch", ARCHES)
def test_the_needs_of_a_term_cost_stages_or_rule_a_tile_out(arch):
    spec = spec_of(arch)
    assert kernel_for(with_term(spec, Needs(smem=32 * KIB))).budget.most_stages == spec.stages - 1
    assert (
        "accumulators" in kernel_for(with_term(spec, Needs(registers=MOST_REGISTERS + 1))).cannot_implement()
    )


def test_a_long_queue_is_in_the_budget():
    class FarAhead(Persistent):
        lookahead = 512

    assert spec_of("sm_90a", scheduler=FarAhead()).stages == spec_of("sm_90a").stages - 1


def test_shared_memory_that_no_part_declares_stops_the_compile(cold_cache, monkeypatch):
    monkeypatch.setattr(kernel, "_BARRIERS", Needs())
    with pytest.raises(Exception, match="left some out of its `needs`"):
        spec_of("sm_90a", compile=True)


def test_a_k_step_counts_elements_and_each_operand_has_its_own_bytes():
    spec = spec_of("sm_90a")
    narrow = dataclasses.replace(spec, b=dataclasses.replace(spec.b, dtype=cutlass.Float4E2M1FN))
    assert (k_step(narrow.a, narrow.b), k_step(narrow.b, narrow.b)) == (64, 256)
    assert [kernel_for(narrow).smem_tile(axis).bytes for axis in "mn"] == [128 * 128, 128 * 32]
    assert kernel_for(narrow).budget.most_stages > spec.stages


@pytest.mark.parametrize("mapping", [IDENTITY, Halves("gate")])
def test_a_column_mapping_uses_each_column_of_b_once(mapping):
    columns = mapping.outputs(96)
    sources = [mapping.source(which, j, columns) for which in range(mapping.inputs) for j in range(columns)]
    assert sorted(sources) == list(range(96))


def test_a_column_mapping_narrows_the_tiles_and_brings_its_own_rule():
    spec = spec_of("sm_90a", activation="swiglu")
    assert (spec.cut("m").size, spec.cut("n").size) == (128, 64)
    assert "without swap_ab" in kernel_for(dataclasses.replace(spec, swap_ab=True)).cannot_implement()
