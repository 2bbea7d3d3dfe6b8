"""The contract, as rules on a plan."""

import itertools
from collections.abc import Iterator

from ..protocol import Tile, Work
from .plan import Plan


def violations(plan: Plan) -> Iterator[str]:
    """A sentence for each place where a plan breaks the contract. It begins with the rule's name."""
    splits: dict[Tile, list[Work]] = {tile: [] for tile in plan.tiles}
    for work in itertools.chain(*plan.work):
        if work.tile in splits:
            splits[work.tile].append(work)
        else:
            yield f"unknown tile: the space has no {work.tile}"
    for tile, parts in splits.items():
        parts.sort(key=lambda work: (work.k_begin, work.rank))
        yield from _partition(tile, parts)
        yield from _ranks(tile, parts)
    yield from _slots(plan, [parts for parts in splits.values() if len(parts) > 1])
    if plan.scheduler.batch_invariant:
        yield from _invariance(splits)
    if plan.drawn != plan.draws:
        yield f"tickets: the workers draw {plan.drawn} and announce {plan.draws}, so the counter is not reset"


def _partition(tile: Tile, parts: list[Work]) -> Iterator[str]:
    name = f"tile {tile.position}"
    if not parts:
        remark = "" if tile.depth else ", which has K = 0 but an epilogue"
        yield f"unowned tile: nobody gets {name}{remark}"
        return
    reached = 0
    for work in parts:
        begin, end = work.k_begin, work.k_begin + work.k_count
        if not 0 <= begin <= end <= tile.depth:
            yield f"out of range: {name} has {tile.depth} K steps, and a record has [{begin}, {end})"
        elif begin == end and len(parts) > 1:
            yield f"empty split: {name} has {len(parts)} records, and one of them has no K steps"
        elif begin < reached:
            yield f"overlap: K steps [{begin}, {min(end, reached)}) of {name} are computed twice"
        elif begin > reached:
            yield f"gap: nobody computes K steps [{reached}, {begin}) of {name}"
        reached = max(reached, end)
    if reached < tile.depth:
        yield f"gap: nobody computes K steps [{reached}, {tile.depth}) of {name}"


def _ranks(tile: Tile, parts: list[Work]) -> Iterator[str]:
    peers, ranks = [work.peers for work in parts], [work.rank for work in parts]
    if peers != [len(parts)] * len(parts):
        yield f"peers: tile {tile.position} has {len(parts)} splits, which give peers as {peers}"
    if ranks != list(range(len(parts))):
        yield f"ranks: in K order, the splits of tile {tile.position} have ranks {ranks}"


def _slots(plan: Plan, split_tiles: list[list[Work]]) -> Iterator[str]:
    allotted = plan.scheduler.slots(len(plan.work), len(plan.tiles))
    owners: dict[int, int] = {}
    for parts in split_tiles:
        position, first, end = parts[0].tile.position, parts[0].slot, parts[0].slot + len(parts)
        if any(work.slot != first for work in parts):
            yield f"slot: the splits of tile {position} differ in it: {[work.slot for work in parts]}"
        if first < 0 or end > allotted:
            yield f"too few slots: tile {position} uses [{first}, {end}), and slots() gives {allotted}"
        for slot in range(first, end):
            if owners.setdefault(slot, position) != position:
                yield f"reused slot: tiles {owners[slot]} and {position} both use slot {slot}"
    if split_tiles and not plan.scheduler.slots(1024, 1024):
        yield "too few slots: it splits a tile, but slots(1024, 1024) is 0, which compiles the fixup out"


def _invariance(splits: dict[Tile, list[Work]]) -> Iterator[str]:
    seen: dict[int, list[int]] = {}
    for tile, parts in splits.items():
        cuts = [work.k_begin for work in parts]
        if seen.setdefault(tile.depth, cuts) != cuts:
            yield f"batch_invariant: tiles of depth {tile.depth} are cut at {seen[tile.depth]} and at {cuts}"
