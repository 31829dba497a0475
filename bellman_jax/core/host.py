"""The host's cores, and host memory that JAX can use without another copy."""

import functools
import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from bellman_jax.core.memory import HOST, NEGLIGIBLE_BYTES, require

# JAX's CPU client adopts a buffer with this alignment. It copies any other, several times slower
# than NumPy does.
_ALIGNMENT = 64
_COPY_BYTES_PER_TASK = 1 << 23


def num_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_all_cores(task: Callable[[int], object], count: int) -> None:
    """Calls `task(0)` to `task(count - 1)`. A core takes the next task whenever it is free."""
    tickets = itertools.count()
    abandoned = False

    def work() -> None:
        nonlocal abandoned
        try:
            while not abandoned and (ticket := next(tickets)) < count:
                task(ticket)
        except BaseException:  # Ctrl-C included: the other cores must stop too.
            abandoned = True
            raise

    helpers = [_pool(os.getpid()).submit(work) for _ in range(min(num_cores(), count) - 1)]
    try:
        work()
    finally:
        # One that has not begun may be queued behind another caller's work.
        begun = [helper for helper in helpers if not helper.cancel()]
        wait(begun)
    for helper in begun:
        helper.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads that outlast a call. A forked process needs its own."""
    return ThreadPoolExecutor(os.cpu_count(), "bellman_jax")


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`, at an address that JAX adopts."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > NEGLIGIBLE_BYTES:
        way_out = "use fewer members or states, a sparse table, or float32"
        require(size, f"an array of shape {shape} in {np.dtype(dtype)}", way_out, HOST)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(source: np.ndarray, dtype: Any) -> np.ndarray:
    """A cast copy of `source` at an address that JAX adopts. Large arrays use all cores."""
    target = aligned_empty(source.shape, dtype)
    if target.nbytes <= _COPY_BYTES_PER_TASK:
        target[...] = source
        return target
    rows = max(1, _COPY_BYTES_PER_TASK // target[:1].nbytes)
    error_handling = np.geterr()

    def copy(task: int) -> None:
        part = slice(task * rows, (task + 1) * rows)
        with np.errstate(**error_handling):
            target[part] = source[part]

    on_all_cores(copy, -(-len(source) // rows))
    return target
