"""The tensors in the fields of a scheduler, a space or hooks: planned by shape, and passed at each launch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..heuristics.config import Config
from ..schedulers.fields import fields_of, take_tensors
from ..schedulers.hooks import checked_hooks, defining
from .call import Call, chain_of
from .grouped_gemm.tensor import GroupedTensor
from .overlap import overwritten
from .storage import check_memory, reach


def described(call: Call) -> Call:
    """The call with a `TensorField` for each such tensor, or the call itself if it has none."""
    (scheduler, space, hooks), tensors = take_tensors(_parts(call))
    if not tensors:
        return call
    config = call.config
    if isinstance(config, Config) and (space is not config.space or hooks is not config.hooks):
        config = dataclasses.replace(config, space=space, hooks=hooks)
    return call._replace(scheduler=scheduler, config=config)


def check_tiling(call: Call) -> bool:
    """Whether a `described` call has fields."""
    *tiled, hooks = _parts(call)
    found = fields_of(tuple(tiled))
    if found and not (call.config and call.config.tile and call.config.cluster):
        raise ValueError(
            f"{found[0].name} holds data, which fits one tiling: pass that, as in"
            " config=Config(tile=(128, 128, 64), cluster=(1, 1))"
        )
    return bool(found or fields_of(hooks))


def waits(call: Call) -> bool:
    """Whether a hook may wait for the operands' values, so that nothing may read them before the kernel."""
    return bool(defining(checked_hooks(_parts(call)[2]), "before_loads"))


def copy_error(name: str, cause: str, fix: str) -> ValueError:
    """For a call that `waits`."""
    return ValueError(f"{name} {cause}, so it would be copied before the hook before_loads has run: {fix}")


def passed(call: Call, outputs: Sequence[Tensor], device: torch.device, name: str = "out") -> list[Tensor]:
    """The tensors for a launch that writes `outputs`, which messages call `name`."""
    parts, tensors = take_tensors(_parts(call))
    if device.type == "meta":  # nothing is launched
        return tensors
    fields, written = fields_of(parts), []
    if len(fields) != len(tensors):
        raise ValueError("a choice's config and scheduler only describe their tensors: pass your own instead")
    for field, tensor in zip(fields, tensors, strict=True):
        check_memory(field.name, tensor)
        if tensor.device != device:
            raise ValueError(f"{field.name} is on {tensor.device}, and must be on {device}, as a is")
        written += [tensor] * field.mutable
    for index in _overlapping(tensors, outputs):
        raise ValueError(f"{fields[index].name} shares memory with {name}: give it a tensor of its own")
    if written:
        inputs = _arguments(call) | {x.name: y for x, y in zip(fields, tensors, strict=True) if not x.mutable}
        for index in _overlapping(list(inputs.values()), written):
            raise ValueError(f"{list(inputs)[index]} shares memory with a mutable field: keep them apart")
        torch._C._increment_version(written)
    return tensors


def _arguments(call: Call) -> dict[str, Tensor]:
    """With the matrices of `grouped_gemm`, and an epilogue's tensors."""
    found = call.tensors()
    for place, each in enumerate(chain_of(call.epilogue)):
        for name, x in zip(each.declared.arguments, each.values, strict=True):
            found |= {f"{name} of epilogue[{place}]": x} if isinstance(x, Tensor) else {}
    for name, value in zip(call._fields, call, strict=True):
        if isinstance(value, GroupedTensor):
            found[name] = value.data
        elif isinstance(value, list | tuple):
            found |= {f"{name}[{i}]": x for i, x in enumerate(value) if isinstance(x, Tensor)}
    return found


def _overlapping(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[int]:
    return overwritten(inputs, list(map(reach, inputs)), outputs, list(map(reach, outputs)))


def _parts(call: Call) -> tuple[Any, Any, Any]:
    """In the order of `Spec.authored`."""
    config = call.config
    return call.scheduler, *((config.space, config.hooks) if isinstance(config, Config) else (None, None))
