"""The CPU's tests that plain `pytest` runs: few enough to end soon on a slow processor."""

import collections
import inspect
import re
import zlib

from .chip import ARCHES


def quick_part(items):
    """A sample of each `costly` test's cases and all of the others', each on one of its simulated chips."""
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.function].append(item)
    return {item for runs in tests.values() for item in _quick_runs(runs)}


def _quick_runs(items):
    cases = collections.defaultdict(list)
    for item in items:
        cases[re.sub("|".join(ARCHES), "", item.name) if _takes_turns(item) else item.name].append(item)
    every = list(cases.values())
    costly = items[0].get_closest_marker("costly")
    count = costly.kwargs["keep"] if costly else len(every)
    for index in range(count):
        runs = every[index * len(every) // count]
        # Plain alternation would tie the chip to the last parameter.
        turn = index.bit_count() if count > 1 else zlib.crc32(runs[0].originalname.encode())
        yield runs[turn % len(runs)]


def _takes_turns(item):
    return "chip" in inspect.signature(item.function).parameters or item.get_closest_marker("turns")
