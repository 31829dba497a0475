"""A source of experience made of a user's own pure functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike, float_dtype
from bellman_jax.core.pytrees import pytree, static
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.packing import Function, as_function
from bellman_jax.learn.engine.settings import FRACTION, Number, number, size
from bellman_jax.learn.sources.worlds import Outcome, Place, World
from bellman_jax.models.member import Faults


@pytree
class Environment:
    """An environment given by pure functions. Its state may be any pytree.

    Attributes:
        reset: `reset(key)` gives the first state of an episode.
        step: `step(key, state, action)` gives `(next_state, reward, done)`. A fourth flag, `truncated`,
            cuts the episode off without ending it.
        num_actions: A.
        discount: [...] the discount. Its dtype is the one that learning uses.
        num_states: S, if observations are whole numbers from 0 to S - 1. Tabular learners need it.
        observe: `observe(state)` gives what the learner sees. By default that is the state.
        allowed: `allowed(observation)` gives [A] flags. By default all actions are allowed.
        minimize: the rewards are costs.
    """

    reset: Callable[..., Any] = static()
    step: Callable[..., Any] = static()
    num_actions: int = static(kw_only=True)
    discount: ArrayLike = dataclasses.field(kw_only=True)
    num_states: int | None = static(kw_only=True, default=None)
    observe: Callable[..., Any] | None = static(kw_only=True, default=None)
    allowed: Callable[..., Any] | None = static(kw_only=True, default=None)
    minimize: bool = static(kw_only=True, default=False)


@pytree
class FunctionWorld(World):
    """Runs an `Environment`."""

    reset: Function
    advance: Function
    observe: Function | None
    mask: Function | None
    given_discount: Number
    minimize: bool = static()
    num_states: int | None = static()
    num_actions: int = static()

    can_end = True

    @property
    def discount(self) -> jax.Array:  # type: ignore[override]
        return self.given_discount.value

    def _place(self, hidden: Any) -> Place:
        state = jax.tree.map(_definite, hidden if self.observe is None else self.observe(hidden))
        if self.num_states is None:
            return Place(state, hidden)
        if not (isinstance(state, jax.Array) and state.shape == () and jnp.issubdtype(state.dtype, jnp.integer)):
            raise TypeError(
                "with num_states, an observation must be one integer; "
                f"got {jax.tree.map(jax.typeof, state)}. Pass observe= to number the states"
            )
        return Place(state.astype(np.int32), hidden)

    def restart(self, place: Place | None, noise: Noise) -> Place:
        return self._place(jax.tree.map(_definite, self.reset(noise.key())))

    def step(self, place: Place, action: jax.Array, noise: Noise) -> Outcome:
        result = self.advance(noise.key(), place.hidden, action)
        if not (isinstance(result, tuple | list) and len(result) in (3, 4)):
            raise TypeError("step must return (next_state, reward, done), and optionally truncated")
        hidden, reward, *flags = jax.tree.map(jnp.asarray, tuple(result))
        if any(np.shape(part) for part in (reward, *flags)):
            raise ValueError(f"step must return one reward and one flag; got shapes {[reward.shape, flags[0].shape]}")
        before, after = (jax.tree.map(jnp.shape, state) for state in (place.hidden, hidden))
        if before != after:
            raise ValueError(f"step must return a state shaped like that of reset, {before}; got {after}")
        hidden = jax.tree.map(_same_dtype, hidden, place.hidden)
        return Outcome(self._place(hidden), reward.astype(self.dtype), *(flag.astype(bool) for flag in flags))

    def offered(self, state: Any) -> jax.Array | None:
        if self.mask is None:
            return None
        flags = jnp.asarray(self.mask(state))
        if flags.shape != (self.num_actions,):
            raise ValueError(f"allowed must return {self.num_actions} flags, one for each action; got {flags.shape}")
        return flags.astype(bool)

    def step_faults(self, place: Place, outcome: Outcome) -> Faults:
        faults = {}
        goes_on = ~jnp.asarray(outcome.ended)
        if (count := self.num_states) is not None:
            is_outside = [(state < 0) | (state >= count) for state in (place.state, outcome.place.state)]
            faults[f"the environment gave a state outside 0 to {count - 1}"] = is_outside[0] | (is_outside[1] & goes_on)
        if self.mask is not None:
            is_stuck = [self.is_terminal(state) for state in (place.state, outcome.place.state)]
            faults["an episode went on in a state with no allowed action"] = is_stuck[0] | (is_stuck[1] & goes_on)
        return faults | {"the environment gave a reward that is not finite": ~jnp.isfinite(outcome.reward)}


def _definite(leaf: Any) -> jax.Array:
    """An array whose dtype does not adapt, as a loop's carry needs."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf


def _same_dtype(new: jax.Array, old: jax.Array) -> jax.Array:
    if jnp.issubdtype(new.dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
        raise TypeError(f"step returned a state of {new.dtype}, but reset one of {old.dtype}; use floats in both")
    return _definite(new) if new.dtype == old.dtype else new.astype(old.dtype)


def function_world(environment: Environment) -> FunctionWorld:
    """Checks an environment's fields."""
    return FunctionWorld(
        as_function("reset", environment.reset),
        as_function("step", environment.step),
        None if environment.observe is None else as_function("observe", environment.observe),
        None if environment.allowed is None else as_function("allowed", environment.allowed),
        number("discount", environment.discount, float_dtype(environment.discount), FRACTION),
        bool(environment.minimize),
        None if environment.num_states is None else size("num_states", environment.num_states),
        size("num_actions", environment.num_actions),
    )
