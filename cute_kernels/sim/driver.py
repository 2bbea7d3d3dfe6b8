"""Run the compiled host launcher against a mock of the CUDA driver, and record what it launches."""

import ctypes
import functools
import math
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

from ..runtime.capsules import open_capsule
from . import tensor_map
from .errors import LaunchError, SimulationError, UnsupportedError
from .ptx import PtxKernel

_MAX_SHARED = 227 * 1024
_CLUSTER_DIMENSION = 4  # A cudaLaunchAttributeID.
_ATTRIBUTE_SIZE = 72
_DLPACK_CUDA = 2

_LaunchHook = ctypes.CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(c_void_p))
_AXES = (POINTER(c_uint64), POINTER(c_uint64), POINTER(c_uint32), POINTER(c_uint32))
_EncodeHook = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, c_uint64, *_AXES, c_int, c_int, c_int, c_int)
_hooks_lock = threading.Lock()


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel. `smem` is its dynamic shared memory in bytes."""

    grid: tuple[int, ...]
    cluster: tuple[int, ...]
    block: tuple[int, ...]
    smem: int
    kernel: PtxKernel = field(repr=False)
    parameters: tuple[bytes, ...] = field(repr=False)

    def __post_init__(self) -> None:
        rules = {
            "the grid is empty or too large": min(self.grid) < 1 or max(self.grid[1:]) > 65535,
            "a block has 1 to 1024 threads": not 1 <= math.prod(self.block) <= 1024,
            "the kernel requires another block": self.kernel.required_block not in (None, self.block),
            "a cluster has 1 to 16 CTAs": not 1 <= math.prod(self.cluster) <= 16,
            "the cluster must divide the grid": any(
                n % max(size, 1) for n, size in zip(self.grid, self.cluster, strict=True)
            ),
            f"a CTA has at most {_MAX_SHARED} bytes of shared memory": self.smem > _MAX_SHARED,
        }
        for rule, broken in rules.items():
            if broken:
                raise LaunchError(f"invalid {self}: {rule}")


def record_launches(
    library: ctypes.CDLL,
    launcher: Callable[..., Any],
    kernels: dict[str, PtxKernel],
    arguments: Sequence[Any],
) -> list[Launch]:
    """Call a launcher from `link` with CPU tensors."""
    launches: list[Launch] = []
    errors: list[Exception] = []

    def on_launch(config: int, name: bytes, values: Any) -> None:
        launches.append(_read_launch(config, kernels[name.decode()], values))

    hooks = {
        "on_launch": _LaunchHook(_deferring(errors, on_launch)),
        "on_encode": _EncodeHook(_deferring(errors, _encode_tensor_map)),
    }
    with _hooks_lock:
        for name, hook in hooks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(hook, c_void_p).value
        launcher(*map(_as_device_argument, arguments))
    if errors:
        raise errors[0]
    return launches


def _deferring(errors: list[Exception], hook: Callable[..., None]) -> Callable[..., int]:
    """An exception cannot cross the launcher's C frames, so keep it for later."""

    def call(*arguments: Any) -> int:
        try:
            hook(*arguments)
        except Exception as error:
            errors.append(error)
        return 0

    return call


def _read_launch(config: int, kernel: PtxKernel, values: Any) -> Launch:
    *dims, smem, _stream, attributes, count = struct.unpack("6IQQQI", ctypes.string_at(config, 52))
    cluster = [1, 1, 1]
    for index in range(count):
        kind, *value = struct.unpack("I4x3I", ctypes.string_at(attributes + index * _ATTRIBUTE_SIZE, 20))
        if kind == _CLUSTER_DIMENSION:
            cluster = value
    parameters = tuple(ctypes.string_at(values[n], p.size) for n, p in enumerate(kernel.parameters))
    return Launch(tuple(dims[:3]), tuple(cluster), tuple(dims[3:]), smem, kernel, parameters)


def _encode_tensor_map(destination: int, element: int, rank: int, address: int, *rest: Any) -> None:
    shape, strides, box, steps, interleave, swizzle, _l2_promotion, fill = rest
    if not 1 <= rank <= 5:
        raise LaunchError(f"invalid tensor map: the rank must be from 1 to 5, not {rank}")
    axes = shape[:rank], strides[: rank - 1], box[:rank], steps[:rank]
    raw = tensor_map.encode(element, address, *axes, interleave, swizzle, fill)
    ctypes.memmove(destination, raw, len(raw))


def _as_device_argument(argument: Any) -> Any:
    """Label CPU tensors as CUDA tensors, which is what the launcher checks for."""
    if isinstance(argument, tuple | list):
        return tuple(map(_as_device_argument, argument))
    if not isinstance(argument, torch.Tensor):
        return argument
    capsule = torch.utils.dlpack.to_dlpack(argument.detach())
    _, export = open_capsule(capsule)
    export.device[0] = _DLPACK_CUDA
    return tvm_ffi.from_dlpack(capsule)


@functools.cache
def link(exported: bytes, symbol: str) -> tuple[ctypes.CDLL, Callable[..., Any]]:
    """Link an exported object to the mock driver, and return the library and its launcher."""
    # The loader knows a library by its path, so the path must never repeat.
    with tempfile.TemporaryDirectory(prefix=f"cute-kernels-{link.cache_info().misses}-") as folder:
        source, library = Path(folder, "launcher.o"), Path(folder, "launcher.so")
        source.write_bytes(exported)
        mock = Path(__file__).with_name("driver.c")
        command = [*_c_compiler(), "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o"]
        result = subprocess.run([*command, library, source, mock], capture_output=True, text=True)
        if result.returncode:
            raise SimulationError(f"could not link the launcher to the mock driver:\n{result.stderr}")
        try:
            return ctypes.CDLL(str(library)), tvm_ffi.load_module(str(library))[symbol]
        except OSError as error:
            raise UnsupportedError(f"could not load the launcher with the mock driver: {error}") from error


def _c_compiler() -> list[str]:
    for command in (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]):
        if command and shutil.which(command[0]):
            return command
    raise SimulationError("the simulator needs a C compiler: install gcc or clang, or name one in CC")
