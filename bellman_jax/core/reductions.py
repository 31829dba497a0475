"""Reductions in the forms that XLA runs fastest, with sums whose rounding error is known."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.split import as_local, has_split_states

# On a CPU a reduction is a library call that ends fusion. Short axes are written out instead.
SHORT_AXIS = 16
_PIECES_PER_FOLD = 8


def largest(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The maximum of each of several equally shaped arrays, in one pass. NaN spreads."""
    return _maxima(arrays, range(arrays[0].ndim))


def _lowest(dtype: np.dtype) -> np.ndarray:
    return np.array(np.iinfo(dtype).min if dtype.kind in "iu" else False if dtype.kind == "b" else -np.inf, dtype)


def _maxima(arrays: tuple[jax.Array, ...], axes: Sequence[int]) -> tuple[jax.Array, ...]:
    lowest = tuple(_lowest(array.dtype) for array in arrays)
    return tuple(lax.reduce(arrays, lowest, lambda a, b: tuple(map(lax.max, a, b)), axes))


def half_span(array: jax.Array) -> jax.Array:
    """Half the distance between the extremes."""
    high, negated_low = largest(array, -array)
    return 0.5 * high + 0.5 * negated_low


def magnitude(array: jax.Array) -> jax.Array:
    """The largest absolute value."""
    return lax.max(*largest(array, -array))


def columns(array: jax.Array) -> list[jax.Array]:
    """The slices of `array` along its last axis."""
    return [lax.index_in_dim(array, k, array.ndim - 1, keepdims=False) for k in range(array.shape[-1])]


def add_pairwise(terms: list[jax.Array]) -> jax.Array:
    """A sum in which no term is rounded more than `ceil(log2(len(terms)))` times."""
    middle = len(terms) // 2
    return lax.add(add_pairwise(terms[:middle]), add_pairwise(terms[middle:])) if middle else terms[0]


def row_max(array: jax.Array) -> jax.Array:
    """The maximum over the last axis."""
    if array.shape[-1] <= SHORT_AXIS:
        return functools.reduce(lax.max, columns(array))
    # A reduction of two arrays is no library call, so it fuses with whatever makes them.
    half = -(-array.shape[-1] // 2)
    return lax.max(*_maxima((array[..., :half], array[..., -half:]), [array.ndim - 1]))


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """A product at full precision. A GPU's default for float32 keeps only 10 bits.

    float64 has no reduced mode, and asking for HIGHEST makes it five times slower on a CPU in JAX 0.12.
    """
    return jnp.matmul(left, right, precision="default" if left.dtype == np.float64 else "highest")


def _is_summed_by_matmul(width: int, dtype: np.dtype) -> bool:
    """A product sums in an unknown order. Only float64 has the digits to spare for that."""
    return width > SHORT_AXIS and dtype == np.float64


def _folded_width(width: int) -> int:
    return max(-(-width // _PIECES_PER_FOLD), SHORT_AXIS)


def row_sum(array: jax.Array) -> jax.Array:
    """The sum over the last axis. `sum_roundings` bounds its error."""
    if _is_summed_by_matmul(array.shape[-1], array.dtype):
        return matmul(array, jnp.ones(array.shape[-1], array.dtype))
    return row_sum_of(lambda piece: piece, array)


def row_sum_of(term: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`row_sum(term(*arrays))`, for a `term` that works entry by entry. Long rows of terms are never stored whole."""
    if (width := arrays[0].shape[-1]) <= SHORT_AXIS:
        return add_pairwise(columns(term(*arrays)))
    narrow = _folded_width(width)
    pieces = [term(*(array[..., start : start + narrow] for array in arrays)) for start in range(0, width, narrow)]
    pieces[-1] = jnp.pad(pieces[-1], [(0, 0)] * (pieces[-1].ndim - 1) + [(0, -width % narrow)])
    return row_sum(lax.optimization_barrier(add_pairwise(pieces)))


def row_dot(rows: jax.Array, vector: jax.Array) -> jax.Array:
    """`rows @ vector`, summed as `row_sum` sums."""
    if _is_summed_by_matmul(rows.shape[-1], rows.dtype):
        return matmul(rows, vector)
    return row_sum(rows * jnp.broadcast_to(vector, rows.shape))


def sum_roundings(width: int, dtype: np.dtype) -> int:
    """The most roundings that one term of a `row_sum` can meet."""
    if _is_summed_by_matmul(width, dtype):
        return width - 1
    if width <= SHORT_AXIS:
        return math.ceil(math.log2(width))
    narrow = _folded_width(width)
    return math.ceil(math.log2(width / narrow)) + sum_roundings(narrow, dtype)


def take(array: jax.Array, index: jax.Array | tuple[jax.Array, ...]) -> jax.Array:
    """`array[index]` for indices that are in range wherever the result is used."""
    return as_local(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_action(array: jax.Array, action: jax.Array) -> jax.Array:
    """`array[s, action[s]]` for each state s."""
    if has_split_states(array) or has_split_states(action):  # Slower, but each device reads only its own rows.
        return jax.vmap(take)(array, action)
    num_states, num_actions = array.shape[:2]
    pair = jnp.arange(num_states, dtype=action.dtype) * num_actions + action
    return take(array.reshape(num_states * num_actions, *array.shape[2:]), pair)


def unit_roundoff(dtype: np.dtype) -> float:
    """The largest relative error of one rounding."""
    return float(np.finfo(dtype).eps) / 2
