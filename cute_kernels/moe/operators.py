"""Makes torch operators of the layer's steps, so that traced graphs hold them and their gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C import _any_requires_grad

from ..ops import is_watched, refusing_tangents
from ..storage import needs_dispatcher

Function = TypeVar("Function", bound=Callable[..., Any])


class Gradient(NamedTuple):
    """As `torch.library.register_autograd` takes them."""

    save: Callable[[Any, tuple[Any, ...], Any], None]
    backward: Callable[..., tuple[Any, ...]]


def operator(
    allocate: Callable[..., Any], gradient: Gradient | None = None
) -> Callable[[Function], Function]:
    """Register a function, given another that makes its outputs from the same arguments.

    Calls with plain tensors that no tracer sees skip the dispatcher, which costs tens of microseconds.
    """

    def register(function: Function) -> Function:
        name = f"moe_{function.__name__}"
        schema = torch.library.infer_schema(function, mutates_args=())
        definition = torch.library.custom_op(
            f"cute_kernels::{name}", refusing_tangents(function), mutates_args=(), schema=schema
        )
        definition.register_fake(allocate)
        registered = getattr(torch.ops.cute_kernels, name).default
        if gradient is not None:
            definition.register_autograd(_once(gradient.backward), setup_context=gradient.save)
            differentiable = _autograd_function(name, function, gradient)

        def call(*arguments: Any) -> Any:
            if not is_watched():
                try:
                    if gradient and torch.is_grad_enabled() and _any_requires_grad(*arguments):
                        return differentiable(*arguments)
                    return function(*arguments)
                except (TypeError, ValueError):  # asking each tensor beforehand would slow every call
                    if not any(map(needs_dispatcher, arguments)):
                        raise
            return registered(*arguments)

        return call  # type: ignore[return-value]

    return register


def _autograd_function(name: str, function: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    def forward(ctx: Any, *arguments: Any) -> Any:
        output = function(*arguments)
        gradient.save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(_once(gradient.backward))}
    return type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]


def _once(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    def refusing(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise ValueError("the experts layer has no second derivatives: leave create_graph off")
        found = backward(ctx, d_out)
        return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))

    return refusing
