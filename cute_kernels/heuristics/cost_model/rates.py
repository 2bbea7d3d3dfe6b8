"""The model's constants."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Thresholds:
    """Where a rule switches. A small change moves no time smoothly, so `cute-bench fit` leaves them alone."""

    l2_bytes: float = 25e6  # what each half of L2 holds
    many_waves: float = 6  # after which the workers on equal tiles fall out of step
    unequal: float = 1.01  # the longest tile over the mean, from which tiles differ
    sharing_breadth: float = 1.5  # tiles along both axes, from which workers share loads
    full: float = 0.9  # the part of the places for clusters with which the chip is full
    sparse: float = 0.5  # and up to which two launches' clusters take turns in them
    fewest_busy: float = 0.4  # the part of the SMs below which crowding gets no worse
    free_scales: float = 3  # of B in a tile, that cost nothing
    costly_scales: float = 4  # and those beyond them that each cost more
    column_scales: float = 0.25  # what a scale for each column of B adds to a step. No sweep has such cases

    def __post_init__(self) -> None:
        for name, value in vars(self).items():  # or else a product with an array of flags would be float64
            object.__setattr__(self, name, np.float32(value))


@dataclass(frozen=True)
class Rates(Thresholds):
    """As `cute-bench fit` wrote them, for an H100. `cards.py` gives other GPUs theirs."""

    # Once for a launch
    launch: float = 1.1
    scan: float = 0.474  # to read and sum the sizes of groups
    unprefetched: float = 0.615  # what that adds without the L2 prefetch
    ticket: float = 0.999  # to draw the first
    planning: float = 0.984  # for Stream-K to find its share
    probing: float = 1.29  # for `HeavyFirst` to find its first group
    shrinking: float = 0.24  # to cut M at a height that is not compiled in
    cluster: float = 0.327
    relief: float = 0.0125  # the part by which a launch would speed up if it left all SMs idle
    # One K step on one SM. A row is 128 bytes of an operand.
    mma: float = 1.68e-05  # an accumulator
    smem: float = 0.000349  # a row that moves through shared memory
    step: float = 0.0205  # to hand a stage over
    cut_step: float = 0.00572  # what a step adds where groups cut K
    tall: float = 1.03  # factor for two bands of rows in each of two warpgroups
    turns: float = 0.989  # factor for pingpong
    promotion: float = 1.14  # factor for FP8
    hidden_promotion: float = 1.29  # and again in pingpong, or with block scales on Blackwell
    swapped_scales: float = 0.974  # factor for block scales with swap_ab
    scale_run: float = 0.0226  # the part that each scale of B beyond the free ones adds
    load: float = 0.000873  # a row that arrives
    request: float = 0.000783  # a row that it asks L2 for
    misaligned: float = 0.701  # the part that it adds if it straddles L2's lines
    torn: float = 1.1  # and again if it starts within a sector
    misaligned_load: float = 0.286  # the same two for a row that arrives
    torn_load: float = 0.0759
    short_lines: float = 0.4  # the power of a box's width with which its requests fall
    zero_fill: float = 0.00118  # a row past a tensor's end
    zero_fill_decay: float = 0.237  # the power of the tiles by which that fades, as only the last has any
    cut_line: float = 0.000574  # a line of a box that the tensor's end cuts short
    box: float = 0.0473  # to issue one TMA load
    gather: float = 0.00631  # a row by cp.async, from one warp
    gather_lag: float = 0.00044  # the part that each row of a warp adds, with one stage to spare
    latency: float = 0.881  # of a load, which the stages must cover
    far: float = 0.118  # what memory adds to it, for rows that no other SM has loaded
    tied: float = 0.0725  # the part that partners lose to each other's misses in L2
    tied_power: float = 0.857  # of the unshared operand's part of the loads, with which that grows
    tied_misses: float = 2.55  # all of it shows where one row in so many is new to L2
    shallow: float = 0.0384  # the part that a pipeline of three stages loses
    # One K step of quantised weights. A band is 64 rows of those.
    decoding: float = 0.000357  # an instruction of each thread of a band
    band: float = 0.0522  # its loads, descriptors and waits
    widened_mma: float = 0.00146  # a column of a band
    picking: float = 0.0259  # what reading a plain layout takes from the MMA's shared memory
    unhidden: float = 1.02  # the part that shows of the shorter of decoding and multiplying
    unhidden_alone: float = 2.37  # the same, with one warpgroup at a time
    widened_step: float = 0.0132  # to hand a stage over
    widened_shallow: float = 0.0311  # the part that a pipeline of three stages loses
    # One tile
    widened_tile: float = 0.0515  # to decode its first weights
    store: float = 3.21e-05  # an output element
    activation: float = 0.503  # the part that one other than ReLU adds to it
    term: float = 0.0503  # and each scale, bias or C
    gate: float = 0.156  # and a function of paired columns
    waiting: float = 0.148  # for one subtile of a full-size input, where nothing hides the epilogue
    narrow: float = 1.27  # the part that subtiles of 16 columns add to it
    thin: float = 0.332  # and again if their lines in the output are as short
    upright: float = 0.0786  # the part of it that nothing hides, if the sums are not stored transposed
    transposing: float = 0.0639  # the same for transposed ones, in its place, where groups cut K
    last_store: float = 1.9  # factor for the last epilogue, where the others are hidden
    threaded: float = 2.13  # the part that ordinary stores add
    tile: float = 0.286  # between two tiles
    exposed: float = 0.0225  # the part of an exposed epilogue that no other limit hides
    exchange_element: float = 0.000303
    # Balance
    skew: float = 1.14  # the deepest group, over the mean times the root of the number of groups
    tail: float = 0.438  # how far apart workers end, in longest tiles
    early: float = 7.28  # the waves after which the deepest group may start last
    still_late: float = 0.578  # the part of that lateness which `HeavyFirst` leaves
    scatter: float = 0.131  # how far apart uneven tiles bring workers in one wave, in waves
    drift: float = 0.0946  # the part that fixed shares of uneven tiles lose
    deep_drift: float = 0.118  # the same where groups cut K
    last_wave: float = 0.941  # the least that a wave of such tiles takes, in mean tiles
    lag: float = 0.223  # the part of the last worker's lag that no other limit hides
    wander: float = 0.032  # and of equal tiles, over many waves, as workers fall out of step
    streaming: float = 0.0329  # the part that the fixup's code costs whole tiles
    streamed_tile: float = 1.16  # what it adds to that lag for each tile, where groups cut K
    gathered_streaming: float = 0.0181  # the part that Stream-K adds to a gather
    gathered_turns: float = 0.0115  # and pingpong
    gathered_oversize: float = 0.018  # and each doubling of a tile beyond its rows
    # The whole card, as time on one SM
    l2: float = 0.00166  # a row from L2
    coalesced: float = 0.178  # the part saved on rows that a GPC's SMs load together
    remapped: float = 0.641  # the same, where its workers have neighbouring tiles
    remapped_k_slices: float = 0.398  # where they are in two split-K slices
    remapped_multicast: float = 0.213  # and on rows that are multicast
    stray: float = 0.502  # the part that shows of the tiles that a GPC adds by starting in mid-band
    bend: float = 0.506  # and of those by turning into the next band
    extra_workers: float = 1.76  # the tiles of each operand that the larger GPCs' extra workers add
    parted: float = 3.31  # and a team that lies in two GPCs
    overfetch: float = 0.187  # the part that rows add if they straddle L2's lines
    torn_l2: float = 0.121  # and again if they start within a sector
    apart: float = 0.615  # the part of a GPC's saving that such rows lose
    uneven_sharing: float = 0.58  # factor for that saving, where tiles differ and workers fall out of step
    gathered_l2: float = 0.981  # the part of the gathered rows that L2 sends
    gathered_dram: float = 1.08  # the part of them that comes from memory
    refetched: float = 0.326  # the part of B that comes again, where many tall tiles of a gather read it
    field_l2: float = 1.38  # an epilogue's byte, beside an operand's
    dram: float = 3.02e-07  # a byte
    crowded: float = 0.413  # the part of a GPC's limit that shows, where CTAs can bunch in a few
    spread: float = 0.897  # the part of the SMs with which they cannot
    grain: float = 0.191  # of a tile: what memory loses while the last ones end
    oversize: float = 0.0092  # the part lost for each doubling of a tile beyond its rows
    widened_oversize: float = 0.0453  # what quantised weights add to it
    reread: float = 0.559  # the part of their loads that teams at different K miss in L2
    near_reread: float = 1.21  # factor for that where all the operands would fit in L2
    # Joining a split tile
    fixup: float = 0.492
    fixup_element: float = 0.000199  # to save one
    fixup_round: float = 0.186  # of loads
    fixup_read: float = 2.05e-05  # an element that the busiest split reads
    narrow_fixup: float = 0.114  # the part that subtiles of 16 columns add
    midway: float = 0.49  # the part of a save that shows, where a worker goes on to another tile
    widened_split: float = 0.193  # what quantised weights add, with their short launches
    # Of the maxima that join the limits
    sharpness: float = 3.65
    traffic_sharpness: float = 3.76
    stall_sharpness: float = 7.75  # between a step's own limits and the latency of its loads
    widened_sharpness: float = 4.72  # in place of the first, for quantised weights


H100 = Rates()

# The rates of gathers and epilogues. `cute-bench fit` fits them last, with the others held.
FUSED = (
    *("gather", "gather_lag", "gathered_l2", "gathered_dram", "refetched"),
    *("gathered_streaming", "gathered_turns", "gathered_oversize", "gate", "waiting", "field_l2"),
)
# Those of quantised weights, which it fits likewise.
WIDENING = (
    *("decoding", "band", "widened_mma", "picking", "unhidden", "unhidden_alone"),
    *("widened_step", "widened_shallow", "widened_tile", "widened_split", "widened_oversize"),
    "widened_sharpness",
)
