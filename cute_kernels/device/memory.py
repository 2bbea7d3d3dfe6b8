"""Describes a matrix in global memory to TMA, and moves boxes of it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int16, Int32, Int64
from cutlass.cute.runtime import make_fake_tensor
from cutlass.experimental.cuda import tensor_map

from ..schedulers.spaces.tiling import choose, choose64, least, most
from . import ptx
from .parts import Matrix, Operand, Reading
from .spec import Spec

_WINDOW = 1 << 30
_WRAP = 1 << 30  # a stride, in TMA's units of 16 bytes, that overflows 64 bits when taken _WINDOW times
_NOWHERE = 1 << 40  # stands in for the address of an empty tensor, which is never read
_NO_POLICY = 1 << 60  # as if there were no hint; an explicit `evict_normal` slows loads that SMs share
_SWIZZLES = {16: "none", 32: "s32b", 64: "s64b", 128: "s128b"}

# To unpack 4-bit elements, TMA needs a multiple of so many in a row, and rows aligned to so many bytes.
UNPACKED_DEPTH, UNPACKED_ALIGNMENT = 128, 32

# Bit 85 of a descriptor lets Blackwell's TMA fetch past a tensor's bounds, within 128 KiB of its base. The
# driver sets it by the extents, so it is cleared wherever those are not the ones of the memory that is read,
# or count less than a byte.
OVERFETCH_WORD, OVERFETCH_BIT = 2, 1 << 21


def fake_tensor(dtype: type[cutlass.Numeric], rank: int) -> cute.Tensor:
    """An argument to compile with, whose extents and strides are all symbolic."""
    shape, strides = (tuple(symbol() for _ in range(rank)) for symbol in (cute.sym_int, cute.sym_int64))
    return make_fake_tensor(dtype, shape, strides)


class Descriptor:
    """A tensor map that stays in the kernel's parameter space, however deep in an argument it lies."""

    def __init__(self, value: tensor_map.TensorMap) -> None:
        self._map = value

    def __extract_mlir_values__(self) -> list[Any]:
        return [self._map.value]

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        return type(self)(dataclasses.replace(self._map, value=values[0]))

    def __extract_mlir_attributes__(self) -> list[Any]:
        return cutlass.grid_constant.__extract_mlir_attributes__()

    @property
    def address(self) -> Int64:
        return Int64(self._map.get_ptr().toint())

    def forbid_overfetch(self) -> None:
        """Runs in the launcher."""
        word = cute.make_ptr(Int32, self.address + 4 * OVERFETCH_WORD, cutlass.AddressSpace.generic)
        words = cute.make_tensor(word, cute.make_layout(1))
        words[0] &= ~OVERFETCH_BIT


@dataclass(frozen=True)
class Mapped:
    """A matrix, or a batch of them, as TMA sees it: boxes of (inner, outer) elements of its tensor.

    A `clipped` one can end anywhere on its outer axis, so one descriptor serves every group. That axis is
    a window of fixed extent. One further axis moves the window back to end at the origin, by overflowing
    the address, and another slides it on until its own bound is the wanted end. (The idea is Triton's.)
    Moving the base address back instead would save an axis, but TMA faults on an unmapped base.
    """

    descriptor: Descriptor
    streamed: Boolean  # whether the launch reads it only once, so that L2 need not keep it
    trimmed: Int32  # the lines of a box that holds all of the outer axis, or else zero
    batched: Constexpr[bool]
    clipped: Constexpr[bool]

    @staticmethod
    def of(
        spec: Spec,
        tensor: cute.Tensor,
        axes: str,
        matrix: Matrix,
        box: tuple[int, int],
        reading: Reading = Reading(),  # noqa: B008
        trim_below: int = 0,
    ) -> "Mapped":
        """Describe a tensor whose last two axes are named by `axes`. Runs in the launcher.

        If it has fewer lines than `trim_below`, a box is exactly that high, and TMA has no zeros to fill in.
        """
        inner = axes.index(matrix.minor) - 2
        outer = -3 - inner
        clipped = axes[outer] == spec.space.ragged
        element, held, extents, units = _as_moved(tensor, matrix, inner)
        slow = [(extents[outer], units[outer])]
        if clipped:
            stride = units[outer]
            slow = [(Int32(_WINDOW), stride), (extents[outer] + 1, stride)]
            slow.append((Int32(_WINDOW + 1), _WRAP - stride))
        if matrix.batched:
            slow.append((extents[0], units[0]))
        # Fetching 256 bytes for each 128 can pay where lines are aligned and the rest is soon wanted.
        streamed = Boolean(reading.once)
        wide = Boolean(reading.wide) & ((units[outer] & 15) == 0) & (streamed | (matrix.minor == "k"))
        trimmed = choose(extents[outer] < trim_below, extents[outer], 0)
        promotions = tensor_map.TensorMapL2Promotion
        value = tensor_map.create_tensor_map_tiled(
            _base_address(tensor),
            element,
            [Int64(extents[inner]), *(Int64(extent) for extent, _ in slow)],
            [stride for _, stride in slow],
            [box[0] // held.per_holder, choose(trimmed > 0, trimmed, box[1]), *[1] * (len(slow) - 1)],
            swizzle=tensor_map.TensorMapSwizzle[_SWIZZLES[held.bytes_of(box[0])]],
            l2_promotion=choose(wide, int(promotions.l2_256b), int(promotions.l2_128b)),
        )
        descriptor = Descriptor(value)
        if (clipped or held is not matrix) and spec.may_overfetch:
            descriptor.forbid_overfetch()
        return Mapped(descriptor, streamed, trimmed, matrix.batched, clipped)

    def box(self, group: Int32, inner: Int32, outer: Int32, outer_end: Int32) -> "Box":
        coordinates = [inner, outer]
        if self.clipped:
            end = outer + least(outer_end - outer, _WINDOW)
            coordinates = [inner, outer - end + _WINDOW, end, Int32(_WINDOW)]
        return Box(self.descriptor.address, [*coordinates, group] if self.batched else coordinates)

    def policy(self) -> Int64:
        """How L2 is to treat what is loaded."""
        return cache_policy(self.streamed)

    def prefetch(self) -> None:
        ptx.asm("prefetch.tensormap [$0];", self.descriptor.address)


def cache_policy(streamed: Boolean) -> Int64:
    (first,) = ptx.asm("createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", returns=[Int64], pure=True)
    return choose64(streamed, first, _NO_POLICY)


def _as_moved(
    tensor: cute.Tensor, matrix: Matrix, inner: int
) -> tuple[type[cutlass.Numeric], Matrix, list[Int32], list[Int64]]:
    """The type that TMA moves, the room that it gets, and the extents and strides, which count 16 bytes.

    The stride of an axis with one element may be anything, and so may those of an empty tensor.
    """
    extents = [most(extent, 1) for extent in tensor.shape]
    units = [
        choose64(extent > 1, Int64(stride) * (matrix.holder.width // 8) >> 4, 1)
        for extent, stride in zip(extents, tensor.stride, strict=True)
    ]
    if not (isinstance(matrix, Operand) and matrix.source.unpacks):
        return matrix.holder, matrix, extents, units
    extents[inner] = most(extents[inner] * matrix.per_holder, UNPACKED_DEPTH)
    return matrix.dtype, matrix.in_smem, extents, [(unit + 1) & -2 for unit in units]


def _base_address(tensor: cute.Tensor) -> Int64:
    address = Int64(tensor.iterator.toint())
    for extent in tensor.shape:
        address = choose64(Int32(extent) > 0, address, _NOWHERE)
    return address


class Box(NamedTuple):
    """One TMA transfer's end in global memory."""

    descriptor: Int64
    coordinates: list[Int32]

    def load(
        self,
        target: Int32,
        barrier: Int32,
        multicast: Int32 | None = None,
        qualifier: str = "",
        policy: Int64 | None = None,
        live: Boolean | bool = True,
    ) -> None:
        """Start a load that counts its bytes on `barrier`, in each CTA of the `multicast` mask, if given."""
        mask = None if multicast is None else Int16(multicast)
        optional = {".multicast::cluster": mask, ".L2::cache_hint": policy}
        extras = {name: x for name, x in optional.items() if x is not None}
        name = f"shared::cluster.global.tile.mbarrier::complete_tx::bytes{''.join(extras)}{qualifier}"
        operands = "".join(f", ${2 + i}" for i in range(len(extras)))
        self._issue(f"{name} [$0], {{box}}, [$1]{operands};", target, barrier, *extras.values(), live=live)

    def prefetch(self, policy: Int64, live: Boolean) -> None:
        self._issue("L2.global.tile.L2::cache_hint {box}, $0;", policy, live=live, verb="prefetch.tensor")

    def store(self, source: Int32) -> None:
        self._issue("global.shared::cta.tile.bulk_group {box}, [$0];", source)

    def _issue(
        self, text: str, *operands: cutlass.Numeric, live: Boolean | bool = True, verb: str = "tensor"
    ) -> None:
        rank, first = len(self.coordinates), len(operands)
        text = text.replace("{box}", f"[${first + 1}, {ptx.registers(first + 2, rank)}]")
        text = f"@${first} cp.async.bulk.{verb}.{rank}d.{text}"
        ptx.asm(text, *operands, Boolean(live), self.descriptor, *map(Int32, self.coordinates))
