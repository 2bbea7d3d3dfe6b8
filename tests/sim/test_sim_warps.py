"""Divergence, exchanges between lanes, barriers, and the memory instructions."""

import pytest
import torch
from sim_support import run_ptx, wait

from cute_kernels import sim

STORE_R0 = "mad.wide.u32 d0, tid, 4, arg0; st.global.b32 [d0], r0;"
LANES = range(32)


def per_thread(code, threads=32, **options):
    out = torch.zeros(threads, dtype=torch.int32)
    run_ptx(code + STORE_R0, out, threads=threads, **options)
    return out.tolist()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.idx.b32 r0, tid, 5, 31, -1;", [5] * 32),
        ("shfl.sync.idx.b32 r0, tid, 1, 0x181F, -1;", [n // 8 * 8 + 1 for n in LANES]),
        ("shfl.sync.up.b32 r0, tid, 3, 0, -1;", [n - 3 if n >= 3 else n for n in LANES]),
        ("shfl.sync.down.b32 r0, tid, 3, 31, -1;", [n + 3 if n < 29 else n for n in LANES]),
        ("shfl.sync.bfly.b32 r0, tid, 6, 31, -1;", [n ^ 6 for n in LANES]),
        ("shfl.sync.up.b32 r1|p0, tid, 2, 0, -1; selp.b32 r0, 1, 0, p0;", [0, 0] + [1] * 30),
        ("setp.lt.u32 p0, tid, 3; vote.sync.ballot.b32 r0, !p0, -1;", [-8] * 32),
        ("vote.sync.any.pred p0, first_thread, -1; selp.b32 r0, 1, 0, p0;", [1] * 32),
        ("vote.sync.all.pred p0, first_thread, -1; selp.b32 r0, 1, 0, p0;", [0] * 32),
        ("redux.sync.add.s32 r0, tid, -1;", [496] * 32),
        (
            "setp.lt.u32 p0, tid, 16; selp.b32 r1, 0xFFFF, 0xFFFF0000, p0; redux.sync.max.u32 r0, tid, r1;",
            [15] * 16 + [31] * 16,
        ),
        ("elect.sync _|p0, -1; selp.b32 r0, 1, 0, p0;", [1] + [0] * 31),
        ("mov.u32 r0, %lanemask_lt;", [2**n - 1 for n in LANES]),
    ],
)
def test_exchange_between_lanes(code, expected):
    assert per_thread(code) == expected


def test_lanes_leave_a_loop_at_different_times_and_meet_again():
    code = """
        mov.b32 r1, 0; mov.b32 r2, 0;
        loop: add.s32 r1, r1, r2; add.s32 r2, r2, 1; setp.le.s32 p0, r2, tid; @p0 bra loop;
        shfl.sync.bfly.b32 r0, r1, 31, 31, -1;"""
    assert per_thread(code) == [sum(range(32 - n)) for n in LANES]


def test_lanes_wait_at_a_shuffle_for_a_branch_that_lies_after_it():
    code = """
        mov.b32 r1, 1; @first_thread bra aside;
        back: shfl.sync.idx.b32 r0, r1, 0, 31, -1; bra done;
        aside: mov.b32 r1, 7; bra back;
        done:"""
    assert per_thread(code) == [7] * 32


def test_indexed_branch():
    code = """
        rem.u32 r1, tid, 3; table: .branchtargets zero, one, two; brx.idx r1, table;
        two: mov.b32 r0, 30; bra done; one: mov.b32 r0, 20; bra done; zero: mov.b32 r0, 10; done:"""
    assert per_thread(code) == [10 + n % 3 * 10 for n in LANES]


def test_a_waiting_lane_lets_the_rest_of_its_warp_run():
    code = f"""
        @first_thread mbarrier.init.shared.b64 [smem], 31; bar.warp.sync -1;
        mov.b32 r0, 1; @!first_thread bra others; {wait("smem")} mov.b32 r0, 2; bra done;
        others: mbarrier.arrive.shared.b64 _, [smem]; done:"""
    assert per_thread(code) == [2] + [1] * 31


def test_barrier_reduction_counts_the_threads_of_all_warps():
    assert per_thread("setp.lt.u32 p0, tid, 70; bar.red.popc.u32 r0, 1, 96, !p0;", threads=96) == [26] * 96


def test_a_barrier_does_not_wait_for_warps_that_have_exited():
    assert per_thread("@!first_warp ret; bar.sync 0; mov.b32 r0, 1;", threads=80) == [1] * 32 + [0] * 48


def test_a_dropped_barrier_shows_under_some_seed():
    code = """
        setp.eq.u32 p0, tid, 32; @p0 st.shared.b32 [smem], 7; {}
        ld.shared.b32 r0, [smem];"""
    kept, dropped = (
        {per_thread(code.format(x), 64, seed=n)[0] for n in range(12)} for x in ("bar.sync 0;", "")
    )
    assert (kept, dropped) == ({7}, {7, -1})


def test_a_seed_fixes_the_order_of_clusters():
    def order(seed):
        out = torch.zeros(9, dtype=torch.int32)
        code = """@!first_thread ret; atom.global.add.u32 r0, [arg0+32], 1; mov.u32 tid, %ctaid.x;"""
        run_ptx(code + STORE_R0, out, grid=8, seed=seed)
        return out.tolist()[:8]

    assert order(0) == order(0) != order(1)
    assert sorted(order(0)) == list(range(8))


def test_generic_addresses_reach_local_and_remote_shared_memory():
    code = """
        cvta.local.u64 d1, stack; st.v2.b32 [d1+8], {rank, tid}; ld.local.b32 r1, [stack+12];
        mad.lo.s32 r2, tid, 4, smem; cvt.u64.u32 d2, r2; cvta.shared.u64 d2, d2;
        mapa.u64 d3, d2, 0; @!first_cta st.b32 [d3], r1;
        barrier.cluster.arrive; barrier.cluster.wait; @!first_cta ret;
        ld.b32 r0, [d2];"""
    assert per_thread(code, grid=2, cluster=2) == list(LANES)


def test_narrow_loads_extend():
    code = """
        st.shared.b16 [smem], 0x80FF; ld.shared.s8 r1, [smem]; ld.shared.u8 r2, [smem+1];
        mul.lo.s32 r0, r1, r2;"""
    assert per_thread(code) == [-128] * 32


def test_atomics_of_one_warp_on_one_address_all_count():
    sums = torch.zeros(4)
    run_ptx("cvt.rn.f32.u32 r1, tid; red.global.add.v4.f32 [arg0], {r1, r1, 0f3F800000, r1};", sums, grid=2)
    assert sums.tolist() == [992, 992, 64, 992]


@pytest.mark.parametrize("transposed", [False, True])
def test_stmatrix_lays_out_fragments_as_rows(transposed):
    trans = ".trans" * transposed
    code = f"""
        mul.lo.s32 r1, tid, 0x20002; add.s32 r1, r1, 0x10000; mad.lo.s32 r2, tid, 16, smem;
        stmatrix.sync.aligned.m8n8.x1{trans}.shared.b16 [r2], {{r1}};
        mad.lo.s32 r3, tid, 4, smem; ld.shared.b32 r0, [r3];
        ldmatrix.sync.aligned.m8n8.x1{trans}.shared.b16 {{r4}}, [r2]; setp.ne.b32 p0, r4, r1; @p0 trap;"""
    stored = torch.tensor(per_thread(code), dtype=torch.int32).view(torch.int16).view(8, 8)
    assert (stored.T if transposed else stored).flatten().tolist() == list(range(64))


@pytest.mark.parametrize(
    "completion",
    [
        "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;",
        "cp.async.wait_all;",
        f"cp.async.mbarrier.arrive.noinc.shared.b64 [smem+512]; {wait('smem+512')}",
        "cp.async.mbarrier.arrive.shared.b64 [smem+512]; mbarrier.arrive.shared.b64 _, [smem+512];"
        + wait("smem+512"),
    ],
)
def test_cp_async_reads_only_the_source_size_and_fills_the_rest(completion):
    source, out = torch.tensor([1, 2, 3], dtype=torch.int32), torch.ones(32, 4, dtype=torch.int32)
    code = f"""
        @first_thread mbarrier.init.shared.b64 [smem+512], 32; bar.warp.sync -1;
        and.b32 r1, tid, 3; shl.b32 r1, r1, 2; mad.lo.s32 r2, tid, 16, smem;
        cp.async.cg.shared.global [r2], [arg1], 16, r1; {completion}
        ld.shared.v4.b32 {{r4, r5, r6, r7}}, [r2];
        mad.wide.u32 d0, tid, 16, arg0; st.global.v4.b32 [d0], {{r4, r5, r6, r7}};"""
    run_ptx(code, out, source)
    assert out.tolist() == [[0, 0, 0, 0], [1, 0, 0, 0], [1, 2, 0, 0], [1, 2, 3, 0]] * 8


def test_printf(capsys):
    code = """
        .global .align 1 .b8 template[8] = {37, 100, 32, 37, 46, 49, 102};
        @!first_thread ret; st.local.b32 [stack], -3; st.local.f64 [stack+8], 0d4004000000000000;
        cvta.local.u64 d1, stack; mov.b64 d2, template;
        { .param .b64 a; .param .b64 b; .param .b32 c;
          st.param.b64 [a], d2; st.param.b64 [b], d1; call.uni (c), vprintf, (a, b); }"""
    run_ptx(code)
    assert capsys.readouterr().out == "-3 2.5"


def test_a_trap_is_an_error():
    with pytest.raises(sim.IllegalInstructionError, match="trapped"):
        run_ptx("@first_thread trap;")
