"""A source of experience that draws from a model."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, to_device
from bellman_jax.core.lookup import barrier, entry, row
from bellman_jax.core.pytrees import Batch, array, pytree
from bellman_jax.core.schedule import over_batch, vectorized
from bellman_jax.learn.engine.execution import SEE_EXPLAIN, Explained
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.sources.worlds import Outcome, Place, World
from bellman_jax.models.faults import describe_fault
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, Member, has_fault
from bellman_jax.models.outcomes import Sampler, locate, sampler, thresholds

# A model with at most this many entries is prepared by each member that runs it, which saves two programs.
_SMALL_MODEL = 1 << 14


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
class _Ready:
    sampler: Sampler
    digest: _Digest


@pytree
class ModelWorld(World, Explained):
    """Simulates an MDP."""

    mdp: MDP
    reward_noise: jax.Array | None = array(rank=2)
    ready: _Ready | None

    num_states = property(lambda self: self.mdp.num_states)
    num_actions = property(lambda self: self.mdp.num_actions)
    discount = property(lambda self: self.mdp.discount)
    minimize = property(lambda self: self.mdp.minimize)
    can_end = property(lambda self: self.mdp.terminal is not None or self.mdp.table.has_done)

    @property
    def _ready(self) -> _Ready:
        assert self.ready is not None, "call prepared() first"
        return self.ready

    def prepared(self) -> Self:
        if self.ready is not None:
            return self
        ready = _Ready(sampler(self.mdp.table, vectorized), _digest(lax.stop_gradient(self.mdp)))
        return dataclasses.replace(self, ready=ready)

    def explain(self) -> str:
        return str(describe_fault(self.mdp, {}))

    def restart(self, place: Place | None, noise: Noise) -> Place:
        return Place(locate(self._ready.digest.start, noise.bits(), self.num_states))

    def step(self, place: Place, action: jax.Array, noise: Noise) -> Outcome:
        """Also takes arrays of states and actions."""
        state, shape = place.state, action.shape
        next_state, outcome_reward, ended = self._ready.sampler.draw(
            state * self.num_actions + action, noise.bits(shape)
        )
        reward = entry(self.mdp.reward, state, action)
        if outcome_reward is not None:
            reward = reward + outcome_reward
        if self.reward_noise is not None:
            reward = reward + entry(self.reward_noise, state, action) * noise.normal(self.dtype, shape)
        if self.mdp.terminal is not None:
            # An episode may start in a terminal state, whose rows can hold anything.
            is_over = self.is_terminal(state)
            next_state, reward = jnp.where(is_over, state, next_state), jnp.where(is_over, 0, reward)
            has_arrived = self.is_terminal(next_state)
            ended = has_arrived if ended is None else ended | has_arrived
        return Outcome(Place(barrier(next_state)), reward, ended)

    def allowed(self, state: jax.Array) -> jax.Array:
        return row(self._ready.digest.allowed, state)

    def allowed_table(self) -> jax.Array:
        return self._ready.digest.allowed

    def is_terminal(self, state: jax.Array) -> jax.Array:
        return jnp.asarray(False) if self.mdp.terminal is None else entry(self.mdp.terminal, state)

    def terminal_table(self) -> jax.Array:
        return jnp.zeros(self.num_states, bool) if self.mdp.terminal is None else self.mdp.terminal

    def faults(self) -> Faults:
        faults = {SEE_EXPLAIN: self._ready.digest.invalid}
        if self.reward_noise is not None:
            is_valid = (self.reward_noise >= 0) & (self.reward_noise < jnp.inf)
            message = "state {}, action {}: reward_noise must be finite and at least 0"
            faults[message] = self.at_terminals(False, self._ready.digest.allowed & ~is_valid)
        return faults


def model_world(mdp: MDP, reward_noise: ArrayLike = None) -> ModelWorld:
    """The simulator of a model. A large one is prepared here, once for all the members that share it."""
    mdp = mdp.with_events()
    if reward_noise is not None:
        given, shape = as_array("reward_noise", reward_noise), mdp.reward.shape[-2:]
        batch = batch_axes("reward_noise", given, S=shape[0], A=shape[1]) if given.ndim else ()
        reward_noise = to_device(given, mdp.dtype, batch + shape)
    if Batch(mdp).member_size() <= _SMALL_MODEL:
        return ModelWorld(mdp, reward_noise, None)
    return ModelWorld(mdp, reward_noise, _Ready(sampler(mdp.table), over_batch(_digest, lax.stop_gradient(mdp))))
