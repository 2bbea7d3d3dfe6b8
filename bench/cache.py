"""Show or clear the cache of compiled kernels."""

import argparse

from cute_kernels import cache, tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete the kernels; the tuning file stays")


def run(args: argparse.Namespace) -> int:
    if args.clear:
        count = len(list(cache.entries()))
        cache.clear()
        print(f"Deleted: {count}")
    sizes = [entry.stat().st_size for entry in cache.entries()]
    print(f"Cache: {cache.directory()}")
    print(f"Entries: {len(sizes)} ({sum(sizes) / 1e6:.1f} MB)")
    print(f"Tuning file: {tuning.path()}{'' if tuning.path().exists() else ' (none yet)'}")
    for gpu, choices in tuning.load(tuning.path()).items():
        print(f"Problems tuned on {gpu}: {len(choices)}")
    return 0
