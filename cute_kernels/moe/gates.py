"""A layer's *gate*: the chain of epilogues that makes the up product's sums into activations."""

from typing import Any

from cutlass import Float32
from torch import Tensor

from ..epilogues import BoundEpilogue, Read, Reduce, epilogue, library
from ..frontend.call import Epilogues, chain_of
from ..torch_ops.epilogue_arguments import fix_name

Gate = list[BoundEpilogue]

ROW_SCALE = "row_scale"

NAMED: dict[str, Any] = {
    "swiglu": library.swiglu,
    "geglu": library.geglu,
    "relu": library.relu_unit,
    "relu_squared": library.relu_squared,
    "gelu": library.gelu_unit,
    "silu": library.silu_unit,
}
_BOUND = {name: unit() for name, unit in NAMED.items()}


@epilogue(d_bias=Reduce("gn", "add"))
def biased_backward(x: Float32) -> Any:
    return x, dict(d_bias=x)


@epilogue(bias=Read("gn"), backward=biased_backward)
def biased(x: Float32, bias: Float32) -> Float32:
    return x + bias


@epilogue(saved=Read("mn"), by=Read("m"), d_by=Reduce("m", "add"))
def row_scaled_backward(x: Float32, saved: Float32, by: Float32) -> Any:
    return x * by, dict(d_by=x * saved)


@epilogue(by=Read("m"), backward=row_scaled_backward)
def row_scaled(x: Float32, by: Float32) -> Float32:
    return x * by


def gate_of(activation: str | Epilogues, bias: Tensor | None) -> Gate:
    chain = [_BOUND[activation]] if isinstance(activation, str) else list(chain_of(activation))
    return chain if bias is None else [biased(bias=bias), *chain]


def is_paired(gate: Gate) -> bool:
    return any([each.declared.pair for each in gate])


def pairs_halves(activation: str | Epilogues) -> bool:
    return any([each.declared.pair == "halves" for each in gate_of(activation, None)])


def _fix_names() -> None:
    """Exported programs store these, so none may change."""
    fix_name(biased, "bias")
    fix_name(row_scaled, ROW_SCALE)
    others = ("clamped_swiglu", "limited_swiglu", "reglu", "softcapped_swiglu", "tanh_geglu")
    for name, unit in (NAMED | {name: getattr(library, name) for name in others}).items():
        if isinstance(unit, library.GatedUnit):
            fix_name(unit.declared("halves"), name)
            fix_name(unit.declared("adjacent"), f"adjacent_{name}")
        else:
            fix_name(unit().declared, name)


_fix_names()
