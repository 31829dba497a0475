"""How far an iterate can be from the solution, rounding included, and how close it has to be.

With residual `d = T(h) - h`, the solution lies between `T(h) + γ/(1-γ)·min d` and the same with
`max d` (MacQueen 1966). `docs/accuracy.md` derives the rounding terms.
"""

import copy
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.reductions import largest, magnitude, unit_roundoff
from bellman_jax.models.member import Member
from bellman_jax.solvers.iteration.equation import Equation

# The default tolerance asks for these shares of the values' size and of their radius.
SIZE_SHARE = 1e-9
RADIUS_SHARE = 1e-6
# If rounding alone could cost more than this share of the values, the dtype certifies nothing.
USELESS_SHARE = 0.1

GAIN_ROUNDINGS = 4


class Certificate(NamedTuple):
    """What one sweep proves. The estimate that it speaks of is `h + residual + offset`.

    Attributes:
        center, radius: the range of the residual.
        spread: the largest entry of `h`.
        noise: the most that rounding adds to the residual.
        offset: the constant part of the values.
        bound: the largest possible error of a value or an allowed action value.
        floor: the bound at radius 0.
        tol: the bound that is asked for.
        goal: the radius to aim at.
    """

    center: jax.Array
    radius: jax.Array
    spread: jax.Array
    noise: jax.Array
    offset: jax.Array
    bound: jax.Array
    floor: jax.Array
    tol: jax.Array
    goal: jax.Array


def sweep_rounding(member: Member, spread: jax.Array) -> tuple[jax.Array, float]:
    """The most that rounding, and that underflow, add to a sweep of values up to `spread` in size."""
    roundings = member.discount * (2 * member.roundings + 17) + 6 * member.complement
    return unit_roundoff(spread.dtype) * spread * roundings, float(np.finfo(spread.dtype).tiny) * (member.width + 16)


def q_rounding(member: Member, reward: jax.Array) -> jax.Array:
    """What an allowed action value adds to the error of the values. It is large for a huge penalty."""
    error = 8 * unit_roundoff(reward.dtype) * jnp.abs(reward)
    return magnitude(
        jnp.where(member.allowed, error if member.reward_error is None else error + member.reward_error, 0)
    )


class Certifier:
    """Certifies iterates of one discounted equation against `tol`, or against the default tolerance."""

    def __init__(self, equation: Equation, tol: jax.Array | None) -> None:
        self.equation, self.tol = equation, tol
        self.roundoff = unit_roundoff(equation.reward.dtype)
        self._q_error = q_rounding(equation.member, equation.reward)

    def given(self, play: Any) -> Self:
        """The certifier of a sweep that found a game's `play`."""
        certifier = copy.copy(self)
        certifier.equation = self.equation.given(play)
        return certifier

    def measure(self, h: jax.Array, gains: jax.Array, residual: jax.Array) -> tuple[jax.Array, ...]:
        """The residual's centre and radius, the spread of `h`, and the errors of the sweep and of the rule."""
        equation, member = self.equation, self.equation.member
        error = equation.rule.error(gains, GAIN_ROUNDINGS)
        shortfall = equation.rule.shortfall(gains)
        ends = (residual, -residual) if shortfall is None else (shortfall + residual, shortfall - residual)
        high, negated_low, spread, rule_error = largest(*ends, jnp.abs(h), error)
        sweep_error, underflow = sweep_rounding(member, spread)
        return *equation.interval(high, negated_low), spread, sweep_error, rule_error + underflow

    def __call__(self, h: jax.Array, gains: jax.Array, residual: jax.Array) -> Certificate:
        equation, roundoff = self.equation, self.roundoff
        discount, complement = equation.member.discount, equation.member.complement
        center, radius, spread, sweep_error, rule_error = self.measure(h, gains, residual)
        offset = (equation.reward_center + discount * center) / complement
        size, noise = jnp.abs(offset) + spread, sweep_error + rule_error
        final_error = roundoff * (
            8 * jnp.abs(offset) + 2 * jnp.abs(equation.reward_center) / complement + 20 * spread + 4 * radius
        )
        floor = noise / complement + final_error
        value_bound = (1 + 16 * roundoff) * (discount * radius / complement + floor)

        if self.tol is None:
            attainable = jnp.minimum(2 * sweep_error / complement, USELESS_SHARE * size)
            wanted = jnp.maximum(jnp.minimum(SIZE_SHARE * size, RADIUS_SHARE * spread), attainable)
            aim = wanted + 2 * rule_error / complement + 1.01 * final_error
            # The values must meet the aim alone, or the rounding of a huge q would excuse any error in them.
            tol = jnp.where(value_bound <= aim, aim + self._q_error, aim)
        else:
            aim = tol = self.tol
            floor += self._q_error
        goal = jnp.fmax((aim - floor) * complement, noise / 8)
        return Certificate(center, radius, spread, noise, offset, value_bound + self._q_error, floor, tol, goal)
