"""Where experience comes from, as a learner sees it, and the first such source: a model."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, to_device
from bellman_jax.core.pytrees import Batch, array, is_concrete, pytree, static
from bellman_jax.core.schedule import over_batch
from bellman_jax.learn.lookup import entry, row
from bellman_jax.learn.noise import Noise
from bellman_jax.models.faults import describe_fault, first, member_prefix
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, Member, has_fault
from bellman_jax.models.outcomes import Sampler, locate, sampler, thresholds


class Place(NamedTuple):
    """Where a learner stands: the `state` that it observes, and what else the world must remember."""

    state: Any
    hidden: Any = None


class Outcome(NamedTuple):
    """What follows an action. The reward has the model's own sign. A flag that can never be set is None."""

    place: Place
    reward: jax.Array
    ended: jax.Array | None
    cut: jax.Array | None = None


class World(abc.ABC):
    """A source of experience: a pytree from `core.pytrees`, whose methods are for one member.

    Attributes:
        num_states: S, or None if states are not numbered.
        can_end: whether an episode may end or be cut off, as far as shapes can tell.
    """

    num_states: int | None
    num_actions: int
    discount: jax.Array
    minimize: bool
    can_end: bool

    @property
    def dtype(self) -> np.dtype:
        """The float type to learn in."""
        return self.discount.dtype

    @property
    def sign(self) -> int:
        """Learners maximise the reward times this."""
        return -1 if self.minimize else 1

    @abc.abstractmethod
    def restart(self, place: Place | None, noise: Noise) -> Place:
        """The start of an episode, after one that stopped at `place`."""

    @abc.abstractmethod
    def step(self, place: Place, action: jax.Array, noise: Noise) -> Outcome:
        """Takes an allowed action."""

    @abc.abstractmethod
    def allowed(self, state: Any) -> jax.Array:
        """[A] flags of the actions that can be taken. A terminal state allows action 0."""

    def dictated(self, place: Place, action: jax.Array) -> jax.Array:
        """The action that is taken when the learner wants `action`."""
        return action

    def in_every_state(self, function: Callable[[jax.Array], Any]) -> Any:
        """The results of `function` for all numbered states."""
        assert self.num_states is not None
        return jax.vmap(function)(jnp.arange(self.num_states, dtype=np.int32))

    def allowed_table(self) -> jax.Array:
        """The [S, A] flags of `allowed`."""
        return self.in_every_state(self.allowed)

    def terminal_table(self) -> jax.Array:
        """[S] flags of the states in which nothing more is earned."""
        return jnp.zeros(self.num_states, bool)

    def learnable(self) -> tuple[jax.Array, jax.Array]:
        """The allowed pairs and the terminal states, as far as a table can learn them."""
        return self.allowed_table(), self.terminal_table()

    def at_terminals(self, fill: float | jax.Array, table: jax.Array) -> jax.Array:
        """`table` [S, ...] with `fill` for the terminal states."""
        return jnp.where(jnp.expand_dims(self.terminal_table(), range(1, table.ndim)), fill, table)

    def faults(self) -> Faults:
        """Where the source is invalid."""
        return {}

    def step_faults(self, place: Place, outcome: Outcome) -> Faults:
        """Faults that show only when a step is taken."""
        return {}


@pytree
class _Digest:
    """What simulation needs to know of a model beyond its table."""

    allowed: jax.Array = array(rank=2)
    start: jax.Array = array(rank=1)
    invalid: jax.Array = array(rank=0)


def _digest(mdp: MDP) -> _Digest:
    member = Member(mdp)
    return _Digest(member.allowed, thresholds(mdp.start), has_fault(member.faults))


@pytree
class ModelWorld(World):
    """Simulates an MDP."""

    table: Sampler
    digest: _Digest
    reward: jax.Array = array(rank=2)
    reward_noise: jax.Array | None = array(rank=2)
    terminal: jax.Array | None = array(rank=1)
    discount: jax.Array = array(rank=0)
    minimize: bool = static()
    num_states: int = static()
    num_actions: int = static()

    @property
    def can_end(self) -> bool:  # type: ignore[override]
        return self.terminal is not None or self.table.done is not None

    def restart(self, place: Place | None, noise: Noise) -> Place:
        return Place(locate(self.digest.start, noise.bits(), self.num_states))

    def step(self, place: Place, action: jax.Array, noise: Noise) -> Outcome:
        """Also takes arrays of states and actions."""
        state, shape = place.state, action.shape
        next_state, outcome_reward, ended = self.table.draw(state * self.num_actions + action, noise.bits(shape))
        reward = entry(self.reward, state, action)
        if outcome_reward is not None:
            reward = reward + outcome_reward
        if self.reward_noise is not None:
            reward = reward + entry(self.reward_noise, state, action) * noise.normal(self.dtype, shape)
        if self.terminal is not None:
            # An episode may start in a terminal state, whose rows can hold anything.
            is_over = entry(self.terminal, state)
            next_state, reward = jnp.where(is_over, state, next_state), jnp.where(is_over, 0, reward)
            has_arrived = entry(self.terminal, next_state)
            ended = has_arrived if ended is None else ended | has_arrived
        return Outcome(Place(lax.optimization_barrier(next_state)), reward, ended)

    def allowed(self, state: jax.Array) -> jax.Array:
        return row(self.digest.allowed, state)

    def allowed_table(self) -> jax.Array:
        return self.digest.allowed

    def terminal_table(self) -> jax.Array:
        return super().terminal_table() if self.terminal is None else self.terminal

    def faults(self) -> Faults:
        faults = {"the model is invalid": self.digest.invalid}
        if self.reward_noise is not None:
            is_valid = (self.reward_noise >= 0) & (self.reward_noise < jnp.inf)
            message = "state {}, action {}: reward_noise must be finite and at least 0"
            faults[message] = self.at_terminals(False, self.digest.allowed & ~is_valid)
        return faults


def model_world(mdp: MDP, reward_noise: ArrayLike = None) -> ModelWorld:
    """Prepares a model, once for all the keys and hyperparameters that it is run with."""
    frozen = lax.stop_gradient(mdp)
    digest = over_batch(_digest, frozen)
    if is_concrete(digest.invalid) and np.any(digest.invalid):
        index = first(digest.invalid)
        raise ValueError(member_prefix(index) + str(describe_fault(Batch(frozen).member(index), {})))
    if reward_noise is not None:
        given, shape = as_array("reward_noise", reward_noise), mdp.reward.shape[-2:]
        batch = batch_axes("reward_noise", given, S=shape[0], A=shape[1]) if given.ndim else ()
        reward_noise = to_device(given, mdp.dtype, batch + shape)
    sizes = (mdp.num_states, mdp.num_actions)
    return ModelWorld(
        sampler(mdp.table), digest, mdp.reward, reward_noise, mdp.terminal, mdp.discount, mdp.minimize, *sizes
    )
