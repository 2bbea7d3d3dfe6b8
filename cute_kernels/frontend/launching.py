"""Launches an author's own kernel wherever the library's would run, through the same cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Float32, Int32
from cutlass.cute.runtime import make_fake_stream
from torch import Tensor

from ..device.memory import fake_tensor
from ..runtime import targets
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
    require_no_tensor("a constant argument", constants, "pass each tensor as an argument of its own")
    kernel = target.kernel(launcher, tuple(map(_kind, arguments)), fake_arguments, constants)
    kernel(*filter(_is_dynamic, arguments))


class _Constant(NamedTuple):
    """An argument that is compiled in."""

    value: Any
    types: Any  # `(2,)` equals `(2.0,)`, and compiles to other code


def fake_arguments(kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """To compile a launcher with. Each of its parameters but the stream has a kind.

    A kind is a `_Constant`, `int`, `float`, a tensor's type and rank, or else a value that is an int or None.
    """
    return *map(_fake, kinds), make_fake_stream(use_tvm_ffi_env_stream=True)


def _is_dynamic(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value) in (int, float)


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.ndim
    return type(value) if _is_dynamic(value) else _Constant(value, _types(value))


def _types(value: Any) -> Any:
    return tuple(map(_types, value)) if isinstance(value, tuple) else type(value)


def _fake(kind: Any) -> Any:
    if isinstance(kind, _Constant):
        return kind.value
    if isinstance(kind, tuple):
        return fake_tensor(DTYPES[kind[0]], kind[1])
    return {int: Int32(0), float: Float32(0)}.get(kind, kind)
