"""The torch operators for a product with `epilogue=`, and how autograd records it."""

from typing import Any

import torch
from torch import Tensor

from ..epilogues import BoundEpilogue, DeclaredEpilogue, Write, epilogue
from ..frontend import plan
from ..frontend.call import Call, chain_of
from ..frontend.description import Description
from ..frontend.own_epilogue import has_result
from ..frontend.shapes import result_type
from . import epilogue_arguments, epilogue_gradients, gradients, ops, static_options
from .epilogue_gradients import SAVED, EpilogueBackward
from .operators import below_autograd, is_plain_meta, no_gradient, refuse_tangents, register, saved_tensors

Key = str | tuple[int, str]
"""An argument of the call by its name, or an epilogue's value by its place in the chain and its name."""


@epilogue()
def unchanged(x: Any) -> Any:
    return x


@epilogue(saved=Write(), backward=unchanged)
def save(x: Any) -> Any:
    return x, dict(saved=x)


def _call(arguments: tuple[Any, ...]) -> Call:
    outputs, chain, inputs, floats, out, grouped, *rest = arguments
    found = epilogue_arguments.put_together(outputs, chain, inputs, floats)
    return ops.GROUPED_MM.call(rest, out)._replace(grouped=grouped, epilogue=found)


def _returned(call: Call, d: Tensor | None) -> Tensor:
    """torch's tracers take no optional result, so an empty tensor stands for none."""
    return call.a.new_empty(0) if d is None or call.out is not None else d


def _run(*arguments: Any) -> Tensor:
    return _returned(call := _call(arguments), plan.product(call))


def _fake(*arguments: Any) -> Tensor:
    call = _call(arguments)
    if is_plain_meta(call.a):
        return _run(*arguments)
    static_options.refuse_writes(call)
    dtype = result_type(call.a.dtype, call.out_dtype)
    return _returned(call, call.a.new_empty(_shapes(call)[-1], dtype=dtype) if has_result(call) else None)


def _shapes(call: Call) -> list[tuple[int, ...]]:
    """That of each epilogue's `x`, and then that of D."""
    shapes = [ops.product_shape(call)]
    for each in chain_of(call.epilogue):
        *rows, n = shapes[-1]
        shapes.append((*rows, n // 2 if each.declared.pair else n))
    return shapes


def _values(call: Call) -> dict[Key, Any]:
    return {
        (place, name): value
        for place, each in enumerate(chain_of(call.epilogue))
        for name, value in zip(each.declared.arguments, each.values, strict=True)
    }


def _outputs(call: Call) -> list[tuple[int, str]]:
    return [(i, name) for i, each in enumerate(chain_of(call.epilogue)) for name in each.declared.outputs]


def _autograd(operator: Any, keys: Any, *arguments: Any) -> Tensor:
    call = _call(arguments)
    given = call.tensors() | _values(call)
    refuse_tangents(*given.values())
    wanted = {key: x for key, x in given.items() if isinstance(x, Tensor) and x.requires_grad}
    if not (wanted and torch.is_grad_enabled()):
        d = below_autograd(operator, keys, *arguments)
        torch._C._increment_version(arguments[0] + [call.out] * (call.out is not None))
        return d
    gradients.require_offered(call)
    for each in chain_of(call.epilogue):
        epilogue_gradients.check_backward(each.declared)
    wanted = {
        key: x for key, x in wanted.items() if key not in _outputs(call)
    }  # their old values have no effect
    d, *written = _Recorded.apply(call, list(wanted), *wanted.values())
    for key, alias in zip(_outputs(call), written, strict=True):
        given[key].copy_(alias)  # this moves no data, and tells autograd where the values came from
    return d


class _Recorded(torch.autograd.Function):
    """Gives D and an alias of each other output. `wanted` are the keys of the tensors that follow."""

    @staticmethod
    def forward(ctx: Any, call: Call, wanted: list[Key], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.wanted = {key: (x.shape, x.dtype) for key, x in zip(wanted, tensors, strict=True)}
        ctx.shapes, ctx.outputs = _shapes(call), _outputs(call)
        ctx.dtype = result_type(call.a.dtype, call.out_dtype)
        chain: list[BoundEpilogue] = []
        values = _values(call)
        ctx.extents = {key: getattr(x, "shape", ()) for key, x in values.items()}
        for place, each in enumerate(chain_of(call.epilogue)):
            if epilogue_gradients.reads_x(each.declared):
                values[place, SAVED] = call.a.new_empty(ctx.shapes[place], dtype=ctx.dtype)
                chain.append(save(saved=values[place, SAVED]))
            chain.append(each)
        d = ops.product(call._replace(epilogue=chain))
        _keep(ctx, call, values)
        return _returned(call, d), *(values[key].view_as(values[key]) for key in ctx.outputs)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ValueError("a call with epilogue= has no second derivatives: leave create_graph off")
        arrived = {key: x for key, x in zip(ctx.outputs, d_outputs, strict=True) if x is not None}
        d_out = d_out if all(each.result for each in ctx.chain) else None
        found = _refusals(ctx, arrived)
        if not found and (arrived or d_out is not None):
            found = _gradients(ctx, d_out, arrived)
        return None, None, *map(found.get, ctx.wanted)


def _keep(ctx: Any, call: Call, values: dict[Key, Any]) -> None:
    """Save what the backward pass reads. An output is copied, since its caller may write to it again."""
    ctx.chain = [each.declared for each in chain_of(call.epilogue)]
    read: set[Key] = {(i, name) for i, each in enumerate(ctx.chain) for name in each.backward.arguments}
    read |= gradients.inputs_read(call, [key for key in ctx.wanted if isinstance(key, str)])
    kept = {key: x for key, x in (call.tensors() | values).items() if key in read}
    ctx.floats = {key: x for key, x in kept.items() if not isinstance(x, Tensor)}
    ctx.keys = [key for key in kept if key not in ctx.floats]
    ctx.save_for_backward(*(kept[key].clone() if key in ctx.outputs else kept[key] for key in ctx.keys))
    stand_ins: Any = {name: Description(x.shape, x.stride(), x.dtype) for name, x in call.tensors().items()}
    ctx.call = call._replace(epilogue=None, **stand_ins)


def _refusals(ctx: Any, arrived: dict[Any, Tensor]) -> dict[Key, Tensor]:
    """Gradients that raise, if one has arrived for an output that no backward epilogue follows."""
    for (place, name), gradient in arrived.items():
        if f"d_{name}" not in (forward := ctx.chain[place]).backward.arguments:
            why = (
                f"a gradient has reached {name} of {forward.name}, and {forward.backward.name} does not read"
                f" d_{name}: declare that, or pass {name}.detach() to the epilogue"
            )
            return {key: no_gradient(gradient, *kind, why) for key, kind in ctx.wanted.items()}
    return {}


def _gradients(ctx: Any, d_x: Tensor | None, arrived: dict[Any, Tensor]) -> dict[Key, Tensor]:
    known = dict(zip(ctx.keys, saved_tensors(ctx), strict=True)) | ctx.floats
    call = ctx.call._replace(**{key: x for key, x in known.items() if isinstance(key, str)})
    known |= {(place, f"d_{name}"): x.contiguous() for (place, name), x in arrived.items()}
    like = next(x for x in (d_x, *arrived.values()) if x is not None).new_empty(0, dtype=ctx.dtype)
    backward = EpilogueBackward(call, like, gradients.backward_config(call.config), ops.product)
    found: dict[Key, Tensor] = {}
    for place in reversed(range(len(ctx.chain))):
        forward: DeclaredEpilogue = ctx.chain[place]
        d_x, inputs = backward.gradients(
            forward,
            ctx.shapes[place + 1],
            d_x,
            _at(place, known),
            _at(place, ctx.extents),
            _at(place, ctx.wanted),
        )
        found |= {(place, name): x.to(ctx.wanted[place, name][1]) for name, x in inputs.items()}
    assert d_x is not None
    names = [key for key in ctx.wanted if isinstance(key, str)]
    return found | gradients.Backward(call, ops.product).gradients(d_x, None, names)


def _at(place: int, table: dict[Key, Any]) -> dict[str, Any]:
    return {key[1]: x for key, x in table.items() if key[0] == place}


def _register(name: str, schema: str) -> None:
    operator: Any = register(f"{name}({schema}) -> Tensor", _run, _fake, lambda *x: _autograd(operator, *x))


_SCHEMA = f"{epilogue_arguments.SCHEMA}, Tensor(b!)? out, bool grouped, {ops.GROUPED_MM.schema}"
_register("with_epilogue_out", _SCHEMA)
# For a call that writes to no argument. Inductor fails on an operator that might write, and does not.
_register("with_epilogue", _SCHEMA.replace("(a!)", "").replace("(b!)", ""))
epilogue_arguments.name_of(save.token)
