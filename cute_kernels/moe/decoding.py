"""Calls with few tokens, where the host's time counts: one lookup finds the plan of the whole layer."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad

from ..frontend.call import MISTAKES, Call, epilogue_signature
from ..frontend.description import Description, signature_of
from ..frontend.plan import plan_of
from ..frontend.storage import check_memory
from ..runtime.plans import CachedPlan
from ..runtime.targets import Target, target_of
from . import forward, launchers, short_path
from .forward import Tensors
from .gates import Gate, gate_of

MOST_TOKENS = 256


def repeated(given: Tensors, activation: Any, up_bias: Any) -> Tensor | None:
    """The output of an unchecked call, if one just like it has passed the checks and left a plan."""
    try:
        if given.x.shape[0] > MOST_TOKENS:
            return None
        gate = gate_of(activation, up_bias)
        _, plan = _look_up(given, gate)
    except (*MISTAKES, KeyError, ValueError):  # which the checks put into words
        return None
    if plan is None:
        return None
    if torch.is_grad_enabled() and _any_requires_grad(*given, *[x for each in gate for x in each.values]):
        return None
    return plan.run(given, gate)


def planned(given: Tensors, gate: Gate) -> Tensor:
    """The output of a call that has passed the checks."""
    try:
        signature, plan = _look_up(given, gate)
    except MISTAKES:
        _check_memory(given, gate)
        raise
    if plan is None:
        target = target_of(given.x, "x")
        plan = target.plans.add(signature, _LayerPlan(target, given, gate))
    return plan.run(given, gate)


def _look_up(given: Tensors, gate: Gate) -> tuple[Hashable, Any]:
    """A call's signature, and its plan or None."""
    rooms: list[int] = []
    tensors = [x is None or signature_of(x, rooms) for x in given]
    signature = _LayerPlan, *tensors, epilogue_signature(gate, rooms)
    return signature, target_of(given.x, "x").plans.find(signature, rooms)


def _check_memory(given: Tensors, gate: Gate) -> None:
    for name, x in given._asdict().items():
        if x is not None and not (name in ("ids", "weights") and x.is_neg()):  # the launchers copy those
            check_memory(name, x)
    for each in gate:
        for name, x in zip(each.declared.arguments, each.values, strict=True):
            if isinstance(x, Tensor):
                check_memory(f"{name} of {each.declared.name}", x)


class _LayerPlan(CachedPlan):
    """Where a call needs casts or copies between its launches, each of them finds its own plan."""

    def __init__(self, target: Target, given: Tensors, gate: Gate) -> None:
        _check_memory(given, gate)
        tensors = Tensors(*(x if x is None else Description.of(x) for x in given))
        inputs = [Description.of(x) for each in gate for x in each.values if isinstance(x, Tensor)]
        self.reaches = [each.reach for each in (*tensors, *inputs) if each]
        self.run: Callable[[Tensors, Gate], Tensor] = forward.layer
        _, ids, weights, up, down, _ = tensors
        if ids.negated or weights.negated or not (ids.numel and up.numel and down.numel):
            return
        path: Any
        if short_path.suits(tensors):
            path = short_path.ShortPlan(target, given, tensors, gate)
        elif _SortedPlan.suits(given):
            path = _SortedPlan(target, given, gate)
        else:
            return
        self.run, self.outdated = path.run, path.outdated


class _SortedPlan:
    """`forward.layer`, with the lookups of its four launches done."""

    @staticmethod
    def suits(given: Tensors) -> bool:
        x, ids, weights, up, down, _ = given
        packed = ids.is_contiguous() and weights.is_contiguous() and down.shape[2] % 8 == 0
        return packed and x.dtype == torch.bfloat16 and not forward.is_tall(ids.numel(), up)

    def __init__(self, target: Target, given: Tensors, gate: Gate) -> None:
        x, ids, weights, up, down, bias = given
        self._empty, self._out = target.empty, ((x.shape[0], down.shape[2]), (down.shape[2], 1), x.dtype)
        self._sort = launchers.sorter(ids, up.shape[0], with_pairs=False)
        offs, tokens, _, rows = launchers.new_routing(ids, up.shape[0])
        self._up = plan_of(Call(x, up, True, offs, gather=tokens, epilogue=gate))
        self._down = plan_of(Call(target.empty(*self._up.new_out), down, True, offs, bias=bias))
        y, out = target.empty(*self._down.new_out), target.empty(*self._out)
        self._combine, self.outdated = launchers.combiner(y, rows, weights, out), self._up.outdated
        # Products that take nothing but their operands need none of a plan's other work.
        bare = bias is None and not any(each.values for each in gate)
        self._launches = bare and self._up.launch_as_given, bare and self._down.launch_as_given

    def run(self, given: Tensors, gate: Gate) -> Tensor:
        x, ids, weights, up, down, bias = given
        offs, tokens, _, rows = self._sort(ids)
        first, second = self._launches
        if first and second:
            first(x, up, h := self._empty(*self._up.new_out), offs, None, (tokens,), 0)
            second(h, down, y := self._empty(*self._down.new_out), offs, None, None, 0)
        else:
            h = self._up.run(Call(x, up, True, offs, gather=tokens, epilogue=gate))
            y = self._down.run(Call(h, down, True, offs, bias=bias))
        self._combine(y, rows, weights, out := self._empty(*self._out))
        return out
