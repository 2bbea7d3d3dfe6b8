"""The public product of members."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

from .. import runtime
from ..call import Call, refuse_unknown, signature_of
from ..config import Config
from ..schedulers import Scheduler
from ..shapes import tf32_allowed
from .flat import FlatPlan, read_operands
from .lists import ListPlan, read_lists
from .tensor import GroupedTensor

Matrices = Sequence[Tensor] | GroupedTensor


class Options(TypedDict, total=False):
    """Those of `gemm`. What has a matrix for each member is a list or a `GroupedTensor`, as `a` is."""

    c: Matrices | None
    alpha: float | Tensor
    beta: float | Tensor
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
    if isinstance(a, GroupedTensor):
        return _run(FlatPlan, call, read_operands(call), a.data)
    if not isinstance(a, list | tuple):
        raise TypeError(
            f"a must be a list of matrices or a GroupedTensor, not {type(a).__name__}:"
            " for tensors, use gemm or grouped_mm"
        )
    lists = read_lists(call)
    return _run(ListPlan, call, lists, a[0]) if a else []


def _run(kind: Any, call: Call, operands: dict[str, Any], first: Tensor) -> Any:
    """Run a call by the plan for its signature."""
    if torch.is_grad_enabled():
        _refuse_gradients(call)
    target = runtime.target_of(first)
    tf32 = first.dtype == torch.float32 and tf32_allowed()
    try:
        others = call._replace(**dict.fromkeys(operands)).signature()  # type: ignore[arg-type]
        signature = (others, tf32, *((name, _signature(x)) for name, x in operands.items()))
        plan = target.plans.get(signature)
    except (TypeError, RuntimeError):  # an argument with no hash or no address, which planning will name
        plan = None
    if plan is None:
        plan = kind(call, operands, target)
        target.remember(signature, plan)
    return plan.run(call, operands)


def _signature(x: list[Tensor] | GroupedTensor) -> tuple[Any, ...]:
    if isinstance(x, GroupedTensor):
        arrays = x.arrays
        memory = [(not each.data_ptr(), each.is_neg()) for each in (x.data, *arrays.values())]
        return x.shape, x.groups, x.transposed, x.dtype, x.device, *arrays, *memory
    return tuple(map(signature_of, x))


def _refuse_gradients(call: Call) -> None:
    for name, value in zip(call._fields, call, strict=True):
        if any(x.requires_grad for x in _tensors_in(value)):
            raise ValueError(
                f"{name} requires a gradient, and grouped_gemm has none: call it under torch.no_grad(),"
                " or use gemm or grouped_mm"
            )


def _tensors_in(value: Any) -> Iterator[Tensor]:
    values = (
        value
        if isinstance(value, list | tuple)
        else [value.data if isinstance(value, GroupedTensor) else value]
    )
    return (x for x in values if isinstance(x, Tensor))
