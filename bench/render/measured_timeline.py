"""Measured launches beside their plans, as an SVG: a row for each scheduler, and a line for each SM."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cute_kernels.bench.render.chart import FAINT, INK, text
from cute_kernels.bench.render.timeline import COLOURS, IDLE, Panel
from cute_kernels.schedulers import TILE_CHARGE, Work
from cute_kernels.tracing import Trace

LEFT, PLANNED, GAP, MEASURED, RIGHT = 58, 290, 30, 490, 22  # the widths, from left to right
TOP, HEADING, HEIGHT, AXIS = 72, 50, 264, 38  # and the heights, of which each row has the last three
WIDTH = LEFT + PLANNED + GAP + MEASURED + RIGHT
PHASE_COLOURS = {"load": "#a9b1ba", "join": INK, "store": "#f5c400"}
_MARGIN = 1.03  # an axis's length, over that of the longest launch


@dataclass(frozen=True)
class Measured:
    panel: Panel
    trace: Trace


class _Bar(NamedTuple):
    line: int
    begin: float
    end: float
    colour: str


def draw(title: str, launches: Sequence[Measured], sm_count: int) -> str:
    row = HEADING + HEIGHT + AXIS
    height = TOP + len(launches) * row
    gflop = _MARGIN * (max(each.panel.longest for each in launches) or 1)
    us = _MARGIN * (max(each.trace.length for each in launches) or 1) / 1e3
    shapes = [
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="white"/>',
        text(20, 26, title, size=16),
        *_legend(),
    ]
    for index, launch in enumerate(launches):
        panel, trace, top = launch.panel, launch.trace, TOP + index * row + HEADING
        shares = trace.shares(sm_count)
        plan = f"Planned: {len(panel.plan.tiles)} tiles, {panel.plan.split_tiles} split"
        spent = f"the SMs multiply for {shares['multiply']:.0%} of it, and idle for {shares['idle']:.0%}"
        shapes += [
            f'<g font-weight="bold">{text(LEFT, top - 32, panel.name, size=15)}</g>',
            text(LEFT - 8, top + 5, "SM 0", anchor="end", colour=FAINT, size=11),
            text(LEFT - 8, top + HEIGHT - 5, str(sm_count - 1), anchor="end", colour=FAINT, size=11),
            f'<g transform="translate({LEFT} {top})">',
            *_frame(plan, PLANNED, gflop, "GFLOP"),
            *_paths(_planned(panel), PLANNED / gflop, sm_count),
            _finish(panel.longest * PLANNED / gflop),
            f'</g><g transform="translate({LEFT + PLANNED + GAP} {top})">',
            *_frame(f"Measured: {trace.length / 1e3:.1f} µs; {spent}", MEASURED, us, "µs"),
            *_paths(_measured(launch), MEASURED / us, sm_count),
            _finish(trace.length / 1e3 * MEASURED / us),
            "</g>",
        ]
    frame = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


def _legend() -> Iterator[str]:
    whole, split = zip(*COLOURS[:4], strict=True)
    keys = [
        (20, whole, "multiply, by group"),
        (192, split, "multiply a split of a tile"),
        (392, [PHASE_COLOURS["load"]], "wait for loads"),
        (512, [PHASE_COLOURS["join"]], "join splits"),
        (610, [PHASE_COLOURS["store"]], "store"),
        (682, [IDLE], "idle"),
    ]
    for x, colours, meaning in keys:
        width = 8 if len(colours) > 1 else 12
        for index, colour in enumerate(colours):
            yield f'<rect x="{x + index * width}" y="48" width="{width}" height="12" fill="{colour}"/>'
        yield text(x + len(colours) * width + 6, 54, meaning, colour=FAINT, size=12)


def _frame(caption: str, width: int, extent: float, unit: str) -> Iterator[str]:
    yield text(0, -12, caption, colour=FAINT, size=12)
    yield f'<rect width="{width}" height="{HEIGHT}" fill="{IDLE}"/>'
    least = 60 * extent / width  # between two ticks
    decade = 10 ** math.floor(math.log10(least))
    step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= least)
    for tick in range(int(extent / step) + 1):
        x, label = round(tick * step * width / extent, 1), f"{tick * step:g}" if tick else f"0 {unit}"
        yield f'<path d="M{x} 0v{HEIGHT + 4}" stroke="#d0d7de"/>'
        yield text(x, HEIGHT + 14, label, anchor="middle" if tick else "start", colour=FAINT, size=11)


def _finish(x: float) -> str:
    return f'<path d="M{x + 0.5:.1f} 0v{HEIGHT}" stroke="{FAINT}" stroke-dasharray="3 3"/>'


def _paths(bars: Iterable[_Bar], scale: float, sm_count: int) -> Iterator[str]:
    """One path for each colour, which takes a quarter of the bytes that a rectangle for each bar would."""
    pitch, strokes = HEIGHT / sm_count, defaultdict(list)
    for line, begin, end, colour in bars:
        gap = 0 if colour in PHASE_COLOURS.values() else min(0.5, (end - begin) * scale / 4)  # between tiles
        left, right = round(begin * scale, 1), round(end * scale - gap, 1)
        if right > left:
            strokes[colour].append(f"M{left:g} {round((line + 0.5) * pitch, 1):g}H{right:g}")
    thickness = pitch if pitch < 4 else pitch - 1  # a gap between thin lines would shimmer
    for colour, parts in strokes.items():
        yield f'<path stroke="{colour}" stroke-width="{thickness:.2f}" d="{"".join(parts)}"/>'


def _planned(panel: Panel) -> Iterator[_Bar]:
    """What a tile costs beyond its K steps has the colour of a store."""
    for worker, records in enumerate(panel.plan.work):
        begin = 0.0
        for work in records:
            middle = begin + work.k_count * panel.step
            end = middle + TILE_CHARGE * panel.step
            for line in range(worker * panel.ctas, (worker + 1) * panel.ctas):
                yield _Bar(line, begin, middle, _colour(work))
                yield _Bar(line, middle, end, PHASE_COLOURS["store"])
            begin = end


def _measured(launch: Measured) -> Iterator[_Bar]:
    for sm, line in _lines(launch).items():
        for phase, begin, end, record in launch.trace.flattened(sm):
            yield _Bar(line, begin / 1e3, end / 1e3, PHASE_COLOURS.get(phase) or _colour(record.work))


def _lines(launch: Measured) -> dict[int, int]:
    """Each SM goes on the line of the worker whose first record it began with, if the plan has one."""
    ctas = launch.panel.ctas
    workers = {records[0]: worker for worker, records in enumerate(launch.panel.plan.work) if records}
    lines: dict[int, int] = {}
    for record in launch.trace.records:
        if record.turn == 0 and record.work in workers:
            lines.setdefault(record.sm, workers[record.work] * ctas + record.cta % ctas)
    taken = set(lines.values())
    free = (line for line in itertools.count() if line not in taken)
    return {sm: lines[sm] if sm in lines else next(free) for sm in launch.trace.intervals}


def _colour(work: Work) -> str:
    return COLOURS[work.tile.group % len(COLOURS)][work.peers > 1]
