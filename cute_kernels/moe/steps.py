"""The differentiable steps of a layer. They are apart so that autograd frees each one's tensors in turn."""

from typing import Any

import torch
from torch import Tensor

from ..config import Config
from ..gradients import backward_config, group_sums, is_transposed
from ..ops import grouped, is_traced, product
from . import glue


class Up(torch.autograd.Function):
    """Tokens to rows: `x[tokens] @ weight + bias`. The gathered tokens are not kept."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offs: Tensor,
        tokens: Tensor,
        rows: Tensor,
        config: Config | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, offs, rows)
        ctx.config = backward_config(config)
        return grouped(x, weight, offs, config, gather=tokens, bias=bias)

    @staticmethod
    def backward(ctx: Any, d_z: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        x, weight, offs, rows = ctx.saved_tensors
        d_x = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:  # first, so that its rows are gone before the weight's gradient comes
            d_x = glue.combine(grouped(d_z, weight.mT, offs, ctx.config), rows, None)
        if ctx.needs_input_grad[1]:
            d_weight = _weight_gradient(weight, glue.spread(x, rows), d_z, offs, ctx.config)
        if ctx.needs_input_grad[2]:
            d_bias = group_sums(d_z, offs, ctx.config, product)
        return d_x, d_weight, d_bias, None, None, None, None


class SwigluDown(torch.autograd.Function):
    """Rows to tokens. The routing weights scale the narrow activations, so the wide rows need not be kept."""

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        weights: Tensor,
        down: Tensor,
        offs: Tensor,
        tokens: Tensor,
        pairs: Tensor,
        rows: Tensor,
        config: Config | None,
    ) -> Tensor:
        ctx.save_for_backward(z, weights, down, offs, tokens, pairs, rows)
        ctx.config = backward_config(config)
        y = grouped(glue.swiglu(z, pairs, weights), down, offs, config)
        return glue.combine(y, rows, None)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        z, weights, down, offs, tokens, pairs, rows = ctx.saved_tensors
        d_out, d_down = d_out.contiguous(), None
        if ctx.needs_input_grad[2]:
            d_y = glue.spread(d_out, rows)
            d_h = grouped(d_y, down.mT, offs, ctx.config)
        else:
            d_h = grouped(d_out, down.mT, offs, ctx.config, gather=tokens)
        h, d_z, d_weights = glue.swiglu_backward(d_h, z, pairs, weights)
        del d_h
        if ctx.needs_input_grad[2]:
            d_down = _weight_gradient(down, h, d_y, offs, ctx.config)
        return d_z, d_weights, d_down, None, None, None, None, None


class Combine(torch.autograd.Function):
    """Rows to tokens: the weighted sum alone."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor, pairs: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(y, weights, pairs, rows)
        return glue.combine(y, rows, weights)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        y, weights, pairs, rows = ctx.saved_tensors
        d_rows, d_weights = glue.spread(d_out, rows), None
        if ctx.needs_input_grad[1]:
            dots = (d_rows * y).sum(1, dtype=torch.float32)
            d_weights = dots[rows.clamp(min=0)].where(rows >= 0, 0).to(weights.dtype)
        return d_rows.mul_(weights.flatten()[pairs, None]), d_weights, None, None


def _weight_gradient(weight: Tensor, x: Tensor, d_y: Tensor, offs: Tensor, config: Config | None) -> Tensor:
    """In the weight's own layout, so that autograd keeps it without a copy."""
    if is_transposed(weight):
        return grouped(d_y.mT, x, offs, config).mT
    return grouped(x.mT, d_y, offs, config)


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled() and not is_traced():
        raise ValueError("the experts layer has no second derivatives: leave create_graph off")
