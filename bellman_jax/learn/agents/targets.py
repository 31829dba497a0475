"""What the next state is worth, given its [A] action values: the small part in which the control rules differ.

Values are maximised, and -inf forbids.
"""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import apart, row, top, total
from bellman_jax.core.pytrees import array, pytree
from bellman_jax.learn.agents.policies import as_table
from bellman_jax.learn.engine.settings import POSITIVE, Number, number
from bellman_jax.learn.runs import ControlRun
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults
from bellman_jax.operators.rules import best_action
from bellman_jax.operators.soft import is_prior


def shares(weights: jax.Array) -> jax.Array:
    """`weights` scaled to sum to 1."""
    return weights / total(weights)


def greedy_probabilities(q: jax.Array) -> jax.Array:
    """Equal probabilities for the best actions."""
    return shares((q == top(q)).astype(q.dtype))


def softmax_weights(q: jax.Array, temperature: jax.Array) -> jax.Array:
    """`exp(q / temperature)`, scaled so that the largest is 1."""
    allowed = q > -jnp.inf
    exponents = jnp.where(allowed, jnp.where(allowed, q - top(q), 0) / temperature, -jnp.inf)
    return apart(jnp.exp, exponents)


def expected_value(probabilities: jax.Array, q: jax.Array) -> jax.Array:
    """The mean of `q` under `probabilities` (Expected SARSA; van Seijen et al. 2009)."""
    chex.assert_equal_shape([probabilities, q])
    return total(probabilities * jnp.where(q > -jnp.inf, q, 0))


def double_value(chooser: jax.Array, judge: jax.Array) -> jax.Array:
    """What `judge` says of the best action of `chooser`, averaged over ties (van Hasselt 2010)."""
    return expected_value(greedy_probabilities(chooser), judge)


@pytree
class Softness:
    """The `temperature` and `prior` of a soft backup, as in `solve` (Fox et al. 2016)."""

    temperature: Number
    prior: jax.Array | None = array(rank=2)

    def _within_prior(self, state: Any, q: jax.Array) -> tuple[jax.Array, jax.Array | int]:
        """`q` with -inf where the prior is 0, and the prior normalised over the allowed actions."""
        if self.prior is None:
            return q, 1
        prior, allowed = row(self.prior, state), q > -jnp.inf
        prior = jnp.where(allowed & (prior > 0) & (prior < jnp.inf), prior, 0)
        prior = shares(jnp.where(total(prior) > 0, prior, allowed.astype(q.dtype)))
        return jnp.where(prior > 0, q, -jnp.inf), prior

    def weights(self, state: Any, q: jax.Array) -> jax.Array:
        """[A] numbers in proportion to the soft policy."""
        q, prior = self._within_prior(state, q)
        return prior * softmax_weights(q, self.temperature.value)

    def value(self, state: Any, q: jax.Array) -> jax.Array:
        """`temperature * log(sum(prior * exp(q / temperature)))`."""
        chex.assert_rank(q, 1)
        best = top(self._within_prior(state, q)[0])
        return best + self.temperature.value * apart(jnp.log, total(self.weights(state, q)))

    def policy(self, state: Any, q: jax.Array) -> jax.Array:
        """The [A] probabilities that attain `value`."""
        return shares(self.weights(state, q))

    def faults(self, world: World) -> Faults:
        """Where the prior is invalid."""
        if self.prior is None:
            return {}
        allowed, terminal = world.learnable()
        message = "state {}: over the allowed actions, the prior's probabilities must be at least 0 and sum to 1"
        return {message: ~terminal & ~is_prior(self.prior, allowed)}


def as_softness(world: World, temperature: ArrayLike, prior: ArrayLike) -> Softness | None:
    """The softness that a user's arguments stand for, if any."""
    if temperature is None:
        if prior is not None:
            raise TypeError("prior= needs a temperature=")
        return None
    if prior is not None and world.num_states is None:
        raise TypeError("prior= needs numbered states")
    table = None if prior is None else as_table("prior", prior, world, "SA")
    return Softness(number("temperature", temperature, world.dtype, POSITIVE), table)


def state_value(softness: Softness | None, state: Any, q: jax.Array) -> jax.Array:
    """The best value (Watkins 1989), or the soft one."""
    return top(q) if softness is None else softness.value(state, q)


def state_values(softness: Softness | None, q: jax.Array) -> jax.Array:
    """`state_value` for each row of `q` [S, A]."""
    return jax.vmap(functools.partial(state_value, softness))(jnp.arange(len(q), dtype=jnp.int32), q)


def control_run(world: World, q: jax.Array, terminal: jax.Array, softness: Softness | None) -> ControlRun:
    """The answer that a table `q` [S, A] stands for."""
    policy = None if softness is None else jax.vmap(softness.policy)(jnp.arange(len(q), dtype=jnp.int32), q)
    return signed_run(world, terminal, q, state_values(softness, q), policy)


def signed_run(
    world: World, terminal: jax.Array, q: jax.Array, value: jax.Array, policy: jax.Array | None
) -> ControlRun:
    """Maximised tables as a user gets them: in the model's own sign, and with nothing in terminal states."""
    action = jnp.where(jnp.isnan(value), -1, best_action(q if policy is None else policy))
    if policy is not None:
        policy = jnp.where(terminal[:, None], 1 / world.num_actions, policy)
    q, value = jnp.where(terminal[:, None], 0, world.sign * q), jnp.where(terminal, 0, world.sign * value)
    return ControlRun(q, value, jnp.where(terminal, 0, action), policy)
