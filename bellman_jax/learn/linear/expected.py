"""What linear TD does on average: its mean update on a known model, step after step."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import pytree, static
from bellman_jax.core.reductions import matmul
from bellman_jax.learn.engine.driver import Process, RunOptions, drive
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import NOT_NEGATIVE, Rate, RateLike, check_options, rate
from bellman_jax.learn.linear.projection import Approximation, Setting, as_setting, with_policy
from bellman_jax.learn.runs import LinearRun, Run
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults

_METHODS = ("semi_gradient", "gradient", "emphatic")


class _Constants(NamedTuple):
    features: jax.Array
    next_features: jax.Array
    reward: jax.Array
    distribution: jax.Array
    chain: Any


@pytree
class _ExpectedTd(Process):
    """Its carry is the weights, and the gradient method's second weights or the emphatic one's follow-on mass."""

    setting: Setting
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
        seen = Approximation(self.setting)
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
        return LinearRun(carry[0], matmul(Approximation(self.setting).features, carry[0]))

    def finish(self, run: Run, tally: _Constants) -> tuple[Run, Faults]:
        return run, Approximation(self.setting).faults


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
    setting = with_policy(as_setting(mdp, features, policy, action, distribution, initial_weights=initial_weights))
    second = learning_rate if correction_rate is None else correction_rate
    rates = (
        rate(name, given, mdp.dtype, NOT_NEGATIVE, has_visits=False)
        for name, given in (("learning_rate", learning_rate), ("correction_rate", second))
    )
    return drive(0, _ExpectedTd(setting, next(rates), next(rates), method), steps, options)
