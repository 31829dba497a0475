"""Tells one problem from another, across runs and machines."""

import dataclasses
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.hashing import scrambled
from bellman_jax.core.processes import to_host
from bellman_jax.core.pytrees import Batch
from bellman_jax.core.reductions import row_sum
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.functions.dynamics import Block
from bellman_jax.models.functions.table import FunctionTable
from bellman_jax.models.functions.traced import Traced
from bellman_jax.models.member import Member
from bellman_jax.solvers.iteration.job import Job

# Another machine may round a probe differently.
_PROBE_ROUNDINGS = 64


def digest(job: Job) -> str:
    """A hash of the arrays and options that define the problem and its method, wherever they lie.

    It is part of the checkpoint format, so it depends on no field's name or place.
    """
    mdp, choice, table = job.mdp, job.choice, job.mdp.table
    given = [mdp.discount, mdp.discount_residual, mdp.terminal]
    given += [choice.policy, choice.action, choice.temperature, choice.prior]
    if isinstance(table, FunctionTable):  # What it keeps of its functions' results depends on free memory.
        parts = jax.tree.leaves(table, is_leaf=lambda node: isinstance(node, Traced))
        rows: Any = [part.inputs for part in parts if isinstance(part, Traced)]
    else:
        given += [mdp.reward, mdp.mask, mdp.given_start]
        rows = table
    arrays = list(map(_described, given)), sorted(map(_described, jax.tree.leaves((rows, choice))))
    options = (mdp.minimize, mdp.undiscounted, getattr(choice, "num_opponent_actions", None), job.method)
    text = repr((options, Batch(job).shape, mdp.num_states, str(mdp.dtype), arrays))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _described(array: jax.Array | None) -> str:
    return "" if array is None else f"{array.shape} {array.dtype} {to_host(_checksums(array)).tolist()}"


def _places(shape: tuple[int, ...]) -> jax.Array:
    """A well-mixed word for each place in an array."""
    place = jnp.ones(shape, np.uint32)
    for axis in range(len(shape)):
        place += lax.broadcasted_iota(np.uint32, shape, axis) * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
    return scrambled(place)


@jax.jit
def _checksums(array: jax.Array) -> jax.Array:
    """Two sums of scrambled entries. Integer sums have no order, so each device adds up its own part."""
    place = _places(array.shape)
    bits = array.astype(np.uint8) if array.dtype == bool else array
    bits = lax.bitcast_convert_type(bits, np.dtype(f"u{bits.dtype.itemsize}"))
    low = scrambled(bits.astype(np.uint32) + place)
    high = scrambled(low ^ ((bits >> 32).astype(np.uint32) if bits.dtype.itemsize == 8 else place))
    sums = lax.reduce((low, high), (np.uint32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), range(array.ndim))
    return jnp.stack(sums)


def probe(job: Job) -> np.ndarray:
    """[..., 2, S] blends of each state's rewards and expectations. They tell apart models that hold functions."""
    return to_host(over_batch(_probe_member, job))


def _probe_member(job: Job) -> jax.Array:
    member, dtype = Member(job.mdp), job.mdp.dtype
    state = jnp.arange(job.mdp.num_states)[:, None]
    value = member.at_terminals(0, _weights(state, 0, dtype)[:, 0])

    def blend(state: jax.Array, action: jax.Array, is_used: jax.Array, *parts: jax.Array) -> jax.Array:
        weight = _weights(state, 1 + action, dtype)
        return jnp.stack([row_sum(jnp.where(is_used, weight * part, 0)) for part in parts], 1)

    if member.outline is None:
        action = jnp.arange(job.mdp.num_actions)[None]
        return blend(state, action, member.allowed, member.reward, member.expect(value)).T
    dynamics = dataclasses.replace(member.outline.dynamics, action=None)
    examine, expect = dynamics.examiner(), dynamics.expecter(value)

    def of_block(block: Block) -> jax.Array:
        found = examine(block)
        is_used = dynamics.is_used(block) & jnp.isfinite(found.reward)
        return blend(block.state, block.action, is_used, member.sign * found.reward, expect(block) / found.mass)

    return dynamics.over_blocks(of_block).T


def _weights(state: jax.Array, column: jax.Array | int, dtype: np.dtype) -> jax.Array:
    """Scattered numbers from 0 to 1."""
    word = scrambled(scrambled(state.astype(np.uint32) + 1) + jnp.asarray(column).astype(np.uint32))
    return (word >> 8).astype(dtype) / 2**24


def probes_agree(saved: np.ndarray, own: np.ndarray) -> bool:
    """Whether two probes differ only by rounding."""
    leeway = _PROBE_ROUNDINGS * np.finfo(own.dtype).eps
    typical = np.abs(own).mean(-1, keepdims=True)  # A blend near 0 may be a difference of such terms.
    return bool(np.isclose(saved, own, leeway, leeway * typical).all())
