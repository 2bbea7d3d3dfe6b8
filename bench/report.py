"""Print recorded results as Markdown, and draw their chart."""

import argparse
from pathlib import Path

from cute_kernels.bench import chart, tables
from cute_kernels.bench.results import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="a file written by --json")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw the speed-ups here")


def run(args: argparse.Namespace) -> int:
    record = Run.load(args.results)
    if args.svg:
        args.svg.write_text(chart.draw(record), encoding="utf-8")
    print(markdown(record))
    return 0


def markdown(record: Run) -> str:
    setup = record.setup
    versions = [f"{package} {version}" for package, version in setup["versions"].items()]
    blocks = [
        f"`{setup['command']}` on {setup['gpu']}, with {', '.join(versions)}.",
        tables.family_table(record).markdown() if record.scores() else "",
        tables.case_table(record).markdown(),
        "\n".join(f"- {note}" for note in tables.notes(record)),
    ]
    return "\n\n".join(filter(None, blocks))
