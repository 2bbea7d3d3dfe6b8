"""A tensor in a field of a scheduler is a run-time argument."""

import functools
import gc
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import numpy as np
import pytest
import torch
from support import Case, Size, assert_exact, multiply, reference, streams
from support.authored import Counting, InOrder
from support.compiles import Compiles
from torch.fx.experimental.proxy_tensor import make_fx

import cute_kernels as ck
from cute_kernels.schedulers import ContractError, Product, Scheduler, Tiling, Work, check, mutable, plan

TILE = ck.Config((128, 64, 64), (1, 1), pingpong=False, swap_ab=False)


@dataclass(frozen=True)
class Logging(Scheduler):
    owners: torch.Tensor = mutable()
    visits: torch.Tensor = mutable()

    @cute.jit
    def run(self, space, worker, queue):
        for i in cutlass.range(worker.index, space.tiles, worker.count):
            worker.store(self.owners, i, worker.index + 0.5)
            worker.signal(self.visits, i)
            queue.push(Work.whole(space.tile(i)))


@dataclass(frozen=True)
class Misusing(Scheduler):
    how: str
    constant: torch.Tensor
    written: torch.Tensor = mutable()

    @cute.jit
    def run(self, space, worker, queue):
        if cutlass.const_expr(self.how == "assign"):
            self.written[0] = 1
        elif cutlass.const_expr(self.how == "store"):
            worker.store(self.constant, 0, 1)
        elif cutlass.const_expr(self.how == "read"):
            queue.push(Work.whole(space.tile(self.written[0])))
        elif cutlass.const_expr(self.how == "slice"):
            self.constant[None][0] = 1
        elif cutlass.const_expr(self.how == "len"):
            len(self.constant)
        elif cutlass.const_expr(self.how == "iterate"):
            sum(self.constant)
        else:
            worker.signal(self.written, 0)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_each_call_reads_its_own_tensor_and_compiles_nothing(chip):
    """Three tiles lie above each other. One that the order leaves out keeps its NaN."""
    Case().check(chip, Size(384, 64, 72), scheduler=InOrder(chip.indices([2, 0, 1])))
    with Compiles() as compiles:
        for order, layout in ([1, 1, 1], "packed"), ([0, 2, 2], "spread"), ([2, 1, 1, 9, 9], "packed"):
            call = Case().arguments(chip, Size(384, 64, 72))
            expected = reference(**call)
            for tile in {0, 1, 2} - set(order):
                expected[128 * tile :][:128] = torch.nan
            assert_exact(
                multiply(**call | {"scheduler": InOrder(chip.indices(order, layout=layout))}), expected
            )
    assert compiles.count == 0


def test_groups_and_lists(chip):
    backwards = InOrder(chip.indices([2, 1, 0], torch.int64))
    Case("ragged-m", gather=True).check(chip, Size(200, 64, 72, (133, 133, 185)), scheduler=backwards)
    a, b = [chip.integers(m, 64) for m in (130, 8)], [chip.integers(64, 64, layout="column")] * 2
    results = ck.grouped_gemm(a, b, scheduler=backwards, config=TILE)
    for x, y, result in zip(a, b, results, strict=True):
        assert_exact(result, x.double() @ y.double())


def test_a_cluster_writes_once_to_a_mutable_field(chip):
    owners, visits = chip.nans(5, dtype=torch.float32), chip.indices([0] * 5)
    version, config = visits._version, Case(form="pair-m").config(chip, sm_count=4)
    Case(form="pair-m").check(chip, Size(1100, 72, 72), scheduler=Logging(owners, visits), config=config)
    assert (owners.tolist(), visits.tolist()) == ([0.5, 1.5, 0.5, 1.5, 0.5], [1] * 5)
    assert visits._version > version


def test_a_plan_keeps_no_tensor_alive():
    order = meta(3, dtype=torch.int32)
    with ck.dry_run(compile=False):
        ck.gemm(meta(384, 64), meta(64, 64), scheduler=InOrder(order), config=TILE)
        ck.gemm(meta(384, 64).requires_grad_(), meta(64, 64), scheduler=InOrder(order), config=TILE)
        reference_to_order = weakref.ref(order)
        del order
        gc.collect()
        assert reference_to_order() is None


def test_gradients_and_compiled_graphs(hopper):
    a, b = hopper.integers(256, 64).clone().requires_grad_(), hopper.integers(64, 64, layout="column")

    def product(a, order):
        return ck.gemm(a, b, scheduler=InOrder(order), config=TILE)

    for function in product, torch.compile(product, backend="aot_eager", fullgraph=True):
        result = function(a, hopper.indices([1, 0]))
        assert_exact(result, a.double() @ b.double())
        assert_exact(
            *torch.autograd.grad(result, a, torch.ones_like(result)), b.double().sum(1).expand(256, 64)
        )


def test_a_compiled_graph_reads_each_call_s_tensor_and_refuses_writes(hopper):
    a, b = hopper.integers(256, 64), hopper.integers(64, 64, layout="column")

    @torch.compile(backend="aot_eager", fullgraph=True)
    def product(order, out):
        return ck.gemm(a, b, scheduler=InOrder(order), config=TILE, out=out)

    for tile in 0, 1:
        out = product(hopper.indices([tile, tile]).clone(), hopper.nans(256, 64).clone())
        assert out.view(2, -1).isnan().any(1).tolist() == [tile != 0, tile != 1]
    config = ck.Config(hooks=Counting(hopper.indices([[0, 0]] * 2).clone()))
    with pytest.raises(Exception, match="would not know that the kernel writes to the field 'counts'"):
        torch.compile(lambda: ck.gemm(a, b, config=config), backend="eager", fullgraph=True)()
    for call in lambda: ck.gemm(a, b, config=config), lambda: ck.grouped_gemm([a], [b], config=config):
        with pytest.raises(ValueError, match="would not know that the kernel writes"):
            make_fx(call)()


def test_a_replay_reads_what_the_kernel_before_it_wrote(gpu):
    call = Case().arguments(gpu, Size(384, 64, 72))
    order, wanted = gpu.indices([0, 0, 0]), gpu.indices([0, 0, 0])
    call["scheduler"] = InOrder(order)
    multiply(**call)
    graph = streams.capture(lambda: (call["out"].fill_(torch.nan), order.copy_(wanted + 0), multiply(**call)))
    for tile in range(3):
        wanted.fill_(tile)
        graph.replay()
        assert call["out"].reshape(3, -1).isnan().any(1).tolist() == [x != tile for x in range(3)]


def test_check_and_plan_take_the_product_that_the_data_fits():
    product, order = Product(384, 256, 64), torch.tensor([5, 3, 1, 0, 2, 4], dtype=torch.int32)
    check(InOrder(order), product)
    check(InOrder(order[:3] // 2), product, tiling=Tiling.of(128, 256, 64))
    assert [work.tile.position for work in plan(InOrder(order), product, workers=2).work[0]] == [5, 1, 2]
    for wrong, words in (
        (order // 2, "overlap|unowned"),
        (order + 1, r"space.tile\(6\)"),
        (order[:5], "index 5 is outside the field 'order' of InOrder"),
    ):
        with pytest.raises(ContractError, match=words):
            check(InOrder(wrong), product)
    with pytest.raises(ValueError, match="pass the Product that it fits"):
        check(InOrder(order))


@pytest.mark.parametrize(
    ("order", "config", "error", "words"),
    [
        (torch.zeros(1, dtype=torch.int32), None, ValueError, "fits one tiling"),
        (torch.zeros(1, dtype=torch.int32), ck.Config(tile=(128, 64, 64)), ValueError, "cluster="),
        (np.zeros(1, np.int32), TILE, TypeError, "must be a torch tensor"),
        (torch.zeros(1, dtype=torch.float64), TILE, TypeError, "not float64"),
        (torch.tensor(0), TILE, ValueError, "at least one dimension"),
        (meta(1, dtype=torch.int32), TILE, ValueError, "is on meta, and must be on cpu"),
    ],
)
def test_a_wrong_field_is_named(order, config, error, words):
    a = torch.ones(64, 64, dtype=torch.bfloat16)
    with ck.sim.simulate("sm_90a"), pytest.raises(error, match=f"field 'order' of InOrder.*{words}"):
        ck.gemm(a, a.mT, scheduler=InOrder(order), config=config)


def test_a_field_may_not_share_memory_with_what_is_written():
    a, out = torch.ones(2, 64, 64, dtype=torch.bfloat16)
    with ck.sim.simulate("sm_90a"):
        with pytest.raises(ValueError, match="'order' of InOrder shares memory with out"):
            ck.gemm(a, a.mT, out=out, scheduler=InOrder(out[0].view(torch.int32)), config=TILE)
        with pytest.raises(ValueError, match="a shares memory with a mutable field"):
            ck.gemm(a, a.mT, config=ck.Config((128, 64, 64), (1, 1), hooks=Counting(a.view(torch.int32))))
        counting = ck.Config((128, 64, 64), (1, 1), hooks=Counting(out.view(torch.int32)))
        with pytest.raises(ValueError, match=r"b\[1\] shares memory with a mutable field"):
            ck.grouped_gemm([a, a], [a.mT, out.mT], config=counting)
        added = ck.epilogues.add_residual(residual=out, squares=torch.empty(64))
        with pytest.raises(ValueError, match=r"residual of epilogue\[0\] shares memory with a mutable field"):
            ck.gemm(a, a.mT, config=counting, epilogue=added)
    assert a.eq(1).all() and out.eq(1).all()


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ("assign", ValueError, "every lane would write"),
        ("store", ValueError, r"declare it `= mutable\(\)`"),
        ("read", ValueError, "might read different values"),
        ("slice", ValueError, "every lane would write"),
        ("len", TypeError, r"read it as .shape\[0\]"),
        ("iterate", TypeError, "loop with cutlass.range"),
        ("signal", TypeError, "takes int32 flags"),
    ],
)
def test_a_wrong_access_does_not_compile(how, error, words):
    scheduler = Misusing(how, torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int64))
    with pytest.raises(error, match=words):
        check(scheduler, Product(64, 64, 64))
    with ck.dry_run(), pytest.raises(error, match=words):
        ck.gemm(meta(64, 64), meta(64, 64), scheduler=scheduler, config=TILE)


def test_the_host_sees_a_field_s_shape_and_not_its_values():
    @dataclass(frozen=True)
    class Peeking(InOrder):
        def slots(self, workers, tiles):
            return len(self.order) + int(self.order[0])

    with ck.dry_run(compile=False), pytest.raises(ValueError, match="the host sees only the shape"):
        ck.gemm(meta(64, 64), meta(64, 64), scheduler=Peeking(torch.ones(1, dtype=torch.int32)), config=TILE)


@dataclass(frozen=True)
class Measured(InOrder):
    def __post_init__(self):
        object.__setattr__(self, "length", len(self.order))


@dataclass(frozen=True)
class Uncompared(InOrder):
    order: torch.Tensor = field(compare=False)


@dataclass(frozen=True, eq=False)
class Unequal(InOrder):
    length: int = 0


@dataclass(frozen=True)
class Simplified(InOrder):
    def for_depth(self, depth):
        return ck.schedulers.Persistent()


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Measured, "its attribute 'length' must be a field too"),
        (Uncompared, "leave out eq=False and compare=False"),
        (Unequal, "leave out eq=False and compare=False"),
        (Simplified, "for_depth must keep every tensor field"),
    ],
)
def test_a_scheduler_that_could_get_another_s_kernel_or_tensors_is_refused(kind, words):
    with ck.dry_run(compile=False), pytest.raises((TypeError, ValueError), match=words):
        ck.gemm(meta(64, 64), meta(64, 64), scheduler=kind(meta(1, dtype=torch.int32)), config=TILE)


def test_a_cached_property_does_not_carry_a_length_into_the_kernel():
    @dataclass(frozen=True)
    class Cached(InOrder):
        @functools.cached_property
        def lookahead(self):
            return len(self.order)

    with ck.dry_run(), pytest.raises(ValueError, match="is a run-time value, so no constant"):
        ck.gemm(meta(64, 64), meta(64, 64), scheduler=Cached(meta(1, dtype=torch.int32)), config=TILE)


def test_a_choice_s_description_of_a_tensor_cannot_be_launched():
    a = torch.ones(64, 64, dtype=torch.bfloat16)
    with ck.dry_run(compile=False) as choices:
        ck.gemm(meta(64, 64), meta(64, 64), scheduler=InOrder(meta(1, dtype=torch.int32)), config=TILE)
    with ck.sim.simulate("sm_90a"), pytest.raises(ValueError, match="only describe their tensors"):
        ck.gemm(a, a.mT, scheduler=choices[0].scheduler, config=TILE)


@dataclass(frozen=True)
class Table:
    rows: torch.Tensor

    def __post_init__(self):
        assert self.rows.min() >= 0


class Tables(NamedTuple):
    table: Table
    row: int


@dataclass(frozen=True)
class Nested(Scheduler):
    tables: Tables

    @cute.jit
    def run(self, space, worker, queue):
        InOrder(self.tables.table.rows[self.tables.row, None]).run(space, worker, queue)


def test_an_operator_keeps_a_field_s_records_and_calls_none_of_their_constructors(hopper):
    a, b = hopper.integers(256, 64).clone().requires_grad_(), hopper.integers(64, 64, layout="column")
    scheduler = Nested(Tables(Table(hopper.indices([[9, 9], [1, 0]]).clone()), 1))

    def product(a):
        return ck.gemm(a, b, scheduler=scheduler, config=TILE)

    for function in product, torch.compile(product, backend="aot_eager", fullgraph=True):
        assert_exact(function(a), a.double() @ b.double())
