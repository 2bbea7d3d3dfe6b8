"""The gradients of a chain of epilogues, from the epilogues that their `backward=` names.

A backward epilogue runs on a product with K = 0 whose C is the gradient of the result, so that this is its
`x`. The groups are those of the forward call. The names of its fields say which tensors they get.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ..epilogues import BoundEpilogue, DeclaredEpilogue, Read, Reduce, Write
from ..frontend.call import Call, chain_of
from ..heuristics.config import Config

SAVED = "saved"
"""The backward epilogue's `Read` of the forward `x`, unless the forward epilogue has a field of this name."""
GRADIENT = "gradient"
"""Its `Write` of the gradient of `x`, if it has no result."""

_WITHOUT = "make the call under torch.no_grad(), or inside a torch.autograd.Function"


def require_offered(call: Call) -> None:
    """Raise unless the backward epilogues give every gradient that autograd wants."""
    for each in chain_of(call.epilogue):
        for name, value in zip(each.declared.arguments, each.values, strict=True):
            if isinstance(value, Tensor) and value.requires_grad:
                _require_of_field(call, each.declared, name, value)
    for each in chain_of(call.epilogue):
        if each.declared.backward is None:
            raise ValueError(
                f"an input requires a gradient, and {each.declared.name} has no backward=: declare one,"
                f" or {_WITHOUT}"
            )


def _require_of_field(call: Call, declared: DeclaredEpilogue, name: str, value: Tensor) -> None:
    start = f"{name} of {declared.name} requires a gradient"
    if name not in declared.outputs:
        if declared.backward is None or f"d_{name}" not in declared.backward.outputs:
            raise ValueError(
                f"{start}, and no backward epilogue gives d_{name}: pass {name}.detach(), or {_WITHOUT}"
            )
    elif value.is_leaf or call.offs is not None or call.counts is not None:
        raise ValueError(f"{start}, and the call writes over it: pass a new tensor, or {name}.detach()")


def check_backward(forward: DeclaredEpilogue) -> None:
    """Whether each field of the backward epilogue has a meaning."""
    backward = forward.backward
    assert backward is not None
    start = f"{backward.name}, the backward epilogue of {forward.name},"
    if backward.pair:
        raise ValueError(f"{start} gets one gradient as its x: leave its pair= out")
    expected = None if backward.result else Write(forward.pair)
    if backward.fields.get(GRADIENT) != expected or (forward.pair and backward.result):
        returned = "" if forward.pair else "return the gradient of x, or "
        raise ValueError(f"{start} must {returned}declare result=False and {GRADIENT}={Write(forward.pair)}")
    for name in backward.arguments:
        if name != GRADIENT and backward.fields[name] not in (fitting := _fitting(forward, name)):
            advice = " or ".join(map(str, fitting)) or (
                f"named {SAVED}, or as one of {forward.arguments}, with or without d_ in front"
            )
            raise ValueError(f"{name} of {start} must be {advice}")


def _fitting(forward: DeclaredEpilogue, name: str) -> list[Any]:
    """The declarations that a backward epilogue's field of this name may have."""
    own = name if name in forward.arguments else name.removeprefix("d_")
    field = forward.fields.get(own, Write(forward.pair) if name == SAVED else None)
    if isinstance(field, Write):
        return [Read("mn", field.pair)]
    if isinstance(field, Reduce):
        return [Read(field.axes)]
    if not isinstance(field, Read):
        return []
    if own == name:
        return [field]
    return [Write(field.pair)] * (field.axes == "mn") + [Reduce(field.axes, "add")] * (not field.pair)


@functools.cache
def batched_backward(forward: DeclaredEpilogue) -> DeclaredEpilogue:
    """For a 3-D result, where the tensors of D's shape that the backward epilogue reads have the axis g."""
    backward = forward.backward
    assert backward is not None
    fields = {
        name: Read("gmn", x.pair)
        if isinstance(x, Read) and x.axes == "mn" and x != forward.fields.get(name)
        else x
        for name, x in backward.fields.items()
    }
    return DeclaredEpilogue(backward.function, fields, backward.pair, backward.result, None)


def reads_x(forward: DeclaredEpilogue) -> bool:
    assert forward.backward is not None
    return SAVED in forward.backward.arguments and SAVED not in forward.arguments


class EpilogueBackward:
    """The backward pass of the epilogues of one call, of which it needs the groups' sizes."""

    def __init__(self, call: Call, like: Tensor, config: Config | None, product: Callable[..., Any]) -> None:
        """`like` has the device and the type of the gradients."""
        self._call, self._like, self._config, self._product = call, like, config, product

    def gradients(
        self,
        forward: DeclaredEpilogue,
        shape: tuple[int, ...],
        d_result: Tensor | None,
        known: dict[str, Any],
        shapes: dict[str, Any],
        wanted: Collection[str],
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Those of an epilogue's `x` and of its `wanted` inputs. `shape` is that of its result.

        `known` has the values that the backward epilogue reads, but for gradients that are zero. `shapes` has
        those of the forward epilogue's tensors.
        """
        backward = batched_backward(forward) if len(shape) == 3 else forward.backward
        assert backward is not None
        values = {name: known[name] for name in backward.arguments if name in known}
        for name in backward.arguments:
            if isinstance(field := backward.fields[name], Write):
                values[name] = self._new(field, (*shape[:-1], shape[-1] * (2 if field.pair else 1)))
            elif name not in known:
                values[name] = self._new(field, shapes[name.removeprefix("d_")])
        d_x = self._apply(backward(**values), shape, d_result)
        found = {name: values[f"d_{name}"].sum_to_size(shapes[name]) for name in wanted}  # over a batch
        return values.get(GRADIENT, d_x), found

    def _new(self, field: Any, shape: tuple[int, ...]) -> Tensor:
        if isinstance(field, Reduce):
            return self._like.new_empty(shape, dtype=torch.float32)
        everywhere = isinstance(field, Write) and self._call.offs is None and self._call.counts is None
        return self._like.new_empty(shape) if everywhere else self._like.new_zeros(shape)

    def _apply(self, bound: BoundEpilogue, shape: tuple[int, ...], x: Tensor | None) -> Tensor:
        call, (*batch, m, n) = self._call, shape
        offs = None if batch else call.offs  # groups that cut K make a plain batch
        a, b = (
            self._like.new_empty((*(batch or given.shape[:-2]), rows, 0), dtype=torch.bfloat16)
            for given, rows in ((call.a, m), (call.b, n))
        )
        return self._product(
            Call(
                *(a, b.mT, offs is not None or call.counts is not None, offs, call.counts),
                c=None if x is None else x.contiguous(),
                out_dtype=self._like.dtype if bound.declared.result else None,
                config=self._config,
                epilogue=bound,
            )
        )
