"""Reads a call's form and shape from its tensors, and says what is wrong with them."""

import torch
from torch import Tensor

from ..device.spec import Axis
from ..heuristics.problem import Shape
from ..schedulers.checker.product import MOST_EXTENT, MOST_GROUPS
from .call import Call
from .overlap import overlaps_itself
from .storage import check_memory

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
OUTPUT_TYPES = (torch.bfloat16, torch.float16, torch.float32)

_TENSORS = ("a", "b", "offs", "counts", "gather", "c", "bias", "scale_a", "scale_b", "out")
_RAGGED: dict[tuple[int, int], Axis | None] = {(2, 3): "m", (2, 2): "k", (3, 2): "n", (3, 3): None}


def read_shape(call: Call) -> Shape:
    check_tensors(call)
    for name, value in call.tensors().items():
        check_memory(name, value)
    _check_input_types(call.a, call.b)
    a, b = call.a, call.b
    ranks = a.ndim, b.ndim
    if ranks not in (_RAGGED if call.grouped else ((2, 2), (3, 3))):
        rule = (
            "each be 2-D or 3-D" if call.grouped else "both be 2-D, (M,K)@(K,N), or both 3-D, (L,M,K)@(L,K,N)"
        )
        raise ValueError(f"a and b must {rule}; their shapes are {tuple(a.shape)} and {tuple(b.shape)}")
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"a is {tuple(a.shape)}, so b must have K = {a.shape[-1]} rows, but it is {tuple(b.shape)};"
            " pass weights that are stored (N, K) as w.mT"
        )
    if ranks == (3, 3) and len(a) != len(b):
        raise ValueError(f"a holds {len(a)} matrices, so b must hold {len(a)} too, not {len(b)}")
    ragged = _RAGGED[ranks] if call.grouped else None
    groups = next((len(x) for x in (a, b) if x.ndim == 3), None)
    groups = _read_groups(call, ragged, groups)
    if call.gather is not None and max(a.stride(-2), a.shape[-1] + 16) * a.element_size() >= 2**32:
        raise ValueError("with gather, the limit on a row of a, and on the stride between rows, is 4 GiB")
    m = a.shape[-2] if call.gather is None else _read_gather(call.gather, ragged)
    shape = Shape(m, b.shape[-1], a.shape[-1], groups, ragged, ranks == (3, 3) or ragged == "k")
    for name, extent in (("M", max(m, a.shape[-2])), ("N", shape.n), ("K", shape.k)):
        if extent > MOST_EXTENT:
            raise ValueError(f"{name} is {extent}, and the limit on an extent is {MOST_EXTENT}")
    if groups > MOST_GROUPS:
        raise ValueError(f"there are {groups} groups, and the limit is {MOST_GROUPS}")
    return shape


def read_output_type(call: Call, shape: tuple[int, ...]) -> torch.dtype:
    out, dtype = call.out, call.out_dtype
    if out is not None:
        if out.shape != shape:
            raise ValueError(f"out must have shape {shape}, not {tuple(out.shape)}")
        if dtype not in (None, out.dtype):
            raise TypeError(f"out_dtype is {dtype} but out is {out.dtype}: leave out_dtype out")
        if overlaps_itself(out):
            raise ValueError(
                f"elements of out share memory (strides {out.stride()}): pass a contiguous tensor"
            )
        dtype = out.dtype
    dtype = result_type(call.a.dtype, dtype)
    if dtype not in OUTPUT_TYPES:
        name = "out_dtype" if out is None else "out"
        raise TypeError(f"{name} must be torch.bfloat16, torch.float16 or torch.float32, not {dtype}")
    return dtype


def result_type(operands: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    return wanted or (torch.bfloat16 if operands in FP8 else operands)


def check_tensors(call: Call) -> None:
    for name in (*_TENSORS, "alpha", "beta"):
        if (value := getattr(call, name)) is None and name not in ("a", "b"):
            continue
        if isinstance(value, Tensor):
            if value.device != call.a.device:
                raise ValueError(
                    f"{name} is on {value.device} but a is on {call.a.device}: pass {name}.to(a.device)"
                )
        elif name in _TENSORS:
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def _check_input_types(a: Tensor, b: Tensor) -> None:
    for name, x in (("a", a), ("b", b)):
        if x.dtype not in (*OUTPUT_TYPES, *FP8):
            raise TypeError(
                f"{name} must be bfloat16, float16, float8_e4m3fn, float8_e5m2 or float32, not {x.dtype}"
            )
    if a.dtype != b.dtype and not (a.dtype in FP8 and b.dtype in FP8):
        raise TypeError(f"a is {a.dtype} but b is {b.dtype}, and only FP8 types mix: pass b.to(a.dtype)")
    if a.dtype == torch.float32 and not tf32_allowed():
        raise TypeError(
            "a and b are float32, which runs only as TF32: set torch.backends.cuda.matmul.allow_tf32 = True,"
            " or pass bfloat16"
        )


def tf32_allowed() -> bool:
    # `allow_tf32` sets this too, and reading it is safe whichever of torch's two switches the user set.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _read_groups(call: Call, ragged: Axis | None, groups: int | None) -> int:
    if ragged is None and call.offs is not None:
        raise ValueError("offs has nothing to cut when a and b are both 3-D: leave it out, or pass counts")
    if ragged is not None and call.counts is not None:
        raise ValueError("counts needs a 3-D a and a 3-D b: with a 2-D operand, pass offs")
    if ragged is not None and call.offs is None:
        raise ValueError("offs is needed when a or b is 2-D: pass the cumulative ends, sizes.cumsum(0)")
    name, sizes = ("offs", call.offs) if ragged else ("counts", call.counts)
    if sizes is None:
        return 1 if groups is None else groups
    _check_indices(name, sizes)
    if groups not in (None, len(sizes)):
        raise ValueError(f"{name} must have one entry for each of the {groups} groups, not {len(sizes)}")
    return len(sizes)


def _read_gather(gather: Tensor, ragged: Axis | None) -> int:
    if ragged != "m":
        raise ValueError("gather needs a 2-D a and a 3-D b, with offs cutting the gathered rows")
    _check_indices("gather", gather)
    return len(gather)


def _check_indices(name: str, indices: Tensor) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be torch.int32 or torch.int64, not {indices.dtype}")
    if indices.ndim != 1:
        raise ValueError(f"{name} must be 1-D, not of shape {tuple(indices.shape)}")
