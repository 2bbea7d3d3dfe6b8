"""The tests that `pytest --quick` runs."""

import collections

from .chip import ARCHES

_FOR_THE_OTHER_CHIP = dict(zip(ARCHES, ("blackwell", "hopper"), strict=True))


def quick_part(items):
    """Those that compile little or nothing, and of each file's simulated cases, one for each chip."""
    chosen, simulated = set(), collections.defaultdict(list)
    for item in items:
        if any(map(item.get_closest_marker, ("gpu", "slow", "soak"))):
            continue
        arch = next((arch for arch in ARCHES if arch in item.name), None)
        if arch is None and not item.get_closest_marker("simulated"):
            chosen.add(item)
        elif arch and _FOR_THE_OTHER_CHIP[arch] not in item.fixturenames:
            simulated[item.path, ARCHES.index(arch)].append(item)
    # The chips take different tests, a third and two thirds of the way through the file.
    return chosen | {cases[len(cases) * (1 + chip) // 3] for (_, chip), cases in simulated.items()}
