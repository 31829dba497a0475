"""The policy that a prediction is about, the one that acts, and the ratio between them."""

from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import pytree
from bellman_jax.learn.agents.episodes import Agent, Step
from bellman_jax.learn.agents.policies import Policy, as_policy
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import ABOVE_ZERO, Number, number
from bellman_jax.learn.sources.logs import LogWorld
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults

_UNCOVERED = "behavior never takes {}, which policy takes, so its value cannot be learned"


@pytree
class Policies:
    """A target `policy`, and the `behavior` that acts if that is another one."""

    policy: Policy
    behavior: Policy | None
    cap: Number | None

    def ratio(self, world: World, state: Any, action: jax.Array) -> jax.Array:
        """The importance ratio of `action`, capped."""
        if self.behavior is None:
            return jnp.ones((), world.dtype)
        wanted, taken = (each.probability(world, state, action) for each in (self.policy, self.behavior))
        ratio = wanted / taken
        return ratio if self.cap is None else jnp.minimum(ratio, self.cap.value)

    def faults(self, world: World) -> Faults:
        """Where the policies are invalid over numbered states."""
        faults = self.policy.faults(world)
        if self.behavior is None or world.num_states is None:
            return faults
        wanted, taken = (jnp.asarray(each.prepared(world).cleaned) for each in (self.policy, self.behavior))
        is_uncovered = (wanted > 0) & (taken == 0)
        return faults | self.behavior.faults(world) | {"state {}: " + _UNCOVERED.format("action {}"): is_uncovered}

    def step_faults(self, world: World, state: Any, action: jax.Array) -> Faults:
        """What is wrong with taking `action` in `state`."""
        faults = self.policy.step_faults(world, state)
        if self.behavior is None:
            return faults
        faults |= self.behavior.step_faults(world, state)
        if world.num_states is None:
            wanted, taken = (each.probabilities(world, state) for each in (self.policy, self.behavior))
            faults[_UNCOVERED.format("an action")] = jnp.any((wanted > 0) & (taken == 0))
        if isinstance(world, LogWorld):
            is_impossible = self.behavior.probability(world, state, action) == 0
            faults["the log holds an action to which behavior gives probability 0"] = is_impossible
        return faults


def as_policies(
    world: World, policy: Any, action: ArrayLike = None, behavior: Any = None, cap: ArrayLike = None
) -> Policies:
    """The policies that a user's arguments stand for."""
    is_given = policy is not None or action is not None
    if isinstance(world, LogWorld) and is_given != (behavior is not None):
        raise TypeError(
            "a log's actions are fixed. To evaluate the policy that made it, pass no policy; to evaluate "
            "another, pass both policy= and behavior= to an off-policy learner"
        )
    if behavior is not None and not is_given:
        raise TypeError("behavior= needs the policy= or action= to be evaluated")
    return Policies(
        as_policy("policy", world, policy, action),
        None if behavior is None else as_policy("behavior", world, behavior),
        None if cap is None else number("cap", cap, world.dtype, ABOVE_ZERO),
    )


@pytree
class Follower(Agent):
    """An agent that acts by a fixed policy."""

    policies: Policies

    def act(self, world: World, memory: Any, state: Any, noise: Noise) -> jax.Array:
        return (self.policies.behavior or self.policies.policy).draw(world, state, noise)

    def faults(self, world: World) -> Faults:
        return self.policies.faults(world)

    def step_faults(self, world: World, step: Step) -> Faults:
        return self.policies.step_faults(world, step.state, step.action)
