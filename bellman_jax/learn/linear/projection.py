"""Linear value functions on a known model: the projected Bellman operator, its modulus and its fixed point.

Off-policy data, bootstrapping and features can together make learning diverge. Everything here is
exact, so it shows that before a step is taken.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import matmul
from bellman_jax.learn.engine.execution import SEE_EXPLAIN, Explained, execute
from bellman_jax.learn.linear.features import as_weights, feature_faults, feature_table, pseudoinverse
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, Member, has_fault
from bellman_jax.operators.choice import Choice, as_field, choose, describe_choice_fault


class Approximation:
    """One member's model seen through its features. Terminal states have no features and no weight."""

    def __init__(self, setting: "Setting") -> None:
        self.member = member = Member(setting.mdp, differentiable=True)
        self.rule = setting.choice.rule(member)
        self.features = member.at_terminals(0, setting.features)
        given = jnp.ones_like(self.features[:, 0]) if setting.distribution is None else setting.distribution
        given = member.at_terminals(0, given)
        self.distribution = given / given.sum()
        self.faults = {
            SEE_EXPLAIN: has_fault(member.faults | self.rule.faults),
            **feature_faults(self.features),
            "state {}: distribution must be finite and at least 0": ~((given >= 0) & (given < jnp.inf)),
            "distribution is 0 in every state that is not terminal": ~(given.sum() > 0),
        }

    def reward(self) -> jax.Array:
        """The policy's [S] rewards, in the model's own sign."""
        return self.member.sign * self.rule.value(self.member.reward)

    def next_features(self) -> jax.Array:
        """The [S, D] discounted features that the policy expects next."""
        chain = self.rule.chain(self.member.reward)
        return self.member.discount * jax.lax.map(chain.expect, self.features.T).T

    def weighted(self, table: jax.Array) -> jax.Array:
        """`table` [S, N] scaled so that the distribution's norm becomes the plain one."""
        is_seen = self.distribution > 0
        return jnp.where(is_seen, jnp.sqrt(jnp.where(is_seen, self.distribution, 1)), 0)[:, None] * table

    def fit(self, targets: jax.Array) -> jax.Array:
        """The shortest [D, N] weights whose values are closest to `targets` [S, N]."""
        return matmul(pseudoinverse(self.weighted(self.features)), self.weighted(targets))


@pytree
class Setting(Explained):
    """A model, its features, and the policy and distribution of states that they are judged under."""

    mdp: MDP
    choice: Choice
    features: jax.Array = array(rank=2)
    distribution: jax.Array | None = array(rank=1)
    weights: jax.Array | None = array(rank=1)

    def explain(self) -> str:
        return str(describe_choice_fault(self.mdp, self.choice))


def as_setting(
    mdp: MDP, features: ArrayLike, policy: ArrayLike, action: ArrayLike, distribution: ArrayLike, **weights: ArrayLike
) -> Setting:
    """Checks a user's arguments. At most one set of `weights` comes, under its own name."""
    choice = choose(mdp, policy, action)
    table = feature_table(features, mdp.num_states, mdp.dtype)
    distribution = None if distribution is None else as_field("distribution", distribution, mdp, "S")
    given = [as_weights(name, value, table, mdp.dtype) for name, value in weights.items() if value is not None]
    return Setting(mdp, choice, table, distribution, given[0] if given else None)


def with_policy(setting: Setting) -> Setting:
    """The `setting`, once it is known to have a policy."""
    if setting.choice.policy is None and setting.choice.action is None and setting.mdp.num_actions > 1:
        raise TypeError("pass the policy to evaluate, as policy= (probabilities) or action= (indices)")
    return setting


@pytree
class _Question:
    setting: Setting
    answer: Callable[[Approximation, Any], jax.Array] = static()

    def compute(self) -> tuple[jax.Array, Faults]:
        approximation = Approximation(self.setting)
        return self.answer(approximation, self.setting.weights), approximation.faults


def _projected_backup(approximation: Approximation, weights: jax.Array) -> jax.Array:
    member = approximation.member
    backup = approximation.rule.value(member.lookahead(member.sign * matmul(approximation.features, weights)))
    return member.sign * approximation.fit(backup[:, None])[:, 0]


def _modulus(approximation: Approximation, _: None) -> jax.Array:
    # The length of `root @ weights` is the distribution's norm of their values.
    root = jnp.linalg.qr(approximation.weighted(approximation.features), mode="r")
    operator = matmul(matmul(root, approximation.fit(approximation.next_features())), pseudoinverse(root))
    return jnp.linalg.norm(operator, 2)


def _fixed_point(approximation: Approximation, _: None) -> jax.Array:
    fitted = approximation.fit(jnp.column_stack([approximation.reward(), approximation.next_features()]))
    weights = jnp.linalg.solve(jnp.eye(len(fitted), dtype=fitted.dtype) - fitted[:, 1:], fitted[:, 0])
    approximation.faults["the projected operator has no unique fixed point"] = ~jnp.isfinite(weights).all()
    return weights


def projected_bellman(
    mdp: MDP,
    features: ArrayLike,
    weights: ArrayLike,
    policy: ArrayLike = None,
    *,
    action: ArrayLike = None,
    distribution: ArrayLike = None,
) -> jax.Array:
    """The [..., D] weights that best fit `bellman(mdp, features @ weights, policy)`: a step of fitted value iteration.

    Args:
        mdp: the model.
        features: [..., S, D]. Those of a terminal state count as 0.
        weights: [..., D].
        policy: [..., S, A] probabilities; or `action`, [..., S]. With neither the backup is the optimal one.
        distribution: [..., S] how much each state counts in the squared error. By default all alike.
    """
    if weights is None:
        raise TypeError("weights must be an array of real numbers; got None")
    return execute(
        _Question(as_setting(mdp, features, policy, action, distribution, weights=weights), _projected_backup)
    )


def contraction_modulus(
    mdp: MDP, features: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None, distribution: ArrayLike = None
) -> jax.Array:
    """The most by which a policy's `projected_bellman` stretches distances, in the norm of `distribution`.

    Below 1, fitted value iteration converges, and so does semi-gradient TD on data with that
    distribution. Under the policy's own stationary distribution it is at most the discount.

    >>> import bellman_jax as bj
    >>> baird = bj.problems.baird()
    >>> round(float(bj.learn.contraction_modulus(baird.mdp, baird.features, baird.policy)), 2)
    2.62
    """
    return execute(_Question(with_policy(as_setting(mdp, features, policy, action, distribution)), _modulus))


def td_fixed_point(
    mdp: MDP, features: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None, distribution: ArrayLike = None
) -> jax.Array:
    """The [..., D] weights that a policy's `projected_bellman` leaves alone: what `lstd` gives on endless data."""
    return execute(_Question(with_policy(as_setting(mdp, features, policy, action, distribution)), _fixed_point))
