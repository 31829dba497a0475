"""The derivative of a solution, by the implicit function theorem.

A solution is centred values h, a rate g and gains G, with values `h + g/(1-γ)`, that satisfy

    rule.value(G) = 0        G = r + γ·P·h - h - g

Their tangents solve one linear system in the policy's chain, and cotangents its transpose. The
constant part of the values stays in g, so the policy's derivative keeps its digits as γ nears 1.
The rule refers to the solution itself, and so gives every higher derivative too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.derivatives import push, stand_in, still, with_tangents
from bellman_jax.core.loops import when
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import row_sum
from bellman_jax.core.schedule import over_batch, vectorized
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member
from bellman_jax.operators.choice import Choice
from bellman_jax.operators.rules import Rule, one_hot_policy
from bellman_jax.solvers.iteration.job import Job, Outcome, solve_member_for_derivative, workspace
from bellman_jax.solvers.linear.refinement import solve_fully
from bellman_jax.solvers.linear.system import System, Transposed, pin

# A part [..., S] for the states and a part [..., S, A] for their actions.
Pair = tuple[jax.Array, jax.Array]


@pytree
class Point:
    """Where a derivative is taken. A member that `failed` holds zeros.

    `shift` is 0. Moving it by y moves h by y and g by `pin·y[0]`, as the pinned `System` does.
    `iterations` is what the solve took, which hints at what the linear solve may take. `play` is a game's.
    """

    mdp: MDP
    choice: Choice
    centered: jax.Array = array(rank=1)
    rate: jax.Array = array(rank=0)
    shift: jax.Array = array(rank=1)
    gains: jax.Array = array(rank=2)
    failed: jax.Array = array(rank=0)
    iterations: jax.Array = array(rank=0)
    play: Any = array(rank=2, default=None)


def _restate(point: Point) -> tuple[Rule, jax.Array, jax.Array, jax.Array, jax.Array]:
    """One member's rule, h, g, g/(1-γ) and G."""
    member = Member(point.mdp, differentiable=True)
    rate = point.rate + lax.stop_gradient(pin(member)) * point.shift[0]
    offset = rate / stand_in(member.complement, member.complement > 0, 1.0)
    gains = jnp.where(member.allowed, point.gains, -jnp.inf)
    return point.choice.rule(member).given(point.play), point.centered + point.shift, rate, offset, gains


def _equations(point: Point) -> Pair:
    """What is 0 at a solution."""
    rule, h, rate, offset, gains = _restate(point)
    member = rule.member
    # An outcome that ends the episode forgoes the constant too.
    implied = member.lookahead(h) - h[:, None] - rate - member.discount * member.ending * offset
    return rule.value(gains), jnp.where(member.allowed, implied, 0) - point.gains


def _results(point: Point) -> dict[str, jax.Array | None]:
    """The fields of an `Outcome` and its solution that have a derivative."""
    rule, h, rate, offset, gains = _restate(point)
    member = rule.member
    return {
        "value": member.signed(h + offset),
        "advantage": member.signed(gains),
        "mixed_policy": rule.policy(gains),
        "mixed_log_policy": rule.log_policy(gains),
        "centered": h,
        "rate": rate,
    }


@pytree
class _Linear:
    point: Point
    by_state: jax.Array = array(rank=1)
    by_action: jax.Array = array(rank=2)
    transposed: bool = static()

    @property
    def workspace(self) -> int:
        return workspace(self.point.mdp)


def _solve_member(job: _Linear) -> Pair:
    """The shift and gains that undo given changes in the equations, or the transpose of that map."""
    member = Member(job.point.mdp)
    rule = job.point.choice.rule(member).given(job.point.play)
    gains = jnp.where(member.allowed, job.point.gains, -jnp.inf)
    if (policy := rule.policy(gains)) is None:
        policy = one_hot_policy(rule.best(gains), gains.shape[1], gains.dtype)
    policy = jnp.where(member.allowed, member.at_terminals(1, policy), 0)
    system, patience = (
        (Transposed if job.transposed else System).of(member, rule.chain(gains)),
        16 * job.point.iterations,
    )

    def solve_forward(_: Pair) -> Pair:
        y = solve_fully(system, job.by_state + row_sum(policy * job.by_action), patience)
        gained = member.discount * member.expect(y) - y[:, None] - system.pin * y[0]
        return y, job.by_action + jnp.where(member.allowed, gained, 0)

    def add_transposed_gains(rhs: jax.Array, weight: jax.Array) -> jax.Array:
        moves = Transposed.of(member, member.chain_of_policy(weight))
        by_state = row_sum(weight)
        return rhs + member.discount * moves.chain.advance(jnp.ones_like(rhs)) - by_state - moves.pinned(by_state)

    def solve_transposed(_: Pair) -> Pair:
        weight = jnp.where(member.allowed, job.by_action, 0)
        visits = solve_fully(system, when(jnp.any(weight != 0), add_transposed_gains, job.by_state, weight), patience)
        return visits, job.by_action + policy * visits[:, None]

    is_moved = jnp.any(job.by_state != 0) | jnp.any(job.by_action != 0)
    fill = jnp.where(is_moved, jnp.nan, 0).astype(job.by_state.dtype)
    unsolved = jnp.full_like(job.by_state, fill), jnp.full_like(job.by_action, fill)
    return when(is_moved & ~job.point.failed, solve_transposed if job.transposed else solve_forward, unsolved)


def _push(function: Callable[[Point], Any], point: Point, **tangents: Any) -> Any:
    return push(functools.partial(vectorized, function), point, dataclasses.replace(still(point), **tangents))[1]


def response(point: Point, changes: Pair, **tangents: Any) -> dict[str, jax.Array | None]:
    """The tangents of `_results`, given those of `mdp` and `choice` and what they change in `_equations`."""

    # JAX 0.10 cannot transpose a solve of which one part is constant, so the two travel as one array.
    def join(pair: Pair) -> jax.Array:
        return jnp.concatenate([pair[0][..., None], pair[1]], -1)

    def product(unknowns: jax.Array) -> jax.Array:
        return -join(_push(_equations, point, shift=unknowns[..., 0], gains=unknowns[..., 1:]))

    def solve(transposed: bool, _: Any, rhs: jax.Array) -> jax.Array:
        return join(over_batch(_solve_member, _Linear(point, rhs[..., 0], rhs[..., 1:], transposed)))

    solvers = functools.partial(solve, False), functools.partial(solve, True)
    unknowns = lax.custom_linear_solve(product, join(changes), *solvers)
    shift, gains = unknowns[..., 0], unknowns[..., 1:]
    return _push(_results, point, shift=shift, gains=gains, **tangents)


def tangents_at(point: Point, mdp: MDP, choice: Choice) -> dict[str, Any]:
    """The tangents of `_results`, given those of the point's `mdp` and `choice`."""
    return response(point, _push(_equations, point, mdp=mdp, choice=choice), mdp=mdp, choice=choice)


@jax.jit
def _tangents(job: Job, outcome: Outcome, mdp: MDP, choice: Choice) -> dict[str, jax.Array | None]:
    solution = outcome.solution
    gains = -solution.advantage if job.mdp.minimize else solution.advantage
    h, rate, gains = outcome.centered, outcome.rate, stand_in(gains, ~jnp.isnan(gains), 0.0)
    failed = jnp.isnan(solution.error_bound)
    point = Point(job.mdp, job.choice, h, rate, jnp.zeros_like(h), gains, failed, solution.iterations, outcome.play)
    return tangents_at(point, mdp, choice)


def _rule(job: Job, outcome: Outcome, moved: Job, zeros: Outcome) -> Outcome:
    fields: dict[str, Any] = _tangents(job, outcome, moved.mdp, moved.choice)
    centered, rate = fields.pop("centered"), fields.pop("rate")
    return zeros._replace(solution=dataclasses.replace(zeros.solution, **fields), centered=centered, rate=rate)


# Solves each member, with a derivative by the job's `mdp` and `choice`.
solve_batch = with_tangents(functools.partial(over_batch, solve_member_for_derivative), _rule)
