"""Finds or makes the plan for a call of `grouped_gemm`, and runs it."""

from typing import Any

from torch import Tensor

from ...runtime import targets
from ..call import Call
from ..description import signature_of
from . import flat, lists
from .tensor import GroupedTensor


def run_grouped_gemm(call: Call) -> Any:
    """Run a call by the plan for its signature."""
    kind: Any
    operands: dict[str, Any]
    if isinstance(call.a, GroupedTensor):
        kind, operands, first = flat.FlatPlan, flat.read_operands(call), call.a.data
    elif (operands := lists.read_operands(call))["a"]:
        kind, first = lists.ListPlan, call.a[0]
    else:
        return []
    target = targets.target_of(first)
    rooms: list[int] = []
    try:
        others = call._replace(**dict.fromkeys(operands)).signature(rooms)  # type: ignore[arg-type]
        signature = (others, *((name, _signature(x, rooms)) for name, x in operands.items()))
        plan = target.plans.find(signature, rooms)
    except (AttributeError, TypeError, RuntimeError):  # an argument of a wrong kind, which planning will name
        plan = None
    if plan is None:
        plan = kind(call, operands, target)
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
