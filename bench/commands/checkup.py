"""Try a new GPU: check every kind of kernel, race the peers, refit the rates, and write a report."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import torch

from cute_kernels.bench import timing
from cute_kernels.bench.checkup import one_kind, report
from cute_kernels.bench.checkup.kinds import kinds_for
from cute_kernels.bench.checkup.steps import OK, STUCK, TIMED_OUT, Ending, Step, run_step
from cute_kernels.bench.commands import options, sweep
from cute_kernels.bench.render.display import say
from cute_kernels.bench.results import describe_setup
from cute_kernels.bench.suites.cases import load_suite
from cute_kernels.bench.suites.layers import LAYERS
from cute_kernels.bench.target import TYPICAL_SM_COUNTS, CompileTarget, has_gpu
from cute_kernels.user_files import files

PARTS = ("check", "race", "fit")
RACE_SECONDS = 1800  # the limit for one family, with its compiles, and what a sweep may run over
SWEEPS = {"sweep": [], "sweep-layers": ["--layers"], "sweep-quantized": ["--quantized"]}
# Each tensor then has an allocation of its own, so that a read past its end is more likely to fault.
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    seconds = {"type": options.up_to(sweep.MOST_SECONDS), "metavar": "SECONDS"}
    add: Any = parser.add_argument
    add("--out", type=Path, default=Path("checkup"), metavar="FOLDER", help="a new one (default: checkup)")
    add("--parts", nargs="+", choices=PARTS, help="default: all")
    add("--kind", nargs="+", action="extend", metavar="NAME", help="check only these kinds")
    add("--limit", **seconds, default=180, help="for one kind (default: 180)")
    add("--sweep", **seconds, default=200, help="for each of the fit's three sweeps (default: 200)")
    add("--simulate", choices=TYPICAL_SM_COUNTS, help="check the kinds in the simulator, and time nothing")
    options.add_jobs(parser)


def run(args: argparse.Namespace) -> int:
    target, parts = _target(args), _parts(args)
    checks = _checks(args, target) if "check" in parts else []
    timed = [*(_races(args) if "race" in parts else []), *(_fit(args) if "fit" in parts else [])]
    setup = describe_setup(args.argv, target, timing.STANDARD) | {"cuda": torch.version.cuda}
    if args.simulate:
        setup |= {"sm_count": None, "method": None}
    _make_folder(args.out)
    steps, endings, file = [*checks, *timed], list[Ending](), args.out / "report.md"
    note = "Simulated, not run on hardware." if args.simulate else ""
    say(f"{target.name}: {len(steps)} steps. {file} is rewritten after each.")
    if checks:
        one_kind.precompile([step.name for step in checks], args.simulate, args.jobs)
    for step in steps:
        if reason := _reason_to_stop(endings, len(checks)):
            say(note := reason)
        else:
            endings.append(ending := run_step(step, args.out))
            say(f"{ending.name}: {ending.status}, {ending.seconds:.0f} s. {ending.remark}".strip())
        files.write(file, report.markdown(setup, endings, len(steps), args.out, note))
        if reason:
            break
    say(f"Please attach {file} to an issue, with any JSON files beside it.")
    return int(any(ending.status != OK for ending in endings))


def _target(args: argparse.Namespace) -> CompileTarget:
    if args.simulate:
        return CompileTarget(args.simulate, TYPICAL_SM_COUNTS[args.simulate], f"simulated {args.simulate}")
    if not has_gpu():
        raise ValueError("torch finds no GPU. To check the kinds in the simulator, pass --simulate sm_100a")
    return CompileTarget.present()


def _parts(args: argparse.Namespace) -> list[str]:
    parts = args.parts or (["check"] if args.simulate or args.kind else list(PARTS))
    if args.simulate and set(parts) != {"check"}:
        raise ValueError("the simulator times nothing, so --simulate takes only the part `check`")
    if args.kind and "check" not in parts:
        raise ValueError("--kind selects for the part `check`, which --parts leaves out")
    if "fit" in parts and importlib.util.find_spec("scipy") is None:
        raise ValueError("the fit needs scipy: pip install 'cute-kernels[fit]', or pass --parts check race")
    return parts


def _make_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"--out {folder} exists, and is not an empty folder: name another")
    files.require_writable_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)


def _checks(args: argparse.Namespace, target: CompileTarget) -> list[Step]:
    known = kinds_for(target.arch)
    for name in args.kind or ():
        if name not in known:
            raise ValueError(f"{target.arch} has no kind {name!r}; it has {', '.join(known)}")
    chip = [args.simulate] if args.simulate else []
    names = dict.fromkeys(args.kind or known)
    return [Step(name, ["-m", one_kind.__name__, name, *chip], args.limit, UNCACHED) for name in names]


def _races(args: argparse.Namespace) -> list[Step]:
    selections = {case.family: ["--family", case.family] for case in load_suite()}
    selections["quantized"] = ["--quantized", "--family", "dense-decode", "moe-decode"]
    jobs = f"--jobs={args.jobs}"
    steps = [
        _bench(f"race-{name}", RACE_SECONDS, "run", *flags, jobs, f"--json={args.out}/race-{name}.json")
        for name, flags in selections.items()
    ]
    return [*steps, _bench("race-layer", RACE_SECONDS, "moe", "--layer", LAYERS[0].name, jobs)]


def _fit(args: argparse.Namespace) -> list[Step]:
    sweeps = {name: args.out.absolute() / f"{name}.json" for name in SWEEPS}
    shared, limit = [f"--seconds={args.sweep}", f"--jobs={args.jobs}"], args.sweep + RACE_SECONDS
    steps = [
        _bench(name, limit, "sweep", *SWEEPS[name], *shared, f"--json={x}") for name, x in sweeps.items()
    ]
    rates = f"--rates={args.out / report.RATES}"
    return [*steps, _bench("fit", RACE_SECONDS, "fit", *map(str, sweeps.values()), rates)]


def _bench(name: str, seconds: float, *arguments: str) -> Step:
    return Step(name, ["-m", "cute_kernels.bench", *arguments], seconds)


def _reason_to_stop(endings: list[Ending], checks: int) -> str:
    if endings and endings[-1].status == STUCK:
        return f"The process of {endings[-1].name} outlived its killing, so the GPU may need a reset."
    if len(endings) == checks and any(ending.status == TIMED_OUT for ending in endings):
        return "A kind timed out, so nothing was timed. To go on anyway, pass `--parts race fit`."
    return ""
