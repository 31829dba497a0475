"""Deep Q-learning (Mnih et al. 2015), with double (van Hasselt et al. 2016) and soft targets."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import pytree, static
from bellman_jax.learn.agents.episodes import Source, Step, as_world, interact
from bellman_jax.learn.agents.exploration import Exploration, as_exploration
from bellman_jax.learn.agents.targets import (
    Softness,
    as_softness,
    control_run,
    double_value,
    expected_value,
    state_value,
)
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import ABOVE_ZERO, Number, RateLike, number
from bellman_jax.learn.networks.training import Memory, Network, NetworkAgent, TrainingOptions, as_network, as_training
from bellman_jax.learn.runs import ControlRun, NetworkRun
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults


def huber_loss(error: jax.Array, threshold: Number | None) -> jax.Array:
    """Half the squared error, continued as a straight line beyond the `threshold` if there is one."""
    if threshold is None:
        return error * error / 2
    clipped = jnp.clip(error, -threshold.value, threshold.value)
    return clipped * (error - clipped / 2)


@pytree
class Dqn(NetworkAgent):
    """A network with other outputs, such as a distribution for each action, needs only its own `q` and `loss`."""

    network: Network
    exploration: Exploration
    softness: Softness | None
    huber: Number | None
    double: bool = static()

    def q(self, world: World, params: Any, state: Any) -> jax.Array:
        """The [A] action values to be maximised, -inf where forbidden."""
        return jnp.where(world.allowed(state), world.sign * self.network.per_action(world, params, state), -jnp.inf)

    def _next_value(self, world: World, params: Any, target: Any, state: Any) -> jax.Array:
        judge = self.q(world, target, state)
        if not self.double:
            return state_value(self.softness, state, judge)
        chooser = self.q(world, params, state)
        if self.softness is None:
            return double_value(chooser, judge)
        # The chooser's own entropy bonus, with the judge's values in place of its own.
        policy = self.softness.policy(state, chooser)
        return self.softness.value(state, chooser) + expected_value(policy, judge) - expected_value(policy, chooser)

    def loss(self, world: World, params: Any, target: Any, step: Step) -> jax.Array:
        next_value = self._next_value(world, lax.stop_gradient(params), target, step.next_state)
        return huber_loss(
            step.target(world.discount, next_value) - step.taken(self.q(world, params, step.state)), self.huber
        )

    def first_params(self, noise: Noise) -> Any:
        return self.network.first_params(noise)

    def act(self, world: World, memory: Memory, state: Any, noise: Noise) -> jax.Array:
        return self.exploration.draw(world, state, self.q(world, memory.trained.params, state), None, noise)

    def tables(self, world: World, params: Any) -> ControlRun:
        q = world.in_every_state(lambda state: self.q(world, params, state))
        return control_run(world, q, world.terminal_table(), self.softness)

    def faults(self, world: World) -> Faults:
        return self.exploration.faults(world) | ({} if self.softness is None else self.softness.faults(world))

    def step_faults(self, world: World, step: Step) -> Faults:
        return {} if self.exploration.behavior is None else self.exploration.behavior.step_faults(world, step.state)


def dqn(
    key: ArrayLike,
    mdp: Source,
    apply: Callable[[Any, Any], jax.Array],
    params: Any,
    optimizer: Any = None,
    *,
    steps: int | None = None,
    epsilon: RateLike = None,
    softmax: RateLike = None,
    behavior: Any = None,
    double: bool = False,
    temperature: ArrayLike = None,
    prior: ArrayLike = None,
    huber: ArrayLike = None,
    **options: Unpack[TrainingOptions],
) -> NetworkRun:
    """Trains a network of action values from replay, against a target network. All batch axes broadcast.

    Args:
        key: [...] JAX keys, or one integer seed.
        mdp: an `MDP`, an `Environment` or a `Log`. A model's observation is the number of its state.
        apply: `apply(params, observation)` gives the [A] values of one observation.
        params: the first parameters; or a function of a key that draws them, so that each member has its own.
        optimizer: an optax optimiser, or a function that builds one from `learning_rate`. By default Adam.
        steps: how many steps to take. A log is replayed once by default.
        epsilon: exploration as in `q_learning`; or `softmax`, or `behavior`. No rate goes by visits.
        double: the trained network chooses the next action, and the target network values it.
        temperature: [...] makes the target soft, with `prior` as in `solve`.
        huber: [...] the error beyond which the loss grows linearly. That moves the fixed point off the mean,
            so by default the loss is squared throughout.
        options: see `TrainingOptions`.
    """
    world = as_world(mdp, options, TrainingOptions)
    softness = as_softness(world, temperature, prior)
    agent = Dqn(
        as_training(world, optimizer, options),
        as_network(apply, params),
        as_exploration(world, epsilon, softmax, behavior, softness, has_visits=False),
        softness,
        None if huber is None else number("huber", huber, world.dtype, ABOVE_ZERO),
        bool(double),
    )
    return interact(key, world, agent, steps, options)
