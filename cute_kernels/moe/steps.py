"""The differentiable steps of a layer. They are apart so that autograd frees each one's tensors in turn.

`knobs` is a config's name from `static_options`. Exported programs store the argument under that word.
A step saves only the tensors that the wanted gradients read.
"""

from typing import Any

from torch import Tensor

from ..frontend import plan
from ..frontend.call import Call
from ..heuristics.config import Config
from ..torch_ops.gradients import backward_config, group_sums, is_transposed
from ..torch_ops.operators import Gradient, saved_tensors
from ..torch_ops.ops import grouped, product
from ..torch_ops.static_options import named
from . import launchers
from .operators import operator


def _new_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, offs: Tensor, tokens: Tensor, *_: Any
) -> Tensor:
    return x.new_empty(tokens.shape[0], weight.shape[2])


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    (x, weight, _, offs, _, rows, knobs), wanted = inputs, ctx.needs_input_grad
    ctx.save_for_backward(weight if wanted[0] else None, x if wanted[1] else None, offs, rows)
    ctx.config, ctx.transposed = backward_config(named(knobs).config), is_transposed(weight)


def _up_backward(ctx: Any, d_z: Tensor) -> tuple[Tensor | None, ...]:
    weight, x, offs, rows = saved_tensors(ctx, checked=1)  # `spread` checks x, and the rest are ours
    d_x = d_weight = d_bias = None
    if ctx.needs_input_grad[0]:  # first, so that its rows are gone before the weight's gradient comes
        d_x = launchers.combine(grouped(d_z, weight.mT, offs, ctx.config), rows, None)
    if ctx.needs_input_grad[1]:
        d_weight = _weight_gradient(ctx.transposed, launchers.spread(x, rows), d_z, offs, ctx.config)
    if ctx.needs_input_grad[2]:
        d_bias = group_sums(d_z, offs, ctx.config, product)
    return d_x, d_weight, d_bias


@operator(_new_rows, Gradient(_save_up, _up_backward))
def up(
    x: Tensor, weight: Tensor, bias: Tensor | None, offs: Tensor, tokens: Tensor, rows: Tensor, knobs: str
) -> Tensor:
    """Tokens to rows: `x[tokens] @ weight + bias`. The gathered tokens are not kept."""
    return plan.product(Call(x, weight, True, offs, gather=tokens, bias=bias, config=named(knobs).config))


def _new_tokens(z: Tensor, weights: Tensor, down: Tensor, *_: Any) -> Tensor:
    return z.new_empty(weights.shape[0], down.shape[2])


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    z, weights, down, *routing, knobs = inputs
    ctx.save_for_backward(z, down if any(ctx.needs_input_grad[:2]) else None, weights, *routing)
    ctx.config, ctx.transposed = backward_config(named(knobs).config), is_transposed(down)


def _down_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    z, down, weights, offs, tokens, pairs, rows = saved_tensors(ctx, checked=2)  # launchers check weights
    d_z = d_weights = d_down = None
    d_y = launchers.spread(d_out, rows) if ctx.needs_input_grad[2] else None
    if down is None:
        h = launchers.swiglu(z, pairs, weights)
    else:
        source, gather = (d_out.contiguous(), tokens) if d_y is None else (d_y, None)
        d_h = grouped(source, down.mT, offs, ctx.config, gather=gather)
        h, d_z, d_weights = launchers.swiglu_backward(d_h, z, pairs, weights)
        del d_h
    if d_y is not None:
        d_down = _weight_gradient(ctx.transposed, h, d_y, offs, ctx.config)
    return d_z, d_weights, d_down


@operator(_new_tokens, Gradient(_save_down, _down_backward))
def swiglu_down(
    z: Tensor,
    weights: Tensor,
    down: Tensor,
    offs: Tensor,
    tokens: Tensor,
    pairs: Tensor,
    rows: Tensor,
    knobs: str,
) -> Tensor:
    """Rows to tokens. The routing weights scale the narrow activations, so the wide rows need not be kept."""
    y = plan.product(Call(launchers.swiglu(z, pairs, weights), down, True, offs, config=named(knobs).config))
    return launchers.combine(y, rows, None)


def _weight_gradient(transposed: bool, x: Tensor, d_y: Tensor, offs: Tensor, config: Config | None) -> Tensor:
    """In the weight's own layout, so that autograd keeps it without a copy."""
    return grouped(d_y.mT, x, offs, config).mT if transposed else grouped(x.mT, d_y, offs, config)
