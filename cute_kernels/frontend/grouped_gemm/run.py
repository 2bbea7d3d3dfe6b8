"""Finds or makes the plan for a call of `grouped_gemm`, and runs it."""

import contextlib
from typing import Any

from torch import Tensor

from ...runtime import targets
from .. import fields
from ..call import MISTAKES, Call
from ..description import signature_of
from . import flat, lists
from .tensor import GroupedTensor


def run_grouped_gemm(call: Call) -> Any:
    """Run a call by the plan for its signature."""
    is_flat = isinstance(call.a, GroupedTensor)
    operands: dict[str, Any] = flat.read_operands(call) if is_flat else lists.read_operands(call)
    if not (is_flat or operands["a"]):
        return []
    target = targets.target_of(call.a.data if is_flat else call.a[0])
    described = call if call.scheduler is call.config is None else fields.described(call)
    rooms: list[int] = []
    plan, layouts = None, {}
    with contextlib.suppress(*MISTAKES):
        layouts = {name: _signature(x, rooms) for name, x in operands.items()}
        others = described._replace(**dict.fromkeys(operands)).signature(rooms)  # type: ignore[arg-type]
        plan = target.plans.find(signature := (others, *layouts.items()), rooms)
    if plan is None:
        given = described, operands, target
        plan = flat.FlatPlan(*given) if is_flat else lists.ListPlan(*given, layouts, rooms)
        target.plans.add(signature, plan)
    return plan.run(call, operands)


def _signature(x: list[Tensor] | GroupedTensor, rooms: list[int]) -> tuple[Any, ...]:
    if isinstance(x, GroupedTensor):
        arrays = x.arrays
        memory = [
            (not each.untyped_storage().data_ptr(), each.is_neg(), type(each))
            for each in (x.data, *arrays.values())
        ]
        return x.shape, x.groups, x.transposed, x.dtype, x.device, *arrays, *memory
    return tuple([signature_of(each, rooms) for each in x])
