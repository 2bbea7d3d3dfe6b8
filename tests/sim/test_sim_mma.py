"""What the calibration on published GEMMs leaves out: some forms of MMA and TMEM access, and rounding."""

import pytest
import torch
from sim_support import run_ptx, small_integers, wait

from cute_kernels.sim.instructions.operands import product

# No swizzle: core matrices of 8 rows by 16 bytes, 128 bytes apart along K and 256 along the rows.
UNSWIZZLED = 16 << 32 | 8 << 16


def core_matrices(matrix):
    return matrix.view(torch.uint8).view(-1, 8, 2, 16).transpose(1, 2).contiguous()


def staged(*sizes):
    """PTX that copies argument n, of `sizes[n - 1]` bytes, to shared offset 4096 * n."""
    copy = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
    copies = [f"{copy} [{4096 * n}], [arg{n}], {size}, [smem];" for n, size in enumerate(sizes, 1)]
    return f"""
        @!first_thread bra staged; mbarrier.init.shared.b64 [smem], 1; mbarrier.init.shared.b64 [smem+8], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [smem], {sum(sizes)}; {"".join(copies)}
        staged: bar.sync 0; {wait("smem")}"""


def as_fragments(matrix):
    """The 4-byte words of a matrix, by thread and register, for a 64-row operand of a warpgroup."""
    words = matrix.view(torch.int32)
    return torch.tensor(
        [
            [words[t // 32 * 16 + t % 32 // 4 + 8 * (r % 2), t % 4 + 4 * (r // 2)] for r in range(4)]
            for t in range(128)
        ],
        dtype=torch.int32,
    )


@pytest.mark.parametrize("a_in_registers", [False, True])
@pytest.mark.parametrize(
    ("types", "dtype"),
    [("k8.f32.tf32.tf32", torch.float32), ("k32.f32.e5m2.e5m2", torch.float8_e5m2)],
)
def test_the_narrowest_wgmma_without_a_swizzle(types, dtype, a_in_registers):
    a, b = (small_integers(rows, 32 // dtype.itemsize, dtype=dtype) for rows in (64, 8))
    out, a_operand = torch.zeros(128, 4), "{r4, r5, r6, r7}" if a_in_registers else UNSWIZZLED | 256
    code = f"""
        {staged(2048, 256)} mad.wide.u32 d0, tid, 16, arg3; ld.global.v4.b32 {{r4, r5, r6, r7}}, [d0];
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8{types}
            {{r0, r1, r2, r3}}, {a_operand}, {UNSWIZZLED | 512}, 0, 1, -1;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        mad.wide.u32 d0, tid, 16, arg0; st.global.v4.b32 [d0], {{r0, r1, r2, r3}};"""
    run_ptx(code, out, core_matrices(a), core_matrices(b), as_fragments(a), threads=128)
    result = out.view(4, 8, 4, 2, 2).permute(0, 3, 1, 2, 4).reshape(64, 8)
    assert torch.equal(result, -a.float() @ b.float().T)


def test_a_64_row_accumulator_in_the_upper_lanes_adds_to_what_was_stored():
    a, b = (small_integers(rows, 16, dtype=torch.float16) for rows in (64, 8))
    out, eight = torch.zeros(128, 8), "{r0, r1, r2, r3, r4, r5, r6, r7}"
    version = 1 << 46
    code = f"""
        @first_warp tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem+16], 32;
        {staged(2048, 256)} ld.shared.b32 r8, [smem+16]; and.b32 r9, tid, 96; mad.lo.s32 r9, r9, 65536, r8;
        tcgen05.st.sync.aligned.32x32b.x8.b32 [r9], {{{", ".join(["0f42C80000"] * 8)}}};
        tcgen05.wait::st.sync.aligned; bar.sync 0;
        @first_thread tcgen05.mma.cta_group::1.kind::f16
            [r8+{16 << 16}], {version | UNSWIZZLED | 256}, {version | UNSWIZZLED | 512}, 0x4020010, 1;
        @first_thread tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [smem+8];
        {wait("smem+8")} tcgen05.ld.sync.aligned.32x32b.x8.b32 {eight}, [r9]; tcgen05.wait::ld.sync.aligned;
        mad.wide.u32 d0, tid, 32, arg0; st.global.v8.b32 [d0], {eight};
        bar.sync 0; @first_warp tcgen05.dealloc.cta_group::1.sync.aligned.b32 r8, 32;"""
    run_ptx(code, out, core_matrices(a), core_matrices(b), threads=128)
    lower, upper = out.view(4, 2, 16, 8).unbind(1)
    assert (lower == 100).all()
    assert torch.equal(upper.reshape(64, 8), 100 + a.float() @ b.float().T)


@pytest.mark.parametrize("mn_major", [False, True])
@pytest.mark.parametrize("shape", [(64, 8, 8), (64, 32, 16), (128, 48, 32), (128, 256, 16)], ids=str)
def test_every_element_is_summed_in_the_order_of_k(shape, mn_major):
    """Or a row's bits would depend on its place in the tile, and on the CPU."""
    torch.manual_seed(0)
    m, n, k = shape
    a, b = ((torch.randn(rows, k) * 4 ** torch.randn(rows, k)).bfloat16().float() for rows in (m, n))
    if mn_major:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    expected = sum(torch.outer(x, y) for x, y in zip(a.T, b.T, strict=True))
    assert torch.equal(torch.from_numpy(product(a.numpy(), b.numpy())), expected)
