"""The kernels that the library can choose by itself."""

import collections
import dataclasses
import functools

import cute_kernels as ck
from cute_kernels.heuristics import choice

from .cases import WIDE, Case
from .chip import Chip
from .reference import multiply

# Every epilogue, geometry and way of summing.
CANDIDATE_CASES = [
    dataclasses.replace(case, scheduler=None, form=None)
    for case in (
        Case(),
        Case("ragged-m", epilogue="alpha"),
        Case("dense", "fp16", b="row", out_dtype="fp16", epilogue="beta"),
        Case("masked", epilogue="per-group"),
        Case("ragged-k", a="column", b="row", out_dtype="fp32", epilogue="accumulate"),
        Case("batched", epilogue="bias-relu"),
        Case("ragged-n", b="row", epilogue="biases-gelu"),
        Case("ragged-m", b="row", epilogue="alphas-silu"),
        Case("ragged-m", epilogue="swiglu"),
        Case("ragged-k", epilogue="own"),
        Case("ragged-m", gather=True),
        Case("dense", "e4m3", scales="rows"),
        Case("ragged-m", "e4m3", scales="block"),
    )
]


def meta_arguments(case, arch, size=WIDE):
    """A case's arguments at full size and without memory, for `ck.dry_run`."""
    return case.arguments(Chip("meta", arch, 132), size)


def choice_of(case, arch, size=WIDE, **changes):
    """What the library would launch for a case. `changes` replace arguments of the call."""
    with ck.dry_run(arch, compile=False) as choices:
        multiply(**meta_arguments(case, arch, size) | changes)
    return choices[0]


def candidates_of(case, arch):
    """The options that select each kernel from which the default for a case is picked."""
    candidates = sorted(choice.candidates(choice_of(case, arch).problem, arch, 132), key=_order)
    return [{"config": config, "scheduler": scheduler} for config, scheduler in candidates]


def share_of_candidates(case, arch):
    """Some of a case's candidates. Together, the shares of `CANDIDATE_CASES` hold each tile and form."""
    return [options for owner, options in _deal(arch) if owner == case]


@functools.cache
def _deal(arch):
    """Give each form to the case with the fewest so far, taking clusters and schedulers in turn."""
    offers = collections.defaultdict(lambda: collections.defaultdict(list))
    for case in CANDIDATE_CASES:
        for options in candidates_of(case, arch):
            offers[_form(options["config"])][case].append(options)
    dealt, counts = [], collections.Counter()
    for turn, cases in enumerate(sorted(offers.values(), key=len)):
        case = min(cases, key=counts.__getitem__)
        counts[case] += 1
        dealt.append((case, cases[case][turn % len(cases[case])]))
    dealt += [(case, candidates_of(case, arch)[0]) for case in CANDIDATE_CASES if not counts[case]]
    return dealt


def _form(config):
    return config.tile[:2], config.pingpong, config.swap_ab, config.cluster_k > 1, bool(config.shrink)


def _order(candidate):
    return _form(candidate[0]), candidate[0].cluster, candidate[0].cluster_k, repr(candidate[1])
