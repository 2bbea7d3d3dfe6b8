"""An author's code reads the values of the moment, at every shape."""

import collections
import contextvars
import dataclasses
import functools
import importlib
import json
import os
import sys
import threading
import types

import cutlass
import cutlass.cute as cute
import numpy as np
import pytest
import rich.console
import torch
from support import Case, Size, assert_exact, reference

import cute_kernels as ck
from cute_kernels.runtime.fingerprint import describe
from cute_kernels.schedulers import Persistent, Product, Work, plan
from cute_kernels.schedulers.dsl.watch import Watch
from cute_kernels.torch_ops import static_options

FACTOR = 2.0
FIRST = 0


@cute.jit
def scaled(x):
    return x * FACTOR


@dataclasses.dataclass(frozen=True)
class From(Persistent):
    @cute.jit
    def run(self, space, worker, queue):
        for index in cutlass.range(worker.index + FIRST, space.tiles, worker.count):
            queue.push(Work.whole(space.tile(index)))


@cute.kernel
def write_factor(out):
    out[0] = cutlass.Float32(FACTOR)


@cute.jit
def launcher(out, stream):
    write_factor(out).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


def test_an_activation_follows_its_global_at_old_and_new_shapes(hopper, monkeypatch):
    seen, new = (Case(out=None).arguments(hopper, Size(m, 16, 16)) for m in (16, 24))
    assert_exact(ck.gemm(**seen, activation=scaled), 2 * reference(**seen))
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    for call in (seen, new):
        assert_exact(ck.gemm(**call, activation=scaled), 5 * reference(**call))


def test_a_list_plans_again_too(monkeypatch):
    a = torch.empty(16, 16, dtype=torch.bfloat16, device="meta")
    with ck.dry_run(compile=False) as choices:
        for factor in (2.0, 2.0, 5.0):
            monkeypatch.setitem(globals(), "FACTOR", factor)
            ck.grouped_gemm([a], [a], activation=scaled)
    assert [choice is choices[0] for choice in choices] == [True, True, False]


def test_an_author_s_kernel_follows_its_global(hopper, monkeypatch):
    out = hopper.scales(1)
    for factor in (2.0, 5.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        ck.launch(launcher, out)
        assert out.item() == factor


def test_a_scheduler_s_plan_follows_its_global(monkeypatch):
    for first in (0, 3):
        monkeypatch.setitem(globals(), "FIRST", first)
        assert len(plan(From(), Product(512, 128, 64), workers=1).work[0]) == 4 - first


class Settings:
    slope = 1.0

    def apply(self, x):
        return x * self.slope


class Slotted:
    __slots__ = ("slope",)


def by_attribute(holder):
    holder.slope = 1.0
    return (lambda x: x * holder.slope), lambda: setattr(holder, "slope", 2.0)


def by_item(holder):
    return (lambda x: x * float(holder[0])), lambda: holder.__setitem__(0, 2.0)


def by_a_bound_method():
    slopes = {"x": 1.0}
    get = slopes.get
    return (lambda x: x * get("x")), lambda: slopes.update(x=2.0)


def by_a_variable():
    return (lambda x: x * float(os.environ.get("SLOPE", "1"))), lambda: os.environ.update(SLOPE="2")


def by_a_context_variable():
    slope = contextvars.ContextVar("slope", default=1.0)
    return (lambda x: x * slope.get()), lambda: slope.set(2.0)


def by_cell():
    slope = 1.0

    def change():
        nonlocal slope
        slope = 2.0

    return (lambda x: x * slope), change


def by_hiding_a_class_attribute():
    settings = Settings()
    return settings.apply, lambda: setattr(settings, "slope", 2.0)


def by_a_helper():
    inner, change = by_attribute(types.SimpleNamespace())
    return functools.partial(lambda function, x: function(x), inner), change


def by_a_module_s_weight():
    module = torch.nn.PReLU()
    return (lambda x: x * float(module.weight)), lambda: module.weight.data.fill_(2.0)


CHANGES = {
    "namespace": lambda: by_attribute(types.SimpleNamespace()),
    "module": lambda: by_attribute(types.ModuleType("slopes")),
    "class": lambda: by_attribute(type("Slopes", (), {})),
    "slots": lambda: by_attribute(Slotted()),
    "list": lambda: by_item([1.0]),
    "dict": lambda: by_item({0: 1.0}),
    "array": lambda: by_item(np.ones(3)),
    "tensor": lambda: by_item(torch.ones(3)),
    "other mapping": lambda: by_item(collections.UserDict({0: 1.0})),
    "bound method": by_a_bound_method,
    "variable": by_a_variable,
    "context variable": by_a_context_variable,
    "thread-local": lambda: by_attribute(threading.local()),
    "cell": by_cell,
    "hidden": by_hiding_a_class_attribute,
    "helper": by_a_helper,
    "weight": by_a_module_s_weight,
}


@pytest.mark.parametrize("make", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_however_the_code_reaches_the_value(make, monkeypatch):
    monkeypatch.setenv("SLOPE", "1")
    function, change = make()
    watch, key = Watch(function), describe(function)
    assert not watch.changed()
    change()
    assert watch.changed() and describe(function) != key


def test_closures_that_start_alike_stay_apart_in_a_graph():
    (one, _), (two, change) = by_cell(), by_cell()
    names = [static_options.name_of(function, None, None) for function in (one, two)]
    change()
    assert [static_options.named(name).activation(1.0) for name in names] == [1.0, 2.0]


def test_what_the_code_does_not_mention_may_change(monkeypatch):
    class Model(torch.nn.Linear):
        def forward(self, x):
            self.calls += 1
            return x @ self.weight

    model = Model(2, 2)
    model.calls = 0
    model.slope = 1.0
    watch = Watch(lambda x: scaled(x) * model.slope)
    model.calls = 1
    model.weight.data.zero_()
    monkeypatch.setattr(sys.modules[__name__], "FIRST", 9)
    assert not watch.changed()


def test_the_library_s_own_parts_need_no_watch():
    assert not Watch("gelu", Persistent(), None)


def test_a_large_package_is_not_searched_through():
    """A test's `assert` refers to much of pytest, and a console to most of rich."""
    console, settings = rich.console.Console(), types.SimpleNamespace(slope=1.0)

    def noisy(x):
        assert x is not None
        console.print(x)
        return x * settings.slope

    watch, key = Watch(noisy), describe(noisy)
    assert len(watch._seen) < 1_000 and len(key) < 200_000
    settings.slope = 2.0
    assert watch.changed() and describe(noisy) != key


def test_another_thread_has_its_own_value_of_a_thread_local():
    function, change = by_attribute(threading.local())
    watch, key, found = Watch(function), describe(function), []
    thread = threading.Thread(target=lambda: (change(), found.extend([watch.changed(), describe(function)])))
    thread.start()
    thread.join()
    assert found[0] and found[1] != key
    assert not watch.changed() and describe(function) == key


@pytest.mark.parametrize(
    "read", [lambda file: json.loads(file.read_text()), np.loadtxt], ids=["json", "numpy"]
)
def test_code_that_reads_a_file_is_refused(read, tmp_path):
    (file := tmp_path / "slope").write_text("2.0")
    a = torch.empty(16, 16, dtype=torch.bfloat16, device="meta")
    with ck.dry_run(), pytest.raises(ValueError, match=r"reads the file .*slope while it is compiled"):
        ck.gemm(a, a, activation=lambda x: x * float(read(file)))
    assert file.read_text() == "2.0"


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_code_that_reads_a_tensor_on_the_gpu_is_refused(device):
    with torch.inference_mode():
        slope = torch.ones(4, device=device)
    a = torch.empty(16, 16, dtype=torch.bfloat16, device="meta")
    with ck.dry_run():
        ck.gemm(a, a, activation=lambda x: x * slope.shape[0])
        with pytest.raises(ValueError, match="reads a tensor on the GPU while it is compiled"):
            ck.gemm(a, a, activation=lambda x: x * float(slope[0]))


def test_an_installed_package_is_followed_to_the_value(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "team_settings").mkdir(parents=True)
    (package / "store.py").write_text("VALUES = {'slope': 1.0}\ndef get(name): return VALUES[name]\n")
    (package / "__init__.py").write_text("from . import store\ndef slope(): return store.get('slope')\n")
    monkeypatch.syspath_prepend(package.parent)
    settings = importlib.import_module("team_settings")

    def function(x):
        return x * settings.slope()

    watch, key = Watch(function), describe(function)
    settings.store.VALUES["slope"] = 2.0
    assert watch.changed() and describe(function) != key
