"""Hooks that write the GPU's clock into a tensor at each point of each work record."""

from dataclasses import dataclass
from typing import Self, cast, get_args

import cutlass.cute as cute
import torch
from cutlass import Int32

from ..device import ptx
from ..schedulers import FieldAccess, Hooks, Work, mutable
from ..schedulers.hooks import Point
from ..schedulers.protocol import WORK_WORDS, require_positive
from ..schedulers.spaces.tiling import least
from .trace import Trace, TracedWork

POINTS = get_args(Point)
MOST_RECORDS = 2**16

# A record's words are its times, four that say where it ran, and then its `Work`.
_TURN, _SM, _GRID, _RANK, _WORK = range(len(POINTS), len(POINTS) + 5)
_WORDS = _WORK + WORK_WORDS
_SIMULATED_CTAS = 256
_UNWRITTEN = -1


@dataclass(frozen=True)
class Recorder(Hooks):
    """Traces one launch. Make it with `on`, pass it in `Config(hooks=...)`, and then `read` it.

    A CTA's last place is spare, and takes all records that do not fit. So a full recorder harms no launch,
    and can say how much room it lacked.
    """

    words: torch.Tensor = mutable()  # int64, by CTA and place

    @classmethod
    def on(cls, device: torch.device | str, records: int = 256) -> Self:
        """With room for `records` work records in each CTA."""
        require_positive("records", records, example=256)
        if records > MOST_RECORDS:
            raise ValueError(f"records is {records}, and the limit is {MOST_RECORDS}")
        on_gpu = torch.device(device).type == "cuda"
        ctas = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _SIMULATED_CTAS
        return cls(torch.full((ctas, records + 1, _WORDS), _UNWRITTEN, dtype=torch.int64, device=device))

    def at(self, point: Point, turn: Int32, work: Work, worker: FieldAccess) -> None:
        """Only a record's first store has its index checked. The others go through a view of its place."""
        now, field = ptx.now(), cast(cute.Tensor, self.words)
        place = cute.arch.block_idx()[0], least(turn, field.shape[1] - 1)
        words = cute.make_tensor(field.iterator + field.layout((*place, 0)), cute.select(field.layout, [2]))
        if point == "dealt":
            sm = ptx.asm("mov.u32 $0, %smid;", returns=[Int32])[0]
            where = turn, sm, cute.arch.grid_dim()[0], cute.arch.block_idx_in_cluster()
            *details, last = *where, *work.words()
            worker.store(field, (*place, _WORDS - 1), last)
            for index, word in enumerate(details, _TURN):
                worker.store(words, index, word)
        worker.store(words, POINTS.index(point), now)

    def clear(self) -> None:
        """Make it ready for another launch."""
        self.words.fill_(_UNWRITTEN)

    def read(self) -> Trace:
        """Wait for the device, and give what the launch recorded."""
        if self.words.is_cuda:
            torch.cuda.synchronize(self.words.device)
        words = self.words.cpu()
        written = words[..., _TURN] != _UNWRITTEN
        if not written.any():
            raise ValueError(
                "the recorder is empty: pass it to a call that has tiles, as config=Config(hooks=recorder)"
            )
        if written[:, -1].any():
            room, needed = written.shape[1] - 1, int(words[:, -1, _TURN].max()) + 1
            raise ValueError(
                f"a CTA had {needed} work records, and the recorder has room for {room}:"
                f" trace again with Recorder.on(device, records={needed}), or more"
            )
        ctas, rows = written.nonzero()[:, 0], words[written]
        if not _of_one_launch(ctas, rows):
            raise ValueError("the recorder holds parts of several launches: clear() it before each")
        rows[:, :_TURN] -= rows[:, 0].min()
        return Trace(
            [
                TracedWork(row[_SM], cta, row[_TURN], Work.of_words(row[_WORK:]), *row[:_TURN])
                for cta, row in zip(ctas.tolist(), rows.tolist(), strict=True)
            ]
        )


def _of_one_launch(ctas: torch.Tensor, rows: torch.Tensor) -> bool:
    """What an earlier launch left has another grid, is older than the turn before it, or repeats a record."""
    older = (rows[1:, 0] < rows[:-1, 0]) & (ctas[1:] == ctas[:-1])
    repeated = len(rows[:, _RANK:].unique(dim=0)) < len(rows)
    return len(rows[:, _GRID].unique()) == 1 and not older.any() and not repeated
