"""An author's mistake that only shows on the device fails an assert there, which names the rule."""

import functools
import sys
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest
from support import Case, Size, multiply
from support.authored import Counting, InOrder, Listed, Miscounts, Sparse, Waiting
from support.fatal import assert_fails_on_the_gpu, call_on_the_gpu

import cute_kernels as ck
from cute_kernels.schedulers import Dense, Dynamic, Persistent, Scheduler, SplitK, Work


@dataclass(frozen=True)
class Slotted(SplitK):
    room: int = 0

    def slots(self, workers, tiles):
        return self.room


@dataclass(frozen=True)
class Short(Scheduler):
    @cute.jit
    def run(self, space, worker, queue):
        for index in cutlass.range(worker.index, space.tiles, worker.count):
            tile = space.tile(index)
            queue.push(Work(tile, 0, tile.depth - 1, 0, 0, 1))


class Surplus(Dense):
    def count(self):
        return 4


class Uncounted(Listed):
    def count(self):
        return self.entries[0, 0]

    k_steps = Dense.k_steps


class Counted(Sparse):
    def build(self, *product):
        return Uncounted(self.entries, *product)


def product(chip, scheduler=None, **fields):
    """Of three tiles, each two steps deep."""
    call = Case().arguments(chip, Size(384, 64, 128)) | {"config": Case().config(chip, **fields)}
    multiply(**call | {"scheduler": scheduler or call["scheduler"]})


def under(scheduler):
    return functools.partial(product, scheduler=scheduler)


MISTAKES = {
    "no slots": (under(Slotted(2)), r"cuts a tile into 2 splits, but its slots\(\) is 0"),
    "few slots": (under(Slotted(2, room=5)), r"need 6 slots, and the scheduler's slots\(\) gives 5"),
    "short": (under(Short()), "a record of 1 K steps does not fit its tile of 2"),
    "high draws": (under(Miscounts(1)), "the workers draw only 6 tickets"),
    "low draws": (under(Miscounts(-4)), "more tickets than the 2 that they announce"),
    "tile": (lambda chip: product(chip, InOrder(chip.indices([0, 3, 1]))), r"space.tile\(3\)"),
    "index": (
        lambda chip: product(chip, InOrder(chip.indices([0, 1]))),
        "index 2 is outside the field 'order'",
    ),
    "place": (lambda chip: product(chip, space=Sparse(chip.indices([[-1, 0, 0, 2]]))), "outside the product"),
    "bound": (
        lambda chip: product(chip, space=Sparse(chip.indices([[0, 0, 0, 2]] * 4))),
        r"has 4 tiles, and its bound\(\) allows 3",
    ),
    "count": (lambda chip: product(chip, space=Counted(chip.indices([[-1, 0]]))), "has -1 tiles"),
    "position": (
        lambda chip: product(chip, space=Surplus, hooks=Counting(chip.indices([[0, 0]] * 4))),
        "position, here 3, to be below the product's 3 tiles",
    ),
    "wait": (
        lambda chip: product(chip, hooks=Waiting(chip.indices([1]), seconds=0.5)),
        "a wait for the field 'flags' of Waiting ran out of time: the flag is 1, and was to reach 2",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_simulator_raises_and_the_next_call_is_right(simulated, name):
    make, message = MISTAKES[name]
    with pytest.raises(ck.sim.DeviceAssertError, match=message):
        make(simulated)
    Case().check(simulated, Size(384, 64, 128), scheduler=Dynamic())


@dataclass(frozen=True)
class Hybrid(Scheduler):
    @cute.jit
    def run(self, space, worker, queue):
        if space.alike == 0:
            Persistent().run(space, worker, queue)
        else:
            Dynamic().run(space, worker, queue)


def test_the_audit_of_draws_has_its_counter_when_the_compiler_drops_them_all(hopper):
    Case().check(hopper, Size(384, 64, 128), scheduler=Hybrid())


@pytest.mark.parametrize("name", ["no slots", "high draws", "low draws", "index", "wait"])
def test_a_gpu_fails_and_says_why(gpu, name):
    assert_fails_on_the_gpu(__file__, [name], MISTAKES[name][1])


if __name__ == "__main__":
    call_on_the_gpu(MISTAKES[sys.argv[1]][0])
