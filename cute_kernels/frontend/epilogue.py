"""Lowers a call's inputs and activation to the terms of an epilogue, and to the operands' block scales."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device.columns import IDENTITY, ColumnMap, Halves
from ..device.epilogue import activations
from ..device.epilogue.terms import Addend, Coefficient, Scale, Source
from ..device.parts import Formula, Term
from ..device.spec import BLOCK
from .call import Call
from .inputs import Argument, Input
from .layouts import DTYPES
from .shapes import OUTPUT_TYPES

ACTIVATIONS = {
    "relu": activations.relu,
    "gelu": activations.gelu,
    "silu": activations.silu,
    "swiglu": activations.silu,
}


class BoundFormula(NamedTuple):
    """A formula, with the way to make each of its run-time arguments from a call."""

    formula: Formula
    terms: list[Argument]
    block_scales: list[Argument]

    @property
    def gated(self) -> bool:
        """Whether two columns of B make each column of the result."""
        return self.formula.columns.inputs > 1

    def pack(self, call: Call, address: Callable[[Tensor], int], table: int = 0) -> tuple[Any, Any]:
        """The launcher's `terms` and `extras`. The DSL takes None in place of an empty tuple."""
        terms: tuple[Any, ...] = ()
        scales: tuple[Any, ...] = ()
        for argument in self.terms:  # a comprehension would slow every call
            terms += (argument(call, address, table),)
        for argument in self.block_scales:
            scales += (argument(call, address, table),)
        return terms or None, scales or None

    def check_columns(self, n: int) -> None:
        """Of B, or of one group's B."""
        if self.gated and n % 2:
            raise ValueError(f"activation 'swiglu' halves N, which must be even, such as {n + 1}, not {n}")
        if self.gated and self.block_scales and n % (2 * BLOCK):
            raise ValueError(f"with block scales, 'swiglu' needs N to be a multiple of {2 * BLOCK}, not {n}")


def read_formula(call: Call, inputs: dict[str, Input]) -> BoundFormula:
    for name, given in inputs.items():
        dtypes = OUTPUT_TYPES if name in ("c", "bias") else (torch.float32,)
        if given.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {given.dtype}")
    terms = list(_terms(inputs))
    formula = Formula(tuple(term for term, _ in terms), _read_activation(call), columns_of(call))
    blocks = [given.argument for given in inputs.values() if given.varies == "blocks"]
    return BoundFormula(formula, [argument for _, argument in terms], blocks)


def columns_of(call: Call) -> ColumnMap:
    return Halves("'swiglu'") if call.activation == "swiglu" else IDENTITY


def _terms(inputs: dict[str, Input]) -> Iterator[tuple[Term, Argument]]:
    """In the order in which they apply."""
    for name in ("scale_a", "scale_b", "alpha"):
        if name in inputs and inputs[name].varies != "blocks":
            yield Scale(_coefficient(inputs[name])), inputs[name].argument
    if "beta" in inputs:
        if "c" not in inputs:
            raise ValueError(
                "beta multiplies c, and there is none: pass c=out to add to out, or leave beta out"
            )
        beta, c = inputs["beta"].argument, inputs["c"].argument
        source = Source(_coefficient(inputs["beta"]), DTYPES[inputs["c"].dtype])
        yield source, lambda *given: (beta(*given), c(*given))
    if "bias" in inputs:
        yield Addend(_coefficient(inputs["bias"])), inputs["bias"].argument


def _coefficient(given: Input) -> Coefficient:
    varies: Any = given.varies.removesuffix(" or blocks")
    return Coefficient(varies, DTYPES[given.dtype], or_blocks=varies != given.varies)


def _read_activation(call: Call) -> activations.Activation | None:
    activation = call.activation
    if activation is None or (isinstance(activation, str) and activation in ACTIVATIONS):
        return ACTIVATIONS.get(activation or "")
    if not callable(activation):
        raise ValueError(
            f"activation must be one of {list(ACTIVATIONS)} or a @cute.jit function, not {activation!r}"
        )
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
    return activation
