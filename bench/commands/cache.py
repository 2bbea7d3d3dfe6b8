"""Show or clear the cache of compiled kernels."""

import argparse

from cute_kernels.bench.render.display import say
from cute_kernels.heuristics import tuning
from cute_kernels.runtime import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete the kernels; the tuning file stays")


def run(args: argparse.Namespace) -> int:
    if args.clear:
        count = len(list(cache.entries()))
        cache.clear()
        say(f"Deleted: {count}")
    sizes = [entry.stat().st_size for entry in cache.entries()]
    say(f"Cache: {cache.directory()}")
    say(f"Entries: {len(sizes)} ({sum(sizes) / 1e6:.1f} MB)")
    say(f"Tuning file: {tuning.path()}{'' if tuning.path().exists() else ' (none yet)'}")
    for gpu, choices in tuning.load(tuning.path()).items():
        say(f"Problems tuned on {gpu}: {len(choices)}")
    return 0
