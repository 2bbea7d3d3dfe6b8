"""The public products."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, overload

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from .frontend import fields, plan
from .frontend.call import Call, Epilogues, refuse_unknown
from .frontend.grouped_gemm.run import run_grouped_gemm
from .frontend.grouped_gemm.tensor import GroupedTensor
from .frontend.quantizing.precision import assert_gather, check_precision
from .frontend.shapes import check_tensors
from .frontend.storage import needs_dispatcher
from .frontend.tracing import is_watched
from .heuristics.config import Config
from .quantized.matrix import Quantized
from .quantized.operands import with_tensors
from .quantized.results import check_encoding, encoded_product
from .schedulers import Scheduler
from .torch_ops import dlpack, epilogue_op, grouped_gemm_op, ops  # noqa: F401 (it registers an operator)

Function = TypeVar("Function", bound=Callable[..., Any])


class GemmOptions(TypedDict, total=False):
    """The options of `gemm` and `grouped_mm`."""

    c: Tensor | None
    alpha: float | Tensor
    beta: float | Tensor | None
    bias: Tensor | None
    activation: str | Callable[..., Any] | None
    scale_a: Tensor | None
    scale_b: Tensor | None
    out: Tensor | None
    out_dtype: torch.dtype | None
    scheduler: Scheduler | None
    config: Config | None
    epilogue: Epilogues | None
    out_format: str | None
    outer: Tensor | None
    precision: str | None


def _showing(options: type) -> Callable[[Function], Function]:
    """Let `help()` list a function's options as keywords. To declare them so would slow every call."""

    def show(function: Function) -> Function:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        named = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        for name, kind in options.__annotations__.items():
            named.append(
                inspect.Parameter(name, keyword, default=Call._field_defaults.get(name), annotation=kind)
            )
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return show


@_showing(GemmOptions)
def gemm(a: Any, b: Any, **options: Unpack[GemmOptions]) -> Any:
    """`activation(alpha * (scaled a) @ (scaled b) + beta * c + bias)`, summed in fp32.

    Args:
        a: `(M, K)`, or a batch, `(L, M, K)`.
        b: `(K, N)`, or `(L, K, N)`. Pass weights that are stored (N, K) as `w.mT`. They may be `Quantized`.
        c: A tensor of the product's shape. It may be `out`.
        alpha: A float, or an fp32 tensor of one value or of one for each group.
        beta: The same. Left out, it is 1 if there is a `c`.
        bias: `(N,)`, or `(G, N)` for G groups or a batch of G.
        activation: "relu", "gelu", "silu", "swiglu" (which halves N), or a `@cute.jit` function.
        scale_a: fp32 scales of an FP8 `a`: for the tensor, each group, each row or each 1 x 128 block.
        scale_b: The same for `b`, with columns for rows. Its blocks are 128 x 128 or 128 x 1.
        out: A tensor to write into and return.
        out_dtype: bf16, fp16 or fp32. By default that of `out` or `a`, and bf16 for FP8.
        scheduler: Deals the tiles to the SMs. By default the cost model picks one.
        config: A `Config`, which fixes any part of the kernel's choice.
        epilogue: In place of `activation`, a function of `cute_kernels.epilogues` with its tensors, or a list
            of them to apply in turn. If the last has `result=False`, the call returns None.
        out_format: "fp8_1x128", "mxfp8", "mxfp4" or "nvfp4", for a `Quantized` result.
        outer: For "nvfp4", an fp32 tensor that broadcasts to the result's rows.
        precision: "fp8", to quantise 16-bit operands by blocks and multiply those, in both passes. With
            `Quantized` weights on Blackwell, also "mxfp8", "mxfp4" or "nvfp4", which is what `a` gets.
    """
    if is_dynamo_compiling():
        options = ops.with_literal_defaults(options)
    elif (
        not options
        and type(a) is type(b) is Tensor
        and not ((a.requires_grad or b.requires_grad) and torch.is_grad_enabled())
        and not (is_watched() or _is_any_autocast_enabled())
    ):
        try:
            return plan.bare_product(a, b)
        except (TypeError, ValueError):
            if not (needs_dispatcher(a) or needs_dispatcher(b)):
                raise
    if options and ("out_format" in options or "precision" in options or "outer" in options):
        return _quantizing("gemm", (a, b, False, None, None, None), options)
    try:
        call = Call(a, b, False, None, None, None, **options)  # type: ignore[misc]
    except TypeError:
        refuse_unknown("gemm", options, GemmOptions.__annotations__)
        raise
    return _product(call, (a, b, *options.values()))


@_showing(GemmOptions)
def grouped_mm(
    a: Any = None,
    b: Any = None,
    *,
    offs: Tensor | None = None,
    counts: Tensor | None = None,
    gather: Tensor | None = None,
    mat_a: Tensor | None = None,
    mat_b: Tensor | None = None,
    **options: Unpack[GemmOptions],
) -> Any:
    """One product for each group, in one launch and with no host synchronisation.

    ======= ======= ===================================== =======
    a       b       `offs`, G cumulative ends, cuts       result
    ======= ======= ===================================== =======
    (M,K)   (G,K,N) the rows of a, or of `a[gather]`      (M,N)
    (M,K)   (K,N)   K, of a or of `a[:, gather]`          (G,M,N)
    (G,M,K) (K,N)   the columns of b                      (M,N)
    (G,M,K) (G,K,N) nothing; `counts[g]` rows may be live (G,M,N)
    ======= ======= ===================================== =======

    What belongs to no group is zero in a new output, and untouched in `out`.
    `mat_a` and `mat_b` are the names that `torch.nn.functional.grouped_mm` has for `a` and `b`.
    The other options are those of `gemm`.
    """
    if mat_a is not None or mat_b is not None:
        a, b = _either("a", a, mat_a), _either("b", b, mat_b)
    if is_dynamo_compiling():
        options = ops.with_literal_defaults(options)
    if options and ("out_format" in options or "precision" in options or "outer" in options):
        return _quantizing("grouped_mm", (a, b, True, offs, counts, gather), options)
    try:
        call = Call(a, b, True, offs, counts, gather, **options)  # type: ignore[misc]
    except TypeError:
        refuse_unknown("grouped_mm", options, ("offs", "counts", "gather", *GemmOptions.__annotations__))
        raise
    return _product(call, (a, b, *options.values()))


def _either(name: str, ours: Tensor | None, torchs: Tensor | None) -> Tensor | None:
    if ours is not None and torchs is not None:
        raise TypeError(f"{name} and mat_{name} are the same argument: pass one of them")
    return torchs if ours is None else ours


def _quantizing(function: str, given: tuple[Any, ...], options: Any) -> Any:
    """A call that quantises its operands or its result."""
    for name in options:
        if name not in GemmOptions.__annotations__:
            refuse_unknown(function, options, GemmOptions.__annotations__)
    format, outer = options.pop("out_format", None), options.pop("outer", None)
    call = Call(*given, **options)
    if call.precision is not None:
        check_precision(call.precision, call.b.format if type(call.b) is Quantized else None)
        if type(call.a) is Quantized or call.scale_a is not None or call.scale_b is not None:
            raise TypeError(
                "precision quantises a 16-bit a: with one that is quantised or has scales, leave it out"
            )
    if not is_dynamo_compiling() and (dlpack.has_arrays(call) or dlpack.is_foreign(outer)):
        return dlpack.borrowing(call, _quantized_product, format=format, outer=outer)
    return _quantized_product(call, format, outer)


def _quantized_product(call: Call, format: Any = None, outer: Any = None) -> Any:
    """For a call with no array of another library."""
    if type(call.a) is Quantized or type(call.b) is Quantized:
        call = with_tensors(call)
    if format is None and outer is None:
        if call.precision is not None:
            check_tensors(call)
        result: Any = _with_care(call)
    else:
        check_encoding(call, format, outer)
        result = encoded_product(call, format, outer, _with_care)
    if call.precision is not None:
        assert_gather(call)
    return result


def _product(call: Call, given: tuple[Any, ...]) -> Tensor:
    """The common call, of plain tensors that nobody watches, goes straight to its plan.

    `given` are the arguments that might need a gradient: asking that of every field would take a microsecond.
    """
    if call.packing or call.outer_a is not None or call.outer_b is not None:
        raise TypeError("there is no option 'packing', 'outer_a' or 'outer_b': pass a Quantized")
    if type(call.a) is Quantized or type(call.b) is Quantized:
        if dlpack.is_foreign(call.gather):  # torch gathers the scales of a
            return dlpack.borrowing(call, _quantized_product)
        call = with_tensors(call)
    if is_watched(given) or _is_any_autocast_enabled():
        return _with_care(call)
    try:
        return plan.product(call)
    except (TypeError, ValueError):  # looking for these beforehand would slow every call
        if not (dlpack.has_arrays(call) or ops.needs_operator(call)):
            raise
    return _with_care(call)


def _with_care(call: Call) -> Tensor:
    if not is_dynamo_compiling() and dlpack.has_arrays(call):
        return dlpack.borrowing(call, _with_care)
    casts = call.out is None and (is_dynamo_compiling() or _is_any_autocast_enabled())  # as in torch.mm
    if casts and isinstance(call.a, Tensor) and isinstance(call.b, Tensor):
        a, b = ops.autocast("a", call.a), ops.autocast("b", call.b)
        if (a is not call.a or b is not call.b) and call.config is not None and fields.waits(call):
            raise fields.copy_error(
                "an operand", "is not of autocast's type", "turn autocast off for the call"
            )
        call = Call(a, b, *call[2:])
    return ops.product(call)


Matrices = Sequence[Tensor] | GroupedTensor


class GroupedGemmOptions(TypedDict, total=False):
    """Those of `gemm`. What has a matrix for each group is a list or a `GroupedTensor`, as `a` is."""

    c: Matrices | None
    alpha: float | Tensor
    beta: float | Tensor | None
    bias: Tensor | Matrices | None
    activation: str | Callable[..., Any] | None
    scale_a: Tensor | Matrices | None
    scale_b: Tensor | Matrices | None
    out: Matrices | None
    out_dtype: torch.dtype | None
    scheduler: Scheduler | None
    config: Config | None


@overload
def grouped_gemm(
    a: Sequence[Tensor], b: Sequence[Tensor], **options: Unpack[GroupedGemmOptions]
) -> list[Tensor]: ...
@overload
def grouped_gemm(
    a: GroupedTensor, b: GroupedTensor, **options: Unpack[GroupedGemmOptions]
) -> GroupedTensor: ...
@_showing(GroupedGemmOptions)
def grouped_gemm(a: Any, b: Any, **options: Any) -> Any:
    """`a[i] @ b[i]` for groups whose M, N and K may all differ, with no host synchronisation.

    `a` and `b` are two lists of matrices, which give a list, or two `GroupedTensor`s, which give a third.
    The options are those of `gemm`, except `epilogue`, `precision`, `out_format` and `outer`.
    There is no gradient.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(grouped_gemm)(a, b, **options)
    refuse_unknown("grouped_gemm", options, GroupedGemmOptions.__annotations__)
    call = Call(a, b, True, **options)
    if not isinstance(a, GroupedTensor | list | tuple):
        raise TypeError(
            f"a must be a list of matrices or a GroupedTensor, not {type(a).__name__}:"
            " for tensors, use gemm or grouped_mm"
        )
    if torch.is_grad_enabled():
        _refuse_gradients(call)
    if not is_watched():
        try:
            return run_grouped_gemm(call)
        except (TypeError, ValueError):  # asking each tensor beforehand would slow every call
            if not any(map(needs_dispatcher, _all_tensors(call))):
                raise
    return grouped_gemm_op.through_operator(call)


def _refuse_gradients(call: Call) -> None:
    for name, value in zip(call._fields, call, strict=True):
        if value is not None and _any_requires_grad(*_parts(value)):
            raise ValueError(
                f"{name} requires a gradient, and grouped_gemm has none: call it under torch.no_grad(),"
                " or use gemm or grouped_mm"
            )


def _all_tensors(call: Call) -> Iterator[Tensor]:
    return (x for value in call for x in _parts(value) if isinstance(x, Tensor))


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, GroupedTensor):
        return value.data, value.first_dims, value.last_dims, value.offsets
    return value if isinstance(value, list | tuple) else (value,)
