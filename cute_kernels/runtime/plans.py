"""The table in which every kind of call finds its plan: what earlier calls like it have worked out."""

from collections.abc import Callable, Hashable, Sequence
from operator import lt
from typing import Any

_GENERATION = 4096  # the weight of the plans that one generation holds


class CachedPlan:
    """Serves each call that has its signature: the types, layouts and options, and no tensor's values."""

    reaches: Sequence[int] = ()
    """For each of the call's tensors, the bytes from its first element to the end of its last."""
    outdated: Callable[[], bool] | None = None
    """Tells whether something else has changed that it rests on, such as a global of an activation."""
    weight = 1
    """Its memory, in plans of one product."""


class PlanTable:
    """Keeps two generations of plans. When the younger is full, those that it has not used are dropped.

    Threads need no lock: a race can only lose a plan, which is then made again.
    """

    def __init__(self) -> None:
        self._young: dict[Hashable, CachedPlan] = {}
        self._old: dict[Hashable, CachedPlan] = {}
        self._weight = 0

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def find(self, signature: Hashable, rooms: Sequence[int] = ()) -> Any:
        """The plan for a call whose tensors' storages hold `rooms` bytes from their first elements on."""
        plan = self._young.get(signature)
        if plan is None:
            if not self._old or (plan := self._old.pop(signature, None)) is None:
                return None
            self.add(signature, plan)
        if (rooms != plan.reaches and any(map(lt, rooms, plan.reaches))) or (
            plan.outdated and plan.outdated()
        ):
            return None
        return plan

    def add(self, signature: Hashable, plan: CachedPlan) -> Any:
        if self._weight >= _GENERATION:
            self._young, self._old, self._weight = {}, self._young, 0
        self._young[signature] = plan
        self._weight += plan.weight
        return plan
