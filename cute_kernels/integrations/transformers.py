"""The experts implementation "cute_kernels" for Hugging Face transformers.

cute_kernels.integrations.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="cute_kernels")
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ..heuristics.config import Config
from ..moe.layer import Activation, experts
from . import transformers_loading
from .transformers_features import NAME, check_module

# For each module that has passed its check, how many attributes it had then.
_checked: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def register(config: Config | None = None) -> None:
    """Add the implementation to transformers' table. `config` is passed to every product.

    From then on, loading raises ValueError for a model that asks for it and would not run on it.
    """
    try:
        from transformers.activations import SiLUActivation
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate
    except ImportError as error:
        raise ImportError(
            "this needs transformers 5.17 or later: pip install 'cute-kernels[transformers]'"
        ) from error

    def activation_of(module: Any) -> Activation:
        if not module.has_gate:
            return module.act_fn
        if getattr(module._apply_gate, "__func__", None) is not _default_apply_gate:
            return module._apply_gate
        function = _member(module, "act_fn", module._modules)
        if not module.is_concatenated:
            return functools.partial(_interleaved_gate, function)
        is_silu = type(function) in (SiLUActivation, torch.nn.SiLU) or function is torch.nn.functional.silu
        return "swiglu" if is_silu else module._apply_gate

    def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _check_once(module)
        return _forward(module, hidden_states, top_k_index, top_k_weights, activation_of(module), config)

    ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
    transformers_loading.install()


def _check_once(module: Any) -> None:
    """For a module that is used outside a model, or that gained an attribute after loading."""
    if torch.compiler.is_compiling():
        check_module(module)
        return
    size = len(module.__dict__) + len(module._parameters) + len(module._buffers) + len(module._modules)
    if _checked.get(module) != size:
        check_module(module)
        _checked[module] = size


def _interleaved_gate(function: Any, z: Tensor) -> Tensor:
    return function(z[:, 0::2]) * z[:, 1::2]


def _forward(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, activation: Activation, config: Config | None
) -> Tensor:
    name, table = "gate_up_proj" if module.has_gate else "up_proj", module._parameters
    up, down = _member(module, name, table), _member(module, "down_proj", table)
    has_norm = module.__dict__.get("has_post_expert_norm")  # older versions do not set it
    inputs = _as(up.dtype, x), ids, weights  # a norm may leave fp32 for 16-bit weights
    out = experts(
        *(_one_token_per_choice(*inputs) if has_norm else inputs),
        up if module.is_transposed else up.mT,
        down if module.is_transposed else down.mT,
        up_bias=_member(module, f"{name}_bias", table) if module.has_bias else None,
        down_bias=_member(module, "down_proj_bias", table) if module.has_bias else None,
        activation=activation,
        config=config,
    )
    if has_norm:
        out = _sum_of_normed(module, out, ids, weights, up.shape[0])
    return _as(x.dtype, out)


def _one_token_per_choice(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs for which the layer returns each expert's own result, neither weighted nor summed."""
    ids, x = ids.reshape(-1, 1), x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)
    return x, ids, weights.new_ones(ids.shape)


def _sum_of_normed(module: Any, rows: Tensor, ids: Tensor, weights: Tensor, count: int) -> Tensor:
    local = ids.clamp(0, count - 1)
    rows = module._apply_post_expert_norm(rows, local.flatten()).unflatten(0, ids.shape)
    # The row of another rank's expert is zero, but need not be after the norm.
    return (rows * weights.where(local == ids, 0)[..., None]).sum(1)


def _member(module: Any, name: str, table: dict[str, Any]) -> Any:
    """`getattr`, but several times faster for what is in the module's table of parameters or of children."""
    return table[name] if name in table else getattr(module, name)


def _as(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
