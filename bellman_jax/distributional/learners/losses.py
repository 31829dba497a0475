"""The losses of one transition: C51's (Bellemare et al. 2017) and QR-DQN's (Dabney et al. 2018).

They are unbatched: use `jax.vmap`. No derivative flows into a target.
"""

import chex
import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.distributional.backups.quantile import midpoints
from bellman_jax.distributional.projection import project


def categorical_loss(
    logits: jax.Array, atoms: jax.Array, reward: ArrayLike, discount: ArrayLike, next_probabilities: jax.Array
) -> jax.Array:
    """The cross-entropy of [M] `logits` against the projection of `reward + discount * next return`.

    `next_probabilities` [M] are those of the next action. Pass a discount of 0 where the episode ends.
    """
    chex.assert_rank([logits, reward, discount], [1, 0, 0])
    chex.assert_equal_shape([logits, atoms, next_probabilities])
    target = project(*lax.stop_gradient((reward + discount * atoms, next_probabilities, atoms)))
    return -jnp.sum(target * jnp.where(target == 0, 0, jax.nn.log_softmax(logits)))


def quantile_loss(
    quantiles: jax.Array, reward: ArrayLike, discount: ArrayLike, next_quantiles: jax.Array, huber: ArrayLike = 0.0
) -> jax.Array:
    """The quantile regression loss of [N] `quantiles` against `reward + discount * next_quantiles`.

    It is summed over the quantiles and averaged over the targets. A positive `huber` makes errors up
    to that size count quadratically. That smooths the gradient, but moves the minimum off the quantiles.
    """
    chex.assert_rank([quantiles, reward, discount, next_quantiles], [1, 0, 0, 1])
    error = lax.stop_gradient(reward + discount * next_quantiles)[None] - quantiles[:, None]
    weight = midpoints(len(quantiles), error.dtype)[:, None] - (error < 0).astype(error.dtype)
    inner = jnp.clip(lax.stop_gradient(error), -huber, huber)
    return jnp.where(huber > 0, jnp.abs(weight) * inner * (error - inner / 2), weight * error).mean(1).sum()
