"""The cases and the kernels of `cute-bench profile`: the products of its lists."""

import argparse
import dataclasses
import itertools
from dataclasses import dataclass

from cute_kernels.bench.commands import lists, options
from cute_kernels.bench.suites.cases import Case
from cute_kernels.heuristics.config import Config

MOST_SIZES = 2**22  # of groups that `--groups` makes, over all cases
_SHAPE_AXES = ("dtype", "op", "groups")
_CONFIG_AXES = [f"config_{field.name}" for field in dataclasses.fields(Config)]


@dataclass(frozen=True)
class KernelOptions:
    """What is asked of the library, which chooses the rest."""

    scheduler: str
    config: Config | None
    asked: dict[str, str]  # the scheduler and the given fields of the config, as they are typed

    @property
    def name(self) -> str:
        fields = (f"{key}={value}" for key, value in self.asked.items() if key != "scheduler")
        return " ".join([self.scheduler, *fields])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sizes", "lists and ranges, as in 1,16,128:4096:x2 or 256:1024:256")
    for axis in "mnk":
        lists.declare(group, f"--{axis}", type=options.positive, metavar=axis.upper())
    options.add_selection(parser, lists.declare)
    options.add_kernel(parser, lists.declare)


def selected(args: argparse.Namespace) -> tuple[list[Case], dict[str, str], list[KernelOptions]]:
    """The cases, the reason for each combination that is no case, and the kernels to try on every case."""
    extents, shaping = lists.given(args, "mnk"), lists.given(args, _SHAPE_AXES)
    if 0 < len(extents) < 3:
        raise ValueError("--m, --n and --k go together: give all three")
    forms, fields = lists.given(args, options.FORM_FLAGS), lists.given(args, _CONFIG_AXES)
    shapes = len(args.shape) + (lists.size(extents) if extents else 0)
    named = options.named_cases(argparse.Namespace(**vars(args) | {"shape": shapes}))
    schedulers = list(options.selected_schedulers(args))
    rows = (shapes * lists.size(shaping) + len(named)) * lists.size(forms)
    rows *= len(schedulers) * lists.size(fields)
    if not rows:
        raise ValueError("name some cases, with --m, --n and --k, --shape, --family, --case or --suite")
    if rows > lists.MOST_ROWS:
        raise ValueError(f"the sweep has {rows} combinations, and the limit is {lists.MOST_ROWS}")
    sizes = shapes * sum(each.groups or 0 for each in lists.product(args, shaping))
    if sizes > MOST_SIZES:
        raise ValueError(f"the sweep's shapes have {sizes} groups in all, and the limit is {MOST_SIZES}")
    kernels = [_kernel(spec, each) for spec in schedulers for each in lists.product(args, fields)]
    every = [*args.shape, *(itertools.product(*extents.values()) if extents else ())]
    return *_cases(args, every, named), kernels


def _cases(
    args: argparse.Namespace, shapes: list[tuple[int, ...]], named: list[Case]
) -> tuple[list[Case], dict[str, str]]:
    plain, cases, refused = [], [], {}
    shaping, forms = lists.given(args, _SHAPE_AXES), lists.given(args, options.FORM_FLAGS)
    for each, shape in itertools.product(lists.product(args, shaping), shapes):
        try:
            plain.append(options.shape_case(shape, each))
        except ValueError as error:
            refused[_name(lists.spell(shape), each, list(shaping))] = str(error)
    for each, case in itertools.product(lists.product(args, forms), plain + named):
        try:
            cases.append(case.with_form(**options.selected_form(each)))
        except ValueError as error:
            refused[_name(case.name, each, list(forms))] = str(error)
    if not cases:
        raise ValueError(": ".join(next(iter(refused.items()))))
    return list(dict.fromkeys(cases)), refused


def _name(start: str, args: argparse.Namespace, axes: list[str]) -> str:
    return " ".join([start, *(f"{axis}={lists.spell(getattr(args, axis))}" for axis in axes)])


def _kernel(scheduler: str, args: argparse.Namespace) -> KernelOptions:
    values = {axis.removeprefix("config_"): getattr(args, axis, None) for axis in _CONFIG_AXES}
    asked = {name: lists.spell(value) for name, value in values.items() if value is not None}
    return KernelOptions(scheduler, options.selected_config(args), {"scheduler": scheduler} | asked)
