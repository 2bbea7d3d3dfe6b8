"""What a caller may fix about the kernel, instead of leaving it to the heuristics."""

from dataclasses import dataclass

from ..schedulers import Dense, Hooks, SpaceBuilder
from ..schedulers.protocol import require_positive
from ..schedulers.spaces.builder import check_space_type


@dataclass(frozen=True)
class Config:
    """How to compute a product. What is left as None is chosen for the problem."""

    tile: tuple[int, int, int] | None = None
    """One CTA's tile (m, n, k). k is 64 for 16-bit inputs, 128 for FP8 or quantised weights, 32 for TF32."""
    cluster: tuple[int, int] | None = None
    """CTAs along (m, n) that share their loads."""
    sm_count: int | None = None
    """Launch at most this many CTAs."""
    avg_m: int | None = None
    """A group's typical m, where only the device knows it. It steers the choice, never the answer."""
    avg_n: int | None = None
    """A group's typical n."""
    avg_k: int | None = None
    """A group's typical k."""
    batch_invariant: bool = False
    """Make a row's bits independent of the other rows and groups.

    Where offsets cut K, it may copy the operands.
    """
    fast_accum: bool = False
    """Leave FP8 sums in the tensor cores' accumulators, which on Hopper are narrower than fp32."""
    pingpong: bool | None = None
    """Two warpgroups take tiles in turn, hiding each other's epilogues, instead of sharing each tile."""
    swap_ab: bool | None = None
    """Put m on the MMA's N axis, which comes in steps of 16 rather than 64."""
    stages: int | None = None
    """Depth of the load pipeline."""
    space: type[Dense] | SpaceBuilder | None = None
    """Which tiles of a dense or batched product to compute: a subclass of `Dense`, or a `SpaceBuilder`."""
    cluster_k: int | None = None
    """CTAs along k, which share a tile's steps and add their sums in shared memory. Hopper only."""
    hooks: Hooks | tuple[Hooks, ...] | None = None
    """Your code around each tile's loads and stores. It leaves the choice of a kernel as it is."""
    shrink: bool | None = None
    """Let a dense product's tiles have fewer rows, down to half, so that they fill the last wave."""

    def __post_init__(self) -> None:
        for name, example in (("tile", (128, 256, 64)), ("cluster", (2, 1))):
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, tuple | list) or len(value) != len(example):
                raise ValueError(f"{name} must be {len(example)} ints, such as {example}, not {value!r}")
            for extent, usual in zip(value, example, strict=True):
                require_positive(f"each extent of {name}", extent, usual)
            object.__setattr__(self, name, tuple(value))
        counts = {"sm_count": 100, "avg_m": 512, "avg_n": 512, "avg_k": 512, "stages": 4, "cluster_k": 2}
        for name, usual in counts.items():
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name), usual)
        for name in ("batch_invariant", "fast_accum", "pingpong", "swap_ab", "shrink"):
            if getattr(self, name) not in (None, False, True):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.space is not None:
            check_space_type(self.space)
        if isinstance(self.hooks, list):
            object.__setattr__(self, "hooks", tuple(self.hooks))


FREE = Config()  # leaves everything to the heuristics
