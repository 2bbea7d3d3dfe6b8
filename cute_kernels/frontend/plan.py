"""Finds or makes the plan for a call of `gemm` or `grouped_mm`, and runs it.

A call with a known signature only launches. One that differs from a known call in M alone shares that call's
validation and kernel, if its M lies in the range that they hold for.
"""

import bisect
from operator import attrgetter, itemgetter, lt
from typing import Any

from torch import Tensor
from torch._C import _increment_version

from ..runtime import targets
from ..runtime.plans import CachedPlan
from . import checking, layouts, realign
from .call import Call
from .description import packed_strides, signature_of
from .overlap import overwritten
from .product import TensorProduct
from .shapes import MOST_EXTENT, describe

Signature = tuple[Any, ...]

_MISTAKES = (AttributeError, TypeError, RuntimeError, IndexError)  # of a wrong argument, which planning names
_GATHER = Call._fields.index("gather")
_WITH_ROWS = [Call._fields.index(name) for name in ("gather", "c", "scale_a", "out")]
_MOST_RANGES = 1024  # for one signature
_RECENT = 64
_START = attrgetter("rows.start")


def product(call: Call) -> Tensor:
    """Validate a call, and launch it."""
    if not isinstance(call.a, Tensor):
        raise TypeError(f"a must be a tensor, not {type(call.a).__name__}")
    target = targets.target_of(call.a)
    rooms: list[int] = []
    try:
        signature = call.signature(rooms)
        plan = target.plans.find(signature, rooms) or _plan_in_range(signature, rooms, target)
    except _MISTAKES:
        plan = None
    return (plan or _new_plan(call, target)).run(call)


def bare_product(a: Tensor, b: Tensor) -> Tensor:
    """`product(Call(a, b))`, which has `torch.mm`'s host time to beat. Its signature has two entries."""
    target = targets.target_of(a)
    rooms: list[int] = []
    try:
        signature = signature_of(a, rooms), signature_of(b, rooms)
        plan = target.plans.find(signature, rooms) or _plan_in_range(signature, rooms, target)
    except _MISTAKES:
        plan = None
    plan = plan or _new_plan(Call(a, b), target, entries=2)
    if (launch := plan.launch_as_given) is None:
        return plan.run(Call(a, b))
    shape, strides, dtype = plan.new_out
    launch(a, b, out := target.empty(shape, strides, dtype), None, None, None, 0)
    return out


class CallPlan(CachedPlan):
    def __init__(self, shared: "_Range", m: int, reaches: list[int]) -> None:
        self._product = product = shared.product
        self._shared = shared
        self._launch = None if product.idle else product.lowered.launcher(m)
        self.launch_as_given = None if product.copy_a or product.copy_b else self._launch
        self._m = m
        shape = product.out.shape
        self.new_out = (m, shape[1]) if len(shape) == 2 else shape, shared.out_strides, product.out.dtype
        self.reaches = reaches
        self.outdated = product.outdated

    def run(self, call: Call) -> Tensor:
        product, out = self._product, call.out
        if (call.offs is not None or call.counts is not None) and checking.is_on():
            checking.check_groups(call, product.shape, self._m)
        if out is None:
            shape, strides, dtype = self.new_out
            out = product.target.empty(shape, strides, dtype)
            if product.clears:
                out.zero_()
        else:
            call = self._apart_from(out, call)
            _increment_version((out,))  # so that autograd notices if it had saved the old values
        if self._launch is None:
            return out
        if product.aligned_depth:
            call = realign.aligned(call, product.aligned_depth)
        sizes = call.counts if call.offs is None else call.offs
        terms, scales = product.formula.pack(call, product.target.address)
        self._launch(
            call.a if product.copy_a is None else product.copy_a(call.a),
            call.b if product.copy_b is None else product.copy_b(call.b),
            out,
            sizes,
            terms,
            scales if call.gather is None else (call.gather, *(scales or ())),
            1 if call.out is None else 0,
        )
        return out

    def _apart_from(self, out: Tensor, call: Call) -> Call:
        """Copy any input that may share memory with `out`, except a C that is `out` itself."""
        inputs, reaches = self._shared.inputs(call), self.reaches
        for index in overwritten(inputs, reaches, (out,), (reaches[-1],)):
            name = self._shared.names[index]
            if not (name == "c" and layouts.same(inputs[index], out)):
                call = call._replace(**{name: layouts.twin(inputs[index])})  # type: ignore[arg-type]
        return call


class _Range:
    """A product, and how its tensors' reaches grow with M."""

    def __init__(self, product: TensorProduct) -> None:
        self.product = product
        self.rows = product.rows
        self.names = [name for name in product.tensors if name != "out"]
        self.inputs = itemgetter(*map(Call._fields.index, self.names))
        self.out_strides = packed_strides(product.out.shape)
        self._lines = []
        for name, x in product.tensors.items():
            grows = name == "a" or (
                Call._fields.index(name) in _WITH_ROWS and x.shape[:1] == (product.shape.m,)
            )
            step = x.strides[0] * x.dtype.itemsize if grows and x.numel else 0
            self._lines.append((x.reach - (step and step * x.shape[0]), step))

    def reaches(self, m: int, a_rows: int) -> list[int]:
        """With `gather`, the rows of `a` are not M."""
        reaches = [base + step * m for base, step in self._lines]
        reaches[0] += self._lines[0][1] * (a_rows - m)
        return reaches


class _Ranges(CachedPlan):
    """The products of the calls that differ in M alone, in the order of their ranges."""

    def __init__(self) -> None:
        self.known: list[_Range] = []
        self._recent: set[int] = set()

    def recurs(self, m: int) -> bool:
        """Whether an M came lately. A plan kept for each would soon cost a full garbage collection."""
        if m in self._recent:
            return True
        if len(self._recent) >= _RECENT:
            self._recent.clear()
        self._recent.add(m)
        return False

    @property
    def weight(self) -> int:  # type: ignore[override]
        return len(self.known)


def _new_plan(call: Call, target: targets.Target, entries: int | None = None) -> CallPlan:
    shared = _Range(TensorProduct(call, tensors := describe(call), target))
    plan = CallPlan(shared, shared.product.shape.m, [x.reach for x in tensors.values()])
    signature = call.signature([])[:entries]
    m, a_rows, key = _without_rows(signature)
    if m in shared.rows and a_rows > 1:
        ranges = target.plans.find(key) or target.plans.add(key, _Ranges())
        others = [each for each in ranges.known[:_MOST_RANGES] if m not in each.rows]
        ranges.known = sorted([*others, shared], key=_START)
    return target.plans.add(signature, plan)


def _plan_in_range(signature: Signature, rooms: list[int], target: targets.Target) -> CallPlan | None:
    m, a_rows, key = _without_rows(signature)
    ranges = target.plans.find(key)
    if ranges is None or not (place := bisect.bisect(ranges.known, m, key=_START)):
        return None
    shared = ranges.known[place - 1]
    outdated, reaches = shared.product.outdated, shared.reaches(m, a_rows)
    if m not in shared.rows or not 1 < a_rows <= MOST_EXTENT or any(map(lt, rooms, reaches)):
        return None
    if outdated and outdated():
        return None
    plan = CallPlan(shared, m, reaches)
    return target.plans.add(signature, plan) if ranges.recurs(m) else plan


def _without_rows(signature: Signature) -> tuple[int, int, Signature]:
    """M, the rows of `a`, and the signature with those left out. They are right for a 2-D `a`."""
    a = signature[0]
    m = a_rows = a[0][0]
    key = [(tuple(a[0])[1:], a[1:]), *signature[1:]]
    if len(key) > 2:
        m = m if key[_GATHER] is True else key[_GATHER][0][0]
        for index in _WITH_ROWS:
            if (x := key[index]) is not True and (shape := tuple(x[0]))[:1] == (m,):
                key[index] = shape[1:], x[1:]
    return m, a_rows, tuple(key)
