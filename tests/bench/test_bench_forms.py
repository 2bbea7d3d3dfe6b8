"""A case's layouts, output type and epilogue reach the operands, the reference, our call and the peers."""

import dataclasses
import json

import pytest
import torch
from torch.nn import functional

from cute_kernels.bench.cli import main
from cute_kernels.bench.contender import WrongResult, check
from cute_kernels.bench.operands import TOLERANCE, Reference, call_library, make_operands
from cute_kernels.bench.peers.libraries import peer
from cute_kernels.bench.precompile import Request
from cute_kernels.bench.results import Run
from cute_kernels.bench.suites.cases import SUITE, Case, load_suite
from cute_kernels.bench.target import CompileTarget

H100 = CompileTarget("sm_90a", 132)
DENSE = Case("dense", m=24, n=32, k=256)
RAGGED = {op: Case(op, op=op, n=32, k=64, sizes=(8, 0, 40, 16)) for op in ("forward", "dgrad", "wgrad")}
CASES = [DENSE, *RAGGED.values(), Case("list", op="list", problems=((8, 16, 32), (24, 32, 64)))]
FORMS = [
    {"a_layout": "column", "b_layout": "row", "d_layout": "column", "c": True},
    {"a_layout": "row", "b_layout": "column", "bias": True, "activation": "relu"},
    {"bias": True, "activation": "gelu"},
    {"bias": True, "c": True, "activation": "swiglu"},
    {"d_layout": "column", "activation": "swiglu"},
]
EVERY = [case.with_form(**form) for case in CASES for form in FORMS]


def first(x):
    return x[0] if isinstance(x, list) else x


def layout(x):
    return "row" if first(x).stride(-1) == 1 else "column"


@pytest.mark.parametrize("case", EVERY, ids=lambda case: case.name)
def test_the_peers_do_the_same_work(case):
    x = make_operands(case, "cpu")
    assert (layout(x.a), layout(x.b)) == (case.a_layout, case.b_layout)
    outputs = [call(x) for name in ("torch", "loop") for call in peer(name, case, H100).variants.values()]
    assert {layout(output) for output in outputs} == {case.d_layout}
    assert max(map(Reference(case, x).error, outputs)) < TOLERANCE


@pytest.mark.parametrize("case", EVERY, ids=lambda case: case.name)
def test_the_library_takes_every_form(case):
    assert len(Request(case, H100).launches()) == 1
    case = case.with_form(out_dtype="fp32")
    output = first(call_library(case, make_operands(case, "meta")))
    assert (layout(output), output.dtype) == (case.d_layout, torch.float32)


def test_the_reference_adds_a_groups_own_bias_and_c_before_the_gate():
    case = RAGGED["forward"].with_form(bias=True, c=True, activation="swiglu")
    x, row, group = make_operands(case, "cpu"), 9, 2
    sums = x.a[row].double() @ x.b[group].double() + x.c[row] + x.bias[group]
    expected = functional.silu(sums[:16]) * sums[16:]
    torch.testing.assert_close(Reference(case, x).parts[0][row], expected.float())


@pytest.mark.parametrize("dtype", ["fp16", "fp8-block"])
def test_the_check_sees_a_lost_term_and_another_activation_however_deep_k_is(dtype):
    case = Case("deep", dtype=dtype, m=16, n=16, k=65536, bias=True, c=True, activation="gelu")
    x = make_operands(case, "cpu")
    others = [Reference(case, dataclasses.replace(x, **{name: None})) for name in ("bias", "c")]
    others.append(Reference(case.with_form(activation="relu"), x))
    assert min(Reference(case, x).error(other.parts[0]) for other in others) > 2 * TOLERANCE


def test_a_gate_after_rounding_passes_the_check_and_a_lost_k_step_does_not():
    case = Case(
        "wide", op="forward", n=2048, k=64, sizes=(1024, 1024), bias=True, c=True, activation="swiglu"
    )
    x = make_operands(case, "cpu")
    reference, unfused = Reference(case, x), peer("torch", case, H100).variants["grouped_mm"](x)
    assert TOLERANCE < reference.error(unfused) < reference.tolerance / 2
    case = Case("deep", m=16, n=32, k=65536, activation="swiglu")
    x = make_operands(case, "cpu")
    with pytest.raises(WrongResult):
        check(Reference(case, x), Reference(case, dataclasses.replace(x, a=x.a[:, 64:], b=x.b[64:])).parts[0])


@pytest.mark.slow
def test_our_kernel_agrees_with_the_reference(simulated):
    case = RAGGED["forward"].with_form(**FORMS[3], b_layout="row", d_layout="column", out_dtype="fp32")
    x = make_operands(case, "cpu")
    assert Reference(case, x).error(call_library(case, x)) < TOLERANCE


def test_bytes_count_the_output_type_the_addends_and_the_gate():
    case = DENSE.with_form(out_dtype="fp32", bias=True, c=True, activation="swiglu")
    assert case.bytes == 2 * (24 + 32) * 256 + 4 * (32 + 24 * 32 + 24 * 16)


def test_the_suite_keeps_its_usual_forms():
    assert [json.loads(json.dumps(case.to_json())) for case in load_suite()] == json.loads(SUITE.read_text())


def test_flags_change_the_form_of_a_suites_case_and_results_keep_it(fake_gpu, tmp_path):
    (tmp_path / "suite.json").write_text('[{"name": "a", "m": 8, "n": 8, "k": 8, "bias": true, "c": true}]')
    flags = "--no-c --a-layout row --b-layout row --activation silu --peers"
    assert main(f"--suite {tmp_path}/suite.json {flags} --json {tmp_path}/run.json".split()) == 0
    (result,) = Run.load(tmp_path / "run.json").results
    assert result.case.name == "a-b-row-no-c-silu"
    assert result.case.unusual == {"b_layout": "row", "bias": True, "activation": "silu"}
