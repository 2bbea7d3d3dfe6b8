"""A large plan is made, or refused with its limit. Size alone never breaks the contract."""

import itertools
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest

from cute_kernels.frontend import shapes
from cute_kernels.schedulers import (
    ContractError,
    Dynamic,
    Persistent,
    Product,
    Scheduler,
    SplitK,
    Work,
    check,
    plan,
)
from cute_kernels.schedulers.checker.rules import violations

ONE_TILE = Product(1, 1, 1)


@dataclass(frozen=True)
class Plodding(Scheduler):
    """Right, and slow among many groups: it looks each tile up among all of them."""

    @cute.jit
    def run(self, space, worker, queue):
        for position in cutlass.range(worker.index, space.tiles, worker.count):
            for index in cutlass.range(space.groups):
                group = space.group(index)
                if (group.first <= position) & (position < group.first + group.tiles):
                    queue.push(Work.whole(space.tile(position)))


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda: plan(Persistent(), Product(2**17, 2**17, 64), 132), 2**18),
        (lambda: plan(Persistent(), Product(2**20, 1, 1, offs=range(1, 2**20 + 1)), 132), 2**18),
        (lambda: plan(Persistent(), Product(2**30, 2**30, 1), 4), 2**31 - 2**16),
        (lambda: plan(Persistent(), ONE_TILE, 4097), 4096),
        (lambda: plan(Persistent(band=2**32), ONE_TILE, 1), 2**30),
        (lambda: plan(SplitK(2**30), ONE_TILE, 1), 2**20),
        (lambda: plan(Dynamic(), Product(128 * 2**14, 1, 1), 1), 2**28),
        (lambda: Product(1, 1, 1, batch=2**20 + 1), shapes.MOST_GROUPS),
        (lambda: Product(1, 1, 1, counts=itertools.repeat(1, 2**20 + 1)), shapes.MOST_GROUPS),
        (lambda: Product(1, 1, 2**31 - 1), shapes.MOST_EXTENT),
    ],
    ids=["tiles", "full groups", "cost", "workers", "band", "slots", "tickets", "batch", "groups", "extent"],
)
@pytest.mark.slow
def test_what_is_too_large_is_refused_with_the_limit(call, limit):
    with pytest.raises(ValueError, match=rf"(limit is|from 0 to) {limit}\b"):
        call()


def test_the_most_groups_are_planned():
    offs = [index >> 10 for index in range(1, shapes.MOST_GROUPS + 1)]
    result = plan(Persistent(), Product(1024, 1, 1, offs=offs), workers=2)
    assert len(result.tiles) == 1024 and list(violations(result)) == []


def test_a_right_scheduler_that_runs_out_of_time_has_broken_no_contract(monkeypatch):
    product = Product(2**15, 1, 1, offs=range(1, 2**15 + 1))
    monkeypatch.setattr("cute_kernels.schedulers.checker.limits.MOST_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"the limit of 0\.1 CPU seconds"):
        plan(Plodding(), product, workers=1)


def test_check_draws_its_problems_as_it_goes():
    @dataclass(frozen=True)
    class Idle(Scheduler):
        @cute.jit
        def run(self, space, worker, queue):
            pass

    with pytest.raises(ContractError, match="unowned tile"):
        check(Idle(), problems=10**12)
