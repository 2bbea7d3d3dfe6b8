"""Validates a call of `gemm` or `grouped_mm`, and works out the copies that its operands need."""

import dataclasses
from operator import itemgetter

from ..device.parts import Matrix
from ..heuristics.problem import Shape
from ..runtime.targets import Target
from ..schedulers.spaces.builder import may_skip
from . import fields, layouts, realign
from .call import Call
from .description import Description, packed_strides
from .epilogue import columns_of, read_formula
from .inputs import read_inputs
from .lowering import Lowered, outdating, read_config, tensor_space
from .shapes import MOST_EXTENT, check_output, describe, read_output_type, read_shape

WITH_ROWS = ("gather", "c", "scale_a", "out")  # beside `a`, the arguments whose first axis may be M


class TensorProduct:
    """All of a plan that holds for every M in `rows`."""

    def __init__(self, call: Call, target: Target) -> None:
        self.tensors = tensors = describe(call)
        config, dtype, out = read_config(call.config), tensors["a"].dtype, tensors.get("out")
        self.target = target
        self.shape = shape = read_shape(tensors, call.grouped)
        self.formula = read_formula(call, read_inputs(call, tensors, shape))
        self.formula.check_columns(shape.n)
        gated = self.formula.gated
        if gated and shape.ragged == "n":
            raise ValueError(
                "activation 'swiglu' pairs the columns, so offs may not cut them: pass a 2-D a and a 3-D b"
            )
        out_shape = shape.output(columns_of(call).outputs(shape.n))
        if out is not None:
            check_output(out, out_shape)
        out_dtype = read_output_type(dtype, out and out.dtype, call.out_dtype)
        self.out = out or Description(out_shape, packed_strides(out_shape), out_dtype)

        a, b, shape = self._read_operands(gated, config.batch_invariant)
        space = tensor_space(tensors, shape, config)
        d = layouts.read_output(self.out, space.ragged, (a, b))
        self.lowered = Lowered(call, target, shape, space, (a, b, d), self.formula, dtype)
        self.has_fields = self.lowered.has_fields
        if self.lowered.waits and (self.copy_a or self.copy_b or self.aligned_depth):
            fix = "give it a stride of 1, and align its address and its other strides to 16 bytes"
            raise fields.copy_error("b" if self.copy_b else "a", "has a layout that TMA cannot read", fix)
        self.idle = not (self.out.numel and shape.groups)
        self.clears = self.idle or (config.space is not None and may_skip(config.space))
        self.outdated = outdating(call, dtype)
        self.rows = self._valid_rows()
        self.inputs = itemgetter(*[Call._fields.index(name) for name in tensors if name != "out"])
        self._growth = [self._growth_of(name, x) for name, x in tensors.items()]

    def reaches(self, m: int, a_rows: int) -> list[int]:
        """Its tensors' reaches at another M. With `gather`, the rows of `a` are not M."""
        reaches = [base + step * m for base, step in self._growth]
        reaches[0] += self._growth[0][1] * (a_rows - m)
        return reaches

    def _growth_of(self, name: str, x: Description) -> tuple[int, int]:
        """A tensor's reach as `base + step * rows`."""
        if not x.numel or not (name == "a" or (name in WITH_ROWS and x.shape[:1] == (self.shape.m,))):
            return x.reach, 0
        step = x.strides[0] * x.dtype.itemsize
        return x.reach - step * x.shape[0], step

    def _valid_rows(self) -> range:
        """The Ms to which its tensors could be cut or grown, with their strides, and be as valid."""
        out, rows = self.out, self.lowered.choice.rows
        scale = self.tensors.get("scale_a")
        if self.idle or out.ndim > 2 or self.tensors["a"].ndim > 2 or (scale and scale.shape[1:-1] > (1,)):
            return range(0)  # some tensor has M on another axis than its first
        if out.strides[0] < out.strides[1] * out.shape[1]:
            return range(0)  # its rows interleave, so its alignment and any overlap depend on their number
        # One row has no stride to speak of, and with as many rows as groups a scale's shape is ambiguous.
        m, special = self.shape.m, self.shape.groups if "scale_a" in self.tensors else 1
        low, high = max(rows.start, 2), min(rows.stop, MOST_EXTENT + 1)
        return range(max(low, special + 1), high) if m > special else range(low, min(high, special))

    def _read_operands(self, gated: bool, batch_invariant: bool) -> tuple[Matrix, Matrix, Shape]:
        """How the kernel sees A, B and their shape, after any copies."""
        shape, gathers = self.shape, "gather" in self.tensors
        # The gated half of an N-major B would start where it may, and TMA needs a 16-byte boundary.
        odd_half = gated and shape.n % 16 != 0
        # Along a contiguous K, a group's steps start at a 16-byte boundary, so earlier groups shift its sums.
        k_strided = batch_invariant and shape.ragged == "k"
        a, self.copy_a = layouts.read_operand(self.tensors["a"], ("m", "k"), gathers, k_strided)
        b, self.copy_b = layouts.read_operand(self.tensors["b"], ("k", "n"), odd_half, k_strided)
        size = self.tensors["a"].dtype.itemsize
        if gathers and shape.k * size % 16:
            self.copy_a = layouts.padded
        self.aligned_depth = realign.aligned_depth(shape, size) * (k_strided and "k" in (a.minor, b.minor))
        if not self.aligned_depth:
            return a, b, shape
        if self.aligned_depth > MOST_EXTENT:
            raise ValueError(
                f"K is {self.aligned_depth} with its groups aligned, and the limit is {MOST_EXTENT}"
            )
        self.copy_a = self.copy_b = None
        a, b = (dataclasses.replace(x, minor="k") for x in (a, b))
        return a, b, dataclasses.replace(shape, k=self.aligned_depth)
