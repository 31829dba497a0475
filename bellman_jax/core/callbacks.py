"""A call from a compiled program to NumPy code that keeps float64.

`with jax.enable_x64()` holds for one thread. A callback may run on another, where JAX would cast its arguments
and its result to float32. So they travel as 32-bit words, and in one array, since each costs JAX 30 µs.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def call_on_host(function: Callable[..., np.ndarray], like: jax.Array, *arguments: jax.Array) -> jax.Array:
    """`function(*arguments)`, an array with the shape and float type of `like`. Under `vmap` members take turns.

    A flag arrives as 0 or 1.
    """
    arrays = [argument.astype(np.int32) if argument.dtype == bool else argument for argument in arguments]
    widest_first = sorted(range(len(arrays)), key=lambda place: -arrays[place].dtype.itemsize)  # Keeps them aligned.
    layout = [(place, arrays[place].shape, arrays[place].dtype) for place in widest_first]

    def by_words(words: jax.Array) -> np.ndarray:
        memory, start, given = np.ascontiguousarray(words), 0, {}
        for place, shape, dtype in layout:
            given[place] = np.ndarray(shape, dtype, memory, start)
            start += math.prod(shape) * dtype.itemsize
        return np.ascontiguousarray(function(*map(given.get, range(len(given)))))[..., None].view(np.uint32)

    words = jnp.concatenate([lax.bitcast_convert_type(arrays[place], np.uint32).ravel() for place in widest_first])
    shape = jax.ShapeDtypeStruct((*like.shape, like.dtype.itemsize // 4), np.uint32)
    result = jax.pure_callback(by_words, shape, words, vmap_method="sequential")
    return lax.bitcast_convert_type(result, like.dtype).reshape(like.shape)
