"""What the benchmark does where there is no GPU: run a small product on both simulated chips."""

from collections.abc import Mapping
from typing import Any

import cute_kernels as ck
from cute_kernels.bench import contender
from cute_kernels.bench.operands import Reference, call_library, make_operands
from cute_kernels.bench.render.display import say
from cute_kernels.bench.render.text import explain
from cute_kernels.bench.suites.cases import Case

SCHEDULERS = ("Persistent", "StreamK")
CHIPS = {"sm_90a": "Hopper", "sm_100a": "Blackwell"}
SM_COUNT = 4
CASE = Case("small-forward", "simulated", "forward", "bf16", n=64, k=512, sizes=(70, 0, 131, 1))


def check(schedulers: Mapping[str, Any], config: ck.Config | None) -> int:
    """Compile, run and check each scheduler's kernel for each chip. The status is 1 if any fails."""
    say(f"No GPU found. Simulating groups of {CASE.sizes} rows, with N = {CASE.n} and K = {CASE.k}.")
    operands = make_operands(CASE, "cpu")
    reference = Reference(CASE, operands)
    failed = False
    for arch, chip in CHIPS.items():
        for spec, scheduler in schedulers.items():
            say(f"  {chip} ({arch}), {spec}: ", end="")
            try:
                with ck.sim.simulate(arch, sm_count=SM_COUNT):
                    output = call_library(CASE, operands, scheduler=scheduler, config=config)
                contender.check(reference, output)
                say("compiled, ran, and matches the fp32 product")
            except Exception as error:
                say(f"FAILED, {explain(error)}")
                failed = True
    say("Nothing was timed: that needs a Hopper or Blackwell GPU.")
    return int(failed)
