"""`check` rejects schedulers with planted faults, and shrinks the problem that shows each."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest
from cutlass import Int32, const_expr
from support.authored import Miscounts

from cute_kernels import schedulers
from cute_kernels.schedulers import ContractError, Product, Scheduler, Work, check, plan
from cute_kernels.schedulers.checker.rules import violations


@dataclass(frozen=True)
class Halves(Scheduler):
    """Cuts each tile of four steps or more in two, with one fault."""

    fault: str | None

    def slots(self, workers, tiles):
        return 2 * tiles - (self.fault == "few slots")

    @cute.jit
    def run(self, space, worker, queue):
        for index in cutlass.range(worker.index, space.tiles, worker.count):
            tile = space.tile(index)
            if tile.depth >= 4:
                for work in self.halves(tile, index):
                    queue.push(work)
            elif tile.depth >= (1 if const_expr(self.fault == "unowned") else 0):
                queue.push(Work.whole(tile))

    def halves(self, tile, index):
        middle, slot = tile.depth // 2, index if self.fault == "reused slot" else 2 * index
        first, second = Work(tile, 0, middle, slot, 0, 2), Work(tile, middle, tile.depth - middle, slot, 1, 2)
        return {
            "gap": (first._replace(k_count=middle - 1), second),
            "overlap": (first._replace(k_count=middle + 1), second),
            "ranks": (first._replace(rank=1), second._replace(rank=0)),
            "peers": (first, second._replace(peers=3)),
            "two slots": (first, second._replace(slot=slot + 1)),
            "past the end": (first, second._replace(k_count=tile.depth)),
            "forged": (first, second._replace(tile=tile._replace(group=tile.group + 1))),
        }.get(self.fault, (first, second))


@dataclass(frozen=True)
class Runaway(Scheduler):
    fault: str

    @cute.jit
    def run(self, space, worker, queue):
        if const_expr(self.fault == "tile"):
            queue.push(Work.whole(space.tile(worker.index)))
        if const_expr(self.fault == "find"):
            space.find(space.cost)
        if const_expr(self.fault == "group"):
            space.group(worker.index - 1)
        if const_expr(self.fault == "pushes"):
            while worker.index < space.tiles:
                queue.push(Work.whole(space.tile(worker.index)))
        if const_expr(self.fault == "spins"):
            while worker.index < space.tiles:
                space.group(worker.index)


@dataclass(frozen=True)
class SkipsAfterAnEmptyGroup(Scheduler):
    @cute.jit
    def run(self, space, worker, queue):
        skip = Int32(0)
        for index in cutlass.range(space.groups):
            group = space.group(index)
            for position in cutlass.range(
                group.first + skip + worker.index, group.first + group.tiles, worker.count
            ):
                queue.push(Work.whole(space.tile(position)))
            skip = Int32(group.tiles == 0)


def report_of(scheduler):
    with pytest.raises(ContractError) as caught:
        check(scheduler)
    return str(caught.value)


@pytest.mark.slow
def test_the_scheduler_that_takes_the_faults_is_sound_without_them():
    check(Halves(None), problems=10)


@pytest.mark.parametrize(
    ("fault", "rule", "smallest"),
    [
        ("gap", "gap: nobody computes K steps [1, 2) of tile 0", "Product(1, 1, 193)"),
        ("overlap", "overlap: K steps [2, 3) of tile 0", "Product(1, 1, 193)"),
        ("reused slot", "reused slot: tiles 0 and 1 both use slot 1", "193)"),
        ("unowned", "unowned tile: nobody gets tile 0, which has K = 0", "Product(1, 1, 0)"),
        ("few slots", "too few slots: tile 0 uses [0, 2), and slots() gives 1", "Product(1, 1, 193)"),
        ("ranks", "have ranks [1, 0]", "Product(1, 1, 193)"),
        ("peers", "give peers as [2, 3]", "Product(1, 1, 193)"),
        ("two slots", "differ in it: [0, 1]", "Product(1, 1, 193)"),
        ("past the end", "out of range: tile 0 has 4 K steps", "Product(1, 1, 193)"),
        ("forged", "unknown tile", "Product(1, 1, 193)"),
    ],
)
@pytest.mark.slow
def test_a_broken_rule_is_named_with_a_smallest_problem(fault, rule, smallest):
    report = report_of(Halves(fault))
    assert rule in report
    assert f"{smallest}, workers=1" in report


@pytest.mark.slow
def test_the_printed_call_reproduces_a_fault_of_ragged_groups_alone():
    call = report_of(SkipsAfterAnEmptyGroup()).partition("Smallest failing call: ")[2]
    assert "Product(1, 1, 0, offs=(0, 1)), workers=1" in call
    result = eval(call, vars(schedulers) | {"SkipsAfterAnEmptyGroup": SkipsAfterAnEmptyGroup})
    assert next(violations(result)).startswith("unowned tile")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("tile", r"in worker 1, the scheduler asks for space.tile\(1\), and the space has 1 tiles"),
        ("find", r"in worker 0, the scheduler asks for space.find\(3\)"),
        ("group", r"in worker 0, the scheduler asks for space.group\(-1\)"),
        ("pushes", "in worker 0, the scheduler pushes without end"),
        ("spins", "worker 0 never ends"),
    ],
)
@pytest.mark.slow
def test_a_runaway_is_reported_and_this_process_lives(fault, words):
    with pytest.raises(ContractError, match=words):
        plan(Runaway(fault), Product(1, 1, 1), workers=2)


def test_a_runaway_is_shrunk_too():
    assert "Product(1, 1, 0), workers=1" in report_of(Runaway("pushes"))


@pytest.mark.parametrize(("error", "words"), [(-1, "draws more tickets"), (1, "the counter is not reset")])
def test_tickets_must_be_announced_exactly(error, words):
    assert words in report_of(Miscounts(error))


def test_a_false_claim_of_batch_invariance_is_caught():
    @dataclass(frozen=True)
    class Boastful(schedulers.StreamK):
        batch_invariant = True

    assert "batch_invariant: tiles of depth" in report_of(Boastful())
