"""Bandits: ε-greedy, UCB and Thompson sampling, with their regret."""

import abc
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, common_batch, float_dtype, to_device
from bellman_jax.core.lookup import barrier, entry, top, total
from bellman_jax.core.pytrees import array, is_concrete, pytree
from bellman_jax.learn.agents.exploration import DEFAULT_EPSILON, draw_epsilon_greedy
from bellman_jax.learn.engine.driver import Process, RunOptions, drive
from bellman_jax.learn.engine.execution import execute
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import (
    FINITE,
    NOT_NEGATIVE,
    POSITIVE,
    Number,
    Rate,
    RateLike,
    check_options,
    number,
    rate,
)
from bellman_jax.learn.runs import BanditRun, Run
from bellman_jax.models.member import Faults


@pytree
class Bandit:
    """Arms with [..., A] `mean` rewards: an immutable pytree. Build one with `gaussian` or `bernoulli`."""

    mean: jax.Array = array(rank=1)
    std: jax.Array | None = array(rank=1)

    @staticmethod
    def gaussian(mean: ArrayLike, std: ArrayLike = 1.0) -> "Bandit":
        """Normal rewards. `std` is one number or [..., A]."""
        return _bandit("mean", mean, std)

    @staticmethod
    def bernoulli(probability: ArrayLike) -> "Bandit":
        """Rewards of 1 with `probability` [..., A], and otherwise 0."""
        return _bandit("probability", probability, None)

    def pull(self, arm: jax.Array, noise: Noise) -> jax.Array:
        """One member's random reward."""
        mean = entry(self.mean, arm)
        if self.std is None:
            return (noise.uniform(mean.dtype) < mean).astype(mean.dtype)
        return mean + entry(self.std, arm) * noise.normal(mean.dtype)

    def compute(self) -> tuple[None, Faults]:
        """As a task, a bandit only finds its own faults."""
        if self.std is None:
            return None, {"arm {}: the probability must lie in [0, 1]": ~((self.mean >= 0) & (self.mean <= 1))}
        return None, {
            "arm {}: the mean must be finite": ~jnp.isfinite(self.mean),
            "arm {}: std must be finite and at least 0": ~((self.std >= 0) & (self.std < jnp.inf)),
        }


def _bandit(name: str, mean: ArrayLike, std: ArrayLike) -> Bandit:
    mean = as_array(name, mean)
    if mean.ndim == 0 or mean.size == 0:
        raise ValueError(f"{name} must have shape [..., A], with at least one arm; got {mean.shape}")
    dtype, shape = float_dtype(mean), mean.shape
    if std is not None:
        std = as_array("std", std)
        own = batch_axes("std", std, A=shape[-1]) if std.ndim else ()
        shape = common_batch({name: shape[:-1], "std": own}) + shape[-1:]
        std = to_device(std, dtype, shape)
    bandit = Bandit(to_device(mean, dtype, shape), std)
    if is_concrete(bandit):
        execute(bandit)
    return bandit


class _Arms(NamedTuple):
    value: jax.Array
    pulls: jax.Array


@pytree
class _Play(Process):
    """Pulls an arm and updates its estimate. A strategy says which arm."""

    bandit: Bandit

    @abc.abstractmethod
    def choose(self, arms: _Arms, noise: Noise) -> jax.Array:
        """The arm to pull."""

    def step_size(self, pulls: jax.Array, time: jax.Array) -> jax.Array:
        """How far an estimate moves at its so-manieth pull. This keeps the sample mean."""
        return 1 / pulls.astype(self.dtype)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.bandit.mean.dtype

    @property
    def estimate_axes(self) -> dict[str, int]:  # type: ignore[override]
        return {"A": self.bandit.mean.shape[-1]}

    @property
    def footprint(self) -> int:  # type: ignore[override]
        return 8 * self.bandit.mean.shape[-1]

    def begin(self, noise: Noise) -> _Arms:
        return _Arms(jnp.zeros_like(self.bandit.mean), jnp.zeros(self.bandit.mean.shape, np.int32))

    def blank_tally(self, is_recorded: bool) -> jax.Array:
        return jnp.zeros((), self.dtype)

    def step(self, carry: _Arms, tally: jax.Array, noise: Noise) -> tuple[_Arms, jax.Array]:
        arm = barrier(self.choose(carry, noise))
        reward, old = self.bandit.pull(arm, noise), entry(carry.value, arm)
        new = old + self.step_size(entry(carry.pulls, arm) + 1, noise.time) * (reward - old)
        is_pulled = jnp.arange(len(carry.value), dtype=np.int32) == arm
        return _Arms(jnp.where(is_pulled, new, carry.value), carry.pulls + is_pulled.astype(np.int32)), tally + reward

    def answer(self, carry: _Arms) -> BanditRun:
        gap = top(self.bandit.mean) - self.bandit.mean
        return BanditRun(carry.value, carry.pulls, total(gap * carry.pulls.astype(self.dtype)))

    def record(self, carry: _Arms, tally: jax.Array, steps: int) -> tuple[dict[str, jax.Array], jax.Array]:
        return {"reward": tally / steps, "regret": self.answer(carry).regret}, self.blank_tally(True)

    def finish(self, run: Run, tally: jax.Array) -> tuple[Run, Faults]:
        return run, self.bandit.compute()[1]


@pytree
class _EpsilonGreedy(_Play):
    epsilon: Rate
    learning_rate: Rate | None
    initial_value: Number

    def begin(self, noise: Noise) -> _Arms:
        arms = super().begin(noise)
        return arms._replace(value=arms.value + self.initial_value.value)

    def choose(self, arms: _Arms, noise: Noise) -> jax.Array:
        return draw_epsilon_greedy(arms.value, self.epsilon.at(noise.time, noise.time + 1), noise)

    def step_size(self, pulls: jax.Array, time: jax.Array) -> jax.Array:
        return super().step_size(pulls, time) if self.learning_rate is None else self.learning_rate.at(time, pulls)


@pytree
class _Ucb(_Play):
    bonus: Number

    def choose(self, arms: _Arms, noise: Noise) -> jax.Array:
        log_time = jnp.log(jnp.maximum(noise.time, 1).astype(self.dtype))
        bound = arms.value + self.bonus.value * jnp.sqrt(log_time / jnp.maximum(arms.pulls, 1).astype(self.dtype))
        return draw_epsilon_greedy(jnp.where(arms.pulls == 0, jnp.inf, bound), None, noise)


@pytree
class _Thompson(_Play):
    prior_mean: Number
    prior_std: Number

    def choose(self, arms: _Arms, noise: Noise) -> jax.Array:
        pulls = arms.pulls.astype(self.dtype)
        if self.bandit.std is None:
            wins = jnp.clip(arms.value, 0, 1) * pulls
            won, lost = noise.gamma(1 + jnp.stack([wins, pulls - wins]))
            return draw_epsilon_greedy(won / (won + lost), None, noise)
        # The prior's share of the posterior, in a form that holds for an arm without noise.
        variance, prior_std = self.bandit.std**2, self.prior_std.value
        doubt = jnp.where(pulls > 0, variance / (variance + jnp.maximum(pulls, 1) * prior_std**2), 1)
        mean = arms.value + doubt * (self.prior_mean.value - arms.value)
        return draw_epsilon_greedy(
            mean + prior_std * jnp.sqrt(doubt) * noise.normal(self.dtype, mean.shape), None, noise
        )


def _dtype(bandit: Any, options: RunOptions) -> np.dtype:
    check_options(options, RunOptions)
    if not isinstance(bandit, Bandit):
        raise TypeError(f"expected a Bandit, such as Bandit.gaussian(means) builds; got {type(bandit).__name__}")
    return bandit.mean.dtype


def epsilon_greedy_bandit(
    key: ArrayLike,
    bandit: Bandit,
    steps: int,
    epsilon: RateLike = DEFAULT_EPSILON,
    *,
    learning_rate: RateLike = None,
    initial_value: ArrayLike = 0.0,
    **options: Unpack[RunOptions],
) -> BanditRun:
    """Pulls a random arm with probability `epsilon`, and otherwise one of the best so far.

    Estimates start at `initial_value` [...], and are sample means unless there is a `learning_rate`.
    Rates and options are as in `q_learning`, and all batch axes broadcast.
    """
    dtype = _dtype(bandit, options)
    process = _EpsilonGreedy(
        bandit,
        rate("epsilon", epsilon, dtype),
        None if learning_rate is None else rate("learning_rate", learning_rate, dtype),
        number("initial_value", initial_value, dtype, FINITE),
    )
    return drive(key, process, steps, options)


def ucb_bandit(
    key: ArrayLike, bandit: Bandit, steps: int, bonus: ArrayLike = 2**0.5, **options: Unpack[RunOptions]
) -> BanditRun:
    """Pulls each arm once, then the best by `mean + bonus * sqrt(log(step) / pulls)` (UCB1; Auer et al. 2002).

    The default `bonus` [...] suits rewards with a spread of about 1; scale it with them.

    >>> import bellman_jax as bj
    >>> int(bj.learn.ucb_bandit(0, bj.learn.Bandit.bernoulli([0.1, 0.9, 0.2]), steps=500).pulls.argmax())
    1
    """
    return drive(key, _Ucb(bandit, number("bonus", bonus, _dtype(bandit, options), NOT_NEGATIVE)), steps, options)


def thompson_bandit(
    key: ArrayLike,
    bandit: Bandit,
    steps: int,
    *,
    prior_mean: ArrayLike = None,
    prior_std: ArrayLike = None,
    **options: Unpack[RunOptions],
) -> BanditRun:
    """Pulls the arm whose draw from its posterior is the best (Thompson 1933).

    Bernoulli arms have a uniform prior. Gaussian arms know their `std`, and have a normal prior with
    `prior_mean` and `prior_std` [...], by default 0 and 1.
    """
    dtype = _dtype(bandit, options)
    if bandit.std is None and not (prior_mean is None and prior_std is None):
        raise TypeError("prior_mean and prior_std are for Gaussian arms; Bernoulli arms have a uniform prior")
    mean = number("prior_mean", 0.0 if prior_mean is None else prior_mean, dtype, FINITE)
    std = number("prior_std", 1.0 if prior_std is None else prior_std, dtype, POSITIVE)
    return drive(key, _Thompson(bandit, mean, std), steps, options)
