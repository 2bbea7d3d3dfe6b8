"""The simulated device, as the rest of the package sees it."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..runtime import targets
from . import driver
from .errors import LaunchError
from .instructions import program
from .memory import Extent
from .ptx import parse
from .target import Simulated
from .warp import Machine

ARCHES = ("sm_90a", "sm_100a", "sm_103a")


class Simulator:
    """A GPU of `sm_count` SMs that runs compiled kernels on CPU tensors.

    `seed` fixes the order of warps, clusters and asynchronous completions. At most `resident_clusters`
    clusters run at once; by default, as many as fit with one CTA on each SM. With `preempt`, CTAs move
    from SM to SM as they run.
    """

    def __init__(
        self,
        arch: str,
        sm_count: int = 4,
        seed: int = 0,
        resident_clusters: int | None = None,
        preempt: bool = False,
    ) -> None:
        if arch not in ARCHES:
            raise ValueError(f"arch must be one of {', '.join(ARCHES)}, not {arch!r}")
        if sm_count < 1:
            raise ValueError(f"sm_count must be at least 1, not {sm_count}")
        if resident_clusters is not None and resident_clusters < 1:
            raise ValueError(f"resident_clusters must be None or at least 1, not {resident_clusters}")
        self.arch = arch
        self.sm_count = sm_count
        self.resident_clusters = resident_clusters
        self.preempt = preempt
        self.launches: list[driver.Launch] = []
        self._random = random.Random(seed)
        self._exposed: list[torch.Tensor] = []

    def load(self, object_path: Path, symbol: str, ptx: str) -> Callable[..., None]:
        """The function `symbol` of an object from `export_to_c`, whose kernels are in the text `ptx`."""
        kernels = parse(ptx)
        for kernel in kernels.values():
            if kernel.target != self.arch:
                raise LaunchError(
                    f"the kernel is compiled for {kernel.target}, and the device is {self.arch}"
                )
        library, launcher = driver.link(Path(object_path).read_bytes(), symbol)

        def call(*arguments: Any) -> None:
            tensors, self._exposed = [*self._exposed, *_tensors_in(arguments)], []
            extents = [extent_of(tensor) for tensor in tensors if tensor.numel()]
            for launch in driver.record_launches(library, launcher, kernels, arguments):
                self.launches.append(launch)
                machine = Machine(launch, program(launch.kernel), extents, self.sm_count, self._random)
                machine.run(self.resident_clusters, self.preempt)

        return call

    def expose(self, *tensors: torch.Tensor) -> None:
        """Let the next call reach these tensors through raw addresses, as well as its arguments."""
        self._exposed += tensors


@contextlib.contextmanager
def simulate(
    arch: str, sm_count: int = 4, seed: int = 0, resident_clusters: int | None = None, preempt: bool = False
) -> Iterator[Simulator]:
    """Inside this block, the package's calls take CPU tensors and run on a simulated GPU."""
    simulator = Simulator(arch, sm_count, seed, resident_clusters, preempt)
    with targets.use(Simulated(simulator)):
        yield simulator


def _tensors_in(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, tuple | list):
            yield from _tensors_in(argument)


def extent_of(tensor: torch.Tensor) -> Extent:
    if tensor.device.type != "cpu":
        raise ValueError(f"the simulator takes CPU tensors, and this one is on {tensor.device}")
    size = tensor.element_size()
    return Extent(tensor.data_ptr(), (*tensor.shape, size), (*(n * size for n in tensor.stride()), 1))
