"""Lane-by-lane instructions, against values worked out from the PTX manual and against torch."""

import math

import pytest
import torch
from sim_support import run_ptx

from cute_kernels import sim

LANE_ADDRESS = "mad.wide.u32 d0, tid, 4, arg{};"


def signed(number):
    return (number + 2**31) % 2**32 - 2**31


def evaluate(code, *inputs):
    """Load r1, r2, ... from 32-bit columns, one row for each thread, and return r0."""
    loads = [f"{LANE_ADDRESS.format(n)} ld.global.b32 r{n}, [d0];" for n in range(1, len(inputs) + 1)]
    out = torch.zeros(len(inputs[0]), dtype=torch.int32)
    body = "\n".join([*loads, code, LANE_ADDRESS.format(0), "st.global.b32 [d0], r0;"])
    run_ptx(body, out, *inputs, threads=len(out))
    return out


INTEGER_CASES = [
    ("add.s32 r0, r1, r2;", (2**31 - 1, 1), -(2**31)),
    ("sub.u32 r0, r1, r2;", (1, 2), -1),
    ("mul.lo.s32 r0, r1, r2;", (-3, 2**30), 2**30),
    ("mul.hi.s32 r0, r1, r2;", (-3, 2**30), -1),
    ("mul.hi.u32 r0, r1, r2;", (-3, 2**30), 2**30 - 1),
    ("mad.lo.s32 r0, r1, r2, r3;", (-3, 5, 100), 85),
    ("mul.wide.s32 d1, r1, r2; mov.b64 {r4, r0}, d1;", (-(2**20), 2**20), -256),
    ("mov.b64 d1, {r1, r2}; mul.hi.u64 d2, d1, d1; cvt.u32.u64 r0, d2;", (0, 7), 49),
    ("cvt.s64.s32 d1, r1; shr.u64 d1, d1, 60; cvt.u32.u64 r0, d1;", (-5,), 15),
    ("div.s32 r0, r1, r2;", (-7, 2), -3),
    ("rem.s32 r0, r1, r2;", (-7, 2), -1),
    ("div.u32 r0, r1, r2;", (-7, 2), 2**31 - 4),
    ("min.s32 r0, r1, r2;", (-1, 1), -1),
    ("min.u32 r0, r1, r2;", (-1, 1), 1),
    ("min.relu.s32 r0, r1, r2;", (-1, 1), 0),
    ("abs.s32 r0, r1;", (-9,), 9),
    ("shl.b32 r0, r1, r2;", (1, 32), 0),
    ("shr.s32 r0, r1, r2;", (-8, 40), -1),
    ("shr.u32 r0, r1, 1;", (-8,), 2**31 - 4),
    ("shf.l.wrap.b32 r0, r1, r2, r3;", (0xF0000000, 1, 36), 0x1F),
    ("shf.r.clamp.b32 r0, r1, r2, r3;", (5, 6, 36), 6),
    ("bfe.u32 r0, r1, 4, 8;", (0xABCD,), 0xBC),
    ("bfe.s32 r0, r1, 4, 8;", (0xABCD,), 0xBC - 256),
    ("bfi.b32 r0, r1, r2, 8, 4;", (0x35, 0xFFFF), 0xF5FF),
    ("popc.b32 r0, r1;", (-2,), 31),
    ("clz.b32 r0, r1;", (5,), 29),
    ("brev.b32 r0, r1;", (6,), 0x60000000),
    ("bfind.u32 r0, r1;", (0,), -1),
    ("bfind.shiftamt.u32 r0, r1;", (5,), 29),
    ("prmt.b32 r0, r1, r2, 0xB740U;", (0x83221100, 0x77665544), 0xFF774400),
    ("lop3.b32 r0, r1, r2, r3, 0x6A;", (0b1100, 0b1010, 0b0110), 0b1110),
    ("cvt.s32.s8 r0, r1;", (0x180,), -128),
    ("cvt.u32.u8 r0, r1;", (0x180,), 128),
    ("cvt.sat.u8.s32 r0, r1;", (300,), 255),
    ("setp.lt.s32 p0, r1, r2; selp.b32 r0, 1, -1, p0;", (-1, 0), 1),
    ("setp.lo.u32 p0, r1, r2; selp.b32 r0, 1, -1, p0;", (-1, 0), -1),
    (
        "setp.eq.b32 p1, r1, 0; setp.gt.or.s32 p0, r1, r2, p1; not.pred p0, p0; selp.b32 r0, 1, 2, p0;",
        (0, 5),
        2,
    ),
]


@pytest.mark.parametrize(("code", "inputs", "expected"), INTEGER_CASES, ids=[c[0] for c in INTEGER_CASES])
def test_integer_instruction(code, inputs, expected):
    columns = [torch.full((32,), signed(x), dtype=torch.int32) for x in inputs]
    assert evaluate(code, *columns).tolist() == [signed(expected)] * 32
    # Literals are the same in every lane, which takes another path through the simulator.
    literals = "".join(f"mov.b32 r{n + 1}, {x};" for n, x in enumerate(inputs))
    assert evaluate(literals + code, *columns).tolist() == [signed(expected)] * 32


def floats(seed, scale=4.0):
    return torch.randn(1024, generator=torch.Generator().manual_seed(seed)) * scale


@pytest.mark.parametrize(
    ("code", "reference"),
    [
        ("add.rn.f32 r0, r1, r2;", torch.add),
        ("fma.rn.f32 r0, r1, r2, 0f3F800000;", lambda a, b: a * b + 1),
        ("div.full.f32 r0, r1, r2;", torch.div),
        ("max.f32 r0, r1, r2;", torch.maximum),
        ("copysign.f32 r0, r1, r2;", lambda a, b: b.copysign(a)),
        ("ex2.approx.ftz.f32 r0, r1;", lambda a, b: a.exp2()),
        ("rcp.approx.ftz.f32 r0, r1;", lambda a, b: 1 / a),
        ("tanh.approx.f32 r0, r1;", lambda a, b: a.tanh()),
        ("cvt.sat.f32.f32 r0, r1;", lambda a, b: a.clamp(0, 1)),
        ("cvt.rmi.f32.f32 r0, r1;", lambda a, b: a.floor()),
        ("cvt.rzi.s32.f32 r3, r1; cvt.rn.f32.s32 r0, r3;", lambda a, b: a.trunc()),
        ("mov.b64 d1, {r1, r2}; mul.f32x2 d2, d1, d1; mov.b64 {r3, r0}, d2;", lambda a, b: b * b),
    ],
)
def test_float_instruction(code, reference):
    a, b = floats(0), floats(1)
    expected = reference(a.double(), b.double()).float()
    torch.testing.assert_close(evaluate(code, a, b).view(torch.float32), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("code", "a", "expected"),
    [
        ("max.f32 r0, r1, 0f00000000;", math.nan, 0.0),
        ("max.NaN.f32 r0, r1, 0f00000000;", math.nan, math.nan),
        ("max.NaN.f32 r0, r1, 0f00000000, 0f40000000;", 1.0, 2.0),
        ("min.NaN.f32 r0, r1, 0f00000000, 0f7FC00000;", 1.0, math.nan),
        ("setp.ne.f32 p0, r1, r1; selp.f32 r0, 0f3F800000, 0f00000000, p0;", math.nan, 0.0),
        ("setp.neu.f32 p0, r1, r1; selp.f32 r0, 0f3F800000, 0f00000000, p0;", math.nan, 1.0),
        ("mul.ftz.f32 r0, r1, 0f7F000000;", 1e-40, 0.0),
        ("add.rp.f32 r0, r1, 0f3F800000;", 1e-10, 1 + 2**-23),
        ("add.rz.f32 r0, r1, 0f3F800000;", -1e-10, 1 - 2**-24),
        ("cvt.rna.tf32.f32 r0, r1;", 1 + 2**-11, 1 + 2**-10),
        ("cvt.rn.tf32.f32 r0, r1;", 1 + 2**-11, 1.0),
        ("cvt.rn.bf16.f32 h0, r1; cvt.f32.bf16 r0, h0;", math.nan, math.nan),
        ("cvt.rzi.s32.f32 r3, r1; cvt.rn.f32.s32 r0, r3;", math.inf, 2.0**31),
    ],
)
def test_float_edge_case(code, a, expected):
    result = evaluate(code, torch.full((32,), a)).view(torch.float32)
    torch.testing.assert_close(result, torch.full((32,), expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_packing_to_16_bits_rounds_like_torch(name, dtype):
    high, low = floats(0), torch.arange(4096.0, 5120.0)  # The second has many ties.
    packed = evaluate(f"cvt.rn.{name}x2.f32 r0, r1, r2;", high, low).view(dtype)
    assert torch.equal(packed, torch.stack([low, high], dim=1).flatten().to(dtype))


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_fp8_saturates_and_rounds_like_torch(name, dtype):
    high, low, largest = floats(0) ** 9, torch.arange(1024.0) / 4, torch.finfo(dtype).max
    code = f"cvt.rn.satfinite.{name}x2.f32 h0, r1, r2; cvt.rn.f16x2.{name}x2 r0, h0;"
    expected = torch.stack([low, high], dim=1).flatten().clamp(-largest, largest).to(dtype).half()
    assert torch.equal(evaluate(code, high, low).view(torch.float16), expected)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("dp4a.u32.u32 r0, r1, r1, r1;", "instruction dp4a.u32.u32 is not simulated"),
        ("add.cc.u32 r0, r1, r1;", r"add with \.cc is not simulated"),
        ("cvt.rz.f16.f32 h0, r1;", r"cvt with \.rz is not simulated"),
        ("mov.u32 r0, %clock;", "%clock is not simulated"),
    ],
)
def test_what_is_not_modelled_is_an_error(code, message):
    with pytest.raises(sim.UnsupportedError, match=message) as caught:
        run_ptx(code)
    assert "CTA (0, 0, 0) warp 0, PTX line" in str(caught.value)
