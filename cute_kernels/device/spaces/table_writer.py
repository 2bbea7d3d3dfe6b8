"""A one-warp kernel that writes the groups' table from the device arrays of grouped tensors.

A group that breaks a rule gets no tiles, so nothing reaches outside a buffer, and a fault code that the
product asserts on.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from ...schedulers import Traced
from ...schedulers.spaces.tiling import choose64, clamp
from .. import ptx
from ..assertions import GROUP_RULES
from ..naming import named
from ..scan import warp_scan
from ..spec import BLOCK
from .group_table import UNORDERED, GroupTable, Role, extents


class Array(NamedTuple):
    """An integer for each group, of `size` bytes. With a size of zero there is no array."""

    address: Int64
    stride: Int64
    size: Int32

    def read(self, group: Int32, live: Boolean, default: Int64) -> Int64:
        text = "mov.b64 $0, $1; @$3 ld.global.s32 $0, [$2]; @$4 ld.global.b64 $0, [$2];"
        widths = [Boolean(live & (self.size == size)) for size in (4, 8)]
        address = self.address + Int64(group) * self.stride
        return ptx.asm(text, default, address, *widths, returns=[Int64])[0]


class Buffer(NamedTuple):
    """A `GroupedTensor`."""

    address: Int64
    elements: Int64
    size: Int64  # of an element, in bytes
    transposed: Int32
    rows: Int64
    columns: Int64
    first_dims: Array
    last_dims: Array
    offsets: Array


class GroupMatrix(NamedTuple):
    """A group as its buffer's arrays describe it, with whether it breaks each of the first two rules."""

    rows: Int64
    columns: Int64
    offset: Int64
    elements: Int64
    broken: tuple[Boolean, Boolean]


class BufferReader(Traced):
    """Reads a buffer's groups 32 at a time, a lane each, and keeps totals over the earlier ones."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._totals = cute.make_rmem_tensor(4, Int64)  # of rows, columns and elements; the furthest end
        self._totals.fill(0)

    def read(self, group: Int32, live: Boolean) -> GroupMatrix:
        buffer = self.buffer
        rows, bad_rows = self._dimension(0, buffer.first_dims, buffer.rows, group, live)
        columns, bad_columns = self._dimension(1, buffer.last_dims, buffer.columns, group, live)
        elements = clamp(rows * columns, buffer.elements + 1)
        offset = buffer.offsets.read(group, live, self._scan(2, elements) - elements)
        outside = (elements > 0) & ((offset < 0) | (offset > buffer.elements - elements))
        return GroupMatrix(rows, columns, offset, elements, (bad_rows | bad_columns, outside))

    def words(self, matrix: GroupMatrix) -> list[Int64]:
        """A group's address and strides."""
        size, transposed = self.buffer.size, self.buffer.transposed != 0
        row, column = choose64(transposed, 1, matrix.columns), choose64(transposed, matrix.rows, 1)
        return [self.buffer.address + matrix.offset * size, row * size, column * size]

    def is_unordered(self, matrix: GroupMatrix) -> Boolean:
        """Whether a group starts before the furthest end of the earlier ones."""
        end = choose64(matrix.elements > 0, matrix.offset + matrix.elements, 0)
        before = choose64(cute.arch.lane_idx() > 0, cute.arch.shuffle_sync_up(end, 1), 0)
        furthest = self._scan(3, before, cutlass.max)
        self._totals[3] = cutlass.max(self._totals[3], cute.arch.shuffle_sync(end, 31))
        return (matrix.elements > 0) & (matrix.offset < furthest)

    def _dimension(
        self, index: int, array: Array, extent: Int64, group: Int32, live: Boolean
    ) -> tuple[Int64, Boolean]:
        given = array.read(group, live, extent)
        value = clamp(given, extent + 1)
        overruns = (array.size != 0) & (value > 0) & (self._scan(index, value) > extent)
        return value, (given < 0) | overruns

    def _scan(self, index: int, value: Int64, combine: Callable[..., Int64] = operator.add) -> Int64:
        """A total up to and with this lane's value."""
        value = combine(warp_scan(value, combine), self._totals[index])
        self._totals[index] = cute.arch.shuffle_sync(value, 31)
        return value


@dataclass(frozen=True)
class TableWriter(Traced):
    group_table: GroupTable

    def fake_arguments(self) -> tuple[Any, ...]:
        """Arguments to compile `write_table` with."""
        arrays = [Array(Int64(0), Int64(0), Int32(0))] * 3
        buffer = Buffer(Int64(0), Int64(0), Int64(0), Int32(0), Int64(0), Int64(0), *arrays)
        stream = make_fake_stream(use_tvm_ffi_env_stream=True)
        table = cute.runtime.make_fake_compact_tensor(Int64, (cute.sym_int(),))
        return self, table, Int32(0), (buffer,) * len(self.group_table.roles), stream

    def write_row(self, table: Int64, group: Int32, live: Boolean, readers: dict[str, BufferReader]) -> None:
        found = {name: reader.read(group, live) for name, reader in readers.items()}
        shape = found["a"].rows, found["b"].columns, found["a"].columns
        wanted, roles = extents(*shape, self.group_table.mapping), self.group_table.roles
        fault = functools.reduce(operator.or_, (_fault(role, found[role.name], wanted) for role in roles))
        words = [choose64(fault == 0, extent, 0) for extent in shape]
        words.append(fault | choose64(readers["out"].is_unordered(found["out"]), UNORDERED, 0))
        for role in roles:
            reader, matrix = readers[role.name], found[role.name]
            address, *strides = reader.words(matrix)
            if role.or_blocks:  # see `terms.Coefficient.or_blocks`
                blocks, size = matrix.columns != wanted["n"], reader.buffer.size
                strides = [choose64(blocks, size, 0), choose64(blocks, 0, size)]
            words += [address, *strides]
        row = table + Int64(group) * (8 * len(words))
        for index, word in enumerate(words):
            ptx.asm("@$0 st.global.b64 [$1], $2;", Boolean(live), row + 8 * index, word)


def _fault(role: Role, matrix: GroupMatrix, wanted: dict[str, Int64]) -> Int64:
    """An operand's bits of a fault code."""
    other_columns = matrix.columns != wanted[role.columns]
    if role.or_blocks:
        other_columns &= (matrix.columns != wanted["n_blocks"]) | (wanted["k"] > BLOCK)
    broken = *matrix.broken, (matrix.rows != wanted[role.rows]) | other_columns
    first = len(GROUP_RULES) * role.number
    return functools.reduce(operator.or_, (choose64(x, 1 << bit, 0) for bit, x in enumerate(broken, first)))


@cute.jit
def write_table(
    writer: cutlass.Constexpr[TableWriter], table: cute.Tensor, groups: Int32, buffers: tuple, stream: Any
) -> None:
    kernel = named(write_group_table)(writer, Int64(table.iterator.toint()), groups, buffers)
    kernel.launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


@cute.kernel
def write_group_table(
    writer: cutlass.Constexpr[TableWriter], table: Int64, groups: Int32, buffers: tuple
) -> None:
    cute.arch.griddepcontrol_launch_dependents()  # the product sets itself up, and then waits for the table
    roles = writer.group_table.roles
    readers = {role.name: BufferReader(buffer) for role, buffer in zip(roles, buffers, strict=True)}
    for first in cutlass.range(0, groups, 32, unroll=1):
        group = first + cute.arch.lane_idx()
        writer.write_row(table, group, group < groups, readers)
