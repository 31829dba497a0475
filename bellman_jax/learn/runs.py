"""What learners return. Each is an immutable pytree with the batch axes in front."""

import dataclasses
from typing import Any

import jax

from bellman_jax.core.pytrees import array, pytree
from bellman_jax.learn.engine.packing import Packed
from bellman_jax.operators.rules import one_hot_policy


@pytree
class Curves:
    """[..., R] records, one after every `record_every` steps and one at the end. What does not apply is None.

    Attributes:
        step: the steps taken so far, those of a continued run included.
        reward: the mean reward of a step since the last record.
        episodes: how many episodes ended or were cut off since the last record.
        episode_return: their mean sum of rewards, or NaN if there were none.
        discounted_return: the same, discounted.
        error: the largest absolute difference from `reference`.
        regret: a bandit's expected loss so far against always taking the best arm.
        measure: what `measure` gave, with R in front of each leaf's own axes.
    """

    step: jax.Array
    reward: jax.Array | None = None
    episodes: jax.Array | None = None
    episode_return: jax.Array | None = None
    discounted_return: jax.Array | None = None
    error: jax.Array | None = None
    regret: jax.Array | None = None
    measure: Any = None


@pytree
class Episodes:
    """[..., N] figures of the first N episodes to finish. Beyond the last, returns are NaN and lengths 0."""

    episode_return: jax.Array
    discounted_return: jax.Array
    length: jax.Array


@pytree
class State:
    """All that a run needs to go on: pass it back as `state=`. `step` counts the steps taken so far."""

    step: jax.Array = array(rank=0)
    carry: Packed


@pytree
class Run:
    """What every learner returns: its `curves` and `episodes` if they were asked for, and its `state`."""

    _: dataclasses.KW_ONLY
    curves: Curves = None  # type: ignore[assignment]
    episodes: Episodes = None  # type: ignore[assignment]
    state: State = None  # type: ignore[assignment]


@pytree
class PredictionRun(Run):
    """The learned [..., S] `value` of a policy."""

    value: jax.Array


@pytree
class ControlRun(Run):
    """Learned action values.

    Attributes:
        q: [..., S, A]. Forbidden actions hold -inf (+inf for costs), and terminal states 0.
        value: [..., S] the best `q`, or the soft value if there is a temperature.
        action: [..., S] the best actions. A tie goes to the lowest index.
    """

    q: jax.Array
    value: jax.Array
    action: jax.Array
    mixed_policy: jax.Array | None

    @property
    def policy(self) -> jax.Array:
        """The [..., S, A] learned policy, without exploration: one-hot at `action` unless it is soft."""
        if self.mixed_policy is not None:
            return self.mixed_policy
        return one_hot_policy(self.action, self.q.shape[-1], self.q.dtype)


@pytree
class NetworkRun(ControlRun):
    """A trained network's `params`. The tables are its outputs in every state, and None unless states are numbered."""

    params: Any

    @property
    def policy(self) -> jax.Array:
        """The [..., S, A] learned policy."""
        if self.q is None:
            raise AttributeError("the states are not numbered, so there is no table of the policy; use params")
        return super().policy


@pytree
class LinearRun(Run):
    """Learned [..., D] `weights`, and the [..., S] `value` that they give if the states are numbered."""

    weights: jax.Array
    value: jax.Array | None


@pytree
class BanditRun(Run):
    """Each arm's [..., A] estimated `value` and number of `pulls`, and the [...] `regret` of the whole run."""

    value: jax.Array
    pulls: jax.Array
    regret: jax.Array
