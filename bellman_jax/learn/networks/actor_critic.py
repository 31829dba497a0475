"""Soft actor-critic for discrete actions (Haarnoja et al. 2018; Christodoulou 2019)."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import pytree
from bellman_jax.core.reductions import row_max, row_sum
from bellman_jax.learn.agents.episodes import Source, Step, as_world, interact
from bellman_jax.learn.agents.policies import pick
from bellman_jax.learn.agents.targets import signed_run
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import NOT_NEGATIVE, POSITIVE, Number, number
from bellman_jax.learn.networks.deep_q import huber_loss
from bellman_jax.learn.networks.training import Memory, Network, NetworkAgent, TrainingOptions, as_network, as_training
from bellman_jax.learn.runs import ControlRun, NetworkRun
from bellman_jax.learn.sources.worlds import World


@pytree
class _SoftActorCritic(NetworkAgent):
    actor: Network
    critic: Network
    temperature: Number
    target_entropy: Number | None

    def first_params(self, noise: Noise) -> dict[str, Any]:
        critics = (self.critic.first_params(noise), self.critic.first_params(noise))
        params = {"actor": self.actor.first_params(noise), "critics": critics}
        return params if self.target_entropy is None else params | {"log_temperature": jnp.log(self.temperature.value)}

    def _policy(self, world: World, params: Any, state: Any) -> tuple[jax.Array, jax.Array]:
        """The [A] probabilities, and their entropy."""
        allowed, logits = world.allowed(state), self.actor.per_action(world, params["actor"], state)
        logits = jnp.where(allowed, logits - lax.stop_gradient(row_max(jnp.where(allowed, logits, -jnp.inf))), 0)
        weights = jnp.where(allowed, jnp.exp(logits), 0)
        total = row_sum(weights)
        return weights / total, jnp.log(total) - row_sum(weights * logits) / total

    def _critics(self, world: World, params: Any, state: Any) -> list[jax.Array]:
        return [world.sign * self.critic.per_action(world, critic, state) for critic in params["critics"]]

    def _value(self, world: World, params: Any, state: Any, critics: list[jax.Array]) -> jax.Array:
        """The actor's soft value by the lower of the `critics`. Only the actor has a derivative."""
        policy, entropy = self._policy(world, params, state)
        temperature = self.temperature.value if self.target_entropy is None else jnp.exp(params["log_temperature"])
        q = jnp.where(world.allowed(state), jnp.minimum(*critics), 0)
        return row_sum(policy * lax.stop_gradient(q)) + lax.stop_gradient(temperature) * entropy

    def loss(self, world: World, params: Any, target: Any, step: Step) -> jax.Array:
        next_value = self._value(world, params, step.next_state, self._critics(world, target, step.next_state))
        wanted = step.target(world.discount, lax.stop_gradient(next_value))
        critics = self._critics(world, params, step.state)
        loss = sum(huber_loss(wanted - step.taken(q), None) for q in critics) - self._value(
            world, params, step.state, critics
        )
        if self.target_entropy is None:
            return loss
        # A state with few allowed actions is asked for no more entropy than it can have.
        most = jnp.log(row_sum(world.allowed(step.state).astype(world.dtype)))
        surplus = self._policy(world, params, step.state)[1] - jnp.minimum(self.target_entropy.value, most)
        return loss + params["log_temperature"] * lax.stop_gradient(surplus)

    def act(self, world: World, memory: Memory, state: Any, noise: Noise) -> jax.Array:
        return pick(self._policy(world, memory.trained.params, state)[0], noise)

    def tables(self, world: World, params: Any) -> ControlRun:
        def in_state(state: jax.Array) -> tuple[jax.Array, ...]:
            critics = self._critics(world, params, state)
            q = jnp.where(world.allowed(state), jnp.minimum(*critics), -jnp.inf)
            return q, self._value(world, params, state, critics), self._policy(world, params, state)[0]

        return signed_run(world, world.terminal_table(), *world.in_every_state(in_state))


def soft_actor_critic(
    key: ArrayLike,
    mdp: Source,
    apply: Callable[[Any, Any], jax.Array],
    params: Any,
    optimizer: Any = None,
    *,
    temperature: ArrayLike,
    steps: int | None = None,
    target_entropy: ArrayLike = None,
    critic_apply: Callable[[Any, Any], jax.Array] | None = None,
    critic_params: Any = None,
    **options: Unpack[TrainingOptions],
) -> NetworkRun:
    """Trains a policy and two critics from replay, towards `solve(mdp, temperature=temperature)`.

    The result's `params` is a dict with "actor" and "critics", and its `policy` is the actor's.
    Arguments that are not listed here are those of `dqn`.

    Args:
        apply: `apply(params, observation)` gives the actor's [A] logits.
        params: the actor's first parameters, or a function of a key that draws them.
        temperature: [...] the worth of a nat of entropy, in units of reward.
        target_entropy: [...] in nats. With it the temperature only starts at `temperature`, and is
            trained as `params["log_temperature"]` until the policy has this entropy on average.
        critic_apply: the critics' network, if it is not the actor's.
        critic_params: their first parameters, if not `params`. Only a function makes the two critics differ.
    """
    world = as_world(mdp, options, TrainingOptions)
    agent = _SoftActorCritic(
        as_training(world, optimizer, options),
        as_network(apply, params),
        as_network(critic_apply or apply, params if critic_params is None else critic_params),
        number("temperature", temperature, world.dtype, POSITIVE),
        None if target_entropy is None else number("target_entropy", target_entropy, world.dtype, NOT_NEGATIVE),
    )
    return interact(key, world, agent, steps, options)
