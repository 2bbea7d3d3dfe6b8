"""An author's space for a dense product: a subclass of `Dense`, or a builder, which may hold data."""

from abc import ABC, abstractmethod

import cutlass.cute as cute
from cutlass import Int32

from ..protocol import Block, Space, Traced, Worker, require_frozen
from .dense import Dense
from .tiling import Tiling
from .uneven import Uneven


class SpaceBuilder(Traced, ABC):
    """Describes a space. Subclass it as a frozen dataclass, whose fields are treated as a scheduler's."""

    @abstractmethod
    def build(self, tiling: Tiling, block: Block, groups: Int32 | int) -> Space:
        """On the device: the space of a batch of `groups` products, which each cover `block`."""

    def bound(self, rows: int, columns: int) -> int:
        """On the host: the most tiles that it keeps of one product, which has `rows` x `columns`."""
        return rows * columns


AnySpace = type[Dense] | SpaceBuilder


def check_space_type(space: object) -> None:
    if not (isinstance(space, SpaceBuilder) or (isinstance(space, type) and issubclass(space, Dense))):
        raise TypeError(
            "space must be a subclass of cute_kernels.schedulers.Dense, or an instance of a SpaceBuilder,"
            f" not {space!r}"
        )


def checked_space(space: AnySpace) -> AnySpace:
    check_space_type(space)
    if isinstance(space, SpaceBuilder):
        require_frozen(f"space {type(space).__name__}", space)
    return space


def most_tiles(space: AnySpace, rows: int, columns: int) -> int:
    if isinstance(space, type):
        return rows * columns
    if not isinstance(bound := space.bound(rows, columns), int) or bound < 0:
        raise ValueError(
            f"{type(space).__name__}.bound must return an int that is not negative, not {bound!r}"
        )
    return min(bound, rows * columns)


def needs_table(space: AnySpace) -> bool:
    """Whether its tiles may differ in depth."""
    return not isinstance(space, type) or space.k_steps is not Dense.k_steps


def build_space(
    space: AnySpace, tiling: Tiling, block: Block, groups: Int32 | int, table: cute.Tensor, worker: Worker
) -> Space:
    """`table` is for `Uneven`, if the space `needs_table`."""
    built = (space if isinstance(space, type) else space.build)(tiling, block, groups)
    if not isinstance(built, Space):
        raise TypeError(f"{type(space).__name__}.build must return a Space, not {type(built).__name__}")
    return Uneven(built, table, worker) if isinstance(built, Dense) and needs_table(type(built)) else built
