"""Turns a call's scales, alpha, beta, C, bias and activation into the epilogue's formula and arguments."""

import numbers
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..device.columns import IDENTITY, Halves
from ..device.epilogue import activations
from ..device.epilogue.epilogue import Formula
from ..device.epilogue.terms import Bias, Coefficient, Scale, Source, Term
from ..device.spec import BLOCK
from ..heuristics.problem import Shape
from .call import Call
from .layouts import DTYPES
from .shapes import FP8, OUTPUT_TYPES

Argument = Callable[[Call, Callable[[Tensor], int]], Any]
"""Makes a kernel argument from a call, given a function that yields a tensor's address."""

ACTIVATIONS = {
    "relu": activations.relu,
    "gelu": activations.gelu,
    "silu": activations.silu,
    "swiglu": activations.silu,
}


class EpilogueOptions(NamedTuple):
    formula: Formula
    arguments: list[Argument]  # one for each term
    block_scales: list[Argument]

    def values(self, call: Call, address: Callable[[Tensor], int]) -> tuple[Any, Any]:
        """The launcher's `terms` and `block_scales`. The DSL takes None in place of an empty tuple."""
        _, terms, scales = self
        return (
            tuple([argument(call, address) for argument in terms]) if terms else None,
            tuple([argument(call, address) for argument in scales]) if scales else None,
        )


class _Form(NamedTuple):
    """An accepted shape, and which of (group, row, column) each of its axes is."""

    shape: tuple[int, ...]
    axes: str


def read_options(call: Call, shape: Shape) -> EpilogueOptions:
    terms, block_scales = _read_scales(call, shape)
    if isinstance(call.alpha, Tensor) or _number("alpha", call.alpha) != 1:
        alpha, argument = _read_coefficient(call, "alpha", shape)
        terms.append((Scale(alpha), argument))
    terms += _read_source(call, shape)
    if call.bias is not None:
        _check_type("bias", call.bias, OUTPUT_TYPES)
        form = _match("bias", call.bias, [_Form((shape.n,), "c"), _Form((shape.groups, shape.n), "gc")])
        terms.append((Bias(Coefficient("n", DTYPES[call.bias.dtype])), _strided("bias", call.bias, form)))
    columns = Halves("'swiglu'") if call.activation == "swiglu" else IDENTITY
    formula = Formula(tuple(term for term, _ in terms), _read_activation(call, shape), columns)
    return EpilogueOptions(formula, [argument for _, argument in terms], block_scales)


def _read_activation(call: Call, shape: Shape) -> activations.Activation | None:
    activation = call.activation
    if activation is None:
        return None
    if callable(activation):
        _check_function(activation)
        return activation
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(
            f"activation must be one of {list(ACTIVATIONS)} or a @cute.jit function, not {activation!r}"
        )
    if activation == "swiglu" and shape.n % 2:
        raise ValueError(
            f"activation 'swiglu' halves N, which must be even, such as {shape.n + 1}, not {shape.n}"
        )
    if activation == "swiglu" and shape.ragged == "n":
        raise ValueError(
            "activation 'swiglu' pairs the columns, so offs may not cut them: pass a 2-D a and a 3-D b"
        )
    return ACTIVATIONS[activation]


def _check_function(activation: Callable[..., Any]) -> None:
    if str(getattr(activation, "__module__", "")).partition(".")[0] == "torch":
        raise TypeError(
            f"activation is compiled into the kernel, where torch cannot run: pass one of {list(ACTIVATIONS)}"
            f" or a @cute.jit function, not {activation!r}"
        )
    if not isinstance(activation, Hashable):
        raise TypeError(
            "activation is compiled into the kernel, so it may not change: declare"
            f" {type(activation).__name__} with @dataclass(frozen=True), or pass a @cute.jit function"
        )


def _read_source(call: Call, shape: Shape) -> list[tuple[Term, Argument]]:
    if call.c is not None:
        _check_type("c", call.c, OUTPUT_TYPES)
        form = _match("c", call.c, [_Form(shape.output(shape.n), "grc" if shape.batched else "rc")])
    if not isinstance(call.c_factor, Tensor) and _number("beta", call.c_factor) == 0:
        return []
    beta, beta_argument = _read_coefficient(call, "beta", shape)
    if call.c is None:
        raise ValueError("beta multiplies c, and there is none: pass c=out to add to out, or leave beta out")
    c_argument = _strided("c", call.c, form)
    return [(Source(beta, DTYPES[call.c.dtype]), lambda *given: (beta_argument(*given), c_argument(*given)))]


def _read_coefficient(call: Call, name: str, shape: Shape) -> tuple[Coefficient, Argument]:
    field = "c_factor" if name == "beta" and call.beta is None else name
    value = getattr(call, field)
    if not isinstance(value, Tensor):
        return Coefficient("never"), lambda call, _: float(getattr(call, field))
    _check_type(name, value, (torch.float32,))
    return Coefficient("group"), _strided(name, value, _match(name, value, _scalar_forms(value, shape)))


def _read_scales(call: Call, shape: Shape) -> tuple[list[tuple[Term, Argument]], list[Argument]]:
    """Scales that the epilogue applies, and block scales, which the mainloop does."""
    k_blocks, n_blocks = -(-shape.k // BLOCK), -(-shape.n // BLOCK)
    sides: list[tuple[str, Literal["m", "n"], tuple[int, int], tuple[int, int]]] = [
        ("scale_a", "m", (shape.m, 1), (shape.m, k_blocks)),
        ("scale_b", "n", (1, shape.n), (k_blocks, n_blocks)),
    ]
    if call.a.dtype not in FP8 and (call.scale_a is not None or call.scale_b is not None):
        raise TypeError(f"scale_a and scale_b are for FP8 operands, and a is {call.a.dtype}: use alpha")
    terms: list[tuple[Term, Argument]] = []
    blocks: dict[str, Argument] = {}
    needs_blocks = False
    for name, axis, vector, block in sides:
        scale = getattr(call, name)
        if scale is None:
            continue
        _check_type(name, scale, (torch.float32,))
        scalars, vectors, blocked = (
            _scalar_forms(scale, shape),
            _per_group(vector, shape),
            _per_group(block, shape),
        )
        form = _match(name, scale, scalars + vectors + blocked)
        argument = _strided(name, scale, form)
        if any(scale.shape == each.shape for each in blocked):  # even if it also reads as one value
            blocks[name] = argument
        if form in scalars or form in vectors:
            terms.append((Scale(Coefficient("group" if form in scalars else axis)), argument))
        else:
            needs_blocks = True
    if not needs_blocks:
        return terms, []
    if len(blocks) < 2:
        raise ValueError(
            f"block scales come in pairs: scale_a of shape {sides[0][3]} and scale_b of {sides[1][3]}"
        )
    if shape.ragged in ("k", "n"):
        raise ValueError(
            f"block scales need whole blocks, so offs may not cut {shape.ragged.upper()}: use row scales"
        )
    if call.activation == "swiglu" and shape.n % (2 * BLOCK):
        raise ValueError(
            f"with block scales, 'swiglu' needs N to be a multiple of {2 * BLOCK}, not {shape.n}"
        )
    return [], list(blocks.values())


def refuse_ambiguous_scales(call: Call, groups: int, m: int | None, n: int | None) -> None:
    """Other libraries take row scales as vectors, and here a vector has a scale for each group."""
    for name, extent, each, matrix in (("scale_a", m, "row", (m, 1)), ("scale_b", n, "column", (1, n))):
        scale = getattr(call, name)
        if isinstance(scale, Tensor) and scale.shape == (groups,) and extent == groups > 1:
            raise ValueError(
                f"{name} has shape ({groups},), and there are as many groups as {each}s: pass {matrix} for a"
                f" scale for each {each}, or ({groups}, 1, 1) for one for each group"
            )


def _scalar_forms(tensor: Tensor, shape: Shape) -> list[_Form]:
    one = tuple(tensor.shape) if tensor.numel() == 1 else ()
    return [_Form(one, ""), _Form((shape.groups,), "g"), _Form((shape.groups, 1, 1), "g")]


def _per_group(matrix: tuple[int, int], shape: Shape) -> list[_Form]:
    return [_Form(matrix, "rc"), _Form((shape.groups, *matrix), "grc")]


def _match(name: str, tensor: Tensor, forms: list[_Form]) -> _Form:
    for form in forms:
        if tensor.shape == form.shape:
            return form
    accepted = " or ".join(dict.fromkeys(str(form.shape) for form in forms))
    raise ValueError(f"{name} must have shape {accepted}, not {tuple(tensor.shape)}")


def _check_type(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def _number(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a float or a float32 tensor, not {type(value).__name__}")
    return float(value)


def _strided(name: str, tensor: Tensor, form: _Form) -> Argument:
    """The argument for a `device.memory.Strided`."""
    strides = [
        tensor.stride(form.axes.index(axis)) * tensor.element_size() if axis in form.axes else 0
        for axis in "grc"
    ]
    return lambda call, address: (address(getattr(call, name)), *strides)
