"""The simulator is quick enough to try a kernel on a laptop."""

import gc
import time

from support import check


def test_a_256_cube_simulates_in_under_three_seconds(simulated):
    a, b = simulated.integers(256, 256), simulated.integers(256, 256, layout="column")
    check(a, b)  # compiles
    gc.collect()  # or else earlier tests' garbage may be collected on this one's time
    started = time.thread_time()  # which, unlike the clock on the wall, other tests do not slow
    check(a, b)
    assert time.thread_time() - started < 3
