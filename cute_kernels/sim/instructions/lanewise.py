"""Build the step of an instruction that maps each lane's operands to one result."""

from collections.abc import Callable, Sequence
from typing import Any

from ..formats import Array, Format, Value, spread
from ..registers import Key
from ..warp import Step, Warp
from .table import Instruction

Function = Callable[..., Any]


def lanewise(
    op: Instruction,
    result: Format,
    sources: Sequence[Format],
    vector: Function,
    scalar: Function | None = None,
) -> Step:
    """Operand 0 becomes `vector` of the others, as arrays of numbers in the formats `sources`.

    Where every operand is the same in all lanes, `scalar` does the same job on Python ints.
    """
    target, bits = op.key(0), result.bits
    keys = [op.key(n + 1, source.bits) for n, source in enumerate(sources)]
    operands = [(key, source.decode, source.bits) for key, source in zip(keys, sources, strict=True)]
    encode = _collapse if bits == 1 else result.encode

    def on_arrays(warp: Warp) -> None:
        registers = warp.registers
        numbers = vector(*[decode(spread(registers[key], width)) for key, decode, width in operands])
        warp.set(target, encode(numbers), bits)

    if scalar is None:
        return on_arrays
    signs = [source.is_signed << source.bits - 1 for source in sources]
    return (_binary if len(keys) == 2 else _any_arity)(target, bits, keys, signs, scalar, on_arrays)


def _binary(
    target: Key, bits: int, keys: list[Key], signs: list[int], scalar: Function, otherwise: Step
) -> Step:
    """`_any_arity` without its loops, since most instructions that run have two operands."""
    (first, second), (sign_a, sign_b), mask = keys, signs, (1 << bits) - 1

    def run(warp: Warp) -> None:
        a, b = warp.registers[first], warp.registers[second]
        if type(a) is int and type(b) is int:
            warp.set(target, scalar((a ^ sign_a) - sign_a, (b ^ sign_b) - sign_b) & mask, bits)
        else:
            otherwise(warp)

    return run


def _any_arity(
    target: Key, bits: int, keys: list[Key], signs: list[int], scalar: Function, otherwise: Step
) -> Step:
    operands, mask = list(zip(keys, signs, strict=True)), (1 << bits) - 1

    def run(warp: Warp) -> None:
        numbers = []
        for key, sign in operands:
            value = warp.registers[key]
            if type(value) is not int:
                otherwise(warp)
                return
            numbers.append((value ^ sign) - sign)
        warp.set(target, scalar(*numbers) & mask, bits)

    return run


_UNIFORM = {bytes(32): 0, bytes([1] * 32): 1}


def _collapse(predicate: Array) -> Value:
    return _UNIFORM.get(predicate.tobytes(), predicate)
