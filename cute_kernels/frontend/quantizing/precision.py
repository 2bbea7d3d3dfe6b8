"""Quantises the operands of a call that has a `precision`. No values are kept for the next call."""

from typing import Any

import torch
from torch import Tensor

from ...device.spec import BLOCK
from ...runtime.plans import CachedPlan
from ...runtime.targets import target_of
from .. import checking, fields, realign
from ..call import MISTAKES, Call
from ..own_epilogue import check_chain, has_result
from ..packing import PLAIN_FORMATS, read_packing
from ..shapes import describe, read_shape
from . import kernels
from .pairs import FP8_FORMATS, PlainOperand, check_pair, with_pair

PRECISIONS = {"fp8": "fp8_1x128", "mxfp8": "mxfp8", "mxfp4": "mxfp4", "nvfp4": "nvfp4"}
"""Those that a caller may name, each with the format that `a` gets."""
BOTH_BY_ROWS = "fp8-rows"  # for a weight's gradient, where `b` is an activation too


def check_precision(precision: object, b_format: str | None) -> None:
    """`b_format` is that of a `Quantized` b."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision must be None or one of {', '.join(PRECISIONS)}, not {precision!r}")
    if b_format is not None:
        check_pair(PRECISIONS[precision], b_format)
    elif precision != "fp8":
        raise TypeError(f"precision={precision!r} needs Quantized weights, such as in {precision}")


def with_quantized_operands(call: Call) -> Call:
    """An `a` with scales is quantised already, and so is a `b` with a packing."""
    format = PRECISIONS.get(call.precision or "", "fp8_1x128")
    if call.scale_a is not None:
        a = PlainOperand(format, call.a, call.scale_a)
        return with_pair(call, a, _weights(call))
    shape = _checked(call, format).shape
    if fields.waits(call):
        raise fields.copy_error("a", "is to be quantised", "leave precision out, or pass Quantized operands")
    if call.offs is not None and checking.is_on():  # the product gets no gather, and perhaps other offsets
        checking.check_groups(call, shape, shape.m)
    if call.out is None and call.out_dtype is None and _has_result(call):
        call = call._replace(out_dtype=call.a.dtype)
    if shape.ragged == "k":
        return _by_groups_of_k(call)
    sources = None if call.gather is None else _as_int32(call.gather, call.a.shape[0])
    if format == "nvfp4":
        outer = kernels.outer_of_rows(call.a, sources)
        a = PlainOperand(format, *kernels.by_blocks(call.a, kernels.ENCODINGS[format], sources, outer), outer)
    else:
        a = PlainOperand(format, *kernels.by_blocks(call.a, kernels.ENCODINGS[format], sources))
    return with_pair(call._replace(gather=None), a, _weights(call, by_rows=shape.ragged == "n"))


def assert_gather(call: Call) -> None:
    """Fail on the device if a group's index is past the end of `a`, for which the quantiser gives zeros.

    It is for a call that has been validated. The library's own indices need none of this.
    """
    if call.gather is None or call.offs is None or call.gather.is_meta:
        return
    line, choices = ("row", call.a.shape[0]) if call.b.ndim == 3 else ("column", call.a.shape[1])
    in_no_group = torch.arange(call.gather.shape[0], device=call.gather.device)[:, None] >= call.offs[-1:]
    valid = (in_no_group | (call.gather[:, None] < choices)).all()
    torch._assert_async(valid, f"gather has an index past the last {line} of a: pad with negative indices")


def _has_result(call: Call) -> bool:
    if call.epilogue is not None:
        check_chain(call)
    return has_result(call)


class _Quantizable(CachedPlan):
    """Says that the quantisers can run on operands with some signature."""

    def __init__(self, operands: Call, format: str) -> None:
        tensors, packing = describe(operands), read_packing(operands.packing)
        if tensors["a"].dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"with precision, a must be bfloat16 or float16, not {tensors['a'].dtype}")
        self.shape = read_shape(packing.as_matrices(tensors, operands.grouped), operands.grouped)
        if format not in FP8_FORMATS:
            read_packing(f"{format}*{operands.packing}").check_chip(target_of(operands.a))
        self.reaches = [x.reach for x in tensors.values()]


def _checked(call: Call, format: str) -> _Quantizable:
    """The product's own plan checks the other arguments."""
    sides: Any = dict(scale_b=call.scale_b, outer_b=call.outer_b, packing=call.packing)
    operands = Call(call.a, call.b, call.grouped, call.offs, call.counts, call.gather, **sides)
    rooms: list[int] = []
    try:
        plans, key = target_of(call.a).plans, (format, operands.signature(rooms))
    except MISTAKES:
        return _Quantizable(operands, format)
    return plans.find(key, rooms) or plans.add(key, _Quantizable(operands, format))


def _weights(call: Call, by_rows: bool = False) -> PlainOperand:
    if call.packing in PLAIN_FORMATS:
        assert call.scale_b is not None
        return PlainOperand(
            call.packing, call.b.mT, call.scale_b.mT, None if call.outer_b is None else call.outer_b.mT
        )
    if by_rows or call.precision == BOTH_BY_ROWS:
        return PlainOperand("fp8_1x128", *kernels.by_blocks(call.b.mT))
    return PlainOperand("fp8_128x128", *kernels.by_blocks(call.b.mT, square=True))


def _by_groups_of_k(call: Call) -> Call:
    """Zeros fill each group up to whole blocks, so that no scale is for two groups."""
    assert call.offs is not None
    k = call.b.shape[0]
    depth = realign.aligned_depth(k, len(call.offs), BLOCK)
    if depth == BLOCK:  # one block would count as row scales, which round otherwise than beside other groups
        depth *= 2
    ends, places, sources = realign.aligned_places(call.offs, k, BLOCK, depth, call.gather)
    a = PlainOperand("fp8_1x128", *kernels.by_blocks(call.a.mT, sources=sources, transposed=True))
    b = PlainOperand("fp8_1x128", *kernels.by_blocks(call.b, sources=places, transposed=True))
    return with_pair(call._replace(offs=ends, gather=None), a, b)


def _as_int32(indices: Tensor, choices: int) -> Tensor:
    return indices if indices.dtype == torch.int32 else indices.clamp(-1, choices).int()
