"""Whether autograd or one of torch's tracers is following the current call."""

from typing import Any

import torch
from torch._C import _any_requires_grad, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch


def is_watched(arguments: tuple[Any, ...] = ()) -> bool:
    """Whether autograd, a tracer or a dispatch mode has to hear of a call with these arguments."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _python_dispatch._is_in_torch_dispatch_mode  # which knows of the modes before dispatch too
        or _is_tracing()
        or forward_ad._current_level >= 0
        or (len(arguments) > 0 and _any_requires_grad(*arguments) and torch.is_grad_enabled())
    )


def is_recorded() -> bool:
    """Whether the operators that run are making up a graph, in which any other work would be missing."""
    if is_dynamo_compiling() or not is_watched():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return _is_tracing() or get_proxy_mode() is not None
