"""Runs a long horizon as a series of short compiled parts, between which Ctrl-C can stop it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.background import interruptibly
from bellman_jax.core.memory import require
from bellman_jax.core.processes import failing_together, spans_processes
from bellman_jax.core.pytrees import Batch, array, is_concrete, pytree, static
from bellman_jax.core.schedule import can_run_now, over_batch
from bellman_jax.models.mdp import MDP
from bellman_jax.solvers.staged.pacing import sweeps_at, sweeps_per_second

# Parts are compiled twice, so a member that takes fewer seconds than this runs in one piece.
_LONG_SECONDS = 4
# What a part keeps is copied into the whole, so it must be small beside that.
_MOST_KEPT_ENTRIES, _FEW_STEPS = 1 << 24, 64
_WAY_OUT = 'take fewer members, states or steps at a time, pass keep="first", or split it with bellman_jax.scale'

# `advance(job, steps, time, bookmark)` takes one member so many steps back from a time. The first has no bookmark.
# It gives what is kept by time, the next bookmark, and an outcome.
Advance = Callable[[Any, int, jax.Array, Any], tuple[Any, Any, Any]]


def part_length(job: Any, mdp: MDP) -> int | None:
    """The steps in each part of a job that sweeps `mdp`, or None if it should run in one piece."""
    speed = sweeps_per_second(mdp)
    if job.horizon < _LONG_SECONDS * speed or not (is_concrete(job) and can_run_now()):
        return None
    members = math.prod(Batch(job).shape)
    steps = min(sweeps_at(speed / members), max(_MOST_KEPT_ENTRIES / (members * mdp.num_states), _FEW_STEPS))
    return math.ceil(steps) if steps < job.horizon else None


@pytree
class _Part:
    job: Any
    advance: Advance = static()
    steps: int = static()
    time: Any = array(rank=0)
    bookmark: Any

    @property
    def workspace(self) -> int:
        return getattr(self.job, "workspace", 1)

    @property
    def entries(self) -> int:
        return Batch(self.job).member_size() * self.steps


def _advance(part: _Part) -> tuple[Any, Any, Any]:
    return part.advance(part.job, part.steps, part.time, part.bookmark)


def in_parts(
    advance: Advance, job: Any, steps: int, is_by_time: bool, is_hopeless: Callable[[Any], bool]
) -> tuple[Any, Any]:
    """What `advance` keeps of all times, or else of the last part, and its last outcome, or one that `is_hopeless`."""
    axis, time = len(Batch(job).shape), job.horizon
    whole = bookmark = outcome = None
    while time and not (outcome is not None and is_hopeless(outcome)):
        part = _Part(job, advance, time % steps or steps, np.asarray(time, np.int32), bookmark)
        kept, bookmark, outcome = interruptibly(functools.partial(over_batch, _advance, part), lambda: None)
        time -= part.steps
        if not is_by_time:
            whole = kept
        elif whole is None:
            _require_room(kept, job.horizon, axis)
            whole = _with_room_before(kept, time, axis)
        else:
            whole = _stored(whole, kept, np.int32(time), axis)
    return whole, outcome


def _require_room(kept: Any, horizon: int, axis: int) -> None:
    """Refuses a job unless each device has room for its share of `kept` at all times."""
    needed: dict[Any, int] = {}
    for leaf in jax.tree.leaves(kept):
        for shard in leaf.addressable_shards:
            needed[shard.device] = needed.get(shard.device, 0) + shard.data.nbytes // leaf.shape[axis] * horizon
    with failing_together(spans_processes(kept)):
        for device, size in needed.items():
            require(sum(needed.values()) if device.platform == "cpu" else size, "this job", _WAY_OUT, device)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _with_room_before(kept: Any, times: int, axis: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.pad(leaf, [(times * (own == axis), 0) for own in range(leaf.ndim)]), kept)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _stored(whole: Any, kept: Any, time: jax.Array, axis: int) -> Any:
    return jax.tree.map(lambda leaf, part: lax.dynamic_update_slice_in_dim(leaf, part, time, axis), whole, kept)
