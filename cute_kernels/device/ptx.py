"""Single PTX instructions that the DSL does not wrap. Addresses are integers: Int32 shared, Int64 global."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float16, Float32, Int16, Int32, Int64, Numeric, Uint32
from cutlass._mlir.dialects import llvm
from cutlass.memory import SmemAllocator

_CONSTRAINTS = {Boolean: "b", Int16: "h", Int32: "r", Uint32: "r", Int64: "l", Float32: "f"}
TYPE_NAMES = {BFloat16: "bf16", Float16: "f16", Float32: "f32"}


def asm(
    text: str,
    *inputs: Numeric,
    returns: Sequence[type[Numeric]] = (),
    updates: Sequence[Numeric] = (),
    pure: bool = False,
) -> list[Any]:
    """Emit PTX in which `$0`, `$1`, ... name the results and then the inputs. Results start as `updates`."""
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in returns] + [_CONSTRAINTS[type(x)] for x in inputs]
    constraints += map(str, range(len(updates)))
    types = [kind.mlir_type for kind in returns]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [x.ir_value() for x in (*inputs, *updates)],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    if len(types) == 1:
        return [returns[0](result)]
    return [kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(returns)]


def registers(first: int, count: int) -> str:
    """The operand list `{$first, ...}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _vector(count: int, kind: type[Numeric]) -> str:
    return (f".v{count}" if count > 1 else "") + (".f32" if kind is Float32 else f".b{kind.width}")


def _space(address: Numeric) -> str:
    return "global" if isinstance(address, Int64) else "shared"


def load(address: Numeric, kind: type[Numeric], count: int = 1) -> list[Any]:
    text = f"ld.{_space(address)}{_vector(count, kind)} {registers(0, count)}, [${count}];"
    return asm(text, address, returns=[kind] * count)


def load_if(address: Int64, live: Boolean, kind: type[Numeric] = Int32, how: str = "") -> list[Any]:
    """16 bytes of global memory, or zeros unless `live`. `how` has the instruction's qualifiers."""
    text = f"@$5 ld.global{how}.v4.b32 {registers(0, 4)}, [$4];"
    return asm(text, address, Boolean(live), returns=[kind] * 4, updates=[kind(0)] * 4)


def load_bytes(address: Numeric, size: int) -> list[Int32]:
    """As words. Fewer than four bytes fill the low end of one."""
    if size >= 4:
        return load(address, Int32, size // 4)
    return asm(f"ld.{_space(address)}.u{8 * size} $0, [$1];", address, returns=[Int32])


def store(address: Numeric, *values: Numeric) -> None:
    vector = _vector(len(values), type(values[0]))
    asm(f"st.{_space(address)}{vector} [$0], {registers(1, len(values))};", address, *values)


def load_float(address: Int64, dtype: type[Numeric], live: Boolean) -> Any:
    """A global value as fp32, or an `Int32` as it is. Unless `live`, it is zero and the address untouched."""
    if dtype is Int32:
        return asm("{mov.b32 $0, 0; @$2 ld.global.b32 $0, [$1];}", address, Boolean(live), returns=[Int32])[0]
    if dtype is Float32:
        text = "mov.b32 $0, 0; @$2 ld.global.f32 $0, [$1];"
    else:
        text = f".reg .b16 h; mov.b16 h, 0; @$2 ld.global.b16 h, [$1]; cvt.f32.{TYPE_NAMES[dtype]} $0, h;"
    return asm("{" + text + "}", address, Boolean(live), returns=[Float32])[0]


def pack(low: Float32, high: Float32, dtype: type[Numeric]) -> Int32:
    """Round two values to a 16-bit type."""
    return asm(f"cvt.rn.{TYPE_NAMES[dtype]}x2.f32 $0, $2, $1;", low, high, returns=[Int32], pure=True)[0]


def unpack(word: Int32, dtype: type[Numeric]) -> list[Float32]:
    """The two 16-bit values of a word."""
    if dtype is BFloat16:  # ptxas makes three instructions of two conversions
        text = "{.reg .b32 l, h; shl.b32 l, $2, 16; and.b32 h, $2, 0xffff0000; mov.b32 $0, l; mov.b32 $1, h;}"
    else:
        text = "{.reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h;}"
    return asm(text, word, returns=[Float32] * 2, pure=True)


def store_float(address: Int64, value: Float32, dtype: type[Numeric], live: Boolean) -> None:
    """Round a value and store it to global memory, if `live`."""
    if dtype is Float32:
        text = "@$2 st.global.f32 [$0], $1;"
    else:
        text = f"{{.reg .b16 h; cvt.rn.{TYPE_NAMES[dtype]}.f32 h, $1; @$2 st.global.b16 [$0], h;}}"
    asm(text, address, value, Boolean(live))


def follow_previous_launch() -> None:
    """Start a kernel that is set up while the one before it still runs, and that lets the next one be."""
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()


def now() -> Int64:
    """Nanoseconds, by a clock that all SMs share."""
    return asm("mov.u64 $0, %globaltimer;", returns=[Int64])[0]


def address_of(pointer: Any) -> Int32:
    """The address of a pointer into shared memory."""
    return Int32(pointer.toint())


def allocate(smem: SmemAllocator, size: int, alignment: int) -> Int32:
    """The address of `size` new bytes of shared memory."""
    return address_of(smem.allocate(size, alignment))


def in_peer(address: Int32, rank: Int32 | int) -> Int32:
    """The same shared address in another CTA of the cluster."""
    return asm("mapa.shared::cluster.u32 $0, $1, $2;", address, Int32(rank), returns=[Int32], pure=True)[0]


def swizzle(offset: Int32, row_bytes: int) -> Int32:
    """Where TMA and the MMA keep a byte of a tile whose rows are `row_bytes` long (16 to 128)."""
    return offset ^ ((offset >> 3) & (row_bytes - 16))
