"""Solves for the mean reward per step where it is the same for all states, or for all states of each closed set.

For any h, the gain lies between the least and the greatest entry of `T(h) - h` (Odoni's bounds).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.pytrees import array, pytree
from bellman_jax.core.reductions import magnitude, take
from bellman_jax.models.member import Member
from bellman_jax.operators.rules import Rule, best_action
from bellman_jax.solvers.iteration.certificate import RADIUS_SHARE, SIZE_SHARE, Certificate, Certifier
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.job import Job, workspace
from bellman_jax.solvers.iteration.loop import Iterate, Loop, Status, undiscounted_iterations
from bellman_jax.solvers.linear.system import least_complement
from bellman_jax.solvers.undiscounted.cycles import Components


class GainEquation(Equation):
    """The equation `gain + h = T(h)`."""

    can_cycle = True


class GainCertifier(Certifier):
    """Certifies the gain, which is the certificate's `offset`. `slack` widens the default tolerance."""

    def __init__(self, equation: Equation, tol: jax.Array | None = None, slack: jax.Array | float = 0.0) -> None:
        super().__init__(equation, tol)
        self._slack = slack
        # States whose gains differ drift apart without end, by about this much in each exact solve.
        self._drift = magnitude(jnp.where(equation.member.allowed, equation.reward, 0)) / least_complement(
            equation.reward.dtype
        )

    def __call__(self, h: jax.Array, gains: jax.Array, residual: jax.Array) -> Certificate:
        equation, roundoff = self.equation, self.roundoff
        center, radius, spread, sweep_error, rule_error = self.measure(h, gains, residual)
        gain, noise = equation.reward_center + center, sweep_error + rule_error
        final_error = 4 * roundoff * (jnp.abs(equation.reward_center) + jnp.abs(gain) + radius)
        floor, size = noise + final_error, jnp.abs(equation.reward_center) + equation.reward_radius
        tol = self.tol
        if tol is None:
            attainable = jnp.minimum(2 * sweep_error, roundoff ** (1 / 3) * size)
            wanted = jnp.maximum(jnp.minimum(SIZE_SHARE * jnp.abs(gain), RADIUS_SHARE * spread), attainable)
            tol = wanted + 2 * rule_error + 1.01 * final_error + self._slack
        bound = jnp.where(spread > 16 * self._drift + 1e3 * size, jnp.inf, radius + floor)
        return Certificate(center, radius, spread, noise, gain, bound, floor, tol, jnp.maximum(tol - floor, noise / 8))


def gain_loop(
    certifier: GainCertifier, method: str, first: jax.Array, limit: jax.Array | None, status: jax.Array
) -> tuple[Loop, Iterate]:
    """The loop that runs until one gain is certified for all states, and its start from `first` values."""
    loop = Loop(certifier, method, jnp.int32(undiscounted_iterations(method, len(first))) if limit is None else limit)
    return loop, loop.before(certifier.equation.corrected(first, jnp.zeros_like(first)), status)


def settle(
    certifier: GainCertifier, method: str, first: jax.Array, limit: jax.Array | None, status: jax.Array
) -> Iterate:
    """The state in which a `gain_loop` ends."""
    return Loop.run(*gain_loop(certifier, method, first, limit, status))


class _BySet(GainEquation):
    """The equations of closed sets side by side. Each has its own constants, which are taken out."""

    def __init__(self, rule: Rule, root: jax.Array) -> None:
        super().__init__(rule)
        self._root = root

    def range_by_set(self, array: jax.Array) -> tuple[jax.Array, jax.Array]:
        high, low = take(array.at[self._root].max(array), self._root), take(array.at[self._root].min(array), self._root)
        return 0.5 * high + 0.5 * low, 0.5 * high - 0.5 * low

    def centered(self, value: jax.Array) -> jax.Array:
        return value - self.range_by_set(value)[0]

    def gains(self, h: jax.Array) -> jax.Array:
        gains = super().gains(h)
        return gains - self.range_by_set(self.rule.value(gains))[0][:, None]


class SetGains(NamedTuple):
    """For each state [S] in a set: the set's best gain, a bound on its error, relative values and actions.

    `noise` is the part of each bound that is due to rounding.
    """

    gain: jax.Array
    bound: jax.Array
    bias: jax.Array
    action: jax.Array
    noise: jax.Array
    iterations: jax.Array


@pytree
class SetJob:
    """A job, restricted to staying inside its `sets`."""

    job: Job
    sets: Components
    needed: jax.Array = array(rank=0)

    @property
    def workspace(self) -> int:
        """Roughly the bytes that one member needs."""
        return workspace(self.job.mdp)


def gains_of_sets(request: SetJob) -> SetGains:
    """The gains of one member's sets, as closely as rounding allows. They are 0 outside the sets."""
    job, inside = request.job, request.sets.inside
    whole = Member(job.mdp)
    member = whole.changed(reward=jnp.where(inside, whole.reward, -jnp.inf), terminal=~inside.any(1))
    equation = _BySet(job.choice.rule(member), request.sets.root)
    status = jnp.where(request.needed, np.int32(Status.RUNNING), np.int32(Status.CONVERGED))
    certifier = GainCertifier(equation)
    last = settle(certifier, "auto", equation.rule.value(equation.reward), None, status)
    gains = Equation.gains(equation, last.h)
    residual = equation.rule.value(gains)
    gain, radius = equation.range_by_set(residual)
    *_, sweep_error, rule_error = certifier.measure(last.h, gains, residual)
    noise = sweep_error + rule_error + 4 * certifier.roundoff * magnitude(residual)
    return SetGains(gain, radius + noise, last.h, best_action(gains), noise, last.iterations)
