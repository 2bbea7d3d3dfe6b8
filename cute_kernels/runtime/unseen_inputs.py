"""Refuses the values that a kernel would keep from its compile, and whose changes no later call could see."""

import builtins
import contextlib
import functools
import io
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

from cutlass._mlir import ir
from numpy.lib import _datasource
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..schedulers.dsl.authored import is_stable

_FIX = "while it is compiled, and would keep the value: read it before the call, into a Python variable"


@contextlib.contextmanager
def refused() -> Iterator[None]:
    """In this thread, an author's code may read neither a file nor a tensor outside the host's memory."""
    with contextlib.ExitStack() as stack, _HostTensors():
        for module in builtins, io, _datasource:  # numpy's readers of text have an `open` of their own
            stack.enter_context(mock.patch.object(module, "open", functools.partial(_open, module.open)))
        yield


def _open(opener: Any, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    if "r" in mode and _is_tracing() and _called_by_author():
        raise ValueError(f"your code reads the file {file} {_FIX}")
    return opener(file, mode, *arguments, **options)


class _HostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, Tensor) and not x.is_cpu for x in tree_leaves(args)):
            raise ValueError(f"your code reads a tensor on the GPU {_FIX}")
        return func(*args, **kwargs or {})


def _is_tracing() -> bool:
    """Whether this thread is, and not assembling what it has traced."""
    with contextlib.suppress(ValueError):
        return ir.InsertionPoint.current is not None
    return False


def _called_by_author() -> bool:
    """Whether an author's function runs between here and the compiler, other than for an import."""
    found = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = sys.modules.get(name := frame.f_globals.get("__name__", ""))
        if name.startswith(("importlib", "cutlass.")):
            return found and name.startswith("cutlass.")
        found |= module is None or not is_stable(module)
    return False
