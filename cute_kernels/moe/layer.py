"""The experts of a mixture-of-experts layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..epilogues import BoundEpilogue, DeclaredEpilogue, Index, Read
from ..frontend.call import Call, Epilogues, chain_of
from ..frontend.lowering import read_config
from ..frontend.own_epilogue import check_chain
from ..frontend.shapes import MOST_EXTENT, OUTPUT_TYPES
from ..frontend.storage import check_before_copy
from ..heuristics.config import Config
from ..torch_ops import ops, static_options
from ..torch_ops.operators import refuse_tangents
from . import launchers, steps

Activation = str | Epilogues | Callable[[Tensor], Tensor]

_INDEX_TYPES = (torch.int32, torch.int64)
_EPILOGUES = (BoundEpilogue, DeclaredEpilogue, list, tuple)
_ACTIVATIONS = ["swiglu", "relu", "gelu", "silu"]  # all but the first are functions of torch.nn.functional


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = "swiglu",
    config: Config | None = None,
) -> Tensor:
    """For each token, the weighted sum over its experts of `activation(x @ up + up_bias) @ down + down_bias`.

    x is (tokens, hidden), and `ids` and `weights` are (tokens, top_k). `up` is (experts, hidden, width) and
    `down` is (experts, width after the activation, hidden): pass weights that are stored (N, K) as `w.mT`.
    An id outside `[0, experts)` adds nothing. `activation` is a built-in name, a torch function of rows, or
    an epilogue with its tensors, which may read along `g` and `n`.
    Both passes are reproducible, and neither synchronises with the host.
    """
    _check(x, ids, weights, up, down, activation)
    if config is not None and read_config(config).hooks:
        raise ValueError("config.hooks is for one product, and the layer has several: leave it out")
    refuse_tangents(x, weights, up, down, up_bias, down_bias)
    if torch.compiler.is_dynamo_compiling() or torch._C._is_any_autocast_enabled():
        x, up, down = ops.autocast("x", x), ops.autocast("up", up), ops.autocast("down", down)
    offs, tokens, pairs, rows = launchers.sort(ids, up.shape[0])

    # An expert's result may pass fp16's range though its weighted one does not. So there the weights come
    # before the down product, or else its result stays in fp32.
    narrow, weighs_early = x.dtype == torch.float16, activation == "swiglu" and down_bias is None
    wide = torch.float32 if narrow else None
    if isinstance(activation, _EPILOGUES):
        h = ops.grouped(x, up, offs, config, gather=tokens, bias=up_bias, epilogue=activation)
    elif isinstance(activation, str) and not _needs_gradient(x, weights, up, down, up_bias, down_bias):
        dtype = wide if weighs_early else None
        h = ops.grouped(
            x, up, offs, config, gather=tokens, bias=up_bias, activation=activation, out_dtype=dtype
        )
        if dtype is not None:
            h, weights, wide = *_shrunk(h, weights, pairs), None
    else:
        name = static_options.name_of(None, None, config and read_config(config))
        z = steps.up(x, up, up_bias, offs, tokens, rows, name)
        if weighs_early:
            return steps.swiglu_down(z, weights, down, offs, tokens, pairs, rows, name)
        h = _activate(z, activation)
    y = ops.grouped(h, down, offs, config, bias=down_bias, out_dtype=wide)
    return launchers.combine(y, rows, weights, x.dtype)


def _shrunk(h: Tensor, weights: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 rows in fp16, times as much of their weights as makes nothing larger. And the rest of those."""
    check_before_copy("weights", weights)
    factors = weights.clamp(-1, 1).flatten().index_select(0, pairs)[:, None]
    return h.mul_(factors).to(torch.float16), weights.abs().clamp(min=1)


def _needs_gradient(*given: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in given])


def _activate(z: Tensor, activation: Any) -> Tensor:
    if activation == "swiglu":
        gate, up = z.chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up
    function = getattr(torch.nn.functional, activation) if isinstance(activation, str) else activation
    h = function(z)
    if h.ndim != 2 or h.shape[0] != z.shape[0]:
        raise ValueError(f"activation must return a matrix of {z.shape[0]} rows, not {tuple(h.shape)}")
    return h.to(z.dtype)


def _check(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, activation: Activation) -> None:
    """What the products cannot check for themselves, or would report under other names."""
    device = getattr(x, "device", None)
    for name, tensor, rank, dtypes in (
        ("x", x, 2, OUTPUT_TYPES),
        ("ids", ids, 2, _INDEX_TYPES),
        ("weights", weights, 2, OUTPUT_TYPES),
        ("up", up, 3, OUTPUT_TYPES),
        ("down", down, 3, OUTPUT_TYPES),
    ):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.ndim != rank:
            raise ValueError(f"{name} must be {rank}-D, not of shape {tuple(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but x is on {x.device}: pass {name}.to(x.device)")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if isinstance(activation, _EPILOGUES):
        _check_epilogue(x, up, activation)
    elif not callable(activation) and activation not in _ACTIVATIONS:
        raise ValueError(
            f"activation must be one of {_ACTIVATIONS}, an epilogue or a function of a tensor,"
            f" not {activation!r}"
        )
    (tokens, hidden), choices = x.shape, ids.shape
    if choices[0] != tokens or weights.shape != choices:
        raise ValueError(
            f"ids and weights must both be ({x.shape[0]}, top_k),"
            f" not {tuple(ids.shape)} and {tuple(weights.shape)}"
        )
    if ids.numel() > MOST_EXTENT:
        raise ValueError(f"ids holds {ids.numel()} choices, and the limit is {MOST_EXTENT}: split the tokens")
    _check_widths(hidden, up.shape, down.shape, activation)


def _check_epilogue(x: Tensor, up: Tensor, activation: Any) -> None:
    if isinstance(activation, DeclaredEpilogue):
        raise TypeError(f"activation must be given its tensors: pass activation={activation}")
    check_chain(Call(x, up, alpha=1.0, epilogue=activation))
    for each in chain_of(activation):
        for name, field in each.declared.fields.items():
            axes = field.axes if isinstance(field, Read) else field.axis if isinstance(field, Index) else "m"
            if "m" in axes:
                raise ValueError(
                    f"{name} of {each.declared.name} is {field}, but the layer sorts its rows inside:"
                    " its activation may only read, along g and n"
                )


def _check_widths(hidden: int, up: torch.Size, down: torch.Size, activation: Activation) -> None:
    if up[1] != hidden or up[0] != down[0]:
        raise ValueError(
            f"up must be ({down[0]}, {hidden}, width) to match down and x, not {tuple(up)};"
            " pass weights that are stored (N, K) as w.mT"
        )
    if callable(activation):
        return
    named = isinstance(activation, str)
    gated = activation == "swiglu" if named else any([x.declared.pair for x in chain_of(activation)])
    if up[2] != down[1] * (2 if gated else 1):
        raise ValueError(
            f"up is {tuple(up)} and down is {tuple(down)}, but with"
            f" {repr(activation) if named else 'this epilogue'} up must have {'twice ' * gated}as many"
            " columns as down has rows"
        )
