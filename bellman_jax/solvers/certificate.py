"""How far an iterate can be from the solution, rounding included, and how close it has to be.

With residual `d = T(h) - h`, the solution lies between `T(h) + γ/(1-γ)·min d` and the same with
`max d` (MacQueen 1966). `docs/accuracy.md` derives the rounding terms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.reductions import largest, magnitude, unit_roundoff
from bellman_jax.solvers.equation import Equation

# The default tolerance asks for these shares of the values' size and of their radius.
SIZE_SHARE = 1e-9
RADIUS_SHARE = 1e-6
# If rounding alone could cost more than this share of the values, the dtype certifies nothing.
USELESS_SHARE = 0.1

_GAIN_ROUNDINGS = 4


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


class Certifier:
    """Certifies iterates of one equation against `tol`, or against the default tolerance."""

    def __init__(self, equation: Equation, tol: jax.Array | None) -> None:
        self._equation, self._tol = equation, tol
        member = equation.member
        self._roundoff = unit_roundoff(equation.reward.dtype)
        # A huge penalty on an action that is never taken costs only the rounding of its own q.
        q_error = 8 * self._roundoff * jnp.abs(equation.reward)
        if member.reward_error is not None:
            q_error += member.reward_error
        self._q_error = magnitude(jnp.where(member.allowed, q_error, 0))

    def __call__(self, h: jax.Array, gains: jax.Array, residual: jax.Array) -> Certificate:
        equation, roundoff = self._equation, self._roundoff
        member = equation.member
        discount, complement = member.discount, member.complement
        high, negated_low, spread, rule_error = largest(
            residual, -residual, jnp.abs(h), equation.rule.error(gains, _GAIN_ROUNDINGS)
        )
        center, radius = equation.interval(high, negated_low)
        offset = (equation.reward_center + discount * center) / complement
        size = jnp.abs(offset) + spread

        sweep_error = roundoff * spread * (discount * (2 * member.roundings + 17) + 6 * complement)
        underflow = float(np.finfo(h.dtype).tiny) * (member.width + 16)
        noise = sweep_error + rule_error + underflow
        final_error = roundoff * (
            8 * jnp.abs(offset) + 2 * jnp.abs(equation.reward_center) / complement + 20 * spread + 4 * radius
        )
        floor = noise / complement + final_error
        value_bound = (1 + 16 * roundoff) * (discount * radius / complement + floor)

        if self._tol is None:
            attainable = jnp.minimum(2 * sweep_error / complement, USELESS_SHARE * size)
            wanted = jnp.maximum(jnp.minimum(SIZE_SHARE * size, RADIUS_SHARE * spread), attainable)
            aim = wanted + 2 * (rule_error + underflow) / complement + 1.01 * final_error
            # The values must meet the aim alone, or the rounding of a huge q would excuse any error in them.
            tol = jnp.where(value_bound <= aim, aim + self._q_error, aim)
        else:
            aim = tol = self._tol
            floor += self._q_error
        goal = jnp.maximum((aim - floor) * complement, noise / 8)
        return Certificate(center, radius, spread, noise, offset, value_bound + self._q_error, floor, tol, goal)
