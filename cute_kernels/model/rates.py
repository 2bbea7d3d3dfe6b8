"""The model's constants."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """Fitted to an H100 so as to rank kernels well. Blackwell uses them too, for want of a measurement."""

    # Once for a launch
    launch: float = 1.4
    scan: float = 0.15  # to read and sum the sizes of groups
    unforeseen: float = 0.914  # what that adds without a forecast
    ticket: float = 1.08  # to draw the first
    planning: float = 1.03  # for Stream-K to find its share
    cluster: float = 0.129
    # One K step on one SM. A row is 128 bytes of an operand.
    mma: float = 1.33e-05  # an accumulator, if power holds nothing back
    smem: float = 0.000241  # a row that moves through shared memory
    step: float = 0.0664  # to hand a stage over
    lone: float = 0.694  # factor for one warpgroup instead of two
    tall: float = 1.1  # factor for two bands of rows in each of two warpgroups
    turns: float = 1.04  # factor for pingpong
    promotion: float = 1.11  # factor for FP8
    scaling: float = 1.09  # factor for block scales, for each band of rows
    scale_run: float = 0.0601  # the part that each scale of B beyond three adds
    load: float = 0.00109  # a row that arrives
    request: float = 0.00114  # a row that it asks L2 for
    misaligned: float = 0.638  # the part that it adds if it straddles L2's lines
    zero_fill: float = 0.000993  # a row past a tensor's end
    box: float = 0.0339  # to issue one TMA load
    gather: float = 0.0065  # a row by cp.async, from one warp
    latency: float = 0.397  # of a load, which the stages must cover
    far: float = 0.532  # what memory adds to it, for rows that no other SM has loaded
    tied: float = 0.0335  # the part that partners lose to each other's misses in L2
    shallow: float = 0.0785  # the part that a pipeline of three stages loses
    # One tile
    store: float = 6.16e-05  # an output element
    narrow: float = 0.382  # the part that subtiles of 16 columns add to it
    thin: float = 0.384  # and again if their lines in the output are as short
    threaded: float = 3.06  # the part that ordinary stores add
    tile: float = 0.137  # between two tiles
    member: float = 0.0298  # to make descriptors for a member of a list
    exposed: float = 0.0433  # the part of an exposed epilogue that no other limit hides
    exchange: float = 0.0328  # to join a cluster's layers
    exchange_element: float = 0.000312
    # Balance
    skew: float = 1.11  # the deepest group, over the mean times the root of the number of groups
    tail: float = 0.54  # how far apart workers end, in longest tiles
    early: float = 4.61  # the waves after which the deepest group may start last
    scatter: float = 0.116  # how far apart uneven tiles bring workers in one wave, in waves
    drift: float = 0.0932  # the part that fixed shares of uneven tiles lose
    wander: float = 0.00804  # and of equal tiles, over many waves, as workers fall out of step
    streaming: float = 0.0335  # the part that the fixup's code costs whole tiles
    # The whole card, as time on one SM
    power_mma: float = 5.3e-06  # an accumulator's step
    power_l2: float = 0.000307  # a row from L2
    power_dram: float = 0.183  # the part of memory's time
    l2: float = 0.00146  # a row from L2
    coalesced: float = 0.167  # the part saved on rows that a GPC's SMs load together
    overfetch: float = 0.77  # the part that rows add if they straddle L2's lines
    dram: float = 3.11e-07  # a byte
    crowded: float = 0.315  # the part of a GPC's limit that shows, where CTAs can bunch in a few
    spread: float = 0.952  # the part of the SMs with which they cannot
    grain: float = 0.0292  # of a tile: what memory loses while the last ones end
    oversize: float = 0.0124  # the part lost for each doubling of a tile beyond its rows
    reread: float = 0.949  # the part of their loads that teams at different K miss in L2
    # Joining a split tile
    fixup: float = 0.613
    fixup_element: float = 0.00019  # to save one
    fixup_round: float = 0.313  # of loads
    fixup_read: float = 3.13e-05  # an element that the busiest fragment reads
    midway: float = 0.816  # the part of a save that shows, where a worker goes on to another tile
    # Of the maxima that join the limits
    sharpness: float = 2.91
    traffic_sharpness: float = 4.35
    power_sharpness: float = 10.3


H100 = Rates()
