"""Runs a batch on all of a CPU's cores. XLA runs a loop on one, so each core runs its own, on the same arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.host import aligned_empty, num_cores, on_all_cores
from bellman_jax.core.programs import ENTRIES_WORTH_WEIGHING, Program
from bellman_jax.core.pytrees import Batch

# Below this many entries in all, threads cost more than they save.
ENTRIES_WORTH_THREADS = 1 << 17
# More tasks would even out hard members better, but each costs a tenth of a millisecond in Python.
_TASKS_PER_CORE = 4
_ENTRIES_PER_TASK = 1 << 22
_BYTES_WORTH_A_CALL = 1 << 22


def suits_threads(batch: Batch) -> bool:
    """Whether a concrete batch has several members, and lies on one CPU device."""
    return math.prod(batch.shape) > 1 and len(devices := _devices(batch)) == 1 and devices.pop().platform == "cpu"


def _devices(batch: Batch) -> set[Any]:
    return {device for leaf in batch.leaves if isinstance(leaf, jax.Array) for device in leaf.devices()}


def on_threads(compile_for: Callable[[Any, Any, int], Program], job: Any, entries: int) -> Any:
    """The results of a job of so many `entries`. `compile_for(job, first, count)` makes the program for a range."""
    batch, lanes = Batch(job), getattr(job, "lanes", 1)
    count = math.prod(batch.shape)
    if lanes == 1 and _suits_views(batch):
        size, arguments = 1, _as_views(batch)
    else:
        size, arguments = _task_size(count, entries, lanes), lambda first: (job, np.int32(first))
    program = compile_for(*arguments(0), size)
    shapes, structure = jax.tree.flatten(program.shapes)
    if entries >= ENTRIES_WORTH_WEIGHING:
        of_task = sum(leaf.size * leaf.dtype.itemsize for leaf in shapes)
        program.require_room(batch.leaves, num_cores(), of_task * count // size)
    outputs = [aligned_empty((count, *shape.shape[1:]), shape.dtype) for shape in shapes]

    def run(task: int) -> None:
        first = min(task * size, count - size)  # The last range overlaps, to keep its size.
        for output, part in zip(outputs, jax.tree.leaves(program(*arguments(first))), strict=True):
            output[first : first + size] = part

    on_all_cores(run, -(-count // size))
    committed = next((leaf.sharding for leaf in batch.leaves if getattr(leaf, "committed", False)), None)
    shaped = [output.reshape(batch.shape + output.shape[1:]) for output in outputs]
    return jax.tree.unflatten(structure, jax.device_put(shaped, committed))


def _task_size(count: int, entries: int, lanes: int) -> int:
    cores = num_cores()
    share = entries // cores
    per_core = max(1, min(_TASKS_PER_CORE, share // ENTRIES_WORTH_THREADS), share // _ENTRIES_PER_TASK)
    return min(-(-count // (per_core * cores * lanes)) * lanes, -(-count // cores))


def _suits_views(batch: Batch) -> bool:
    """Whether members are so large that XLA's copy of each would cost more than a call for each."""
    own = [leaf for leaf, shape in zip(batch.leaves, batch.leaf_shapes, strict=True) if shape]
    has_keys = any(jnp.issubdtype(leaf.dtype, jax.dtypes.extended) for leaf in own)
    return not has_keys and sum(leaf.nbytes for leaf in own) >= _BYTES_WORTH_A_CALL * math.prod(batch.shape)


def _as_views(batch: Batch) -> Callable[[int], tuple[Any, np.int32]]:
    """Gives each member as a batch of one. On a CPU, NumPy and JAX share the memory of an aligned slice."""
    (device,), pairs = _devices(batch), zip(batch.leaves, batch.leaf_shapes, strict=True)
    views = [(np.broadcast_to(leaf, batch.shape + leaf.shape[len(own) :]) if own else leaf, own) for leaf, own in pairs]

    def arguments(position: int) -> tuple[Any, np.int32]:
        index = (*np.unravel_index(position, batch.shape), None)
        leaves = [jax.device_put(view[index], device) if own else view for view, own in views]
        return batch.structure.unflatten(leaves), np.int32(0)

    return arguments
