"""Times a call within this process."""

import math
import time
from collections.abc import Callable

import jax


def best_seconds(run: Callable[[], object], repeat_for: float) -> float:
    """The best time of `run`, which has been called before."""
    best, deadline = math.inf, time.perf_counter() + repeat_for
    while best == math.inf or time.perf_counter() < deadline:
        began = time.perf_counter()
        jax.block_until_ready(run())
        best = min(best, time.perf_counter() - began)
    return best
