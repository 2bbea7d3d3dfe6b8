"""What lists and grouped tensors share: from the options to a kernel, and from a table to its launch."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

from cutlass import Int64
from torch import Tensor

from ...device.columns import IDENTITY
from ...device.epilogue.terms import Coefficient, Scale
from ...device.geometry.forms import table_entries
from ...device.geometry.group_loads import DESCRIPTOR_BYTES, descriptor_slots
from ...device.geometry.group_table import GroupTable, Role, extents
from ...device.spec import BLOCK, Axis, Matrix
from ...heuristics.choice import choose
from ...heuristics.problem import Problem, Shape
from ...runtime.targets import Target
from .. import layouts
from ..call import Call
from ..options import read_options
from ..plan import LoadedKernel, read_config, summation
from ..shapes import read_output_type, read_shape
from ..storage import reach

_ROLES = (Role("a", "m", "k"), Role("b", "k", "n"), Role("out", "m", "out_n"))
_ADDENDS = (Role("c", "m", "n"), Role("bias", "one", "n"))
ROW_SCALES = (Role("scale_a", "m", "one"), Role("scale_b", "one", "n"))
BLOCK_SCALES = (Role("scale_a", "m", "k_blocks"), Role("scale_b", "k_blocks", "n_blocks"))
EITHER_SCALES = (ROW_SCALES[0], ROW_SCALES[1]._replace(or_blocks=True))

_STAND_IN = extents(512, 512, 512, IDENTITY)  # no two scale recipes look alike at this size


def per_group(call: Call, stacks: Container[str] = ()) -> dict[str, Any]:
    """The operands that go through the table. A scale of one value, or of one for each group, does not.

    For the scales in `stacks`, that includes one of shape (G, 1, 1).
    """

    def is_scalar(name: str, x: Any) -> bool:
        shapes = [(len(call.a),), *[(len(call.a), 1, 1)] * (name in stacks)]
        return name.startswith("scale") and isinstance(x, Tensor) and (x.numel() == 1 or x.shape in shapes)

    given = {name: getattr(call, name) for name in ("out", "c", "bias", "scale_a", "scale_b")}
    return {"a": call.a, "b": call.b} | {
        name: x for name, x in given.items() if x is not None and not is_scalar(name, x)
    }


def copy_others(call: Call, operands: Container[str], is_written: Callable[[Tensor], bool]) -> Call:
    """Copy the tensors outside the table that the launch might overwrite."""
    copies: dict[str, Any] = {
        name: layouts.twin(x) for name, x in call.tensors().items() if name not in operands and is_written(x)
    }
    return call._replace(**copies)


class GroupedProduct:
    """A `grouped_gemm` call, read as a batched one on stand-ins, which checks all but the groups' shapes.

    `samples` has a tensor with the type and device of each operand in the table.
    """

    def __init__(
        self,
        call: Call,
        samples: dict[str, Tensor],
        scales: tuple[Role, ...],
        groups: int,
        kind: type[GroupTable],
    ) -> None:
        roles = (*_ROLES, *(role for role in (*_ADDENDS, *scales) if role.name in samples))
        self._stand_ins = {
            role.name: _stand_in(role, samples[role.name], groups) for role in roles if role.name != "out"
        }
        batched = self._batched(call)
        self._options = read_options(batched, read_shape(batched))
        out = samples["out"].new_empty(0) if "out" in samples else None
        self.out_dtype = read_output_type(batched._replace(out=out), (0,))
        self.config = read_config(call.config)
        if self.config.space is not None:
            raise ValueError("config.space is for dense and batched products: leave it out of grouped_gemm")
        self.columns = self._options.formula.columns
        self.geometry = kind(Int64, table_entries(groups), roles, self.columns)
        self._groups = groups
        self._scheduler = call.scheduler
        self.reaches = [reach(x) for name, x in call.tensors().items() if name not in samples]
        self._offsets = {id(x): self.geometry.offset(name) for name, x in self._stand_ins.items()}

    def check_halves(self, n: int) -> None:
        unit = 2 * BLOCK if self._options.block_scales else 2
        if self.columns.inputs > 1 and n % unit:
            raise ValueError(
                f"activation 'swiglu' halves N, which must be a multiple of {unit} here, not {n}"
            )

    def prepare(
        self,
        target: Target,
        shape: Shape,
        group_shapes: tuple[tuple[int, int, int], ...],
        matrices: tuple[Matrix, Matrix],
        out_minor: Axis,
    ) -> None:
        """Choose the kernel and load it."""
        a, b = self._stand_ins["a"], self._stand_ins["b"]
        d = Matrix(layouts.DTYPES[self.out_dtype], out_minor, tma=False)
        formula, sums = self._options.formula, summation(a.dtype, self._options, self.config)
        if EITHER_SCALES[1] in self.geometry.roles:
            by_column, either = Scale(Coefficient("n")), Scale(Coefficient("n", or_blocks=True))
            terms = tuple(either if term == by_column else term for term in formula.terms)
            formula = dataclasses.replace(formula, terms=terms)
        problem = Problem(shape, *matrices, d, self.geometry, formula, sums, group_shapes)
        choice = choose(problem, target, self.config, self._scheduler)
        self._target = target
        self._kernel = LoadedKernel(choice, target)
        tma_copies = 2 * choice.ctas
        self._descriptor_bytes = (tma_copies * descriptor_slots(choice.spec) + 1) * DESCRIPTOR_BYTES
        # The launcher describes these to TMA, and the kernel then edits in each group's shape and address.
        self._templates = a.new_empty(0, 0), b.new_empty(0, 0), a.new_empty(0, 0, dtype=self.out_dtype)

    def launch(self, call: Call, table: int) -> None:
        """Multiply the groups of the table at this address."""
        target, batched = self._target, self._batched(call)
        scratch = target.scratch(self._descriptor_bytes)
        descriptors = (target.address(scratch) + DESCRIPTOR_BYTES - 1) & -DESCRIPTOR_BYTES

        def address(tensor: Tensor) -> int:
            offset = self._offsets.get(id(tensor))
            return target.address(tensor) if offset is None else table + offset

        (a, b, d), (terms, scales) = self._templates, self._options.values(batched, address)
        self._kernel.launch(
            a,
            b,
            d,
            (table, self._groups, descriptors),
            terms,
            scales,
            zero_ungrouped=0,
        )

    def _batched(self, call: Call) -> Call:
        return call._replace(out=None, **self._stand_ins)  # type: ignore[arg-type]


def _stand_in(role: Role, sample: Tensor, groups: int) -> Tensor:
    shape = (groups, _STAND_IN[role.rows], _STAND_IN[role.columns])
    tensor = sample.new_empty(()).expand(shape)
    return tensor[:, 0] if role.name == "bias" else tensor
