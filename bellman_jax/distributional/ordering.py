"""Puts points in order and sums their weights, in the forms that XLA runs fastest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.loops import varying
from bellman_jax.core.reductions import take

# A CPU takes so many lists side by side, one point at a time, faster than it sorts or sums each alone.
_LISTS_IN_STEP = 8


def is_worth_stepping(lists: int) -> bool:
    """Whether to take so many `lists` one point at a time."""
    return lists >= _LISTS_IN_STEP and jax.default_backend() == "cpu"


def sort_keys(values: jax.Array) -> jax.Array:
    """Integers in the order of the floats. A CPU sorts them two or three times as fast."""
    kind = np.dtype(f"int{8 * values.dtype.itemsize}")
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), kind)
    return jnp.where(bits < 0, bits ^ np.iinfo(kind).max, bits)


def argsort(values: jax.Array) -> jax.Array:
    """The order of the last axis. Ties fall either way."""
    places = lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1)
    return lax.sort((sort_keys(values), places), num_keys=1, is_stable=False)[1]


def permuted(order: jax.Array, values: jax.Array) -> jax.Array:
    """`values` in the `order` of their last axis."""
    return jnp.take_along_axis(values, order, -1, mode="promise_in_bounds")


def merged(runs: jax.Array) -> jax.Array:
    """The [E·N, T] flat places of the points of `runs` [T, E, N] in increasing order. Each of the E runs increases."""
    lists, count, size = runs.shape
    keys = sort_keys(runs)
    spent = np.array(np.iinfo(keys.dtype).max, keys.dtype)

    def advance(fronts: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        heads, places = fronts
        least = functools.reduce(
            lambda a, b: (lax.min(a[0], b[0]), jnp.where(b[0] < a[0], b[1], a[1])), zip(heads, places, strict=True)
        )
        place = lax.optimization_barrier(least[1])
        following = lax.optimization_barrier(take(flat, place + 1))
        following = jnp.where(lax.rem(place + 1, np.int32(size)) == 0, spent, following)
        is_taken = places == place[None]
        return (
            jnp.where(is_taken, following[None], heads),
            jnp.where(is_taken & (following < spent)[None], places + 1, places),
        ), place

    flat = jnp.pad(keys.ravel(), (0, 1))
    first = (keys[..., 0].T, size * lax.iota(np.int32, lists * count).reshape(lists, count).T)
    return lax.scan(advance, varying(first, flat[0] < 0), length=count * size)[1]


def running_sums(weights: jax.Array) -> jax.Array:
    """The cumulative sums down `weights` [L, T], each within a few roundings however long L is."""
    if not is_worth_stepping(weights.shape[1]):
        return lax.associative_scan(lax.add, weights)

    def add(sums: tuple[jax.Array, jax.Array], weight: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        high = sums[0] + weight
        low = sums[1] + (lax.min(sums[0], weight) - (high - lax.max(sums[0], weight)))  # What rounding lost.
        return (high, low), high + low

    zeros = jnp.zeros_like(weights[0])
    return lax.scan(add, (zeros, zeros), weights)[1]


def column_sums(array: jax.Array) -> jax.Array:
    """The sums down `array` [L, T]. A CPU's library would wake its threads for them, which costs more than it saves."""
    if not is_worth_stepping(array.shape[1]):
        return array.sum(0)
    return lax.scan(lambda total, row: (total + row, None), jnp.zeros_like(array[0]), array)[0]
