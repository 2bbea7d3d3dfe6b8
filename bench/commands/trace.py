"""Measure when each SM loads, multiplies, joins and stores each tile of one launch."""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path

import cute_kernels as ck
from cute_kernels.bench import contender, timing
from cute_kernels.bench.commands import options
from cute_kernels.bench.commands.plan import panel_of
from cute_kernels.bench.contender import Race, WrongResult
from cute_kernels.bench.operands import Output, call_library
from cute_kernels.bench.precompile import Request
from cute_kernels.bench.render import measured_timeline
from cute_kernels.bench.render.display import Table, complain, figure, say
from cute_kernels.bench.render.measured_timeline import Measured
from cute_kernels.bench.scheduler_specs import blaming
from cute_kernels.bench.target import CompileTarget
from cute_kernels.schedulers import ContractError
from cute_kernels.tracing import PHASES, Recorder, save_perfetto
from cute_kernels.tracing.recorder import MOST_RECORDS
from cute_kernels.user_files import files

HEADER = ["scheduler", *PHASES, "idle", "first SM ends", "last SM ends", "call", "traced call"]
WARM_UP_CALLS = 8  # at least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_kernel(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write a trace for Perfetto, for one case")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw it beside the plan, for one case")


def run(args: argparse.Namespace) -> int:
    cases, specs = options.selected_cases(args), options.selected_schedulers(args)
    config = options.selected_config(args)
    if (args.json or args.svg) and len(cases) > 1:
        raise ValueError(f"--json and --svg show one case, and {len(cases)} are selected")
    target = CompileTarget.present()
    target.require_room_for(cases)
    for case in cases:
        say(title := f"{case.name} on {target.name}")
        race, rows, launches = Race(case, timing.CudaClock()), [], []
        for spec in specs:
            try:
                with blaming(spec):
                    launch, output, times = _measure(race, Request(case, target, spec, config))
                contender.check(race.reference, output)
            except (ContractError, WrongResult) as error:
                complain(f"{spec} failed: {error}")
                return 1
            launches.append(launch)
            rows.append(_row(launch, times, target.sm_count))
        Table(HEADER, rows).show()
        say("", "Shares are of all SMs' time until the last SM ends. Times are in microseconds.")
        if args.json:
            save_perfetto(args.json, {spec: x.trace for spec, x in zip(specs, launches, strict=True)})
        if args.svg:
            files.write(args.svg, measured_timeline.draw(title, launches, target.sm_count))
    return 0


def _measure(race: Race, request: Request) -> tuple[Measured, Output, dict[str, float]]:
    """A launch, its result, and the microseconds of a call with and without tracing."""
    panel, device = panel_of(request), race.reference.parts[0].device
    # A worker that draws tickets may get more records than it does in the plan.
    room = min(4 * max(map(len, panel.plan.work)) + 16, MOST_RECORDS)
    recorder, spare = Recorder.on(device, room), Recorder.on(device, room)
    rotation = _calls(race, request, spare)
    times = timing.median_times(race.clock, {"plain": _calls(race, request, None), "traced": rotation})

    # The launch ends a graph, whose others warm the GPU up and push its inputs out of the L2.
    warm_up, call = rotation * math.ceil(WARM_UP_CALLS / len(rotation)), _calls(race, request, recorder)[0]
    outputs = []
    graph = race.clock.capture([*warm_up, lambda: outputs.append(call())], 1)
    race.clock.replay(graph, 1)  # the first replay uploads the graph
    recorder.clear()
    race.clock.pause(timing.STANDARD.pause_seconds)
    race.clock.replay(graph, 1)
    return Measured(panel, recorder.read()), outputs[-1], times


def _calls(race: Race, request: Request, hooks: Recorder | None) -> list[Callable[[], Output]]:
    """One for each input set."""
    given = request.options() | {"config": dataclasses.replace(request.config or ck.Config(), hooks=hooks)}
    return [functools.partial(call_library, race.case, operands, **given) for operands in race.sets]


def _row(launch: Measured, times: dict[str, float], sm_count: int) -> list[str]:
    trace = launch.trace
    shares = [f"{share:.1%}" for share in trace.shares(sm_count).values()]
    spans = min(trace.ends.values()) / 1e3, trace.length / 1e3, times["plain"], times["traced"]
    return [launch.panel.name, *shares, *map(figure, spans)]
