"""The experts implementation "cute_kernels" for Hugging Face transformers.

cute_kernels.integrations.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="cute_kernels")
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..config import Config
from ..moe.layer import Activation, experts

NAME = "cute_kernels"


def register(config: Config | None = None) -> None:
    """Add the implementation to transformers' table. `config` is passed to every product."""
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
        function = module.act_fn
        if not module.is_concatenated:
            return functools.partial(_interleaved_gate, function)
        is_silu = type(function) in (SiLUActivation, torch.nn.SiLU) or function is torch.nn.functional.silu
        return "swiglu" if is_silu else module._apply_gate

    def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _forward(module, hidden_states, top_k_index, top_k_weights, activation_of(module), config)

    ALL_EXPERTS_FUNCTIONS.register(NAME, forward)


def _interleaved_gate(function: Any, z: Tensor) -> Tensor:
    return function(z[:, 0::2]) * z[:, 1::2]


def _forward(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, activation: Activation, config: Config | None
) -> Tensor:
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, name), module.down_proj
    out = experts(
        _as(up.dtype, x),  # a norm may leave fp32 for 16-bit weights
        ids,
        weights,
        up if module.is_transposed else up.mT,
        down if module.is_transposed else down.mT,
        up_bias=getattr(module, f"{name}_bias") if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        activation=activation,
        config=config,
    )
    return _as(x.dtype, out)


def _as(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
