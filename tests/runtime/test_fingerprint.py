"""Code that computes something else gets another kernel, and the same code gets the same one."""

import argparse
import dataclasses
import enum
import functools
import sys
import types
from typing import NamedTuple

import cutlass.cute as cute
import numpy as np
import pytest
import torch
from support import Case, Size, assert_exact, reference

import cute_kernels as ck
from cute_kernels.device.epilogue import activations
from cute_kernels.runtime.fingerprint import describe


def reading(holder):
    return lambda x: x * float(holder[0])


def decorated(slope, function):
    @functools.wraps(function)
    def wrapper(x):
        return slope * function(x)

    return wrapper


@cute.jit
def doubled(x):
    return x * 2.0


def long_array(slope):
    array = np.zeros(5000)
    array[2500] = slope
    return reading(array)


def module_with_a_weight(slope):
    return reading(torch.nn.PReLU(init=slope))


def with_an_attribute(slope):
    def activation(x):
        return x * activation.slope

    activation.slope = slope
    return activation


def with_a_special_method(slope):
    class Table:
        def __getitem__(self, index):
            return slope

    return reading(Table())


def with_a_named_tuples_method(slope):
    class Pair(NamedTuple):
        first: int

        def apply(self, x):
            return x * slope

    return Pair(1).apply


def with_a_cached_property(slope):
    class Lazy:
        @functools.cached_property
        def value(self):
            return slope

    return reading(Lazy())


class Slotted:
    __slots__ = ("slope",)

    def __init__(self, slope):
        self.slope = slope


class Circular:
    def __init__(self, slope):
        self.slope, self.owner = slope, self


SLOPED = {
    "decorated": lambda slope: decorated(slope, doubled),
    "decorated built-in": lambda slope: decorated(slope, activations.silu),
    "decorated under cute.jit": lambda slope: cute.jit(decorated(slope, doubled)),
    "tensor": lambda slope: reading(torch.tensor([slope])),
    "long array": long_array,
    "module": module_with_a_weight,
    "namespace": lambda slope: reading(types.SimpleNamespace(inner=reading([slope]))),
    "arguments": lambda slope: reading(argparse.Namespace(slopes=torch.tensor([slope]))),
    "memoised": lambda slope: reading(functools.cache(lambda: slope)),
    "attribute": with_an_attribute,
    "special method": with_a_special_method,
    "named tuple": with_a_named_tuples_method,
    "cached property": with_a_cached_property,
    "slots": lambda slope: reading(Slotted(slope)),
    "circle": lambda slope: reading(Circular(slope)),
    "enum": lambda slope: reading(enum.Enum("Slope", {"ONLY": slope}).ONLY),
    "dataclass": lambda slope: reading(dataclasses.make_dataclass("Holder", ["slope"], slots=True)(slope)),
}


@pytest.mark.parametrize("make", SLOPED.values(), ids=SLOPED)
def test_a_value_counts_however_the_code_reaches_it(make):
    kept = [make(slope) for slope in (0.123401, 0.123401, 0.123402)]  # alive together, at three addresses
    first, again, other = map(describe, kept)
    assert first == again != other


def test_closures_with_one_name_are_told_apart_when_they_come_again():
    one, two = reading([1]), reading([2])
    assert describe((one, two, one)) != describe((one, two, two))


def test_a_module_that_the_function_itself_imports_counts(monkeypatch):
    def activation(x):
        from slopes import SLOPE

        return x * SLOPE

    monkeypatch.setitem(sys.modules, "slopes", slopes := types.ModuleType("slopes"))
    descriptions = set()
    for slopes.SLOPE in (1.0, 2.0, 2.0):
        descriptions.add(describe(activation))
    assert len(descriptions) == 2


def test_a_decorated_activation_is_not_served_by_the_plain_ones_kernel(chip):
    call = Case(out=None).arguments(chip, Size(16, 16, 16))
    for activation, factor in ((doubled, 2), (decorated(-1.0, doubled), -2)):
        assert_exact(ck.gemm(**call, activation=activation), factor * reference(**call))


def test_a_global_that_only_shares_an_attributes_name_does_not_count(monkeypatch):
    def activation(x):
        return x.real

    before = describe(activation)
    monkeypatch.setitem(globals(), "real", torch.ones(3))
    assert describe(activation) == before
