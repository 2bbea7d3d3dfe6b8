"""Tensor maps and bulk copies."""

import pytest
import torch
from sim_support import run_ptx, wait

from cute_kernels import sim
from cute_kernels.sim import tensor_map

INT32, TF32 = 3, 11
ONE_THREAD = "@!first_thread ret; mbarrier.init.shared.b64 [smem+8192], 1;"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [arg0, {0, 0}], [smem];"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"


def encode(address, shape, strides, box, swizzle=0, element=INT32):
    return tensor_map.encode(element, address, shape, strides, box, [1] * len(shape), 0, swizzle, 0)


def map_of(matrix, box, **options):
    return encode(matrix.data_ptr(), matrix.shape[::-1], [4 * matrix.stride(0)], box[::-1], **options)


def numbered(rows, columns):
    return torch.arange(1, rows * columns + 1, dtype=torch.int32).view(rows, columns)


def issue_load(corner, size, descriptor="arg0"):
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"""
        mbarrier.arrive.expect_tx.shared.b64 _, [smem+8192], {size};
        {opcode} [smem], [{descriptor}, {{{", ".join(map(str, corner))}}}], [smem+8192];"""


def load(raw, corner, shape, *exposed, prologue="", descriptor="arg0"):
    """Load a box, and return shared memory as it then is."""
    out, slot = torch.zeros(shape, dtype=torch.int32), descriptor_slot()
    code = f"""
        {ONE_THREAD} {prologue} {issue_load(corner, out.nbytes, descriptor)} {wait("smem+8192")}
        cp.async.bulk.global.shared::cta.bulk_group [arg1], [smem], {out.nbytes}; {DRAIN}"""
    run_ptx(code, raw, out, slot, *exposed)
    return out


def descriptor_slot():
    memory = torch.zeros(256, dtype=torch.uint8)
    return memory[-memory.data_ptr() % 128 :][:128]


@pytest.mark.parametrize("corner", [(0, 0), (-4, -2), (8, 3), (100, 0)])
def test_what_lies_outside_the_tensor_loads_as_zero(corner):
    matrix = numbered(5, 12)[:, :10]
    expected = torch.nn.functional.pad(matrix, (8, 100, 8, 8))[8 + corner[1] :, 8 + corner[0] :][:4, :8]
    assert torch.equal(load(map_of(matrix, (4, 8)), corner, (4, 8), matrix), expected)


@pytest.mark.parametrize(("swizzle", "pieces"), [(1, 2), (2, 4), (3, 8)])
def test_swizzle(swizzle, pieces):
    matrix = numbered(16, 4 * pieces)
    shared = load(map_of(matrix, matrix.shape, swizzle=swizzle), (0, 0), (16, pieces, 4), matrix)
    for row in range(16):
        order = [piece ^ row * pieces // 8 % pieces for piece in range(pieces)]
        assert torch.equal(shared[row, order].flatten(), matrix[row])


@pytest.mark.parametrize(("start", "end"), [(2, 5), (0, 1), (3, 3)])
def test_a_ragged_descriptor_clips_to_a_group_of_rows(start, end):
    matrix, big = numbered(8, 4), 2**30
    raw = encode(matrix.data_ptr(), [4, big, 2**31, 2**31], [16, 16, 2**34 - 16], [4, 4, 1, 1])
    with pytest.raises(
        sim.MemoryAccessError, match="tensor map's base"
    ):  # on Blackwell, with so little behind it
        load(raw, (0, 0, 0, 0), (4, 4), matrix)
    raw = tensor_map.replace(raw, "overfetch", 0, 0)
    expected = torch.nn.functional.pad(matrix[start:end], (0, 0, 0, 4 - end + start))
    assert torch.equal(load(raw, (0, big - (end - start), end, big), (4, 4), matrix), expected)


def test_overlapping_axes_and_a_stride_of_zero():
    matrix = numbered(8, 4)
    raw = encode(matrix.data_ptr(), [4, 3, 9, 2], [16, 16, 0], [4, 2, 1, 2])
    assert torch.equal(load(raw, (0, 1, 2, 0), (2, 2, 4), matrix), matrix[3:5].expand(2, 2, 4))


@pytest.mark.parametrize("row", [2**20, 2**21], ids=["inside the tensor", "outside the map"])
def test_a_load_needs_a_mapped_base_wherever_its_box_is(row):
    matrix = numbered(8, 4)
    raw = encode(matrix.data_ptr() - 2**40, [4, 2**20 + 1], [2**20], [4, 1])
    with pytest.raises(sim.MemoryAccessError, match="tensor map's base"):
        load(raw, (0, row), (1, 4), matrix)


def test_a_tf32_map_rounds():
    matrix = torch.tensor([[1 + 2**-12, 1 + 3 * 2**-12, -3.0, 0.0]])
    loaded = load(map_of(matrix, (1, 4), element=TF32), (0, 0), (4,), matrix).view(torch.float32)
    assert loaded.tolist() == [1, 1 + 2**-10, -3, 0]


def test_a_reducing_store_is_clipped():
    padded = numbered(3, 8)
    code = f"""
        mad.lo.s32 r1, tid, 4, smem; st.shared.b32 [r1], 100; fence.proxy.async.shared::cta; bar.sync 0;
        @!first_thread ret;
        cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group [arg0, {{0, 0}}], [smem];
        {DRAIN}"""
    run_ptx(code, map_of(padded[:2, :5], (4, 8)), exposed=[padded[:2, :5]])
    assert torch.equal(
        padded - numbered(3, 8), torch.nn.functional.pad(torch.full((2, 5), 100), (0, 3, 0, 1))
    )


def test_a_bulk_copy_between_the_ctas_of_a_cluster():
    out, meet = torch.zeros(1, dtype=torch.int32), "barrier.cluster.arrive; barrier.cluster.wait;"
    code = f"""
        {ONE_THREAD} add.s32 r1, rank, 7; st.shared.b32 [smem+20], r1; fence.proxy.async; {meet}
        @first_cta bra receive;
        mapa.shared::cluster.u32 r2, smem, 0;
        cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [r2+64], [smem], 32, [r2+8192];
        bra done;
        receive: mbarrier.arrive.expect_tx.shared.b64 _, [smem+8192], 32; {wait("smem+8192")}
        ld.shared.b32 r0, [smem+84]; st.global.b32 [arg0], r0;
        done: {meet}"""
    run_ptx(code, out, grid=2, cluster=2)
    assert out.item() == 8


# Copies the parameter to shared memory, points it at two rows of argument 3, and publishes it in arg2.
EDIT = f"""
    {"".join(f"ld.b64 d1, [arg0+{n}]; st.shared.b64 [smem+{4096 + n}], d1;" for n in range(0, 128, 8))}
    tensormap.replace.tile.global_address.shared::cta.b1024.b64 [smem+4096], arg3;
    tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [smem+4096], 1, 2;
    tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [smem+4096], 0, 32;
    tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
        [arg2], [smem+4096], 128;"""
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [arg2], 128;"


def test_an_edited_tensor_map_must_be_acquired():
    raw, matrix = map_of(numbered(9, 4), (3, 4)), numbered(2, 8)
    loaded = load(raw, (0, 0), (3, 4), matrix, prologue=EDIT + ACQUIRE, descriptor="arg2")
    assert loaded.tolist() == [[1, 2, 3, 4], [9, 10, 11, 12], [0, 0, 0, 0]]
    with pytest.raises(sim.ProxyFenceError, match="tensor map was edited"):
        load(raw, (0, 0), (3, 4), matrix, prologue=EDIT, descriptor="arg2")


def test_exiting_with_a_load_in_flight_shows_under_some_seed():
    matrix = numbered(4, 4)
    with pytest.raises(sim.RaceError, match="exits while a bulk load"):
        for seed in range(8):
            run_ptx(ONE_THREAD + issue_load((0, 0), 64), map_of(matrix, (4, 4)), matrix, seed=seed)


def test_rewriting_a_tensor_map_under_a_store():
    raw, matrix = map_of(numbered(9, 4), (3, 4)), numbered(2, 8)
    rewrite = "tensormap.replace.tile.global_dim.global.b1024.b32 [arg2], 1, 1;"
    code = ONE_THREAD + EDIT + ACQUIRE + STORE.replace("arg0", "arg2") + rewrite + DRAIN
    with pytest.raises(sim.RaceError, match="rewritten while a copy was still using it"):
        run_ptx(code, raw, matrix, descriptor_slot(), matrix)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        (issue_load((2, 0), 64), sim.IllegalInstructionError, "16-byte boundary"),
        (issue_load((0, 0, 0), 64), sim.IllegalInstructionError, "3-D copy uses a 2-D tensor map"),
        (STORE.replace("[smem]", "[smem+64]"), sim.IllegalInstructionError, "128-byte aligned"),
        (issue_load((0, 4), 64) + wait("smem+8192"), sim.MemoryAccessError, "outside every exposed tensor"),
        (issue_load((0, 0), 80) + wait("smem+8192"), sim.DeadlockError, "16 bytes to come"),
        ("st.shared.b32 [smem], 0;" + STORE + DRAIN, sim.ProxyFenceError, "no fence.proxy.async"),
        (STORE + "cp.async.bulk.commit_group;", sim.RaceError, "exits while a bulk store"),
        (STORE + "st.shared.b32 [smem], 0;", sim.RaceError, "still reading"),
        (STORE + issue_load((0, 0), 64), sim.RaceError, "overwrites shared offset 1024"),
    ],
)
def test_fault(code, error, message):
    matrix = numbered(8, 4)
    with pytest.raises(error, match=message):
        run_ptx(ONE_THREAD + code, map_of(matrix, (4, 4)), exposed=[matrix[:6]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"address": 8}, "address must be 16-byte aligned"),
        ({"shape": [0, 8]}, "extents must be from 1"),
        ({"strides": [24]}, "strides must be multiples of 16"),
        ({"strides": [2**40]}, "below 2"),
        ({"box": [4, 257]}, "box extents"),
        ({"box": [6, 4]}, "multiple of 16 bytes, not 24"),
        ({"box": [16, 4], "swizzle": 1}, "over the swizzle's 32"),
    ],
)
def test_the_driver_refuses(change, message):
    with pytest.raises(sim.LaunchError, match=message):
        encode(**{"address": 0, "shape": [8, 8], "strides": [32], "box": [4, 4]} | change)


def test_a_base_that_was_moved_back_past_zero_wraps_around_to_its_tensor():
    row, back = 256, 2**30  # as a ragged descriptor does, with a tensor at a low address
    base = (0x4000 - back * row) % 2**57
    view = tensor_map.decode(tensor_map.encode(7, base, (64, 2 * back), (row,), (64, 2), [1, 1], 0, 0, 0))
    assert view.window((0, back)).addresses.tolist() == [0x4000, 0x4100]
