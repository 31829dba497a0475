"""A ring of the latest steps, drawn from uniformly. The run's own step count says how full it is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.lookup import with_entry
from bellman_jax.core.reductions import take
from bellman_jax.learn.engine.noise import Noise


def empty_ring(example: Any, capacity: int) -> Any:
    """Room for `capacity` pytrees like `example`."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (capacity, *leaf.shape)), example)


def stored(ring: Any, item: Any, time: jax.Array) -> Any:
    """The ring with the item of step `time` in place of the oldest."""
    return jax.tree.map(lambda leaves, leaf: with_entry(leaves, leaf, lax.rem(time, np.int32(len(leaves)))), ring, item)


def sampled(ring: Any, count: int, noise: Noise) -> Any:
    """So many items, with replacement, of those stored up to and including step `noise.time`."""
    filled = jnp.minimum(noise.time + 1, len(jax.tree.leaves(ring)[0]))
    index = (noise.bits((count,)) % filled.astype(np.uint32)).astype(np.int32)
    return jax.tree.map(lambda leaves: take(leaves, index), ring)
