"""The product of two lists of matrices. The host knows every shape, and writes the table itself."""

import bisect
import collections
import contextlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...device.columns import IDENTITY, ColumnMap
from ...device.geometry.group_table import GroupTable, Role, extents
from ...device.spec import Axis, Matrix
from ...heuristics.problem import Shape
from ...runtime.targets import Target
from .. import layouts
from ..call import Call
from ..options import refuse_ambiguous_scales
from ..overlap import overlapping_pair
from ..plan import outdating
from ..shapes import MOST_GROUPS, read_output_type, read_shape, result_type
from ..storage import check_memory, reach
from .product import BLOCK_SCALES, ROW_SCALES, GroupedProduct, copy_others, per_group

Lists = dict[str, list[Tensor]]
Dims = tuple[int, int, int]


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
    halves = 2 if call.activation == "swiglu" else 1
    return [
        a.new_empty((a.shape[0], b.shape[-1] // halves), dtype=result_type(a.dtype, call.out_dtype))
        for a, b in zip(lists["a"], lists["b"], strict=True)
    ]


class ListPlan:
    def __init__(self, call: Call, lists: Lists, target: Target) -> None:
        _check_alike(lists)
        group_shapes = tuple(
            _read_dims(index, *pair) for index, pair in enumerate(zip(lists["a"], lists["b"], strict=True))
        )
        samples = {name: tensors[0] for name, tensors in lists.items()}
        product = GroupedProduct(
            call, samples, _read_scales(lists, group_shapes), len(group_shapes), GroupTable
        )
        for index, dims in enumerate(group_shapes):
            product.check_halves(dims[1])
            _check_group(index, lists, product, dims)

        # The gated half of an N-major B would start where it may, and TMA needs a 16-byte boundary.
        odd_half = product.columns.inputs > 1 and any(n % 16 for _, n, _ in group_shapes)
        a, copies_a = _common_layout(lists["a"], ("m", "k"), k_major=False)
        b, copies_b = _common_layout(lists["b"], ("k", "n"), k_major=odd_half)
        m, n, k = map(max, zip(*group_shapes, strict=True))
        refuse_ambiguous_scales(call, len(group_shapes), m, n)
        shape = Shape(m, n, k, len(group_shapes), ragged=None, batched=True)
        product.prepare(target, shape, group_shapes, (a, b), _output_minor(lists.get("out", []), (a, b)))
        self._target = target
        self._product = product
        self._group_shapes = group_shapes
        self._out_shapes = [(m, product.columns.outputs(n)) for m, n, _ in group_shapes]
        self._copies = {"a": copies_a, "b": copies_b}
        self._reaches = {name: [reach(x) for x in tensors] for name, tensors in lists.items()}
        self._known_apart: list[int] = []  # the outputs' distances from the first, when last checked
        self.outdated = outdating(call, lists["a"][0].dtype)
        self.reaches = [*product.reaches, *itertools.chain(*self._reaches.values())]

    def run(self, call: Call, lists: Lists) -> list[Tensor]:
        product = self._product
        if "out" in lists:
            call = self._keep_apart(call, lists)
            increment_version(lists["out"])  # so that autograd notices if it had saved the old values
        else:
            lists["out"] = [
                lists["a"][0].new_empty(shape, dtype=product.out_dtype) for shape in self._out_shapes
            ]
        if any(m and n for m, n, _ in self._group_shapes):
            for name, copies in self._copies.items():
                for index, copy in copies.items():
                    lists[name][index] = copy(lists[name][index])
            with self._target.constant(self._table(lists)) as table:
                product.launch(call, table)
        return lists["out"]

    def _table(self, lists: Lists) -> Tensor:
        """See `device.geometry.group_table`."""
        address = self._target.address
        words: list[int] = []
        columns = [lists[role.name] for role in self._product.geometry.roles]
        for dims, *matrices in zip(self._group_shapes, *columns, strict=True):
            words += (*dims, 0)
            for x in matrices:
                row, column = (0, 0) if x.numel() == 1 else (0, *x.stride())[-2:]
                words += (address(x), row * (size := x.itemsize), column * size)
        return torch.tensor(words, dtype=torch.int64, device="cpu")

    def _keep_apart(self, call: Call, lists: Lists) -> Call:
        """Copy any input that may share memory with an output, except a C that is its own group's output."""
        outs = lists["out"]
        written = _Spans([(x.data_ptr(), size) for x, size in zip(outs, self._reaches["out"], strict=True)])
        if written.interleave:
            self._check_apart(outs)
        for name in lists.keys() - {"out"}:
            for index, (x, size) in enumerate(zip(lists[name], self._reaches[name], strict=True)):
                if written.meet(x.data_ptr(), size) and not (name == "c" and layouts.same(x, outs[index])):
                    lists[name][index] = layouts.twin(x)
        return copy_others(call, lists, lambda x: written.meet(x.data_ptr(), reach(x)))

    def _check_apart(self, outs: list[Tensor]) -> None:
        addresses = [x.data_ptr() for x in outs if x.numel()]
        arrangement = [address - addresses[0] for address in addresses]
        if arrangement != self._known_apart and (pair := overlapping_pair(outs)):
            raise ValueError(f"out[{pair[0]}] and out[{pair[1]}] lie in the same memory: give each its own")
        self._known_apart = arrangement


class _Spans:
    """The memory of the outputs, each an address and a number of bytes."""

    def __init__(self, spans: list[tuple[int, int]]) -> None:
        spans = sorted(span for span in spans if all(span))
        self._begins = [begin for begin, _ in spans]
        self._ends = list(itertools.accumulate((begin + size for begin, size in spans), max))
        self.interleave = any(map(operator.lt, self._begins[1:], self._ends))

    def meet(self, begin: int, size: int) -> bool:
        earlier = bisect.bisect_left(self._begins, begin + size)
        return size > 0 and earlier > 0 and self._ends[earlier - 1] > begin


def _check_alike(lists: Lists) -> None:
    device = lists["a"][0].device
    for name, tensors in lists.items():
        for index, x in enumerate(tensors):
            check_memory(f"{name}[{index}]", x)
            if x.device != device:
                raise ValueError(f"{name}[{index}] is on {x.device} but a[0] is on {device}: move it there")
            if x.dtype != tensors[0].dtype:
                raise TypeError(
                    f"{name}[{index}] is {x.dtype} but {name}[0] is {tensors[0].dtype}: a list has one type"
                )


@contextlib.contextmanager
def _naming(index: int) -> Iterator[None]:
    """Say which group a check that knows nothing of lists has refused."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"group {index}: {error}") from None


def _read_dims(index: int, a: Tensor, b: Tensor) -> Dims:
    with _naming(index):
        if a.ndim != 2 or b.ndim != 2:
            raise ValueError(f"a and b must be 2-D, (M,K)@(K,N), not {tuple(a.shape)} and {tuple(b.shape)}")
        shape = read_shape(Call(a, b))
    return shape.m, shape.n, shape.k


def _shape(role: Role, dims: Dims, columns: ColumnMap = IDENTITY) -> tuple[int, ...]:
    sizes = extents(*dims, columns)
    return (sizes["n"],) if role.name == "bias" else (sizes[role.rows], sizes[role.columns])


def _fits(x: Tensor, role: Role, dims: Dims, columns: ColumnMap = IDENTITY) -> bool:
    """A group's scale of one value is read as row scales that are all the same."""
    return x.shape == _shape(role, dims, columns) or (role in ROW_SCALES and x.numel() == 1)


def _read_scales(lists: Lists, group_shapes: tuple[Dims, ...]) -> tuple[Role, ...]:
    """The recipe that every group's scales follow."""
    misfits: list[list[tuple[str, int]]] = [
        [
            (role.name, index)
            for role in recipe
            for index, x in enumerate(lists.get(role.name, ()))
            if not _fits(x, role, group_shapes[index])
        ]
        for recipe in (ROW_SCALES, BLOCK_SCALES)
    ]
    if not misfits[0]:
        return ROW_SCALES
    if not misfits[1]:
        if "scale_a" in lists and "scale_b" in lists:
            return BLOCK_SCALES
        shapes = [_shape(role, group_shapes[0]) for role in BLOCK_SCALES]
        raise ValueError(
            f"block scales come in pairs: scale_a[0] of shape {shapes[0]}, scale_b[0] of {shapes[1]}"
        )
    name, index = min(misfits, key=len)[0]
    row, block = (
        _shape(role, group_shapes[index]) for role in ROW_SCALES + BLOCK_SCALES if role.name == name
    )
    raise ValueError(
        f"{name}[{index}] has shape {tuple(lists[name][index].shape)}, and groups must follow one recipe:"
        f" one value, {row} for row scales, or {block} for block scales. One tensor of shape"
        f" ({len(group_shapes)},) gives each group a value"
    )


def _check_group(index: int, lists: Lists, product: GroupedProduct, dims: Dims) -> None:
    for role in product.geometry.roles:
        if role.name in lists and not _fits(x := lists[role.name][index], role, dims, product.columns):
            shape = _shape(role, dims, product.columns)
            raise ValueError(f"{role.name}[{index}] must have shape {shape}, not {tuple(x.shape)}")
    if "out" in lists:
        with _naming(index):
            out = lists["out"][index]
            read_output_type(Call(lists["a"][index], lists["b"][index], out=out), tuple(out.shape))


def _common_layout(
    tensors: list[Tensor], axes: tuple[Axis, Axis], k_major: bool
) -> tuple[Matrix, dict[int, layouts.Copy]]:
    """The layout that leaves the most elements where they are, and how to copy the groups that lack it."""
    in_place: collections.Counter[Matrix] = collections.Counter()
    for x in tensors:
        matrix, copy = layouts.read_operand(x, axes, k_major)
        in_place[matrix] += x.numel() if copy is None else 0
    matrix = in_place.most_common(1)[0][0]
    dim = axes.index(matrix.minor) - 2
    return matrix, {i: layouts.copier(dim) for i, x in enumerate(tensors) if not layouts.addressable(x, dim)}


def _output_minor(outs: list[Tensor], operands: tuple[Matrix, Matrix]) -> Axis:
    """The axis along which most of the output is contiguous."""
    elements: collections.Counter[Axis] = collections.Counter({"n": 0})
    for out in outs:
        elements[layouts.read_output(out, None, operands).minor] += out.numel()
    return elements.most_common(1)[0][0]
