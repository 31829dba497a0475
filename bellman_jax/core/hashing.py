"""Integer hashes. Checkpoints depend on them."""

import jax
import jax.numpy as jnp
import numpy as np


def scrambled(word: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a one-to-one map of 32 bits, in which each moves all others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ (word >> shift)) * np.uint32(factor)
    return word ^ (word >> 16)


def scattered_bits(count: int) -> jax.Array:
    """32 bits for each index, which follow no model's pattern."""
    return scrambled(jnp.arange(1, count + 1, dtype=np.uint32))
