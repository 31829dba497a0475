"""How an agent turns one state's [A] action values into an action. A value of -inf forbids."""

from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.lookup import top
from bellman_jax.core.pytrees import pytree
from bellman_jax.learn.agents.policies import Policy, as_policy, pick
from bellman_jax.learn.agents.targets import Softness, greedy_probabilities, shares, softmax_weights
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import POSITIVE, Rate, RateLike, rate
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults

DEFAULT_EPSILON = 0.1


def draw_epsilon_greedy(q: jax.Array, epsilon: jax.Array | None, noise: Noise) -> jax.Array:
    """Any allowed action with probability `epsilon`, and otherwise any of the best."""
    is_candidate = q == top(q)
    if epsilon is not None:
        is_candidate = jnp.where(noise.coin(epsilon), q > -jnp.inf, is_candidate)
    return pick(is_candidate.astype(q.dtype), noise)


@pytree
class Exploration:
    """ε-greedy, softmax, a fixed behaviour policy, or a soft learner's own policy. Exactly one is set."""

    epsilon: Rate | None = None
    softmax: Rate | None = None
    behavior: Policy | None = None
    own: Softness | None = None

    def draw(self, world: World, state: Any, q: jax.Array, visits: jax.Array | None, noise: Noise) -> jax.Array:
        """A random action in `state`, which has had so many `visits`."""
        if self.epsilon is not None:
            return draw_epsilon_greedy(q, self.epsilon.at(noise.time, visits), noise)
        return pick(self._weights(world, state, q, visits, noise.time), noise)

    def _weights(self, world: World, state: Any, q: jax.Array, visits: jax.Array | None, time: jax.Array) -> jax.Array:
        if self.softmax is not None:
            return softmax_weights(q, self.softmax.at(time, visits))
        if self.own is not None:
            return self.own.weights(state, q)
        assert self.behavior is not None
        return self.behavior.probabilities(world, state)

    def probabilities(
        self, world: World, state: Any, q: jax.Array, visits: jax.Array | None, time: jax.Array
    ) -> jax.Array:
        """The [A] probabilities with which `draw` gives each action."""
        if self.epsilon is not None:
            epsilon = self.epsilon.at(time, visits)
            return epsilon * shares((q > -jnp.inf).astype(q.dtype)) + (1 - epsilon) * greedy_probabilities(q)
        return shares(self._weights(world, state, q, visits, time))

    def faults(self, world: World) -> Faults:
        """Where a behaviour policy is invalid."""
        return {} if self.behavior is None else self.behavior.faults(world)


def as_exploration(
    world: World,
    epsilon: RateLike,
    softmax: RateLike,
    behavior: Any,
    softness: Softness | None,
    *,
    has_visits: bool = True,
) -> Exploration:
    """The exploration that a user's arguments stand for."""
    if sum(given is not None for given in (epsilon, softmax, behavior)) > 1:
        raise TypeError("pass only one of epsilon=, softmax= and behavior=")
    if behavior is not None:
        return Exploration(behavior=as_policy("behavior", world, behavior))
    if softmax is not None:
        return Exploration(softmax=rate("softmax", softmax, world.dtype, POSITIVE, has_visits=has_visits))
    if epsilon is None and softness is not None:
        return Exploration(own=softness)
    epsilon = DEFAULT_EPSILON if epsilon is None else epsilon
    return Exploration(epsilon=rate("epsilon", epsilon, world.dtype, has_visits=has_visits))
