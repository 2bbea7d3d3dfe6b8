"""The source of groups that lie anywhere: TMA descriptors made on the fly, or else ordinary loads."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.memory import SmemAllocator

from ...schedulers.spaces.tiling import choose, choose64, div
from .. import ptx
from ..memory import OVERFETCH_BIT, OVERFETCH_WORD, Box, Mapped
from ..params import Params, Strided, WorkTile
from ..resources import Needs
from ..spaces.group_table import GroupTable, table_of
from ..spec import Spec
from .smem_tile import SmemTile
from .tma import TmaCopy, TmaSource

DESCRIPTOR_BYTES = 128


def descriptor_slots(spec: Spec) -> int:
    """The descriptors that a `GroupTmaCopy` cycles through.

    Each serves at least one step, and when a work tile begins only the last `stages` steps may be in flight.
    So a slot is never rewritten while a load still reads it.
    """
    return spec.stages + 2


@dataclass(frozen=True)
class TableSource(TmaSource):
    """The launch's tensor is only a template for descriptors."""

    falls_back: bool = False

    def needs(self, spec: Spec) -> Needs:
        return Needs(smem=DESCRIPTOR_BYTES + DESCRIPTOR_BYTES // 2)  # a draft, and half of a pair's padding

    def cannot_implement(self, spec: Spec) -> str | None:
        if not isinstance(spec.space, GroupTable) or spec.a.source != spec.b.source:
            return "both operands must come from the space's table"
        return "a table's strides count whole bytes" if min(spec.a.bits, spec.b.bits) < 8 else None

    def trims(self, spec: Spec) -> bool:
        return False

    def open(self, smem: SmemAllocator, smem_tile: SmemTile, described: Mapped, params: Params) -> TmaCopy:
        return GroupTmaCopy(smem, smem_tile, described, params)

    def locate(self, spec: Spec, scales: Strided, work_tile: WorkTile) -> Strided:
        return table_of(spec).matrix_at(scales.address, work_tile.group)


class GroupTmaCopy(TmaCopy):
    """Edits a copy of the launch's descriptor for each group that it comes to."""

    def __init__(self, smem: SmemAllocator, smem_tile: SmemTile, template: Mapped, params: Params) -> None:
        super().__init__(smem_tile, template, params.n)
        self._size = smem_tile.operand.bytes_of(1)
        self._params = params
        self._group_table = table_of(smem_tile.spec)
        self._draft = ptx.allocate(smem, DESCRIPTOR_BYTES, alignment=128)
        # The group described last, its slot, and whether TMA has yet to be told of it.
        self._state = cute.make_rmem_tensor(3, Int32)
        self._state[0], self._state[1], self._state[2] = -1, 0, 0

    def start(self) -> None:
        """Copy the template to the draft."""
        offset = 4 * cute.arch.lane_idx()
        source = self.mapped.descriptor.address + Int64(offset)
        ptx.store(self._draft + offset, *ptx.asm("ld.b32 $0, [$1];", source, returns=[Int32]))

    @cute.jit
    def begin(self, work_tile: WorkTile) -> None:
        if (work_tile.steps > 0) & (work_tile.group != self._state[0]):
            self._state[0] = work_tile.group
            if self.addressable(work_tile):
                self._edit(work_tile)
                self._publish()

    @cute.jit
    def settle(self) -> None:
        """The acquire drops what TMA has cached of the slot's last use."""
        if self._state[2] != 0:
            self._state[2] = 0
            ptx.asm(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {DESCRIPTOR_BYTES};", self._descriptor)
            # With CUDA 12's compiler, the acquire does not flush TMA's cache unless these follow it.
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    def boxes(
        self, work_tile: WorkTile, k: Int32, part: Int32 | int, first_row: Int32 | int = 0
    ) -> list[tuple[Box, Int32]]:
        plain = TmaCopy(self.smem_tile, self.mapped, self._group_table.columns(self._params, work_tile))
        boxes = plain.boxes(work_tile, k, part, first_row)
        return [(box._replace(descriptor=self._descriptor), offset) for box, offset in boxes]

    def addressable(self, work_tile: WorkTile) -> Boolean:
        address, (_, inner_stride), (_, outer_stride) = self._axes(work_tile)
        mapping, starts = self.smem_tile.mapping, address | outer_stride
        for which in range(1, 1 if self.smem_tile.k_major else mapping.inputs):  # where each input starts
            columns = self._group_table.columns(self._params, work_tile)
            starts |= Int64(mapping.source(which, 0, columns)) * self._size
        return (inner_stride == self._size) & ((starts & 15) == 0)

    @cute.jit
    def copy_elements(self, work_tile: WorkTile, k: Int32, target: Int32) -> None:
        """16 bytes to a lane. It is slow, but takes any strides and alignment."""
        smem_tile = self.smem_tile
        matrix, shape = self._matrix(work_tile), self._group_table.shape(self._params, work_tile.group)
        for chunk in cutlass.range(cute.arch.lane_idx(), smem_tile.bytes // 16, 32, unroll=1):
            words = self._read_chunk(work_tile, k, chunk, matrix, shape[smem_tile.axis], shape["k"])
            ptx.store(target + ptx.swizzle(16 * chunk, smem_tile.line_bytes), *words)

    def _read_chunk(
        self, work_tile: WorkTile, k: Int32, chunk: Int32, matrix: Strided, rows: Int32, depth: Int32
    ) -> list[Int32]:
        smem_tile, spec = self.smem_tile, self.smem_tile.spec
        element = chunk * (16 // self._size)
        line, along = div(element, smem_tile.line), element & (smem_tile.line - 1)
        if smem_tile.k_major:
            row, k = line, k + along
        else:
            row, k = div(line, spec.tile[2]) * smem_tile.line + along, k + (line & (spec.tile[2] - 1))
        mapping, columns = smem_tile.mapping, smem_tile.mapping.outputs(rows)
        row = mapping.loaded(row, row, smem_tile.cut.size, columns)
        row += mapping.source(0, getattr(work_tile, smem_tile.axis).begin, columns)
        if smem_tile.k_major:
            stride, count = matrix.column, choose(row < rows, depth - k, 0)
        else:
            stride, count = matrix.row, choose(k < depth, rows - row, 0)
        return _read_elements(matrix.at(Int32(0), row, k), stride, count, self._size)

    def _matrix(self, work_tile: WorkTile) -> Strided:
        """A group's operand, with k for its columns."""
        if self.smem_tile.axis == "m":
            return self._group_table.named("a", self._params, work_tile)
        b = self._group_table.named("b", self._params, work_tile)
        return b._replace(row=b.column, column=b.row)

    def _axes(self, work_tile: WorkTile) -> tuple[Int64, tuple[Int32, Int64], tuple[Int32, Int64]]:
        """A group's address, and the extent and stride of TMA's inner axis and of its outer one."""
        matrix, shape = self._matrix(work_tile), self._group_table.shape(self._params, work_tile.group)
        axes = [(shape["k"], matrix.column), (shape[self.smem_tile.axis], matrix.row)]
        (inner, inner_stride), (outer, outer_stride) = axes if self.smem_tile.k_major else axes[::-1]
        # An axis with one element may have any stride, so it gets one that TMA takes.
        inner_stride = choose64(inner > 1, inner_stride, self._size)
        return matrix.address, (inner, inner_stride), (outer, choose64(outer > 1, outer_stride, 16))

    def _edit(self, work_tile: WorkTile) -> None:
        address, (inner, _), (outer, stride) = self._axes(work_tile)
        replace = "tensormap.replace.tile.{}.shared::cta.b1024.b{} [$0], {}$1;"
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            ptx.asm(replace.format("global_address", 64, ""), self._draft, address)
            ptx.asm(replace.format("global_dim", 32, "0, "), self._draft, inner)
            ptx.asm(replace.format("global_dim", 32, "1, "), self._draft, outer)
            ptx.asm(replace.format("global_stride", 64, "0, "), self._draft, stride)
            if self.smem_tile.spec.may_overfetch:
                (word,) = ptx.load(self._draft + 4 * OVERFETCH_WORD, Int32)
                ptx.store(self._draft + 4 * OVERFETCH_WORD, word & ~OVERFETCH_BIT)
        cute.arch.sync_warp()

    def _publish(self) -> None:
        """Copy the draft to the next slot."""
        slot = self._state[1] + 1
        self._state[1] = choose(slot == descriptor_slots(self.smem_tile.spec), 0, slot)
        ptx.asm(
            "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
            f" [$0], [$1], {DESCRIPTOR_BYTES};",
            self._descriptor,
            self._draft,
        )
        self._state[2] = 1

    @property
    def _descriptor(self) -> Int64:
        tma_copy = 2 * cute.arch.block_idx()[0] + "mn".index(self.smem_tile.axis)
        slot = tma_copy * descriptor_slots(self.smem_tile.spec) + self._state[1]
        return self._params.sizes.descriptors + Int64(slot * DESCRIPTOR_BYTES)


def _read_elements(address: Int64, stride: Int64, count: Int32, size: int) -> list[Int32]:
    """Sixteen bytes of elements that lie `stride` apart. Only `count` are read, and the rest are zero."""
    words = [Int32(0)] * 4
    text = f"mov.b32 $0, 0; @$2 ld.global.u{8 * size} $0, [$1];"
    for i in range(16 // size):
        (value,) = ptx.asm(text, address, Boolean(count > i), returns=[Int32])
        words[i * size // 4] |= value << (8 * (i * size % 4))
        address += stride
    return words
