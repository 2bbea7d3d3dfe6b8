"""Tables and progress: with rules and bars on a terminal, and as plain text anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import rich.box
import rich.console
import rich.progress
import rich.table

from cute_kernels.bench.render import text

T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # these lead and align left; the figures after them align right
    ends_in_text: bool = False

    def markdown(self) -> str:
        rule = ["---" if self._is_text(column) else "--:" for column in range(len(self.header))]
        header, *rows = self._cells(text.markdown)
        return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])

    def show(self) -> None:
        # In a window of its real size, rich would cut figures short to fit.
        console = rich.console.Console(markup=False, emoji=False, highlight=False, width=10**6, height=1)
        box = rich.box.SIMPLE_HEAD if console.is_terminal else None
        table = rich.table.Table(box=box, show_edge=False, pad_edge=False, padding=(0, 1 if box else 2, 0, 0))
        header, *rows = self._cells(text.printable)
        for column, title in enumerate(header):
            table.add_column(title, justify="left" if self._is_text(column) else "right", no_wrap=True)
        for row in rows:
            table.add_row(*row)
        console.line()
        with console.capture() as capture:
            console.print(table)
        print(*map(str.rstrip, capture.get().splitlines()), sep="\n", flush=True)  # rich pads the last column

    def _is_text(self, column: int) -> bool:
        return column < self.text_columns or (self.ends_in_text and column == len(self.header) - 1)

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [list(map(escape, row)) for row in [self.header, *self.rows]]


def say(*lines: str, end: str = "\n") -> None:
    """Print lines that may hold a user's text."""
    print(*map(text.printable, lines), sep="\n", end=end, flush=True)


def complain(message: str) -> None:
    print(f"cute-bench: {text.printable(message)}", file=sys.stderr)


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
