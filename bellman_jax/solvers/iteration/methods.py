"""The methods. Each turns the residual of a full sweep into a correction of the values.

Policy iteration is Newton's method: its correction solves the greedy chain's linear system.
Modified policy iteration cuts that solve short, and value iteration skips it. The certificate
never relies on a correction, so the choices here affect speed alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.reductions import half_span, magnitude
from bellman_jax.solvers.iteration.certificate import Certificate
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.linear.exact import exact_cost, solve_exactly
from bellman_jax.solvers.linear.system import sweep

METHODS = ("auto", "value_iteration", "policy_iteration", "modified_policy_iteration")
EXACT_METHODS = ("auto", "policy_iteration")

# While the policy is changing, a correction gets this many sweeps of its chain for each action,
# and stops at this share of the residual.
_SWEEPS_PER_ACTION = 3
_FORCING = 0.2
_FAST_SHRINKING = 0.7
# An exact solve that costs fewer sweeps than this, as one along a line does, need not wait for the policy to settle.
_CHEAP_SOLVE = 24
_MOST_SWEEPS = 1 << 14
# A solve can pause only between corrections, so one reads at most about this many entries of a large chain.
_MOST_ENTRIES = 1 << 32
# Corrections aim at this share of the goal, so that the next sweep meets it.
_MARGIN = 0.7
_FREE_ITERATIONS = 12
_TRUST = 4
_DAMPED_SHARE = 0.8


class Memory(NamedTuple):
    """What a method carries from one iteration to the next.

    Attributes:
        expected: the residual that the last correction leaves if the policy stays as it was.
        radius: the radius of the last residual.
        surprise: how far the last residual was from the expected one.
        budget: the sweeps that the last correction was allowed.
        spent: the work since the last exact solve, in sweeps of a chain.
        is_due: whether the last correction should be finished by an exact solve.
    """

    expected: jax.Array
    radius: jax.Array
    surprise: jax.Array
    budget: jax.Array
    spent: jax.Array
    is_due: jax.Array

    @staticmethod
    def empty(h: jax.Array) -> "Memory":
        """The memory before the first iteration."""
        zero = jnp.zeros((), h.dtype)
        return Memory(jnp.zeros_like(h), zero + jnp.inf, zero, zero, zero, jnp.asarray(False))


def correct(
    method: str, equation: Equation, gains: jax.Array, rhs: jax.Array, certificate: Certificate, memory: Memory
) -> tuple[jax.Array, Memory]:
    """The correction for the centred residual `rhs`."""
    radius = certificate.radius
    # Rounding can keep a periodic chain swinging for ever. Half a step damps the swing.
    is_stuck = radius >= memory.radius
    if method == "value_iteration":
        return jnp.where(is_stuck, 0.5, 1).astype(rhs.dtype) * rhs, memory._replace(radius=radius)

    system = equation.linearized(gains)
    full_sweep = equation.member.sweep_cost
    surprise = half_span(rhs - memory.expected)
    is_settled = (surprise <= 4 * certificate.noise) | equation.rule.is_linear
    goal = _MARGIN * certificate.goal
    # An exact solve magnifies rounding by 1/(1-γ), and tied actions could trade places for ever
    # on that alone. Sweeps do not, so they get the first try at a residual that small.
    is_faint = radius * system.complement <= certificate.noise
    if method == "policy_iteration":
        target, budget = goal, jnp.where(is_faint, 32, 0).astype(rhs.dtype)
    else:
        # Solve only as closely as the next change of policy is likely to leave standing.
        trend = jnp.where(surprise < memory.surprise, surprise / memory.surprise, 1)
        target = jnp.where(is_settled, goal, jnp.maximum(goal, _FORCING * surprise * trend))
        usual = 4 + _SWEEPS_PER_ACTION * full_sweep
        entries = max(len(rhs), sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(system.chain)))
        most = min(_MOST_SWEEPS, max(_MOST_ENTRIES // entries, 4 * usual))
        budget = jnp.where(is_settled, jnp.clip(2 * memory.budget, usual, most), usual)

    if method == "auto":
        cost = exact_cost(system.chain)
        is_cheap = ~is_faint & (cost < _CHEAP_SOLVE)
        target, budget = jnp.where(is_cheap, goal, target), jnp.where(is_cheap, 2, budget)
    is_plain = None
    if equation.member.has_whole_chains and method == "auto" and not equation.rule.is_linear:
        # For the price of a chain's sweep, a full one also improves the policy. So use those while they do well.
        is_plain = radius < _FAST_SHRINKING * memory.radius
        target = jnp.where(is_plain, jnp.inf, target)

    step, sweeps = sweep(system, rhs, target, budget.astype(np.int32))
    if is_plain is not None:
        step = step._replace(y=jnp.where(is_plain, rhs, step.y), residual=jnp.where(is_plain, 0, step.residual))
    spent = memory.spent + sweeps.astype(rhs.dtype) + 2 * full_sweep
    is_due = (step.size > target) & (method in EXACT_METHODS)
    if method == "auto":
        # Go exact once sweeps have cost as much, or if at their present rate they would.
        is_slow = jnp.log(step.size / goal) * budget > cost * jnp.log(radius / step.size)
        is_due &= is_slow & (is_settled | is_cheap | (spent > cost))
    if not equation.can_cycle:
        return step.y, Memory(step.residual, radius, surprise, budget, spent, is_due)
    # Tied policies can trade places for ever, and a periodic chain can swing. So until the residual sets a
    # new low, steps keep a part of the past, and exact solves come sooner.
    share = jnp.where(is_stuck, _DAMPED_SHARE, 1).astype(rhs.dtype)
    y = share * (step.y + jnp.where(is_stuck & ~is_due, 0.5 * step.residual, 0))
    spent = jnp.where(is_stuck, jnp.minimum(1.5 * spent, _MOST_SWEEPS), spent)
    return y, Memory(share * step.residual, jnp.minimum(radius, memory.radius), surprise, budget, spent, is_due)


def finish_exactly(
    equation: Equation, gains: jax.Array, certificate: Certificate, memory: Memory, iterations: jax.Array
) -> tuple[jax.Array, Memory]:
    """The rest of the Newton step that `correct` began."""
    step = solve_exactly(equation.linearized(gains), memory.expected, _MARGIN * certificate.goal)
    # A bad policy's values can dwarf the optimal ones. Their rounding errors then pick a bad policy
    # again, without end. So a solve that drags on limits how far one step may go.
    reach = jnp.where(iterations > _FREE_ITERATIONS, _TRUST * (certificate.spread + certificate.radius), jnp.inf)
    length = magnitude(equation.centered(step.y))
    share = jnp.where(length > reach, reach / length, 1)
    expected = share * step.residual + (1 - share) * memory.expected
    return share * step.y, memory._replace(expected=expected, spent=0 * memory.spent, is_due=memory.is_due & False)
