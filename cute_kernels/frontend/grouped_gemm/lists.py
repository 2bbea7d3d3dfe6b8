"""The product of two lists of matrices. The host knows every shape, and writes the table itself."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...device.columns import IDENTITY, ColumnMap
from ...device.parts import Axis, Matrix
from ...device.spaces.group_table import GroupTable, Role, extents
from ...heuristics.problem import Shape
from ...runtime.plans import CachedPlan
from ...runtime.targets import Target
from .. import layouts
from ..call import Call
from ..description import Description, packed_strides
from ..epilogue import check_pairing, columns_of
from ..overlap import interleave, overlapping_pair, overwritten
from ..shapes import MOST_EXTENT, MOST_GROUPS, check_output, read_shape, result_type
from ..storage import check_memory
from .table import BLOCK_SCALES, ROW_SCALES, TableProduct, per_group

Lists = dict[str, list[Tensor]]
Described = dict[str, list[Description]]
Dims = tuple[int, int, int]

_TENSORS_FOR_A_WEIGHT = 16  # a plan takes as much memory for these as one of a single product does


def read_operands(call: Call) -> Lists:
    """A list for each operand that has a matrix for each group."""
    if len(call.a) > MOST_GROUPS:
        raise ValueError(f"a holds {len(call.a)} matrices, and the limit is {MOST_GROUPS}")
    return {name: _as_list(name, x, len(call.a)) for name, x in per_group(call).items()}


def _as_list(name: str, value: Any, groups: int) -> list[Tensor]:
    if isinstance(value, Tensor) and name in ("bias", "scale_a", "scale_b"):
        stacked = value.ndim == (2 if name == "bias" else 3)
        value = value.unbind() if stacked else [value] * groups
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, as a is, not {type(value).__name__}")
    if len(value) != groups:
        raise ValueError(f"a holds {groups} matrices, so {name} must hold {groups} too, not {len(value)}")
    for index, x in enumerate(value):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name}[{index}] must be a tensor, not {type(x).__name__}")
    return list(value)


def new_output(call: Call, lists: Lists) -> list[Tensor]:
    """For a call that has no plan yet."""
    width = columns_of(call).outputs
    return [
        a.new_empty((a.shape[0], width(b.shape[-1])), dtype=result_type(a.dtype, call.out_dtype))
        for a, b in zip(lists["a"], lists["b"], strict=True)
    ]


class ListPlan(CachedPlan):
    def __init__(self, call: Call, lists: Lists, target: Target, signatures: Any, rooms: list[int]) -> None:
        described, self._reaches = _describe(lists, signatures, rooms)
        group_shapes = tuple(map(_read_dims, itertools.count(), described["a"], described["b"]))
        m, n, k = map(max, zip(*group_shapes, strict=True))
        shape = Shape(m, n, k, len(group_shapes), ragged=None, batched=True)
        samples = {name: tensors[0] for name, tensors in lists.items()}
        product = TableProduct(call, samples, _read_scales(described, group_shapes), shape, GroupTable)
        for _, n, _ in group_shapes:
            check_pairing(call, n, bool(product.formula.block_scales))
        _check_shapes(described, product, group_shapes)

        # The gated half of an N-major B would start where it may, and TMA needs a 16-byte boundary.
        odd_half = product.formula.gated and any(n % 16 for _, n, _ in group_shapes)
        a, copies_a = _common_layout(described["a"], ("m", "k"), k_major=False)
        b, copies_b = _common_layout(described["b"], ("k", "n"), k_major=odd_half)
        product.prepare(call, target, group_shapes, (a, b), _output_minor(described.get("out", [])))
        self._target = target
        self._product = product
        self._group_shapes = group_shapes
        self._copies = {"a": copies_a, "b": copies_b}
        self._known_apart: list[int] = []  # the outputs' distances from the first, when last checked
        self.outdated = product.outdated
        self.reaches = [*itertools.chain(*self._reaches.values()), *product.reaches]
        self.weight = 1 + len(self.reaches) // _TENSORS_FOR_A_WEIGHT

    def run(self, call: Call, lists: Lists) -> list[Tensor]:
        product = self._product
        if "out" in lists:
            call = self._keep_apart(call, lists)
            increment_version(lists["out"])  # so that autograd notices if it had saved the old values
        else:
            shapes = [(m, product.columns.outputs(n)) for m, n, _ in self._group_shapes]
            lists["out"] = [self._target.empty(x, packed_strides(x), product.out_dtype) for x in shapes]
        if any(m and n for m, n, _ in self._group_shapes):
            for name, copies in self._copies.items():
                for index, copy in copies.items():
                    lists[name][index] = copy(lists[name][index])
            with self._target.constant(self._table(lists)) as table:
                product.launch(call, table, lists["out"])
        return lists["out"]

    def _table(self, lists: Lists) -> Tensor:
        """See `device.spaces.group_table`."""
        address = self._target.address
        words: list[int] = []
        columns = [lists[role.name] for role in self._product.space.roles]
        for dims, *matrices in zip(self._group_shapes, *columns, strict=True):
            words += (*dims, 0)
            for x in matrices:
                row, column = (0, 0) if x.numel() == 1 else (0, *x.stride())[-2:]
                words += (address(x), row * (size := x.itemsize), column * size)
        return torch.tensor(words, dtype=torch.int64, device="cpu")

    def _keep_apart(self, call: Call, lists: Lists) -> Call:
        """Copy any input that may share memory with an output, except a C that is its own group's output."""
        outs, written = lists["out"], self._reaches["out"]
        if interleave(outs, written):
            self._check_apart(outs)
        names = [name for name in lists if name != "out"]
        inputs, reaches = ([x for name in names for x in each[name]] for each in (lists, self._reaches))
        for place in overwritten(inputs, reaches, outs, written):  # type: ignore[arg-type]
            name, index = names[place // len(outs)], place % len(outs)
            if not (name == "c" and layouts.same(lists[name][index], outs[index])):
                lists[name][index] = layouts.twin(lists[name][index])
        return self._product.apart_from(outs, written, call)

    def _check_apart(self, outs: list[Tensor]) -> None:
        addresses = [x.data_ptr() for x in outs if x.numel()]
        arrangement = [address - addresses[0] for address in addresses]
        if arrangement != self._known_apart and (pair := overlapping_pair(outs)):
            raise ValueError(f"out[{pair[0]}] and out[{pair[1]}] lie in the same memory: give each its own")
        self._known_apart = arrangement


def _describe(lists: Lists, signatures: Any, rooms: list[int]) -> tuple[Described, dict[str, list[int]]]:
    """The tensors' descriptions and reaches, from what `signature_of` gave: nothing, if one has no memory.

    Of those that differ only in layout, one is checked in full.
    """
    if not signatures:
        for name, index in itertools.product(lists, range(len(lists["a"]))):
            _check_tensor(lists, name, index)
    described = {name: list(map(Description._make, signatures[name])) for name in lists}
    reaches = {name: [x.reach for x in described[name]] for name in lists}
    room_of, checked = iter(rooms), set()
    for name in lists:
        for index, (x, reach, room) in enumerate(zip(described[name], reaches[name], room_of, strict=False)):
            if (kind := (name, x[2:], reach > 0)) not in checked or room < reach:
                _check_tensor(lists, name, index)
                checked.add(kind)
    return described, reaches


def _check_tensor(lists: Lists, name: str, index: int) -> None:
    x, first, device = lists[name][index], lists[name][0], lists["a"][0].device
    check_memory(f"{name}[{index}]", x)
    if x.device != device:
        raise ValueError(f"{name}[{index}] is on {x.device} but a[0] is on {device}: move it there")
    if x.dtype != first.dtype:
        raise TypeError(f"{name}[{index}] is {x.dtype} but {name}[0] is {first.dtype}: a list has one type")


def _read_dims(index: int, a: Description, b: Description) -> Dims:
    try:
        if len(a.shape) != 2 or len(b.shape) != 2:
            raise ValueError(f"a and b must be 2-D, (M,K)@(K,N), not {tuple(a.shape)} and {tuple(b.shape)}")
        (m, k), (rows, n) = a.shape, b.shape
        if k != rows or max(m, n, k) > MOST_EXTENT:
            read_shape({"a": a, "b": b}, grouped=False)  # which says what is wrong
    except ValueError as error:
        raise ValueError(f"group {index}: {error}") from None
    return m, n, k


def _shape(role: Role, dims: Dims, columns: ColumnMap = IDENTITY) -> tuple[int, ...]:
    sizes = extents(*dims, columns)
    return (sizes["n"],) if role.name == "bias" else (sizes[role.rows], sizes[role.columns])


def _misfits(
    lists: Described, roles: Sequence[Role], group_shapes: Sequence[Dims], columns: ColumnMap = IDENTITY
) -> Iterator[tuple[Role, int]]:
    """The matrices of a wrong shape. A group's scale of one value is read as row scales, all the same."""
    for role in roles:
        for index, x in enumerate(lists.get(role.name, ())):
            fits = x.shape == _shape(role, group_shapes[index], columns)
            if not (fits or (role in ROW_SCALES and x.numel == 1)):
                yield role, index


def _read_scales(lists: Described, group_shapes: tuple[Dims, ...]) -> tuple[Role, ...]:
    """The recipe that every group's scales follow."""
    misfits = [list(_misfits(lists, recipe, group_shapes)) for recipe in (ROW_SCALES, BLOCK_SCALES)]
    if not misfits[0]:
        return ROW_SCALES
    if not misfits[1]:
        if "scale_a" in lists and "scale_b" in lists:
            return BLOCK_SCALES
        shapes = [_shape(role, group_shapes[0]) for role in BLOCK_SCALES]
        raise ValueError(
            f"block scales come in pairs: scale_a[0] of shape {shapes[0]}, scale_b[0] of {shapes[1]}"
        )
    role, index = min(misfits, key=len)[0]
    name = role.name
    row, block = (_shape(x, group_shapes[index]) for x in ROW_SCALES + BLOCK_SCALES if x.name == name)
    raise ValueError(
        f"{name}[{index}] has shape {tuple(lists[name][index].shape)}, and groups must follow one recipe:"
        f" one value, {row} for row scales, or {block} for block scales. One tensor of shape"
        f" ({len(group_shapes)},) gives each group a value"
    )


def _check_shapes(lists: Described, product: TableProduct, group_shapes: tuple[Dims, ...]) -> None:
    """Of all but A and B, which gave the groups' shapes."""
    for role, index in _misfits(lists, product.space.roles[2:], group_shapes, product.columns):
        shape, found = _shape(role, group_shapes[index], product.columns), lists[role.name][index].shape
        raise ValueError(f"{role.name}[{index}] must have shape {shape}, not {tuple(found)}")
    for index, out in enumerate(lists.get("out", ())):
        try:
            check_output(out, out.shape)
        except ValueError as error:
            raise ValueError(f"group {index}: {error}") from None


def _common_layout(
    tensors: list[Description], axes: tuple[Axis, Axis], k_major: bool
) -> tuple[Matrix, dict[int, layouts.Copy]]:
    """The layout that leaves the most elements where they are, and how to copy the groups that lack it."""

    def copies_for(matrix: Matrix) -> dict[int, layouts.Copy]:
        dim = axes.index(matrix.minor) - 2
        return {i: layouts.copier(dim) for i, x in enumerate(tensors) if not layouts.addressable(x, dim)}

    matrix = layouts.read_operand(tensors[0], axes, k_major)[0]
    if not copies_for(matrix):
        return matrix, {}
    in_place: collections.Counter[Matrix] = collections.Counter()
    for x in tensors:
        matrix, copy = layouts.read_operand(x, axes, k_major)
        in_place[matrix] += x.numel if copy is None else 0
    matrix = in_place.most_common(1)[0][0]
    return matrix, copies_for(matrix)


def _output_minor(outs: list[Description]) -> Axis:
    """The axis along which most of the output is contiguous."""
    by_columns = sum(x.numel if layouts.output_minor(x) == "m" else -x.numel for x in outs)
    return "m" if by_columns > 0 else "n"
