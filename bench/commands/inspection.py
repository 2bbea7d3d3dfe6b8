"""Show a kernel's name, registers, spills and shared memory, or its PTX or SASS. It needs no GPU."""

import argparse

from cute_kernels.bench.commands import options
from cute_kernels.bench.precompile import Request
from cute_kernels.bench.render.display import Table
from cute_kernels.bench.scheduler_specs import blaming
from cute_kernels.runtime.inspection import CompiledKernel

HEADER = ["case", "scheduler", "kernel", "registers", "spills, B", "static smem, B", "dynamic smem, B"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_kernel(parser)
    options.add_target(parser)
    code = parser.add_mutually_exclusive_group()
    for name in ("ptx", "sass"):
        summary = f"print each kernel's {name.upper()}, and no table"
        code.add_argument(f"--{name}", dest="code", action="store_const", const=name, help=summary)


def run(args: argparse.Namespace) -> int:
    cases, specs = options.selected_cases(args), options.selected_schedulers(args)
    target, config = options.selected_target(args), options.selected_config(args)
    found: list[tuple[str, str, CompiledKernel]] = []
    for case in cases:
        for spec in specs:
            with blaming(spec):
                found += [(case.name, spec, x.kernel) for x in Request(case, target, spec, config).launches()]
    if args.code:
        for kernel in {kernel.name: kernel for *_, kernel in found}.values():
            print(getattr(kernel, args.code))
    else:
        Table(HEADER, [[case, spec, *_cells(kernel)] for case, spec, kernel in found], text_columns=3).show()
    return 0


def _cells(kernel: CompiledKernel) -> list[str]:
    return [
        kernel.name,
        *map(str, (kernel.registers, kernel.spills, kernel.static_smem, kernel.dynamic_smem)),
    ]
