"""Values that only the device reads are asserted on there, and the message names the argument.

An assert ends a process's use of its GPU, so on a GPU each mistake runs this file in a process of its own.
"""

import dataclasses
import functools
import sys

import pytest
import torch
from support import DEEP, Case, Size, multiply, streams
from support.fatal import assert_fails_on_the_gpu, call_on_the_gpu
from support.groups import PLAIN, flat_product
from support.tampering import Tampered

import cute_kernels as ck
from cute_kernels.runtime import targets


def sizes(geometry, cuts, chip, **fields):
    call = Case(geometry, **fields).arguments(chip, Size(72, 72, 72, cuts))
    return call["out"], lambda: multiply(**call)


def gather(index, chip):
    call = Case("ragged-m", gather=True).arguments(chip, Size(72, 72, 72, (30, 70)))
    call["gather"][69] = index
    return call["out"], lambda: multiply(**call)


def bad_group(name, array, value, chip):
    a, b, out = flat_product(chip, "mnk")
    getattr({"a": a, "b": b, "out": out}[name], array)[2] = value
    return out.data, lambda: ck.grouped_gemm(a, b, out=out, **PLAIN)


def short_output(chip):
    a, b, out = flat_product(chip, "m", gaps=0)
    short = dataclasses.replace(out, data=chip.nans(out.data.numel() - 8))
    return short.data, lambda: ck.grouped_gemm(a, b, out=short, **PLAIN)


def overlap(chip):
    """The 70 groups lie in no order, and one reaches a single element into one of another run of 32."""
    a, b, out = flat_product(chip, "m", [(1, 8, 8)] * 70)
    out.offsets.copy_(16 * (torch.arange(70) * 3 % 70))
    out.offsets[66] = out.offsets[5] + 7
    return out.data, lambda: ck.grouped_gemm(a, b, out=out, **PLAIN)


P = functools.partial
MISTAKES = {
    "sizes for ends": (P(sizes, "ragged-m", (5, 2, 4, 7)), r"offs\[1\] is 2, "),
    "past M": (P(sizes, "ragged-m", (3, 6, 72, 73)), r"offs\[3\] is 73, "),
    "in a later run": (P(sizes, "ragged-m", (*range(70), 68, 72)), r"offs\[70\] is 68, "),
    "negative": (P(sizes, "ragged-k", (-1, 4, 16)), r"offs\[0\] is -1, "),
    "past N": (P(sizes, "ragged-n", (8, 2**32 + 9), index="int64"), r"offs\[1\] is 4294967305, "),
    "counts past M": (P(sizes, "masked", (72, 4, 73)), r"counts\[2\] is 73, "),
    "negative count": (P(sizes, "masked", (-1, 4, 0)), r"counts\[0\] is -1, "),
    "gather": (P(gather, 36), r"gather\[69\] is 36, which is past the last row of a"),
    "another K": (P(bad_group, "b", "first_dims", 128), "group 2 of b .*shape must fit"),
    "negative rows": (P(bad_group, "a", "first_dims", -16), "group 2 of a .*negative"),
    "over the shape": (P(bad_group, "a", "first_dims", 17), "group 2 of a .*add up"),
    "huge": (P(bad_group, "a", "last_dims", 2**62), "group 2 of a .*add up"),
    "before the data": (P(bad_group, "a", "offsets", -16), "group 2 of a .*inside the data"),
    "after the data": (P(bad_group, "b", "offsets", 2**31 - 1), "group 2 of b .*inside the data"),
    "far after the data": (P(bad_group, "out", "offsets", 2**63 - 1), "group 2 of out .*inside the data"),
    "short output": (short_output, "group 2 of out .*inside the data"),
    "overlap": (overlap, "groups 5 and 66 of out overlap"),
}
ON_A_GPU = ["sizes for ends", "past N", "negative", "counts past M", "gather", "another K", "overlap"]
WILD = {
    "int32": [(-5, 30, 7, 50), (2**31 - 1, 3, -(2**31), 9), (-1, -2, -3, -4), (71, 72, 73, 74)],
    "int64": [(2**32 + 5, 9, 9, 9), (-(2**32) + 20, 7, -(2**63), 2**31), (3, 2**63 - 1, 0, 1)],
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_simulator_raises(simulated, name):
    make, message = MISTAKES[name]
    with pytest.raises(ck.sim.DeviceAssertError, match=message):
        make(simulated)[1]()


@pytest.mark.parametrize(("name", "how"), [*((name, "call") for name in ON_A_GPU), ("past M", "replay")])
def test_a_gpu_fails_and_says_why(gpu, name, how):
    assert_fails_on_the_gpu(__file__, [name, how], MISTAKES[name][1])


@pytest.mark.parametrize("name", MISTAKES)
def test_the_check_switch_raises_before_the_launch(chip, monkeypatch, name):
    make, message = MISTAKES[name]
    out, run = make(chip)
    version = out._version
    monkeypatch.setenv("CUTE_KERNELS_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        run()
    assert out.isnan().all() and out._version == version


@pytest.mark.parametrize("value", ["", "0", "false", "False", "off", "no"])
def test_the_check_switch_is_off(simulated, monkeypatch, value):
    monkeypatch.setenv("CUTE_KERNELS_CHECK", value)
    with pytest.raises(ck.sim.DeviceAssertError):
        MISTAKES["past M"][0](simulated)[1]()


def test_the_check_switch_lets_valid_calls_pass_and_names_a_value_that_it_does_not_know(chip, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CHECK", "true")
    Case("ragged-m", gather=True).check(chip, Size(72, 72, 72, (0, 9, 72)))
    monkeypatch.setenv("CUTE_KERNELS_CHECK", "maybe")
    with pytest.raises(ValueError, match="CUTE_KERNELS_CHECK must be 1 or 0, not 'maybe'"):
        Case("ragged-m", gather=True).check(chip, Size(72, 72, 72, (0, 9, 72)))


def test_indices_in_no_group_are_not_read(chip):
    call = Case("ragged-m", gather=True).arguments(chip, Size(72, 72, 72, (30, 70)))
    expected = multiply(**call).clone()
    call["gather"][70:] = 999
    assert torch.equal(multiply(**call)[:70], expected[:70])


@pytest.mark.parametrize("geometry", ["ragged-m", "ragged-k", "ragged-n", "masked"])
def test_until_the_assert_fires_no_access_leaves_a_tensor(simulated, geometry):
    """Without its traps, the kernel runs to its end on sizes that are clamped."""
    index, out = ("int64", None) if geometry == "ragged-m" else ("int32", "row")
    with targets.use(Tampered(simulated.simulator, r"@\S+ trap;", "")):
        for cuts in WILD[index]:
            Case(geometry, index=index, out=out).check(simulated, Size(72, 72, 72, cuts))


def test_the_simulator_works_on_after_an_assert(simulated):
    """The trap may come when some CTAs have drawn their tickets, and not all."""
    case = Case("ragged-m", scheduler="dynamic")
    for _ in range(3):
        with pytest.raises(ck.sim.DeviceAssertError):
            case.check(simulated, Size(32, 24, 1032, (*[0] * 127, 21, 33)))
        case.check(simulated, DEEP)


if __name__ == "__main__":

    def call(chip):
        _, run = MISTAKES[sys.argv[1]][0](chip)
        (streams.capture(run).replay if sys.argv[2] == "replay" else run)()

    call_on_the_gpu(call)
