"""Show how schedulers would deal a problem's tiles to the SMs. It needs no GPU."""

import argparse
import itertools
from pathlib import Path

from cute_kernels import schedulers
from cute_kernels.bench.commands import options
from cute_kernels.bench.precompile import Request, describe
from cute_kernels.bench.render import timeline
from cute_kernels.bench.render.display import Table, complain, figure, say
from cute_kernels.bench.render.timeline import Panel
from cute_kernels.bench.scheduler_specs import AUTO, blaming
from cute_kernels.bench.suites.cases import Case
from cute_kernels.heuristics.choice import Choice
from cute_kernels.schedulers import ContractError, Plan, Product
from cute_kernels.schedulers.checker.rules import violations
from cute_kernels.user_files import files

HEADER = ["scheduler", "workers", "tiles", "waves", "split tiles", "longest, K steps", "balance", "SMs busy"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_kernel(parser)
    options.add_target(parser)
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw each SM's work, for one case")


def run(args: argparse.Namespace) -> int:
    cases, specs = options.selected_cases(args), options.selected_schedulers(args)
    target, config = options.selected_target(args), options.selected_config(args)
    if args.svg and len(cases) > 1:
        raise ValueError(f"--svg draws one case, and {len(cases)} are selected")
    for case in cases:
        title = f"{case.name} on {target.sm_count} SMs of {target.arch}"
        say(title)
        panels = []
        try:
            for spec in specs:
                with blaming(spec):
                    panels.append(panel_of(Request(case, target, spec, config)))
        except ContractError as error:
            complain(f"the scheduler breaks its contract: {error}")
            return 1
        Table(HEADER, [_row(panel, target.sm_count) for panel in panels]).show()
        say()
        if args.svg:
            files.write(args.svg, timeline.draw(title, panels, target.sm_count))
    return 0


def panel_of(request: Request) -> Panel:
    """Say what the library chooses for a request, and plan it."""
    choice, *others = request.launches()
    if others:
        raise ValueError(f"{request.case.name} takes {1 + len(others)} launches, and a plan shows one")
    say(f"  {request.scheduler}: {describe(choice.config, choice.scheduler)}; {choice.reason}")
    plan = _checked_plan(request.case, choice)
    name = type(choice.scheduler).__name__ if request.scheduler == AUTO else request.scheduler
    return Panel(name.rpartition(".py:")[2], plan, choice.spec.tile, choice.spec.ctas)


def _checked_plan(case: Case, choice: Choice) -> Plan:
    plan = schedulers.plan(choice.scheduler, _product(case, choice), choice.workers, choice.tiling)
    if rule := next(violations(plan), None):
        raise ContractError(rule)
    return plan


def _product(case: Case, choice: Choice) -> Product:
    if case.op == "list":
        return Product(shapes=case.problems)
    shape = choice.problem.shape
    if shape.ragged is None:
        return Product(shape.m, shape.n, shape.k)
    return Product(shape.m, shape.n, shape.k, offs=list(itertools.accumulate(case.sizes)), axis=shape.ragged)


def _row(panel: Panel, sm_count: int) -> list[str]:
    plan = panel.plan
    cells = len(plan.work), len(plan.tiles), figure(plan.waves, 2), plan.split_tiles, max(plan.loads)
    return [panel.name, *map(str, cells), f"{plan.balance:.0%}", f"{panel.busy(sm_count):.0%}"]
