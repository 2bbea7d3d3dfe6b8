"""`launch` compiles an author's kernel for exactly the arguments that it is given."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator
from support.authored import InOrder

import cute_kernels as ck
from cute_kernels.device import Mailbox, WarpWorker, publish_barriers
from cute_kernels.runtime import jit
from cute_kernels.schedulers import Dense, Dynamic, Tiling, Traced, block_of


@cute.kernel
def write_length(out, constants: cutlass.Constexpr):
    out[0] = cutlass.Int32(len(str(constants)))


@cute.jit
def launcher(out, constants: cutlass.Constexpr, stream):
    write_length(out, constants).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


def test_equal_constants_of_different_types_are_different_kernels(chip):
    out = chip.indices([0])
    for constants in ((1,), (1.0,), (True,), (1,)):
        ck.launch(launcher, out, constants)
        assert out.item() == len(str(constants))


def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused(simulated):
    with pytest.raises(ValueError, match="resolve_neg"):
        ck.launch(launcher, torch._neg_view(simulated.indices([0])), (1,))


@cute.kernel
def keep(mask: cute.Tensor, data: cute.Tensor):
    index = cute.arch.thread_idx()[0]
    if not mask[index]:
        data[index] = cutlass.Uint8(0)


@cute.jit
def keep_masked(mask: cute.Tensor, data: cute.Tensor, stream):
    keep(mask, data).launch(grid=(1, 1, 1), block=(4, 1, 1), stream=stream)


def test_bool_and_uint8_tensors(simulated):
    data = torch.tensor([255, 1, 128, 7], dtype=torch.uint8)
    ck.launch(keep_masked, data > 100, data)
    assert data.tolist() == [255, 0, 128, 0]


@dataclass
class TileCopy:
    """Each CTA loads a tile by TMA. Like NVIDIA's examples, it keeps traced values in its attributes."""

    rows: int

    @cute.jit
    def __call__(self, x: cute.Tensor, out: cute.Tensor, columns: cutlass.Constexpr[int], stream):
        tile = (self.rows, columns)
        self.layout = cute.make_ordered_layout(tile, (1, 0) if x.leading_dim == 1 else (0, 1))
        atom, coords = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, self.layout, tile)
        grid = (x.shape[0] // self.rows, x.shape[1] // columns, 1)
        self.kernel(atom, coords, self.layout, out).launch(grid=grid, block=(32, 1, 1), stream=stream)

    @cute.kernel
    def kernel(self, atom: cute.CopyAtom, coords: cute.Tensor, layout: cute.Layout, out: cute.Tensor):
        smem, place = SmemAllocator(), cute.arch.block_idx()[:2]
        tile = smem.allocate_tensor(out.element_type, layout, 128)
        barrier = smem.allocate_array(cutlass.Int64, 1)
        with cute.arch.elect_one():
            cute.arch.mbarrier_init(barrier, 1)
        publish_barriers(1)
        source = cute.group_modes(cute.local_tile(coords, layout.shape, place), 0, 2)
        to, source = cpasync.tma_partition(atom, 0, cute.make_layout(1), cute.group_modes(tile, 0, 2), source)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, cute.size_in_bytes(out.element_type, layout))
        cute.copy(atom, source, to, tma_bar_ptr=barrier)
        cute.arch.mbarrier_wait(barrier, 0)
        mine, theirs = (
            cute.recast_tensor(x, cutlass.Uint8) if cutlass.const_expr(out.element_type.width == 8) else x
            for x in (cute.local_tile(out, layout.shape, place), tile)
        )
        for index in cutlass.range(cute.arch.lane_idx(), cute.size(layout), 32):
            mine[index] = theirs[index]


@pytest.mark.parametrize("layout", ["row", "column"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_a_callable_object_loads_by_tma(chip, dtype, layout):
    x, out = chip.integers(32, 96, dtype=dtype, layout=layout, most=8), chip.nans(32, 96, dtype=dtype)
    ck.launch(TileCopy(16), x, out, 32)
    assert torch.equal(out.float(), x.float())


@cute.jit
def copy_transposed(x: cute.Tensor, out: cute.Tensor, stream):
    TileCopy(16)(cute.make_tensor(x.iterator, cute.select(x.layout, [1, 0])), out, 32, stream)


def test_a_view_is_held_to_the_alignment_of_its_tensor(simulated):
    x, out = simulated.integers(96, 32), simulated.nans(32, 96)
    ck.launch(copy_transposed, x, out)
    assert torch.equal(out, x.T)
    with pytest.raises(ValueError, match="16 bytes"):
        ck.launch(copy_transposed, simulated.put(x, layout="odd-row"), out)


def test_an_object_compiles_again_only_when_its_attributes_change(simulated, monkeypatch):
    copier, keys, build = TileCopy(16), [], jit.build
    monkeypatch.setattr(jit, "build", lambda key, *rest: keys.append(key) or build(key, *rest))
    for rows, height, kernels in ((16, 32, 1), (16, 64, 1), (32, 64, 2)):
        x, out, copier.rows = simulated.integers(height, 96), simulated.nans(height, 96), rows
        ck.launch(copier, x, out, 32)
        assert torch.equal(out, x) and len(keys) == kernels
        assert simulated.simulator.launches[-1].grid[0] == height // rows
    assert vars(copier) == {"rows": 32}


@pytest.mark.parametrize("layout", ["odd-row", "unaligned"])
def test_tma_is_refused_a_misaligned_tensor_and_plain_stores_are_not(chip, layout):
    x, odd = chip.integers(32, 96), chip.nans(32, 96, layout=layout)
    with pytest.raises(ValueError, match=r"tensor 1 of its 2 to TMA.*16 bytes"):
        ck.launch(TileCopy(16), odd, x, 32)
    ck.launch(TileCopy(16), x, odd, 32)
    assert torch.equal(odd, x)


@cute.kernel
def add_up_one_of(first: cute.Tensor, second: cute.Tensor, which: cutlass.Int32, out: cute.Tensor):
    chosen = first
    if which == 1:
        chosen = second
    pointer, total = chosen.iterator, cutlass.Int32(0)
    for _ in cutlass.range(chosen.shape[0]):
        total += cute.make_tensor(pointer, 1)[0]
        pointer += chosen.stride[0]
    out[0] = total


@cute.jit
def add_up(first: cute.Tensor, second: cute.Tensor, which: cutlass.Int32, out: cute.Tensor, stream):
    add_up_one_of(first, second, which, out).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


def test_a_kernel_may_pick_among_tensors_of_different_layouts_and_step_a_pointer(chip):
    first, second, out = chip.indices([1, 2, 3]), chip.indices([10, 20], layout="spread"), chip.indices([0])
    for which, total in enumerate((6, 30)):
        ck.launch(add_up, first, second, which, out)
        assert out.item() == total


def test_a_launcher_that_cannot_be_called_is_refused(simulated):
    with pytest.raises(TypeError, match="launcher must be"):
        ck.launch("launcher", simulated.indices([0]))


class Signer(Traced):
    """Each CTA of a worker writes, for each tile that it is dealt, the worker's number and its turn."""

    def __init__(self, log, worker):
        self.log, self.worker, self.turn = log, worker, cute.make_rmem_tensor(1, cutlass.Int32)
        self.turn.fill(0)

    def push(self, work):
        place = work.tile.block.m.begin, cute.arch.block_idx_in_cluster()
        self.log[place] = 100 * self.worker.index + self.turn[0]
        self.turn[0] += 1


def deal(scheduler, log, worker):
    space = Dense(Tiling.of(m=1, n=1, k=1), block_of(m=log.shape[0], n=1, k=1))
    scheduler.run(space, worker, Signer(log, worker))


@cute.kernel
def deal_to_pairs(scheduler: cutlass.Constexpr, log: cute.Tensor, tickets: cute.Tensor):
    mailbox = Mailbox(SmemAllocator(), ctas=2)
    publish_barriers(ctas=2)
    deal(scheduler, log, WarpWorker(tickets.iterator.toint(), mailbox, ctas=2))
    mailbox.close()


@cute.jit
def launch_pairs(scheduler: cutlass.Constexpr, log: cute.Tensor, tickets: cute.Tensor, stream):
    kernel = deal_to_pairs(scheduler, log, tickets)
    kernel.launch(grid=(4, 1, 1), block=(32, 1, 1), cluster=(2, 1, 1), stream=stream)


def test_both_ctas_of_a_cluster_get_the_same_tickets(chip):
    tickets = chip.indices([0])
    for _ in range(2):
        log = chip.indices([[-1, -1]] * 23)
        ck.launch(launch_pairs, Dynamic(), log, tickets)
        first, second = log.T.tolist()
        assert first == second and len(set(first) - {-1}) == 23 and tickets.item() == 0


@cute.kernel
def deal_in_order(order: cute.Tensor, log: cute.Tensor):
    deal(InOrder(order), log, WarpWorker())


@cute.jit
def launch_in_order(order: cute.Tensor, log: cute.Tensor, stream):
    deal_in_order(order, log).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


def test_a_scheduler_with_a_tensor_is_constructed_in_the_kernel(chip):
    for order in ([2, 0, 3, 1], [3, 2, 1, 0]):
        log = chip.indices([[-1]] * 4)
        with pytest.raises(
            TypeError, match=r"'order'.*as an argument.*construct the scheduler.*in the kernel"
        ):
            ck.launch(launch_pairs, InOrder(chip.indices(order)), log, chip.indices([0]))
        ck.launch(launch_in_order, chip.indices(order), log)
        assert log[order, 0].tolist() == [0, 1, 2, 3]


@cute.kernel
def mark(x: cute.Tensor, flag):
    x[0] = flag


@cute.jit
def marking(x: cute.Tensor, flag, stream):
    mark(x, flag).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


def test_a_bool_is_a_run_time_value(hopper):
    x = torch.zeros(1, dtype=torch.bool, device=hopper.device)
    for flag in True, False:
        ck.launch(marking, x, flag)
        assert x.item() is flag
