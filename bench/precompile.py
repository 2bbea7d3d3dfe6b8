"""Fill the disk caches in parallel processes, so that the timing process only loads kernels."""

import contextlib
import functools
import multiprocessing.forkserver
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import cute_kernels as ck
from cute_kernels.bench.contender import Contender, Unsupported
from cute_kernels.bench.operands import call_library, make_operands
from cute_kernels.bench.peers import quack_peer
from cute_kernels.bench.render.display import progress
from cute_kernels.bench.render.text import explain
from cute_kernels.bench.results import UNQUANTIZED
from cute_kernels.bench.scheduler_specs import AUTO, parse_scheduler
from cute_kernels.bench.suites.cases import Case
from cute_kernels.bench.target import CompileTarget
from cute_kernels.device.spec import Spec


@dataclass(frozen=True)
class Request:
    """One call of ours. The scheduler is a spec, which a worker can load even if it names a user's file."""

    case: Case
    target: CompileTarget
    scheduler: str = AUTO
    config: ck.Config | None = None

    def options(self) -> dict[str, Any]:
        return {"scheduler": parse_scheduler(self.scheduler), "config": self.config}

    def launches(self, compile: bool = False) -> list[Any]:
        """What the call would launch on the target, whose entries in the tuning file count."""
        with self.target.dry_run(compile) as launches:
            call_library(self.case, make_operands(self.case, "meta"), **self.options())
        return list(launches)

    def describe(self) -> str:
        """The library's choice for the call, in a few words."""
        return " + ".join(describe(launch.config, launch.scheduler) for launch in self.launches())

    def contender(self, name: str, failure: str | None) -> Contender:
        """The call as an entry in a race. `failure` is what `precompile` said of it."""
        if failure:
            return Contender(name, {}, excuse=failure)
        options = self.options()
        if name == UNQUANTIZED:
            return Contender(
                name, {self.describe(): lambda x: call_library(self.case, x.unquantized, **options)}
            )
        return Contender(name, {self.describe(): functools.partial(call_library, self.case, **options)})

    @property
    def unquantized(self) -> "Request":
        """Our default call on 16-bit weights, which one on quantised weights is held against."""
        return Request(self.case.unquantized, self.target)


def describe(config: ck.Config | Spec, scheduler: Any) -> str:
    """As in "128x256x64 c2x1 pingpong StreamK(deterministic=True)"."""
    tile, cluster = ("x".join(map(str, extents or ())) for extents in (config.tile, config.cluster))
    cluster += f"x{config.cluster_k}" if config.cluster_k not in (None, 1) else ""
    forms = [form for form in ("pingpong", "swap_ab", "shrink") if getattr(config, form)]
    stages = [f"{config.stages}-stage"] if config.stages else []
    return " ".join([tile, f"c{cluster}", *forms, *stages, repr(scheduler)])


def precompile(requests: Sequence[Request], jobs: int, quack: Sequence[Case] = ()) -> dict[Request, str]:
    """Compile what `requests` need, and quack's kernels for the cases in `quack`. Returns our failures."""
    distinct, repeats, failures = _sort_out(requests)
    theirs = _quack_kernels(quack, requests[0].target) if requests else []
    if not distinct and not theirs:
        return failures
    with blind_workers(requests[0].target, min(jobs, len(distinct) + len(theirs))) as pool:
        # Ours go first, so that no worker compiles one after quack has patched its DSL.
        ours = {request: pool.submit(_compile, request) for request in distinct + repeats}
        futures: list[Future[Any]] = list(ours.values())
        futures += [pool.submit(quack_peer.compile_only, *kernel) for kernel in theirs]
        for future in progress(futures, "Compiling"):
            future.exception()
    return failures | {request: why for request, future in ours.items() if (why := _failure(future))}


def compile_for(seconds: float, requests: Sequence[Request], jobs: int) -> dict[Request, str | None]:
    """Compile in order until the time is up. Returns those that were tried, each with its failure, if any."""
    if not requests:
        return {}
    with blind_workers(requests[0].target, min(jobs, len(requests))) as pool:
        futures = {request: pool.submit(_compile, request) for request in requests}
        wait(futures.values(), max(seconds, 0))
    return {request: _failure(future) for request, future in futures.items() if not future.cancelled()}


def _failure(future: Future[str | None]) -> str | None:
    crash = future.exception()
    return explain(crash) if crash else future.result()


def _sort_out(requests: Sequence[Request]) -> tuple[list[Request], list[Request], dict[Request, str]]:
    """Requests with a kernel of their own, those that likely share one of these, and those refused."""
    first: dict[tuple[Any, ...], Request] = {}
    repeats, refused = [], {}
    for request in requests:
        try:
            kernel = (request.case.kind, request.describe())
        except Exception as error:
            refused[request] = explain(error)
            continue
        if first.setdefault(kernel, request) is not request:
            repeats.append(request)
    return list(first.values()), repeats, refused


def _quack_kernels(
    cases: Sequence[Case], target: CompileTarget
) -> list[tuple[Case, quack_peer.Setting | None]]:
    """One case for each kernel: quack's shapes are symbolic too."""
    kernels = {}
    for case in cases:
        with contextlib.suppress(Unsupported):
            for key, setting in quack_peer.kernels(case, target).items():
                kernels[key] = (case, setting)
    return list(kernels.values())


def _compile(request: Request) -> str | None:
    try:
        request.launches(compile=True)
    except Exception as error:  # as text, since the DSL's exceptions do not all survive pickling
        return explain(error)
    return None


@contextlib.contextmanager
def blind_workers(target: CompileTarget, count: int) -> Iterator[ProcessPoolExecutor]:
    """Processes that see no GPU, forked from a server that imports torch and the DSL once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    blind = {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": target.arch, "QUACK_ARCH": target.arch}
    with patch.dict(os.environ, blind):  # the DSL reads its variable on import, so the server starts with it
        multiprocessing.forkserver.ensure_running()
    pool = ProcessPoolExecutor(count, mp_context=context)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
