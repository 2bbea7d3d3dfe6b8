"""How a scheduler or a hook writes to its fields, and waits for what others write."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ...schedulers import Traced
from ...schedulers.guards import check_access, wait_rule
from .. import ptx
from ..assertions import require

_PAUSE_NS = 200  # between two looks at a flag


class WarpWriter(Traced):
    """`schedulers.FieldWriter` for a warp. Of all lanes that run the same code, only one `leads`."""

    def __init__(self, leads: Boolean) -> None:
        self.leads = Boolean(leads)

    def store(self, field: cute.Tensor, index: Any, value: Any) -> None:
        check_access(field, index, "store")
        _store_if(self.leads, field.iterator + field.layout(index), value)

    def signal(self, flags: cute.Tensor, index: Any, amount: Int32 | int = 1) -> None:
        check_access(flags, index, "signal")
        address = _address(flags, index)
        ptx.asm("@$0 red.release.sys.global.add.s32 [$1], $2;", self.leads, address, Int32(amount))


class WarpFieldAccess(WarpWriter):
    """`schedulers.FieldAccess`."""

    def __init__(self, leads: Boolean, report: Int64) -> None:
        super().__init__(leads)
        self._report = report

    def wait(self, flags: cute.Tensor, index: Any, least: Int32 | int = 1, seconds: float = 10.0) -> None:
        check_access(flags, index, "wait", seconds)
        found = _poll(_address(flags, index), Int32(least), int(seconds * 1e9))
        require(found >= least, self._report, wait_rule(flags.field), found, least)
        ptx.asm("fence.proxy.async;")  # TMA is to see what was written before the flag


def _address(field: cute.Tensor, index: Any) -> Int64:
    return Int64((field.iterator + field.layout(index)).toint())


@cute.jit
def _store_if(wanted: Boolean, place: cute.Pointer, value: Any) -> None:
    if wanted:
        cute.make_tensor(place, 1)[0] = place.dtype(value)


@cute.jit
def _poll(address: Int64, least: Int32, nanoseconds: int) -> Int32:
    """The flag's last value."""
    found, deadline = _look(address), ptx.now() + nanoseconds
    patient = Boolean(True)
    while (found < least) & patient:
        ptx.asm(f"nanosleep.u32 {_PAUSE_NS};")
        patient = ptx.now() < deadline  # a look follows, since the warp may have been preempted
        found = _look(address)
    cute.arch.sync_warp()
    return found


def _look(address: Int64) -> Int32:
    return ptx.asm("ld.acquire.sys.global.s32 $0, [$1];", address, returns=[Int32])[0]
