"""Which kernel runs on which architecture."""

from ..blackwell.kernel import Blackwell
from ..device.kernel import Kernel
from ..device.spec import Spec
from ..hopper.kernel import Hopper

KERNELS: dict[str, type[Kernel]] = {"sm_90a": Hopper, "sm_100a": Blackwell, "sm_103a": Blackwell}


def require_supported(arch: str, name: str | None = None) -> None:
    if arch not in KERNELS:
        raise ValueError(f"{name or 'arch'} is {arch!r}, but cute_kernels runs on {', '.join(KERNELS)}")


def kernel_for(spec: Spec) -> Kernel:
    return KERNELS[spec.arch](spec)
