"""The product of two grouped tensors. The host never reads their arrays: a small kernel writes the table."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...device.columns import ColumnMap
from ...device.parts import Axis, Matrix
from ...device.spaces.group_table import DeviceGroupTable, Role, extents
from ...device.spaces.table_writer import TableWriter, write_table
from ...heuristics.config import Config
from ...heuristics.problem import Shape
from ...runtime.plans import CachedPlan
from ...runtime.targets import Target
from .. import checking, layouts
from ..call import Call
from ..description import Description
from ..epilogue import check_pairing, columns_of
from ..lowering import read_config
from ..overlap import overwritten
from ..shapes import result_type
from ..storage import check_before_copy, check_memory, check_storage, reach
from .table import BLOCK_SCALES, EITHER_SCALES, ROW_SCALES, TableProduct, per_group
from .tensor import GroupedTensor

Operands = dict[str, GroupedTensor]
_AXES: tuple[Axis, Axis, Axis] = ("m", "n", "k")


def read_operands(call: Call) -> Operands:
    """A grouped tensor for each operand that has a matrix for each group."""
    stacks = ["scale_b"] if call.a.shape[0] == 1 else ["scale_a", "scale_b"]  # one row's may be a block's
    return {name: _as_grouped(name, x, len(call.a)) for name, x in per_group(call, stacks).items()}


def _as_grouped(name: str, value: Any, groups: int) -> GroupedTensor:
    if isinstance(value, Tensor) and name in ("bias", "scale_a", "scale_b"):
        check_before_copy(name, value)
        matrices = value.unsqueeze(-2) if name == "bias" and value.ndim else value
        if matrices.ndim < 2 or matrices.shape[:-2] not in ((), (groups,)):
            scales = f"(), ({groups},) or ([{groups},] rows, columns)"
            shapes = f"(N,) or ({groups}, N)" if name == "bias" else scales
            raise ValueError(
                f"{name} must be a GroupedTensor or have shape {shapes}, not {tuple(value.shape)}"
            )
        rows, columns = matrices.shape[-2:]
        data = matrices.expand(groups, rows, columns).contiguous()
        return GroupedTensor(data, (rows, columns), groups=groups)
    if not isinstance(value, GroupedTensor):
        raise TypeError(f"{name} must be a GroupedTensor, as a is, not {type(value).__name__}")
    if len(value) != groups:
        raise ValueError(f"a holds {groups} matrices, so {name} must hold {groups} too, not {len(value)}")
    return value


class FlatPlan(CachedPlan):
    def __init__(self, call: Call, operands: Operands, target: Target) -> None:
        a, b = operands["a"], operands["b"]
        fixed = {"m": a.fixed[0], "n": b.fixed[1], "k": b.fixed[0] if a.fixed[1] is None else a.fixed[1]}
        samples, shape = {name: x.data for name, x in operands.items()}, _bounds(a, b, fixed)
        product = TableProduct(call, samples, _read_scales(operands), shape, DeviceGroupTable)
        if product.formula.gated and b.last_dims is not None:
            raise ValueError(
                "activation 'swiglu' pairs the columns, so N must be fixed: b may have no last_dims"
            )
        check_pairing(call, b.shape[1], bool(product.formula.block_scales))
        _check_operands(operands, product, fixed)

        group_shapes = (_typical(shape, fixed, read_config(call.config)),) * len(a)
        matrices = _layout(a, ("m", "k")), _layout(b, ("k", "n"))
        out = operands["out"] if "out" in operands else new_output(call, operands, "meta")
        self._idle = len(a) == 0
        self._to_turn = [
            name
            for name, matrix, axes in zip("ab", matrices, ("mk", "kn"), strict=True)
            if not operands[name].arrays and matrix.minor != axes[not operands[name].transposed]
        ]
        if not self._idle:
            product.prepare(call, target, group_shapes, matrices, "m" if out.transposed else "n")
            writer = TableWriter(product.space)
            self._write_table = target.kernel(write_table, writer, TableWriter.fake_arguments)
        self._target = target
        self._product = product
        self.outdated = product.outdated
        self.reaches = product.reaches

    def run(self, call: Call, operands: Operands) -> GroupedTensor:
        target, space, groups = self._target, self._product.space, len(operands["a"])
        for name, x in operands.items():  # whose sizes are no part of the signature
            for part in (x.data, x.first_dims, x.last_dims, x.offsets):
                if part is not None:
                    check_storage(name, part, reach(part))
        if "out" in operands:
            call = self._keep_apart(call, operands)
        else:
            operands["out"] = new_output(call, operands)
        if self._idle:
            return operands["out"]
        for name in self._to_turn:
            operands[name] = _turned(operands[name])
        table = target.scratch(8 * groups * space.row_words).view(torch.int64)
        self._write_table(table, groups, self._buffers(operands))
        if checking.is_on():
            checking.check_group_table(table, space, operands["out"].data.itemsize)
        increment_version(operands["out"].data)  # so that autograd notices if it had saved the old values
        for x in operands.values():
            target.address(x.data)  # the product reaches them through the table
        self._product.launch(call, target.address(table), [operands["out"].data])
        return operands["out"]

    def _keep_apart(self, call: Call, operands: Operands) -> Call:
        """Copy any input that shares memory with the output, except a C that is the output itself."""
        out, names = operands["out"], [name for name in operands if name != "out"]
        inputs, written = [operands[name].data for name in names], [out.data.nbytes]
        for index in overwritten(inputs, [x.nbytes for x in inputs], [out.data], written):
            x = operands[name := names[index]]
            if not (name == "c" and _place(x) == _place(out)):
                operands[name] = _with_data(x, x.data.clone())
        return self._product.apart_from([out.data], written, call)

    def _buffers(self, operands: Operands) -> tuple[Any, ...]:
        """See `table_writer.Buffer`."""
        address = self._target.address

        def array(x: Tensor | None) -> tuple[int, int, int]:
            return (0, 0, 0) if x is None else (address(x), x.stride(0) * x.itemsize, x.itemsize)

        def buffer(x: GroupedTensor) -> tuple[Any, ...]:
            data = address(x.data), x.data.numel(), x.data.itemsize, int(x.transposed)
            return (*data, *x.shape, array(x.first_dims), array(x.last_dims), array(x.offsets))

        return tuple(buffer(operands[role.name]) for role in self._product.space.roles)


def _read_scales(operands: Operands) -> tuple[Role, ...]:
    """Row scales, if their shapes can be those: (m, 1) and (1, n).

    With one block of K, block scales differ from them only in scale_b's columns. Where the host cannot count
    those or N, the device tells the two apart, group by group.
    """
    scale_a, scale_b, n = operands.get("scale_a"), operands.get("scale_b"), operands["b"].fixed[1]
    by_rows = scale_a is None or scale_a.fixed[1] == 1
    by_columns = scale_b is None or (scale_b.fixed[0] == 1 and (n is None or scale_b.fixed[1] in (None, n)))
    if by_rows and by_columns:
        known = scale_a is None or scale_b is None or None not in (n, scale_b.fixed[1])
        return ROW_SCALES if known else EITHER_SCALES
    if scale_a is None or scale_b is None:
        raise ValueError(
            "the matrices of scale_a must be (M, 1) and those of scale_b (1, N), or else both must be block"
            " scales: (M, ceil(K/128)) and (ceil(K/128), ceil(N/128))"
        )
    return BLOCK_SCALES


def _known_extents(fixed: dict[str, int | None], columns: ColumnMap) -> dict[str, int]:
    """Those that come out the same whatever the varying ones may be."""

    def guessing(guess: int) -> dict[str, int]:
        m, n, k = (guess if extent is None else extent for extent in fixed.values())
        return extents(m, n, k, columns)

    return dict(guessing(0).items() & guessing(256).items())


def _check_operands(operands: Operands, product: TableProduct, fixed: dict[str, int | None]) -> None:
    """What the host can see: devices, and the extents that do not vary."""
    known = _known_extents(fixed, product.columns)
    device = operands["a"].device
    for role in product.space.roles:
        if (x := operands.get(role.name)) is None:
            continue
        for part, tensor in {"data": x.data, **x.arrays}.items():
            check_memory(f"{role.name}.{part}", tensor)
        if x.device != device:
            raise ValueError(f"{role.name} is on {x.device} but a is on {device}: move it there")
        for side, extent, found in zip(("rows", "columns"), (role.rows, role.columns), x.fixed, strict=True):
            if found is not None and known.get(extent, found) != found:
                hint = "; pass weights that are stored (N, K) as w.mT" if role.name == "b" else ""
                raise ValueError(
                    f"each matrix of {role.name} must have {known[extent]} {side}, not {found}{hint}"
                )


def _bounds(a: GroupedTensor, b: GroupedTensor, fixed: dict[str, int | None]) -> Shape:
    """A ragged product with at least as many tiles. The table's kernel holds the groups to it."""
    ragged = next((axis for axis in _AXES if fixed[axis] is None), None)
    k = a.shape[1] if fixed["k"] is None else fixed["k"]
    return Shape(a.shape[0], b.shape[1], k, len(a), ragged, batched=ragged in (None, "k"))


def _typical(shape: Shape, fixed: dict[str, int | None], config: Config) -> tuple[int, int, int]:
    def extent(axis: Axis) -> int:
        whole, hint = getattr(shape, axis), getattr(config, f"avg_{axis}")
        if fixed[axis] is not None:
            return whole
        return min(hint, whole) if hint else -(-whole // max(shape.groups, 1))

    return extent("m"), extent("n"), extent("k")


def _layout(x: GroupedTensor, axes: tuple[Axis, Axis]) -> Matrix:
    """How the kernel sees an operand, were its groups aligned."""
    return layouts.read_operand(Description((16, 16), (1, 16) if x.transposed else (16, 1), x.dtype), axes)[0]


def _turned(x: GroupedTensor) -> GroupedTensor:
    """A copy of equal, packed groups, stored the other way up."""
    if x.transposed:
        return _turned(x.mT).mT
    stack = x.data.view(-1)[: len(x) * x.shape[0] * x.shape[1]].view(len(x), *x.shape)
    return dataclasses.replace(x, data=stack.mT.contiguous(), transposed=True)


def new_output(call: Call, operands: Operands, device: torch.device | str | None = None) -> GroupedTensor:
    a, b, c = operands["a"], operands["b"], operands.get("c")
    dtype, device = result_type(a.dtype, call.out_dtype), device or a.device
    if a.first_dims is not None and b.last_dims is not None:
        if c is None:
            raise ValueError("M and N both vary, so only you know how large the result is: pass out")
        return _with_data(c, torch.zeros(c.data.shape, dtype=dtype, device=device))
    rows, columns = a.shape[0], columns_of(call).outputs(b.shape[1])
    uniform = a.first_dims is None and b.last_dims is None
    allocate = torch.empty if uniform else torch.zeros
    data = allocate(rows * columns * (len(a) if uniform else 1), dtype=dtype, device=device)
    dims = [None if x is None else x.to(device) for x in (a.first_dims, b.last_dims)]
    return GroupedTensor(data, (rows, columns), dims[0], dims[1], groups=len(a))


def _with_data(x: GroupedTensor, data: Tensor) -> GroupedTensor:
    arrays: dict[str, Any] = {name: array.to(data.device) for name, array in x.arrays.items()}
    return dataclasses.replace(x, data=data, **arrays)


def _place(x: GroupedTensor) -> tuple[Any, ...]:
    arrays = {name: (array.data_ptr(), array.stride(), array.dtype) for name, array in x.arrays.items()}
    return x.data.data_ptr(), x.dtype, x.shape, x.transposed, arrays
