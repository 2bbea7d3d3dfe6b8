"""The public product of members."""

from collections.abc import Callable, Iterator, Sequence
from operator import lt
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch._C import _any_requires_grad

from .. import ops, runtime
from ..call import Call, refuse_unknown, signature_of
from ..config import Config
from ..schedulers import Scheduler
from ..storage import needs_dispatcher
from . import flat, lists, operator
from .tensor import GroupedTensor

Matrices = Sequence[Tensor] | GroupedTensor


class Options(TypedDict, total=False):
    """Those of `gemm`. What has a matrix for each member is a list or a `GroupedTensor`, as `a` is."""

    c: Matrices | None
    alpha: float | Tensor
    beta: float | Tensor | None
    bias: Tensor | Matrices | None
    activation: str | Callable[..., Any] | None
    scale_a: Tensor | Matrices | None
    scale_b: Tensor | Matrices | None
    out: Matrices | None
    out_dtype: torch.dtype | None
    scheduler: Scheduler | None
    config: Config | None


@overload
def grouped_gemm(a: Sequence[Tensor], b: Sequence[Tensor], **options: Unpack[Options]) -> list[Tensor]: ...


@overload
def grouped_gemm(a: GroupedTensor, b: GroupedTensor, **options: Unpack[Options]) -> GroupedTensor: ...


def grouped_gemm(a: Any, b: Any, **options: Any) -> Any:
    """`a[i] @ b[i]` for members whose M, N and K may all differ, with no host synchronisation.

    `a` and `b` are two lists of matrices, which give a list, or two `GroupedTensor`s, which give a third.
    There is no gradient.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(grouped_gemm)(a, b, **options)
    refuse_unknown("grouped_gemm", options, Options.__annotations__)
    call = Call(a, b, True, **options)
    if not isinstance(a, GroupedTensor | list | tuple):
        raise TypeError(
            f"a must be a list of matrices or a GroupedTensor, not {type(a).__name__}:"
            " for tensors, use gemm or grouped_mm"
        )
    if torch.is_grad_enabled():
        _refuse_gradients(call)
    if not ops.is_watched():
        try:
            return _run(call)
        except (TypeError, ValueError):  # asking each tensor beforehand would slow every call
            if not any(map(needs_dispatcher, _all_tensors(call))):
                raise
    return _through_operator(call)


def _through_operator(call: Call) -> Any:
    ops.refuse_jit_trace("grouped_gemm")
    form: Any = flat if isinstance(call.a, GroupedTensor) else lists
    operands = form.read_operands(call)
    out = operands["out"] if "out" in operands else form.new_output(call, operands)
    if len(out):
        _call_operator(call._replace(out=out))
    return out


def _run(call: Call) -> Any:
    """Run a call by the plan for its signature."""
    kind: Any
    operands: dict[str, Any]
    if isinstance(call.a, GroupedTensor):
        kind, operands, first = flat.FlatPlan, flat.read_operands(call), call.a.data
    elif (operands := lists.read_operands(call))["a"]:
        kind, first = lists.ListPlan, call.a[0]
    else:
        return []
    target = runtime.target_of(first)
    rooms: list[int] = []
    try:
        others = call._replace(**dict.fromkeys(operands)).signature(rooms)  # type: ignore[arg-type]
        signature = (others, *((name, _signature(x, rooms)) for name, x in operands.items()))
        plan = target.plans.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # an argument of a wrong kind, which planning will name
        plan = None
    if plan is None or (plan.outdated and plan.outdated()) or any(map(lt, rooms, plan.reaches)):
        plan = kind(call, operands, target)
        target.remember(signature, plan)
    return plan.run(call, operands)


_call_operator = operator.register(_run)


def _signature(x: list[Tensor] | GroupedTensor, rooms: list[int]) -> tuple[Any, ...]:
    if isinstance(x, GroupedTensor):
        arrays = x.arrays
        memory = [
            (not each.untyped_storage().data_ptr(), each.is_neg(), type(each))
            for each in (x.data, *arrays.values())
        ]
        return x.shape, x.groups, x.transposed, x.dtype, x.device, *arrays, *memory
    return tuple([signature_of(each, rooms) for each in x])


def _refuse_gradients(call: Call) -> None:
    for name, value in zip(call._fields, call, strict=True):
        if value is not None and _any_requires_grad(*_parts(value)):
            raise ValueError(
                f"{name} requires a gradient, and grouped_gemm has none: call it under torch.no_grad(),"
                " or use gemm or grouped_mm"
            )


def _all_tensors(call: Call) -> Iterator[Tensor]:
    return (x for value in call for x in _parts(value) if isinstance(x, Tensor))


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, GroupedTensor):
        return value.data, value.first_dims, value.last_dims, value.offsets
    return value if isinstance(value, list | tuple) else (value,)
