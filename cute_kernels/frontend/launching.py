"""Launches an author's own kernel wherever the library's would run, through the same cache."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from torch import Tensor

from ..device.memory import fake_tensor
from ..runtime import targets
from ..schedulers.protocol import require_no_tensor
from . import tma_rule
from .layouts import DTYPES
from .storage import check_memory
from .tracing import is_recorded

_SCALARS = {bool: Boolean, int: Int32, float: Float32}
_ALIGNMENT = 16  # bytes, of TMA's addresses and strides, and of the widest loads
_TENSOR_FIX = (
    "pass the tensor as an argument of its own, and construct the scheduler or other object in the kernel"
)


def launch(launcher: Callable[..., None], *arguments: Any) -> None:
    """Compile a `@cute.jit` function that launches kernels, and call it: on the GPU, or in the simulator.

    An object whose `__call__` is such a function will do too. Tensors arrive as `cute.Tensor`, whose axis
    with a stride of one and whose 16-byte alignment are compiled in. Ints, floats and bools arrive as
    `Int32`, `Float32` and `Boolean`, unless their parameter is a `Constexpr`. All else, such as a scheduler,
    needs such a parameter, and is compiled in. The stream follows the arguments.
    """
    target = _target_of([x for x in arguments if isinstance(x, Tensor)])
    if not isinstance(launcher, types.FunctionType | types.MethodType):
        launcher = _bound_call(launcher)
    fixed = _constexpr_places(launcher)
    kinds = tuple(_kind(x, place in fixed) for place, x in enumerate(arguments))
    constants = [kind.value for kind in kinds if isinstance(kind, _Constant)]
    require_no_tensor("a constant argument", constants, _TENSOR_FIX)
    kernel = target.plans.find((launcher, kinds)) or _load(target, launcher, kinds, constants)
    kernel(*[x for x, kind in zip(arguments, kinds, strict=True) if not isinstance(kind, _Constant)])


def _bound_call(launcher: Any) -> types.MethodType:
    """Unlike the object, its method can always be hashed."""
    if not isinstance(call := inspect.getattr_static(type(launcher), "__call__", None), types.FunctionType):
        raise TypeError(
            f"launcher must be a @cute.jit function, or have one as __call__, and is {launcher!r}"
        )
    return types.MethodType(call, launcher)


def _target_of(tensors: list[Tensor]) -> targets.Target:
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
    return targets.target_of(tensors[0], "the first tensor")


def _load(
    target: targets.Target, launcher: Callable[..., None], kinds: tuple[Any, ...], authored: list[Any]
) -> targets.LoadedKernel:
    """What is known of a tensor is part of its type, and the DSL lets no variable change type at run time.

    So a kernel that steps a pointer in a loop, or picks one of two tensors, may compile only without it.
    """
    try:
        with tma_rule.enforced([x.fits_tma for x in kinds if isinstance(x, _Layout)]):
            return target.kernel(launcher, kinds, fake_arguments, authored)
    except tma_rule.MisalignedError:
        raise
    except Exception:
        plain = tuple((x.dtype, len(x.multiples)) if isinstance(x, _Layout) else x for x in kinds)
        with contextlib.suppress(Exception):  # the first error is the one to report
            kernel = target.kernel(launcher, plain, fake_arguments, authored)
            return target.plans.add((launcher, kinds), kernel)
        raise


class _Constant(NamedTuple):
    """An argument that is compiled in."""

    value: Any
    types: Any  # `(2,)` equals `(2.0,)`, and compiles to other code


class _Layout(NamedTuple):
    """What is compiled in of a tensor."""

    dtype: torch.dtype
    unit_axis: int | None  # whose stride is one
    multiples: tuple[bool, ...]  # whether each stride is a multiple of `_ALIGNMENT` bytes
    aligned: bool  # whether the address is
    fits_tma: bool  # whether it is, and so is each stride that leads to another element, but the unit one

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        """Where several strides are one, an axis of one element yields to the others."""
        shape, strides, size = tensor.shape, tensor.stride(), tensor.itemsize
        units = [axis for axis, stride in enumerate(strides) if stride == 1]
        unit_axis = max(units, key=lambda axis: (shape[axis] > 1, axis), default=None)
        multiples = tuple(stride * size % _ALIGNMENT == 0 for stride in strides)
        aligned = tensor.data_ptr() % _ALIGNMENT == 0
        fits = all(x or axis == unit_axis or shape[axis] < 2 for axis, x in enumerate(multiples))
        return cls(tensor.dtype, unit_axis, multiples, aligned, aligned and fits)

    def fake(self) -> cute.Tensor:
        size = self.dtype.itemsize
        strides = [cute.sym_int64(divisibility=_ALIGNMENT // size if x else 1) for x in self.multiples]
        if self.unit_axis is not None:
            strides[self.unit_axis] = 1
        shape, alignment = tuple(cute.sym_int() for _ in strides), _ALIGNMENT if self.aligned else size
        return make_fake_tensor(DTYPES[self.dtype], shape, tuple(strides), assumed_align=alignment)


def fake_arguments(kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """To compile a launcher with. Each of its parameters but the stream has a kind.

    A kind is a `_Constant`, one of `_SCALARS`, a tensor's `_Layout` or only its type and rank, or else a
    value that is an int or None.
    """
    return *map(_fake, kinds), make_fake_stream(use_tvm_ffi_env_stream=True)


def _constexpr_places(launcher: Callable[..., None]) -> frozenset[int]:
    return (
        _annotated(launcher.__func__, 1)
        if isinstance(launcher, types.MethodType)
        else _annotated(launcher, 0)
    )


@functools.lru_cache(1024)
def _annotated(function: Callable[..., None], skipped: int) -> frozenset[int]:
    """By the annotations' text, for they may be strings."""
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    return frozenset(place for place, x in enumerate(parameters) if "Constexpr" in str(x.annotation))


def _kind(value: Any, is_constexpr: bool) -> Any:
    if isinstance(value, Tensor):
        return _Layout.of(value)
    return type(value) if type(value) in _SCALARS and not is_constexpr else _Constant(value, _types(value))


def _types(value: Any) -> Any:
    return tuple(map(_types, value)) if isinstance(value, tuple) else type(value)


def _fake(kind: Any) -> Any:
    if isinstance(kind, _Constant):
        return kind.value
    if isinstance(kind, _Layout):
        return kind.fake()
    if isinstance(kind, tuple):
        return fake_tensor(DTYPES[kind[0]], kind[1])
    return _SCALARS[kind](0) if kind in _SCALARS else kind
