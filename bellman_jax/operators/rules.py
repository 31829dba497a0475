"""Action rules: how one model's action values [S, A] become state values, a policy and a chain.

Every rule is monotone, and adding a constant to its input adds that constant to its value. The
error bounds rest on these two facts alone.
"""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.reductions import row_max, row_sum, sum_roundings, take_action, unit_roundoff
from bellman_jax.models.chains import Chain
from bellman_jax.models.member import Faults, Member, is_distribution

_FEW_ACTIONS = 32


def best_action(q: jax.Array) -> jax.Array:
    """The first action of the highest value."""
    if q.shape[-1] <= _FEW_ACTIONS:
        return lax.argmax(q, q.ndim - 1, np.int32)
    # On a CPU two plain reductions are eight times faster along a long axis.
    q, index = lax.stop_gradient(q), lax.broadcasted_iota(np.int32, q.shape, q.ndim - 1)
    return -row_max(jnp.where(q < row_max(q)[..., None], -q.shape[-1], -index))


def one_hot_policy(action: jax.Array, num_actions: int, dtype: np.dtype) -> jax.Array:
    """The probabilities that take `action`, and NaN where it is -1."""
    return jnp.where(action[..., None] < 0, jnp.nan, jax.nn.one_hot(action, num_actions, dtype=dtype))


@jax.custom_jvp
def _best_value(q: jax.Array) -> jax.Array:
    return row_max(q)


@_best_value.defjvp
def _best_value_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """On a tie this follows the one action that the chain follows."""
    is_best = jax.nn.one_hot(best_action(*primals), primals[0].shape[-1], dtype=bool)
    return _best_value(*primals), jnp.where(is_best, tangents[0], 0).sum(-1)


class Rule(abc.ABC):
    """An action rule for one model. `faults` says where its own arguments are invalid."""

    # Whether the policy is the same for all action values.
    is_linear = False

    def __init__(self, member: Member) -> None:
        self.member = member
        self.faults: Faults = {}

    @abc.abstractmethod
    def value(self, q: jax.Array) -> jax.Array:
        """The [S] state values."""

    @abc.abstractmethod
    def policy(self, q: jax.Array) -> jax.Array | None:
        """The [S, A] probabilities, or None if they are one-hot at the best action."""

    def log_policy(self, q: jax.Array) -> jax.Array | None:
        """The logarithm of the policy, or None if taking it afterwards loses nothing."""
        return None

    def play(self, q: jax.Array) -> Any:
        """What two players do against `q`. One player's choice is too cheap to be worth keeping."""
        return None

    def given(self, play: Any) -> Self:
        """The rule that need not find `play` again."""
        return self

    def estimate(self, q: jax.Array) -> jax.Array:
        """A cheap guess at `value(q)`, for choices that affect only speed and rounding."""
        return self.value(q)

    def shortfall(self, q: jax.Array) -> jax.Array | None:
        """[S] bounds on what `value(q)` misses beyond its `error`. Unlike that, it never loosens a tolerance."""
        return None

    def marked(self, advantage: jax.Array) -> jax.Array:
        """`advantage` with each forbidden action at the infinity that its player fears."""
        return advantage

    def best(self, q: jax.Array) -> jax.Array:
        """The [S] best actions."""
        return best_action(q)

    @abc.abstractmethod
    def chain(self, q: jax.Array) -> Chain:
        """The chain under that policy."""

    @abc.abstractmethod
    def error(self, q: jax.Array, q_roundings: int) -> jax.Array:
        """[S] bounds on the error of `value(q)`.

        They count the rule's own arithmetic, `q_roundings` roundings of each entry of `q`, and the
        member's `reward_error`.
        """


def best_reward_error(q: jax.Array, value: jax.Array, reward_error: jax.Array) -> jax.Array:
    """The [S] errors that rewards put on the best `value`. An action counts as far as it could be the best."""
    return row_max((q - value[:, None]) + reward_error)


class Greedy(Rule):
    """Takes the best action."""

    def value(self, q: jax.Array) -> jax.Array:
        return _best_value(q)

    def policy(self, q: jax.Array) -> None:
        return None

    def chain(self, q: jax.Array) -> Chain:
        return self.member.chain_of_action(best_action(q))

    def error(self, q: jax.Array, q_roundings: int) -> jax.Array:
        value = self.value(q)
        error = q_roundings * unit_roundoff(q.dtype) * jnp.abs(value)
        if self.member.reward_error is None:
            return error
        return error + best_reward_error(q, value, self.member.reward_error)


class FixedAction(Rule):
    """Takes a given action in each state."""

    is_linear = True

    def __init__(self, member: Member, action: jax.Array) -> None:
        super().__init__(member)
        action = member.at_terminals(0, action)
        self.action = jnp.clip(action, 0, member.reward.shape[1] - 1)
        self.faults = {"action": self.action != action, "forbidden action": ~take_action(member.allowed, self.action)}

    def value(self, q: jax.Array) -> jax.Array:
        return take_action(q, self.action)

    def policy(self, q: jax.Array) -> jax.Array:
        return jax.nn.one_hot(self.action, q.shape[1], dtype=q.dtype)

    def chain(self, q: jax.Array) -> Chain:
        return self.member.chain_of_action(self.action)

    def error(self, q: jax.Array, q_roundings: int) -> jax.Array:
        error = q_roundings * unit_roundoff(q.dtype) * jnp.abs(self.value(q))
        return error if self.member.reward_error is None else error + self.value(self.member.reward_error)


class FixedPolicy(Rule):
    """Draws actions with given probabilities."""

    is_linear = True

    def __init__(self, member: Member, policy: jax.Array) -> None:
        super().__init__(member)
        policy = member.at_terminals(member.allowed.astype(policy.dtype), policy)
        policy = jnp.where(jnp.isnan(policy) & ~member.allowed, 0, policy)
        is_row = is_distribution(policy)
        self.faults = {"policy": ~is_row, "forbidden policy": (policy > 0) & ~member.allowed}
        policy = jnp.where(member.allowed & is_row[:, None], policy, 0)
        total = row_sum(policy)
        self.probabilities = policy / jnp.where(total > 0, total, 1)[:, None]

    def value(self, q: jax.Array) -> jax.Array:
        return row_sum(self.probabilities * jnp.where(self.member.allowed, q, 0))

    def policy(self, q: jax.Array) -> jax.Array:
        return self.probabilities

    def chain(self, q: jax.Array) -> Chain:
        return self.member.chain_of_policy(self.probabilities)

    def error(self, q: jax.Array, q_roundings: int) -> jax.Array:
        roundings = q_roundings + 2 * sum_roundings(q.shape[1], q.dtype) + 5
        error = roundings * unit_roundoff(q.dtype) * jnp.abs(q)
        return self.value(error if self.member.reward_error is None else error + self.member.reward_error)
