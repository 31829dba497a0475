"""Policies that a user gives: a table of probabilities, one action for each state, or a function."""

import dataclasses
import functools
import itertools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import ArrayLike, as_array, as_indices, batch_axes, to_device
from bellman_jax.core.lookup import barrier, entry, row, strips, total
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import SHORT_AXIS, columns
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.packing import Function, as_function
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults, is_distribution


def pick(weights: jax.Array, noise: Noise) -> jax.Array:
    """An index drawn in proportion to [A] `weights`. Whatever the rounding, one of weight 0 is never drawn."""
    chex.assert_rank(weights, 1)
    if len(weights) > SHORT_AXIS:
        # First a place in the strips, then a strip. That takes one pass, where a running sum takes many.
        parts = strips(barrier(weights), 0)
        place = barrier(pick(barrier(functools.reduce(lax.add, parts)), noise))
        rivals = row(jnp.concatenate(parts), place + len(parts[0]) * np.arange(len(parts), dtype=np.int32))
        return place + len(parts[0]) * pick(barrier(rivals), noise)
    *edges, whole = itertools.accumulate(columns(weights))
    # A uniform draw is below 1 by more than a rounding, so the point lies below the whole.
    point = noise.uniform(weights.dtype) * whole
    return functools.reduce(lax.add, [(edge <= point).astype(np.int32) for edge in edges], jnp.int32(0))


@pytree
class Policy:
    """A fixed policy in one of its three forms, or with none of them, uniform over the allowed actions."""

    name: str = static()
    table: jax.Array | None = array(rank=2, default=None)
    action: jax.Array | None = array(rank=1, default=None)
    function: Function | None = None
    cleaned: jax.Array | None = array(rank=2, default=None)

    def _given(self, world: World, state: Any) -> jax.Array:
        if self.table is not None:
            return row(self.table, state)
        if self.action is not None:
            return jax.nn.one_hot(row(self.action, state), world.num_actions, dtype=world.dtype)
        if self.function is None:
            return world.allowed(state).astype(world.dtype)
        weights = jnp.asarray(self.function(state))
        if weights.shape != (world.num_actions,):
            raise ValueError(f"{self.name} must return {world.num_actions} probabilities; got shape {weights.shape}")
        return weights.astype(world.dtype)

    def probabilities(self, world: World, state: Any) -> jax.Array:
        """The [A] probabilities in `state`. What is given for a terminal state is ignored."""
        if self.cleaned is not None:
            return row(self.cleaned, state)
        allowed, weights = world.allowed(state), self._given(world, state)
        weights = jnp.where(allowed & (weights > 0) & (weights < jnp.inf), weights, 0)
        mass = total(weights)
        return jnp.where(mass > 0, weights / jnp.where(mass > 0, mass, 1), allowed.astype(world.dtype))

    def probability(self, world: World, state: Any, action: jax.Array) -> jax.Array:
        """That of one action."""
        if self.cleaned is None:
            return entry(self.probabilities(world, state), action)
        return entry(self.cleaned, state, action)

    def prepared(self, world: World) -> "Policy":
        """The policy with its `probabilities` worked out once, if states are numbered."""
        if world.num_states is None or self.cleaned is not None:
            return self
        return dataclasses.replace(self, cleaned=world.in_every_state(lambda state: self.probabilities(world, state)))

    def draw(self, world: World, state: Any, noise: Noise) -> jax.Array:
        """A random action."""
        return pick(self.probabilities(world, state), noise)

    def _faults_in(self, world: World, state: Any) -> tuple[jax.Array, jax.Array]:
        weights = self._given(world, state)
        return ~is_distribution(weights), (weights > 0) & ~world.allowed(state)

    def faults(self, world: World) -> Faults:
        """Where a policy over numbered states is invalid."""
        if world.num_states is None or all(form is None for form in (self.table, self.action, self.function)):
            return {}
        is_broken, is_forbidden = world.in_every_state(lambda state: self._faults_in(world, state))
        broken = f"the probabilities of {self.name} must be at least 0 and sum to 1"
        if self.action is not None:
            broken = f"the action must be a whole number from 0 to {world.num_actions - 1}"
        return {
            f"state {{}}: {broken}": world.at_terminals(False, is_broken),
            f"state {{}}: {self.name} takes action {{}}, which is forbidden": world.at_terminals(False, is_forbidden),
        }

    def step_faults(self, world: World, state: Any) -> Faults:
        """Whether a policy over other states is invalid in `state`."""
        if world.num_states is not None or self.function is None:
            return {}
        is_broken, is_forbidden = self._faults_in(world, state)
        return {f"{self.name} gave no distribution over the allowed actions": is_broken | is_forbidden.any()}


def as_policy(name: str, world: World, given: Any, action: ArrayLike = None) -> Policy:
    """The policy that a user's probabilities, function or `action` stand for."""
    if given is not None and action is not None:
        raise TypeError(f"pass either {name}= (probabilities) or action= (indices), not both")
    if callable(given):
        return Policy(name, function=as_function(name, given))
    if given is None and action is None:
        return Policy(name)
    if world.num_states is None:
        raise TypeError(f"the states are not numbered, so {name} must be a function of the observation")
    if action is None:
        return Policy(name, table=as_table(name, given, world, "SA"))
    action = as_array("action", action)
    batch_axes("action", action, S=world.num_states)
    return Policy(name, action=to_device(as_indices(action, world.num_actions), np.int32))


def as_table(name: str, given: ArrayLike, world: World, axes: str, *, allow_scalar: bool = False) -> jax.Array:
    """A float argument whose own axes are some of "SA", in the world's dtype."""
    table = as_array(name, given)
    sizes: dict[str, Any] = {axis: {"S": world.num_states, "A": world.num_actions}[axis] for axis in axes}
    batch = () if allow_scalar and table.ndim == 0 else batch_axes(name, table, **sizes)
    return to_device(table, world.dtype, (*batch, *sizes.values()))
