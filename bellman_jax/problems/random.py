"""Seeded random batches, made on the device."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike, float_dtype
from bellman_jax.core.pytrees import Shape, array, pytree, static
from bellman_jax.core.reductions import row_sum
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.mdp import MDP

Key = jax.Array | int


def random_dense(
    key: Key,
    num_states: int,
    num_actions: int,
    discount: ArrayLike = 0.99,
    *,
    batch_shape: Shape | int = (),
    dtype: ArrayLike = None,
) -> MDP:
    """Dense models with flat Dirichlet rows and rewards uniform on [0, 1).

    `key` is a JAX key or an integer seed. Member i of a batch is the same whatever the batch's size.
    """
    transitions, reward = draw(_dense, key, batch_shape, (num_states, num_actions, num_states), dtype)
    return MDP.dense(transitions, reward, discount)


def garnet(
    key: Key,
    num_states: int,
    num_actions: int,
    num_successors: int,
    discount: ArrayLike = 0.99,
    *,
    batch_shape: Shape | int = (),
    dtype: ArrayLike = None,
) -> MDP:
    """Sparse models in which each action has distinct random successors with flat Dirichlet probabilities.

    Rewards, `key` and batches are as in `random_dense`.
    """
    if num_successors > num_states:
        raise ValueError(f"num_successors = {num_successors} exceeds num_states = {num_states}")
    shape = (num_states, num_actions, num_successors)
    next_state, probability, reward = draw(_garnet, key, batch_shape, shape, dtype)
    return MDP.sparse(next_state, probability, reward, discount)


Maker = Callable[[jax.Array, Shape, np.dtype], tuple[jax.Array, ...]]


@pytree
class _Draw:
    key_data: jax.Array = array(rank=1)
    position: jax.Array = array(rank=0)
    make: Maker = static()
    shape: Shape = static()
    dtype: np.dtype = static()
    implementation: object = static()

    @property
    def entries(self) -> int:
        return math.prod(self.shape)


def _draw_member(job: _Draw) -> tuple[jax.Array, ...]:
    key = jax.random.wrap_key_data(job.key_data, impl=job.implementation)  # type: ignore[arg-type]
    return job.make(jax.random.fold_in(key, job.position), job.shape, job.dtype)


def draw(make: Maker, key: Key, batch_shape: Shape | int, shape: Shape, dtype: ArrayLike) -> tuple[jax.Array, ...]:
    """Calls `make(key, shape, dtype)` with one key for each member."""
    batch_shape = tuple(np.atleast_1d(batch_shape).astype(int).tolist())
    if min(batch_shape + shape) < 1:
        raise ValueError(f"sizes must be at least 1; got a batch of shape {batch_shape} and tables of shape {shape}")
    if jnp.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer):
        key = jax.random.key(key)
    data = jax.random.key_data(jnp.asarray(key))
    data = data.reshape(data.shape[:-1] + (1,) * len(batch_shape) + data.shape[-1:])
    position = jax.device_put(np.arange(math.prod(batch_shape), dtype=np.uint32).reshape(batch_shape))
    dtype = float_dtype() if dtype is None else float_dtype(np.zeros(0, dtype))
    return over_batch(_draw_member, _Draw(data, position, make, shape, dtype, jax.random.key_impl(jnp.asarray(key))))


def uniform(key: jax.Array, shape: Shape, dtype: Any, least: float = 0.0) -> jax.Array:
    """`jax.random.uniform`. A draw along one axis gives the same numbers, and compiles five times faster."""
    return jax.random.uniform(key, (math.prod(shape),), dtype, least).reshape(shape)


def _dense(key: jax.Array, shape: Shape, dtype: np.dtype) -> tuple[jax.Array, ...]:
    row_key, reward_key = jax.random.split(key)
    # Drawn from float32 bits, which are half the work. The lower end keeps the logarithm finite.
    weights = -jnp.log(uniform(row_key, shape, np.float32, 2.0**-24)).astype(dtype)
    return weights / row_sum(weights)[..., None], uniform(reward_key, shape[:2], dtype)


def _garnet(key: jax.Array, shape: Shape, dtype: np.dtype) -> tuple[jax.Array, ...]:
    num_states, num_actions, count = shape
    successor_key, table_key = jax.random.split(key)
    # Floyd's sampling without replacement: a repeat of draw k becomes the state that only k could draw.
    limit = jnp.arange(num_states - count + 1, num_states + 1, dtype=np.int32).repeat(num_states * num_actions)
    drawn = jax.random.randint(successor_key, limit.shape, 0, limit, np.int32).reshape(count, num_states, num_actions)

    def settle(k: jax.Array, drawn: jax.Array) -> jax.Array:
        is_earlier = (jnp.arange(count, dtype=np.int32) < k)[:, None, None]
        is_repeat = jnp.any(is_earlier & (drawn == drawn[k][None]), axis=0)
        return drawn.at[k].set(jnp.where(is_repeat, num_states - count + k, drawn[k]))

    next_state = jax.lax.fori_loop(np.int32(1), np.int32(count), settle, drawn)
    return jnp.moveaxis(next_state, 0, -1), *_dense(table_key, shape, dtype)
