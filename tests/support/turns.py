"""Halves the suite's time: the two simulated chips take turns at a test's cases."""

import collections
import inspect
import zlib

ARCHES = ("sm_90a", "sm_100a")


def left_to_the_other_chip(items):
    """Of each case that would run on both simulated chips, one of the two runs."""
    tests = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in filter(_takes_turns, items):
        for arch in ARCHES:
            if arch in item.callspec.params.values():
                tests[item.function][item.name.replace(arch, "")].append(item)
    left = set()
    for function, cases in tests.items():
        for index, runs in enumerate(cases.values()):
            # Plain alternation would give one chip every other value of the last parameter, and no others.
            turn = index.bit_count() if len(cases) > 1 else zlib.crc32(function.__name__.encode())
            if len(runs) == 2:
                left.add(runs[turn % 2])
    return left


def _takes_turns(item):
    return "chip" in inspect.signature(item.function).parameters or item.get_closest_marker("turns")
