"""Linear value functions on a known model: the projected Bellman operator, and what TD does on average.

Off-policy data, bootstrapping and features can together make learning diverge. Everything here is
exact, so it shows that before a step is taken.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import matmul
from bellman_jax.learn.driver import Process, RunOptions, drive
from bellman_jax.learn.execution import SEE_EXPLAIN, Explained, execute
from bellman_jax.learn.features import as_weights, feature_faults, feature_table, pseudoinverse
from bellman_jax.learn.noise import Noise
from bellman_jax.learn.runs import LinearRun, Run
from bellman_jax.learn.settings import NOT_NEGATIVE, Rate, RateLike, check_options, rate
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, Member, has_fault
from bellman_jax.operators.choice import Choice, as_field, choose, describe_choice_fault

_METHODS = ("semi_gradient", "gradient", "emphatic")


class _Approximation:
    """One member's model seen through its features. Terminal states have no features and no weight."""

    def __init__(self, setting: "_Setting") -> None:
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
class _Setting(Explained):
    mdp: MDP
    choice: Choice
    features: jax.Array = array(rank=2)
    distribution: jax.Array | None = array(rank=1)
    weights: jax.Array | None = array(rank=1)

    def explain(self) -> str:
        return str(describe_choice_fault(self.mdp, self.choice))


def _setting(
    mdp: MDP, features: ArrayLike, policy: ArrayLike, action: ArrayLike, distribution: ArrayLike, **weights: ArrayLike
) -> _Setting:
    """Checks a user's arguments. At most one set of `weights` comes, under its own name."""
    choice = choose(mdp, policy, action)
    table = feature_table(features, mdp.num_states, mdp.dtype)
    distribution = None if distribution is None else as_field("distribution", distribution, mdp, "S")
    given = [as_weights(name, value, table, mdp.dtype) for name, value in weights.items() if value is not None]
    return _Setting(mdp, choice, table, distribution, given[0] if given else None)


def _with_policy(setting: _Setting) -> _Setting:
    if setting.choice.policy is None and setting.choice.action is None and setting.mdp.num_actions > 1:
        raise TypeError("pass the policy to evaluate, as policy= (probabilities) or action= (indices)")
    return setting


@pytree
class _Question:
    setting: _Setting
    answer: Callable[[_Approximation, Any], jax.Array] = static()

    def compute(self) -> tuple[jax.Array, Faults]:
        approximation = _Approximation(self.setting)
        return self.answer(approximation, self.setting.weights), approximation.faults


def _projected_backup(approximation: _Approximation, weights: jax.Array) -> jax.Array:
    member = approximation.member
    backup = approximation.rule.value(member.lookahead(member.sign * matmul(approximation.features, weights)))
    return member.sign * approximation.fit(backup[:, None])[:, 0]


def _modulus(approximation: _Approximation, _: None) -> jax.Array:
    # The length of `root @ weights` is the distribution's norm of their values.
    root = jnp.linalg.qr(approximation.weighted(approximation.features), mode="r")
    operator = matmul(matmul(root, approximation.fit(approximation.next_features())), pseudoinverse(root))
    return jnp.linalg.norm(operator, 2)


def _fixed_point(approximation: _Approximation, _: None) -> jax.Array:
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
    return execute(_Question(_setting(mdp, features, policy, action, distribution, weights=weights), _projected_backup))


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
    return execute(_Question(_with_policy(_setting(mdp, features, policy, action, distribution)), _modulus))


def td_fixed_point(
    mdp: MDP, features: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None, distribution: ArrayLike = None
) -> jax.Array:
    """The [..., D] weights that a policy's `projected_bellman` leaves alone: what `lstd` gives on endless data."""
    return execute(_Question(_with_policy(_setting(mdp, features, policy, action, distribution)), _fixed_point))


class _Constants(NamedTuple):
    features: jax.Array
    next_features: jax.Array
    reward: jax.Array
    distribution: jax.Array
    chain: Any


@pytree
class _ExpectedTd(Process):
    """Its carry is the weights, and the gradient method's second weights or the emphatic one's follow-on mass."""

    setting: _Setting
    learning_rate: Rate
    correction_rate: Rate
    method: str = static()

    footprint = None

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.setting.mdp.dtype

    @property
    def estimate_axes(self) -> dict[str, int]:  # type: ignore[override]
        return {"S": self.setting.mdp.num_states}

    def begin(self, noise: Noise) -> tuple[jax.Array, jax.Array | None]:
        features, weights = self.setting.features, self.setting.weights
        zeros = jnp.zeros_like(features[0])
        extra = {"gradient": zeros, "emphatic": jnp.zeros_like(features[:, 0])}.get(self.method)
        return zeros if weights is None else weights, extra

    def blank_tally(self, is_recorded: bool) -> _Constants:
        seen = _Approximation(self.setting)
        chain = seen.rule.chain(seen.member.reward) if self.method == "emphatic" else None
        return _Constants(seen.features, seen.next_features(), seen.reward(), seen.distribution, chain)

    def step(self, carry: Any, tally: _Constants, noise: Noise) -> tuple[Any, _Constants]:
        (weights, extra), (features, next_features, reward, mass, chain) = carry, tally
        if self.method == "emphatic":
            mass = mass + extra
            extra = self.setting.mdp.discount * chain.advance(mass)
        direction = matmul(mass * (reward + matmul(next_features - features, weights)), features)
        if self.method == "gradient":
            estimate = mass * matmul(features, extra)
            extra = extra + self.correction_rate.at(noise.time) * (direction - matmul(estimate, features))
            direction = direction - matmul(estimate, next_features)
        return (weights + self.learning_rate.at(noise.time) * direction, extra), tally

    def answer(self, carry: Any) -> LinearRun:
        return LinearRun(carry[0], matmul(_Approximation(self.setting).features, carry[0]))

    def finish(self, run: Run, tally: _Constants) -> tuple[Run, Faults]:
        return run, _Approximation(self.setting).faults


def expected_td(
    mdp: MDP,
    features: ArrayLike,
    policy: ArrayLike = None,
    *,
    steps: int,
    learning_rate: RateLike = 0.01,
    method: str = "semi_gradient",
    correction_rate: RateLike = None,
    action: ArrayLike = None,
    distribution: ArrayLike = None,
    initial_weights: ArrayLike = None,
    **options: Unpack[RunOptions],
) -> LinearRun:
    """Linear TD without noise: each step is the mean update over `distribution` and over all outcomes.

    `method` is "semi_gradient", "gradient" or "emphatic". The other arguments are those of
    `projected_bellman` and `gradient_td`.
    """
    check_options(options, RunOptions)
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, _METHODS))}; got {method!r}")
    setting = _with_policy(_setting(mdp, features, policy, action, distribution, initial_weights=initial_weights))
    second = learning_rate if correction_rate is None else correction_rate
    rates = (
        rate(name, given, mdp.dtype, NOT_NEGATIVE, has_visits=False)
        for name, given in (("learning_rate", learning_rate), ("correction_rate", second))
    )
    return drive(0, _ExpectedTd(setting, next(rates), next(rates), method), steps, options)
