"""Refuses a TMA atom over a misaligned argument. The DSL would drop the low bits, and copy other elements."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import cutlass.cute as cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import cute_nvgpu

from ..schedulers.dsl import compiler

_ATOM_MAKERS = [name for name in dir(cute_nvgpu) if re.fullmatch(r"atom_make_non_exec_\w+_tma_\w+", name)]


class MisalignedError(ValueError):
    pass


@contextlib.contextmanager
def enforced(fit: Sequence[bool]) -> Iterator[None]:
    """While a launcher is traced. `fit` says for each of its tensors whether TMA can address it."""
    with compiler.exclusive(), contextlib.ExitStack() as stack:
        for name in () if all(fit) else _ATOM_MAKERS:
            checked = functools.partial(_make_atom, getattr(cute_nvgpu, name), fit)
            stack.enter_context(mock.patch.object(cute_nvgpu, name, checked))
        yield


def _make_atom(make: Callable[..., Any], fit: Sequence[bool], tensor: Any, *rest: Any, **options: Any) -> Any:
    index = _origin(tensor)
    if index is not None and index < len(fit) and not fit[index] and not _known_aligned(str(tensor.type)):
        raise MisalignedError(
            f"the launcher gives tensor {index + 1} of its {len(fit)} to TMA, which needs an address and"
            " strides, other than a stride of one, that are multiples of 16 bytes: pass a padded copy"
        )
    return make(tensor, *rest, **options)


def _origin(value: Any) -> int | None:
    """Which of the launcher's tensors a view is of. None if it was made from a raw address."""
    while not isinstance(value.owner, ir.Block):
        operands = list(map(_raw, value.owner.operands))
        if not operands or not str(operands[0].type).startswith(("!cute.memref", "!cute.ptr")):
            return None
        value = operands[0]
    tensors = [x for x in map(_raw, value.owner.arguments) if str(x.type).startswith("!cute.memref")]
    return next((index for index, x in enumerate(tensors) if x == value), None)


def _raw(value: Any) -> Any:
    """The DSL wraps the values of tensors and of pointers."""
    return value.value if isinstance(value, cute.Tensor | cute.Pointer) else value


def _known_aligned(memref: str) -> bool:
    """As with a flat view of a matrix whose rows are not. The type shows a run-time stride as `?`."""
    return "align<" in memref and not re.search(r"\?(?!\{[^}]*div=)", memref.rpartition(":")[2])
