"""Compile the kernels that your shapes need, in parallel, with or without a GPU."""

import argparse

from cute_kernels.bench.commands import options
from cute_kernels.bench.precompile import Request, precompile
from cute_kernels.bench.render.display import say
from cute_kernels.heuristics import tuning
from cute_kernels.runtime import cache
from cute_kernels.user_files import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_kernel(parser)
    options.add_target(parser)
    options.add_jobs(parser)


def run(args: argparse.Namespace) -> int:
    cases, schedulers = options.selected_cases(args), options.selected_schedulers(args)
    target, config = options.selected_target(args), options.selected_config(args)
    requests = [Request(case, target, spec, config) for case in cases for spec in schedulers]
    files.require_writable_folder(cache.directory())
    tuned = tuning.load(tuning.path())
    before = set(cache.entries())
    failures = precompile(requests, args.jobs)
    for request, failure in failures.items():
        say(f"FAILED: {request.case.name} ({request.scheduler}): {failure}")
    say(f"Calls ready for {target.arch} with {target.sm_count} SMs: {len(requests) - len(failures)}")
    say(f"New entries in {cache.directory()}: {len(set(cache.entries()) - before)}")
    if tuned and target.name not in tuned:
        say(f"No tuned choice was compiled. For those, pass --gpu-name {' or '.join(map(repr, tuned))}")
    return int(bool(failures))
