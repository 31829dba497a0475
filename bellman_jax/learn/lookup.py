"""Reads and writes single entries and rows of a member's tables, in the forms that XLA runs fastest."""

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.reductions import take


def _position(table: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    position = index[0]
    for length, part in zip(table.shape[1:], index[1:], strict=True):
        position = position * length + part
    return position


def entry(table: jax.Array, *index: jax.Array) -> jax.Array:
    """`table[index]`, with an index in range for every axis."""
    return take(table.ravel(), _position(table, index))


def row(table: jax.Array, state: jax.Array) -> jax.Array:
    """`table[state]`."""
    return take(table, state)


def with_entry(table: jax.Array, value: jax.Array, *index: jax.Array) -> jax.Array:
    """`table` with `value` at `index`."""
    return lax.dynamic_update_slice(table, jnp.reshape(value, (1,) * table.ndim), index, allow_negative_indices=False)


def counted(
    visits: jax.Array | None, *index: jax.Array, by: jax.Array | int = 1
) -> tuple[jax.Array | None, jax.Array | None]:
    """The table of `visits` after more to `index`, and that entry. Both are None if nothing is counted."""
    if visits is None:
        return None, None
    count = entry(visits, *index) + jnp.asarray(by, visits.dtype)
    return with_entry(visits, count, *index), count
