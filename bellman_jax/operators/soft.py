"""Action rules that pay for straying from a prior policy, or earn a policy's entropy."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.derivatives import safe_log, stand_in
from bellman_jax.core.reductions import row_max, row_sum, sum_roundings, unit_roundoff
from bellman_jax.models.chains import Chain
from bellman_jax.models.member import Faults, Member, sums_to_one
from bellman_jax.operators.rules import Rule, best_action

# Its exponential is 0 in every float type.
_LEAST_EXPONENT = -800.0


def function_roundings(dtype: np.dtype) -> int:
    """The most roundings by which XLA's exp, expm1, log and log1p are off. The worst is log1p in JAX 0.10."""
    return 256 if dtype == np.float64 else 8


def is_prior(prior: jax.Array, allowed: jax.Array) -> jax.Array:
    """Whether each row's allowed entries are a distribution, or the part of one that forbidden actions leave."""
    total = row_sum(jnp.where(allowed, jnp.where(prior >= 0, prior, jnp.nan), 0))
    return sums_to_one(total) | (~allowed.all(-1) & (total >= np.finfo(total.dtype).tiny) & (total < 1))


class Regularizer:
    """A temperature τ and perhaps a prior. A policy earns τ times its entropy, or pays τ times its KL divergence.

    Attributes:
        prior: [S, A] probabilities, normalised over the allowed actions, or None.
        support: [S, A] flags of the actions that a policy may take.
    """

    def __init__(self, member: Member, temperature: jax.Array, prior: jax.Array | None) -> None:
        is_temperature = (temperature >= np.finfo(temperature.dtype).tiny) & (temperature < jnp.inf)
        self.temperature = stand_in(temperature, is_temperature, 1.0)
        self.faults: Faults = {"temperature": ~is_temperature}
        self.prior, self.support = prior, member.allowed
        if prior is not None:
            prior = jnp.where(member.allowed, member.at_terminals(1, prior), 0)
            is_row = is_prior(prior, member.allowed)
            self.faults["prior"] = ~is_row
            prior = jnp.where(is_row[:, None], prior, 1)
            self.prior = prior / row_sum(prior)[:, None]
            self.support &= self.prior > 0


class Soft(Rule):
    """Takes the Gibbs policy, whose value is `τ·log Σ prior·exp(q/τ)`. Without a prior each weight is 1."""

    def __init__(self, member: Member, regularizer: Regularizer) -> None:
        super().__init__(member)
        self._temperature, self._prior, self._support = regularizer.temperature, regularizer.prior, regularizer.support
        self.faults = regularizer.faults

    def _exponents(self, q: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The [S] best values that the policy can take, and the [S, A] distances from them in units of τ."""
        top = row_max(jnp.where(self._support, lax.stop_gradient(q), -jnp.inf))
        top = jnp.where(top == -jnp.inf, 0, top)
        is_out = ~self.member.allowed | (q == -jnp.inf)
        return top, jnp.where(is_out, -jnp.inf, jnp.where(is_out, 0, q - top[:, None]) / self._temperature)

    def _weighted(self, function: Callable[[jax.Array], jax.Array], exponents: jax.Array) -> jax.Array:
        exponents = jnp.where(exponents < _LEAST_EXPONENT, _LEAST_EXPONENT, exponents)
        if self._prior is None:
            return function(exponents)
        # Only an action of zero prior has a positive exponent. The cap keeps the derivative by that prior finite.
        cap = math.log(np.finfo(exponents.dtype).max) / 2
        return self._prior * function(jnp.where(exponents > cap, cap, exponents))

    def _total(self, exponents: jax.Array) -> jax.Array:
        total = row_sum(self._weighted(jnp.exp, exponents))
        return stand_in(total, total != 0, np.finfo(total.dtype).tiny)

    def _log_total(self, exponents: jax.Array) -> jax.Array:
        plain = jnp.log(self._total(exponents))
        if self._prior is None:
            return plain
        # At a high temperature the total is nearly 1, and τ would magnify its rounding.
        excess = row_sum(self._weighted(jnp.expm1, exponents))
        return jnp.where(excess > -0.5, jnp.log1p(jnp.where(excess > -0.5, excess, 0)), plain)

    def value(self, q: jax.Array) -> jax.Array:
        top, exponents = self._exponents(q)
        return top + self._temperature * self._log_total(exponents)

    def policy(self, q: jax.Array) -> jax.Array:
        exponents = self._exponents(q)[1]
        policy = self._weighted(jnp.exp, exponents) / self._total(exponents)[:, None]
        return self.member.at_terminals(1 / q.shape[1], policy)

    def log_policy(self, q: jax.Array) -> jax.Array:
        exponents = self._exponents(q)[1]
        logs = exponents - self._log_total(exponents)[:, None]
        if self._prior is not None:
            logs += safe_log(self._prior)
        return self.member.at_terminals(-math.log(q.shape[1]), jnp.where(self._support, logs, -jnp.inf))

    def best(self, q: jax.Array) -> jax.Array:
        return best_action(q if self._prior is None else self.log_policy(q))

    def chain(self, q: jax.Array) -> Chain:
        return self.member.chain_of_policy(self.policy(q))

    def error(self, q: jax.Array, q_roundings: int) -> jax.Array:
        top, exponents = self._exponents(q)
        num_actions, temperature = q.shape[1], self._temperature
        roundings = 3 * sum_roundings(num_actions, q.dtype) + 24
        if self._prior is None:
            reach, underflow = temperature * (1 + math.log(num_actions)), jnp.zeros_like(top)
        else:
            # The policy's mean distance below the top is at most the value's, and every rounding is relative to that.
            reach = -temperature * self._log_total(exponents)
            roundings += function_roundings(q.dtype)
            lost = 4 * num_actions * float(np.finfo(q.dtype).tiny) / self._total(exponents)
            underflow = temperature * jnp.where(lost < 0.5, 2 * lost, -_LEAST_EXPONENT)
        error = unit_roundoff(q.dtype) * ((q_roundings + 1) * (jnp.abs(top) + reach) + roundings * reach) + underflow
        if self.member.reward_error is None:
            return error
        # By convexity, lowering the rewards moves the value no more than raising them.
        return 3 * error + (self.value(q + self.member.reward_error) - self.value(q))


class Regularized(Rule):
    """A rule with a fixed policy, which also earns that policy's entropy or pays its divergence."""

    is_linear = True

    def __init__(self, rule: Rule, regularizer: Regularizer) -> None:
        super().__init__(rule.member)
        self._rule = rule
        policy = jnp.asarray(rule.policy(rule.member.reward))
        is_taken = (policy > 0) & regularizer.support
        self.faults = rule.faults | regularizer.faults | {"outside prior": (policy > 0) & ~is_taken}
        logs = [jnp.log(jnp.where(is_taken, part, 1)) for part in (policy, regularizer.prior) if part is not None]
        temperature, dtype = regularizer.temperature, policy.dtype
        self._bonus = temperature * row_sum(policy * (sum(logs[1:]) - logs[0]))
        roundings = 3 * sum_roundings(policy.shape[1], dtype) + 16
        self._error = roundings * unit_roundoff(dtype) * temperature * (1 - row_sum(policy * sum(logs)))

    def value(self, q: jax.Array) -> jax.Array:
        return self._rule.value(q) + self._bonus

    def policy(self, q: jax.Array) -> jax.Array | None:
        return self._rule.policy(q)

    def chain(self, q: jax.Array) -> Chain:
        return self._rule.chain(q)

    def error(self, q: jax.Array, q_roundings: int) -> jax.Array:
        return self._rule.error(q, q_roundings + 1) + self._error
