"""How a batch is spread over cores and devices. All other code is written for one member.

A CPU takes members in turn, so that each stays in cache and stops when it is done. A GPU takes
them side by side. A job of scalar steps may ask a CPU to take `lanes` members at a time, which
fills its vector units. A job with a `together` method may change its form once its batch is known.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from bellman_jax.core.loops import when
from bellman_jax.core.programs import ENTRIES_WORTH_WEIGHING, Program
from bellman_jax.core.pytrees import Batch, Shape, is_concrete
from bellman_jax.core.split import MEMBERS, mesh_along
from bellman_jax.core.threads import ENTRIES_WORTH_THREADS, on_threads, suits_threads

Job = TypeVar("Job")
Result = TypeVar("Result")

_SIDE_BY_SIDE_BYTES = 1 << 33


def over_batch(function: Callable[[Job], Result], job: Job) -> Result:
    """Applies `function` to each member of `job`, compiled. This has no derivative.

    `job` is a pytree from `core.pytrees`. Each leaf of the result has the job's batch shape in front.
    """
    batch = Batch(job)
    shape = batch.shape
    if not (shape or hasattr(job, "entries")) or not is_concrete(batch.leaves):
        return _compiled(function, job)
    entries, split = _entries(job, batch), _device_split(batch) if shape else None
    if split is None and entries >= ENTRIES_WORTH_THREADS and suits_threads(batch) and can_run_now():
        return on_threads(functools.partial(Program, _task, _traced_once(function)), job, entries)
    program, arguments = (_compiled, (function, job)) if split is None else (_on_devices, (function, split, job))
    if entries >= ENTRIES_WORTH_WEIGHING:
        Program(program, *arguments).require_room(batch.leaves)
    return program(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(function: Callable[[Job], Result], job: Job) -> Result:
    @jax.custom_batching.custom_vmap
    def run(job: Job) -> Result:
        batch = Batch(job)
        if not batch.shape:
            return _alone(function, job)
        if (split := _device_split(batch)) is not None:
            return _on_devices(function, split, job)
        return lax.platform_dependent(
            job, cpu=functools.partial(in_turn, function), default=functools.partial(side_by_side, function)
        )

    @run.def_vmap
    def treat_as_batch_axis(size: int, is_mapped: Any, job: Job) -> tuple[Result, Any]:
        """Gives a user's own `vmap` the same schedule."""
        batch, flags = Batch(job), jax.tree.leaves(is_mapped)
        inner = [len(shape) - flag for shape, flag in zip(batch.leaf_shapes, flags, strict=True)]
        leaves = [
            jnp.expand_dims(leaf, range(1, 1 + max(inner) - own)) if flag else leaf
            for leaf, flag, own in zip(batch.leaves, flags, inner, strict=True)
        ]
        whole = batch.structure.unflatten(leaves)
        result = _compiled(function, whole.together() if hasattr(whole, "together") else whole)
        return result, jax.tree.map(lambda _: True, result)

    # Traced once, however many schedules use it.
    function = _traced_once(function)
    return run(job)


@functools.cache
def _jitted(function: Callable[[Job], Result]) -> Callable[[Job], Result]:
    return jax.jit(function)


def _traced_once(function: Callable[[Job], Result]) -> Callable[[Job], Result]:
    return function if hasattr(function, "lower") else _jitted(function)


def _members(function: Callable[[Job], Result], job: Job, first: Any, count: int, at_once: int | None = None) -> Result:
    """The results for `count` members from `first` on, in row-major order."""
    batch = Batch(job)

    def one(position: jax.Array) -> Result:
        index = []
        for size in batch.shape[:0:-1]:
            index.append(lax.rem(position, np.int32(size)))
            position = lax.div(position, np.int32(size))
        return function(batch.member((position, *index[::-1])))

    groups = -(-count // (at_once or getattr(job, "lanes", 1)))
    if groups == count:
        return lax.map(one, first + jnp.arange(count, dtype=np.int32))
    # The last group repeats a member, because a smaller group would be compiled apart.
    positions = jnp.minimum(jnp.arange(-(-count // groups) * groups, dtype=np.int32), count - 1)
    results = lax.map(jax.vmap(one), first + positions.reshape(groups, -1))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], results)


def _alone(function: Callable[[Job], Result], job: Job) -> Result:
    """`function(job)`. A small job goes inside a loop, which XLA may compile whole and not as dozens of tasks."""
    if _entries(job, Batch(job)) >= ENTRIES_WORTH_THREADS:
        return function(job)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, job))
    return when(lax.optimization_barrier(jnp.asarray(True)), lambda _, job: function(job), empty, job)


def _with_batch_shape(result: Result, shape: Shape) -> Result:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), result)


def in_turn(function: Callable[[Job], Result], job: Job) -> Result:
    """The CPU's schedule: one member after another."""
    shape = Batch(job).shape
    return _with_batch_shape(_members(function, job, 0, math.prod(shape)), shape)


def side_by_side(function: Callable[[Job], Result], job: Job) -> Result:
    """The GPU's schedule: all members at once, or as many as the job's `workspace` bytes allow."""
    shape = Batch(job).shape
    at_once = max(1, _SIDE_BY_SIDE_BYTES // getattr(job, "workspace", 1))
    if at_once >= math.prod(shape):
        return vectorized(function, job)
    return _with_batch_shape(_members(function, job, 0, math.prod(shape), at_once), shape)


def vectorized(function: Callable[[Job], Result], job: Job) -> Result:
    """`function` under one `vmap` per batch axis, with shared leaves left unmapped. This has a derivative."""
    batch = Batch(job)
    if not batch.shape:
        return function(job)
    leaves, axes = [], []
    for leaf, shape in zip(batch.leaves, batch.leaf_shapes, strict=True):
        has_axis = len(shape) == len(batch.shape)
        is_mapped = has_axis and shape[0] == batch.shape[0]
        leaves.append(leaf[0] if has_axis and not is_mapped else leaf)
        axes.append(0 if is_mapped else None)
    return jax.vmap(lambda *leaves: vectorized(function, batch.structure.unflatten(leaves)), axes)(*leaves)


def _entries(job: Any, batch: Batch) -> int:
    """The size of the whole job. One whose results outweigh its input gives `entries` for a member."""
    return math.prod(batch.shape) * (getattr(job, "entries", None) or batch.member_size())


def can_run_now() -> bool:
    """Whether work on concrete arrays gives concrete results. A function that is being traced can close over them."""
    return is_concrete(jax.device_put(np.int32(0)))


_task = jax.jit(_members, static_argnums=(0, 3))


def _device_split(batch: Batch) -> NamedSharding | None:
    """How the batch axes lie on a mesh, if an array or its type says that they are split."""
    for leaf, shape in zip(batch.leaves, batch.leaf_shapes, strict=True):
        sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and any(names := tuple(sharding.spec)[: len(shape)]):
            padding = (None,) * (len(batch.shape) - len(shape))
            return NamedSharding(sharding.mesh, PartitionSpec(*padding, *names))
    # A traced array may name only its mesh. Splitting any axis is right, and the first that divides is likeliest.
    for leaf in batch.leaves:
        if isinstance(leaf, jax.core.Tracer) and (mesh := mesh_along(MEMBERS, leaf)) is not None:
            for axis, size in enumerate(batch.shape):
                if size % mesh.shape[MEMBERS] == 0:
                    return NamedSharding(mesh, PartitionSpec(*[None] * axis, MEMBERS))
    return None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_devices(function: Callable[[Job], Result], split: NamedSharding, job: Job) -> Result:
    """Each device takes its own members, on its own schedule."""
    batch = Batch(job)
    names = tuple(split.spec) + (None,) * (len(batch.shape) - len(split.spec))
    specs = [
        PartitionSpec(
            *(name if size > 1 else None for name, size in zip(names[len(names) - len(shape) :], shape, strict=True))
        )
        for shape in batch.leaf_shapes
    ]
    leaves = batch.leaves
    if split.mesh.are_all_axes_explicit:
        leaves = jax.sharding.reshard(leaves, [NamedSharding(split.mesh, spec) for spec in specs])

    def on_one_device(*leaves: jax.Array) -> Result:
        return _compiled(function, batch.structure.unflatten(leaves))

    return jax.shard_map(on_one_device, mesh=split.mesh, in_specs=tuple(specs), out_specs=split.spec, check_vma=False)(
        *leaves
    )
