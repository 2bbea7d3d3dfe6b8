"""Plans side by side as an SVG: a line for each SM, with its work records from left to right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cute_kernels.bench.render.chart import FAINT, INK, text
from cute_kernels.schedulers import TILE_CHARGE, Plan

PANEL, GAP, LEFT, TOP, BOTTOM = 390, 34, 62, 104, 50
HEIGHT = 330  # of all SMs together
IDLE = "#f1f3f5"
# For each group in turn: the colour of a whole tile, and the paler one of a split.
COLOURS = [
    ("#2f6fbf", "#86b3e8"),
    ("#d9730d", "#f3b678"),
    ("#2b8a5e", "#83c9a8"),
    ("#8250c4", "#bda0e6"),
    ("#c2435a", "#e99ba9"),
    ("#15858f", "#7cc8cf"),
]


@dataclass(frozen=True)
class Panel:
    name: str
    plan: Plan
    tile: tuple[int, int, int]  # of one CTA
    ctas: int  # in a worker

    @property
    def step(self) -> float:
        """One SM's GFLOP in a K step: the unit that lets panels with different tiles share a scale."""
        m, n, k = self.tile
        return 2e-9 * m * n * k

    @property
    def longest(self) -> float:
        return max(self.plan.loads) * self.step

    def busy(self, sm_count: int) -> float:
        """The share of all SMs' time that is spent on work, counting those that get no worker."""
        return self.plan.balance * len(self.plan.work) * self.ctas / sm_count


def draw(title: str, panels: Sequence[Panel], sm_count: int) -> str:
    width, height = LEFT + max(len(panels), 2) * (PANEL + GAP) - GAP + 20, TOP + HEIGHT + BOTTOM
    scale = PANEL / (max(panel.longest for panel in panels) or 1)
    legend = "A line is a cluster's work, in order. Colour: group. Pale: part of a split tile. Grey: idle."
    shapes = [
        f'<rect width="{width}" height="{height}" rx="6" fill="white"/>',
        text(20, 24, title, size=16),
        text(20, 46, legend, colour=FAINT),
        text(LEFT - 8, TOP + 5, "SM 0", anchor="end", colour=FAINT, size=12),
        text(LEFT - 8, TOP + HEIGHT - 6, str(sm_count - 1), anchor="end", colour=FAINT, size=12),
    ]
    for index, panel in enumerate(panels):
        shapes.append(f'<g transform="translate({LEFT + index * (PANEL + GAP)} {TOP})">')
        shapes += [*_frame(panel, sm_count), *_records(panel, scale, HEIGHT / sm_count)]
        shapes += [*_finish(panel, scale), "</g>"]
    frame = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


def _frame(panel: Panel, sm_count: int) -> Iterator[str]:
    plan = panel.plan
    figures = (
        f"{len(plan.tiles)} tiles, {plan.split_tiles} split; the SMs are {panel.busy(sm_count):.0%} busy"
    )
    yield text(0, -30, panel.name, size=15)
    yield text(0, -12, figures, colour=FAINT, size=12)
    yield f'<rect width="{PANEL}" height="{HEIGHT}" fill="{IDLE}"/>'


def _records(panel: Panel, scale: float, line: float) -> Iterator[str]:
    pitch = line * panel.ctas
    for worker, records in enumerate(panel.plan.work):
        x = 0.0
        for work in records:
            length = (work.k_count + TILE_CHARGE) * panel.step * scale
            size = f'width="{length - min(1, length / 4):.2f}" height="{pitch - min(1, pitch / 5):.2f}"'
            fill = COLOURS[work.tile.group % len(COLOURS)][work.peers > 1]
            yield f'<rect x="{x:.2f}" y="{worker * pitch:.2f}" {size} fill="{fill}"/>'
            x += length


def _finish(panel: Panel, scale: float) -> Iterator[str]:
    x = round(panel.longest * scale, 1)
    yield f'<line x1="{x}" x2="{x}" y1="0" y2="{HEIGHT + 8}" stroke="{INK}"/>'
    label = f"busiest SM: {panel.longest:.3g} GFLOP"
    yield text(x, HEIGHT + 22, label, anchor="end" if x > PANEL / 2 else "start", size=12)
