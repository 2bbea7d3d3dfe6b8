"""The model's constants."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """Fitted to an H100 so as to rank kernels well. Blackwell uses them too, for want of a measurement."""

    # Once for a launch
    launch: float = 1.52
    scan: float = 0.35  # to read and sum the sizes of groups
    unforeseen: float = 0.495  # what that adds without a forecast
    ticket: float = 1.06  # to draw the first
    planning: float = 0.856  # for Stream-K to find its share
    cluster: float = 0.281
    # One K step on one SM. A row is 128 bytes of an operand.
    mma: float = 1.41e-05  # an accumulator, if power holds nothing back
    smem: float = 0.000316  # a row that moves through shared memory
    step: float = 0.0496  # to hand a stage over
    lone: float = 0.889  # factor for one warpgroup instead of two
    tall: float = 1.12  # factor for two bands of rows in each of two warpgroups
    promotion: float = 1.33  # factor for FP8
    scaling: float = 1.05  # factor for block scales, for each band of rows
    scale_run: float = 0.0588  # the part that each scale of B beyond three adds
    load: float = 0.001  # a row that arrives
    request: float = 0.000907  # a row that it asks L2 for
    zero_fill: float = 0.0015  # a row past a tensor's end
    box: float = 0.02  # to issue one TMA load
    gather: float = 0.0065  # a row by cp.async, from one warp
    latency: float = 0.482  # of a load, which the stages must cover
    far: float = 0.503  # what memory adds to it, for rows that no other SM has loaded
    shallow: float = 0.0769  # the part that a pipeline of three stages loses
    # One tile
    store: float = 4.41e-05  # an output element
    narrow: float = 0.979  # the part that subtiles of 16 columns add to it
    thin: float = 0.554  # and again if their lines in the output are as short
    threaded: float = 3.2  # the part that ordinary stores add
    tile: float = 0.0606  # between two tiles
    member: float = 0.0553  # to make descriptors for a member of a list
    exposed: float = 0.0435  # the part of an exposed epilogue that no other limit hides
    exchange: float = 0.0949  # to join a cluster's layers
    exchange_element: float = 0.000266
    # Balance
    skew: float = 1.12  # the deepest group, over the mean times the root of the number of groups
    tail: float = 0.549  # how far apart workers end, in longest tiles
    late: float = 0.669  # the same where groups cut K, as the deepest may well come last
    scatter: float = 0.164  # how far apart uneven tiles bring workers in one wave, in waves
    overlap: float = 0.239  # how far waves run into each other
    drift: float = 0.0342  # the part that fixed shares of uneven tiles lose
    wander: float = 0.00803  # and of equal tiles, over many waves, as workers fall out of step
    streaming: float = 0.048  # the part that the fixup's code costs whole tiles
    # The whole card, as time on one SM
    power_mma: float = 7.33e-06  # an accumulator's step
    power_l2: float = 0.000218  # a row from L2
    power_dram: float = 0.278  # the part of memory's time
    l2: float = 0.00159  # a row from L2
    unshared: float = 0.0982  # the part of a multicast's saving that does not show
    coalesced: float = 0.307  # the part saved on rows that all SMs load at once
    mates: float = 0.925  # factor for lone CTAs of one product, whose neighbours load the same rows
    layered: float = 1.03  # factor for layers, as neighbouring SMs then load nothing alike
    misaligned: float = 1.56  # factor for rows that straddle L2's lines
    dram: float = 3.14e-07  # a byte
    crowded: float = 0.284  # the part of a GPC's limit that shows, where CTAs can bunch in a few
    spread: float = 0.927  # the part of the SMs with which they cannot
    grain: float = 0.0199  # of a tile: what memory loses while the last ones end
    oversize: float = 0.0106  # the part lost for each doubling of a tile beyond its rows
    reread: float = 0.783  # the part of their loads that teams at different K miss in L2
    # Joining a split tile
    fixup: float = 0.518
    fixup_element: float = 0.00018  # to save one
    fixup_round: float = 0.305  # of loads
    fixup_read: float = 2.15e-05  # an element that the busiest fragment reads
    fixup_pingpong: float = 1.0  # factor for one warpgroup instead of two
    midway: float = 0.666  # the part of a save that shows, where a worker goes on to another tile
    # Of the maxima that join the limits
    sharpness: float = 3.05
    traffic_sharpness: float = 4.36
    power_sharpness: float = 4.32


H100 = Rates()
