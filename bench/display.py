"""Tables and progress: drawn by rich on a terminal, and as plain text anywhere else."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import rich.box
import rich.console
import rich.progress
import rich.table

T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # these lead and align left; the figures after them align right

    def plain(self) -> str:
        return "\n".join("  ".join(row).rstrip() for row in self._aligned())

    def markdown(self) -> str:
        rule = ["---" if column < self.text_columns else "--:" for column in range(len(self.header))]
        return "\n".join(f"| {' | '.join(row)} |" for row in [self.header, rule, *self.rows])

    def show(self) -> None:
        console = rich.console.Console(markup=False, highlight=False)
        plain = self.plain()
        if not console.is_terminal or len(plain.partition("\n")[0]) > console.width:
            print(f"\n{plain}", flush=True)  # rich would cut figures short to fit the window
            return
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
        for column, title in enumerate(self.header):
            table.add_column(title, justify="left" if column < self.text_columns else "right", no_wrap=True)
        for row in self.rows:
            table.add_row(*row)
        console.line()
        console.print(table)

    def _aligned(self) -> Iterator[list[str]]:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield [
                cell.ljust(width) if column < self.text_columns else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            ]


def progress(items: Sequence[T], activity: str) -> Iterator[T]:
    """Yield `items` under a progress bar, or between two plain lines where there is no terminal."""
    start = time.monotonic()
    if sys.stdout.isatty():
        yield from rich.progress.track(items, activity, transient=True)
    else:
        print(f"{activity}: {len(items)} to do", flush=True)
        yield from items
    print(f"{activity} took {time.monotonic() - start:.0f} s", flush=True)


def figure(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
