"""Launches an author's own kernel wherever the library's would run, through the same cache."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32
from cutlass.cute.runtime import make_fake_stream
from torch import Tensor

from ..device.memory import fake_tensor
from ..runtime import targets
from ..schedulers.dsl.watch import Watch
from ..schedulers.protocol import require_no_tensor
from .layouts import DTYPES
from .storage import check_memory
from .tracing import is_recorded


def launch(launcher: Callable[..., None], *arguments: Any) -> None:
    """Compile a `@cute.jit` function that launches kernels, and call it: on the GPU, or in the simulator.

    Tensors arrive as `cute.Tensor` of any shape and strides, ints as `Int32` and floats as `Float32`. All
    else, such as a scheduler, is compiled in, and its parameter must be a `Constexpr`. The stream comes last.
    """
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if not tensors:
        raise TypeError("arguments must include a tensor, whose device says where to launch")
    if is_recorded():
        raise RuntimeError(
            "a traced graph would leave this launch out: make it inside a torch.library.custom_op"
        )
    for tensor in tensors:
        check_memory("tensor", tensor)
        if tensor.device != tensors[0].device:
            raise ValueError(f"the tensors must share a device, not {tensors[0].device} and {tensor.device}")
        if tensor.dtype not in DTYPES:
            raise TypeError(f"a tensor must be one of {', '.join(map(str, DTYPES))}, not {tensor.dtype}")
    target = targets.target_of(tensors[0], "the first tensor")
    constants = [x for x in arguments if not _is_dynamic(x)]
    signature = (launcher, *map(_kind, arguments))
    require_no_tensor("a constant argument", constants, "pass each tensor as an argument of its own")
    kernel, watch = target.plans.get(signature, (None, None))
    if kernel is None or watch.changed():
        kernel = target.kernel(
            launcher,
            lambda: (*map(_fake, arguments), make_fake_stream(use_tvm_ffi_env_stream=True)),
            signature[1:],
        )
        target.remember(signature, (kernel, Watch(launcher, *constants)))
    kernel(*(x for x in arguments if _is_dynamic(x)))


def _is_dynamic(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value) in (int, float)


def _kind(value: Any) -> Any:
    """What the compiled code depends on."""
    if isinstance(value, Tensor):
        return "tensor", str(value.dtype), value.ndim
    return type(value) if _is_dynamic(value) else ("constant", value, _types(value))


def _types(value: Any) -> Any:
    """`(2,)` equals `(2.0,)`, and compiles to other code."""
    return tuple(map(_types, value)) if isinstance(value, tuple) else type(value)


def _fake(value: Any) -> Any:
    if isinstance(value, Tensor):
        return fake_tensor(DTYPES[value.dtype], value.ndim)
    return {int: Int32, float: Float32}[type(value)](0) if _is_dynamic(value) else value
