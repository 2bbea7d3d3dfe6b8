"""Arrays of other libraries, such as CuPy and JAX, seen as torch tensors for the length of one call."""

import collections
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .call import Call

# An array's library knows nothing of our stream, and may reuse its memory as soon as we let go of it.
_in_use: collections.deque[tuple[torch.cuda.Event, list[Tensor]]] = collections.deque()
_lock = threading.Lock()


def is_foreign(x: object) -> bool:
    return x is not None and not isinstance(x, Tensor | float | int | str) and hasattr(x, "__dlpack__")


def borrowing(call: Call, product: Callable[[Call], Tensor]) -> Any:
    """Launch on torch's current stream, after the work that made the arrays. `out` comes back as given."""
    arrays = {name: x for name, x in call._asdict().items() if is_foreign(x)}
    views: dict[str, Any] = {name: _view(name, x) for name, x in arrays.items()}
    result = product(call._replace(**views))
    if result.is_cuda:
        _hand_back(list(views.values()), {_library(x) for x in arrays.values()}, result.device)
    return result if call.out is None else call.out


def _library(array: object) -> str:
    return type(array).__module__.partition(".")[0]


def _view(name: str, array: Any) -> Tensor:
    backwards = any(stride < 0 for stride in getattr(array, "strides", ()))  # which torch cannot express
    if name == "out" and _library(array) in ("jax", "jaxlib"):
        raise TypeError(
            "out is a JAX array, which must not change: leave it out,"
            " and pass the result to jax.dlpack.from_dlpack"
        )
    if name == "out" and backwards:
        raise ValueError(f"out has negative strides, {array.strides}: pass a contiguous array")
    if name == "out" and not getattr(getattr(array, "flags", None), "writeable", True):
        raise ValueError("out is read-only: pass out.copy(), or leave it out")  # torch ignores DLPack's flag
    try:  # this makes our stream wait for the producer's
        return torch.from_dlpack(array.copy() if backwards else array)
    except BufferError as error:
        raise TypeError(f"{name} cannot be passed through DLPack, so pass a tensor: {error}") from None


def _hand_back(views: list[Tensor], libraries: set[str], device: torch.device) -> None:
    """Keep the arrays until the launch is over. CuPy's next work may write them, so it must wait."""
    done = torch.cuda.current_stream(device).record_event()
    if "cupy" in libraries:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(device.index):
            cuda.runtime.streamWaitEvent(cuda.get_current_stream().ptr, done.cuda_event)
    if torch.cuda.is_current_stream_capturing():  # as with tensors, a graph's inputs are the caller's to keep
        return
    with _lock:
        while _in_use and _in_use[0][0].query():
            _in_use.popleft()
        _in_use.append((done, views))
