"""The tests that `pytest --quick` runs."""

import collections

from .chip import ARCHES


def quick_part(items):
    """Those that compile little or nothing, and of each file's simulated cases, one for each chip."""
    chosen, simulated = set(), collections.defaultdict(list)
    for item in items:
        if any(map(item.get_closest_marker, ("gpu", "slow", "soak"))):
            continue
        if not item.get_closest_marker("simulated"):
            chosen.add(item)
        for arch, other_chip in zip(ARCHES, ("blackwell", "hopper"), strict=True):
            if (
                item.get_closest_marker("simulated")
                and arch in item.name
                and other_chip not in item.fixturenames
            ):
                simulated[item.path, arch].append(item)
    # The chips take different tests, a third and two thirds of the way through the file.
    return chosen | {
        cases[len(cases) * (1 + ARCHES.index(arch)) // 3] for (_, arch), cases in simulated.items()
    }
