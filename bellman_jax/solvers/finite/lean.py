"""A finite horizon for a lean model: one pass finds the best actions, and the usual induction evaluates them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike, as_array
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import magnitude, unit_roundoff
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.lean import NO_ROOM, LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member
from bellman_jax.operators.choice import Choice, as_field
from bellman_jax.operators.search import best_actions
from bellman_jax.solvers.finite.parts import in_parts, part_length
from bellman_jax.solvers.iteration.certificate import GAIN_ROUNDINGS, sweep_rounding
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.job import as_tol


@pytree
class _Plan:
    outline: MDP
    terminal_value: jax.Array = array(rank=1)
    horizon: int = static()


@pytree
class _Bookmark:
    """Values, a bound on their rounding, and the largest such bound so far."""

    h: jax.Array = array(rank=1)
    error: jax.Array = array(rank=0)
    worst: jax.Array = array(rank=0)


def _best_in_part(plan: _Plan, steps: int, _: Any, start: _Bookmark | None) -> tuple[jax.Array, _Bookmark, jax.Array]:
    """One member's [steps, S] actions, where to go on from, and how much less than the best rounding lets them earn."""
    member = Member(plan.outline)
    equation, roundoff = Equation(Choice().rule(member)), unit_roundoff(plan.outline.dtype)

    def back(state: _Bookmark, _: None) -> tuple[_Bookmark, jax.Array]:
        h, error = state.h, state.error
        gains, found = equation.sweep(h)
        own = sum(sweep_rounding(member, magnitude(h))) + equation.rule.given(found).error(gains, GAIN_ROUNDINGS).max()
        error = (1 + 4 * roundoff) * (member.discount * error + own + 4 * roundoff * magnitude(h + gains[:, 0]))
        return _Bookmark(equation.corrected(h, gains[:, 0]), error, jnp.maximum(state.worst, error)), found.action

    if start is None:
        last = equation.corrected(member.sign * plan.terminal_value, jnp.zeros_like(plan.terminal_value))
        start = _Bookmark(last, roundoff * magnitude(last), jnp.zeros((), last.dtype))
    end, action = lax.scan(back, start, length=steps, reverse=True)
    return action, end, 2 * end.worst


def _best_at_once(plan: _Plan) -> tuple[jax.Array, jax.Array]:
    action, _, slack = _best_in_part(plan, plan.horizon, None, None)
    return action, slack


def _best_by_time(plan: _Plan) -> tuple[jax.Array, jax.Array]:
    if (steps := part_length(plan, plan.outline)) is None:
        return over_batch(_best_at_once, plan)
    return in_parts(_best_in_part, plan, steps, True, lambda _: False)


def solve_lean(
    solve_finite: Callable[..., Any],
    mdp: LeanMDP,
    horizon: int,
    terminal_value: ArrayLike,
    action: ArrayLike,
    by_time: bool,
    tol: ArrayLike,
    **options: Any,
) -> Any:
    """`solve_finite` of the ordinary model that follows the given or the best actions. Time is its first batch axis."""
    if options["keep"] == "all" or options.pop("time_axis") is not None or horizon == 0:
        raise ValueError(f'keep="all", a time_axis or a horizon of 0 {NO_ROOM}')
    final = as_field(
        "terminal_value", jnp.zeros(mdp.num_states) if terminal_value is None else terminal_value, mdp.outline, "S"
    )
    slack, is_given = jnp.zeros((), mdp.dtype), action is not None
    if is_given:
        action = jnp.asarray(as_array("action", action))
    else:
        action, slack = _best_by_time(lax.stop_gradient(_Plan(mdp.outline, jnp.nan_to_num(final), horizon)))
    is_timed = by_time or not is_given
    if is_timed:
        batch = jnp.broadcast_shapes(action.shape[:-2], mdp.batch_shape)
        action = jnp.moveaxis(jnp.broadcast_to(action, (*batch, *action.shape[-2:])), -2, 0)
    if tol is not None:
        tol, margin = jnp.broadcast_arrays(as_tol(tol, mdp.dtype), slack)
        tol = jnp.where(tol > 0, jnp.maximum(tol - margin, 0), tol)
    solution = solve_finite(mdp.following(action), horizon, final, 0 if is_timed else None, tol=tol, **options)

    is_first = options["keep"] == "first"
    best = action[0] if is_first and is_timed else jnp.moveaxis(action, 0, -2) if is_timed else action
    if is_given and not is_first:  # As for any model, these improve on the given actions.
        best = jnp.moveaxis(best_actions(mdp.outline, jnp.moveaxis(solution.value[..., 1:, :], -2, 0)), 0, -2)
    changes = {"advantage": None} if is_first else {"num_actions": mdp.num_actions}
    slack = jnp.broadcast_to(slack, solution.tol.shape)
    return dataclasses.replace(
        solution,
        action=jnp.where(solution.action < 0, -1, jnp.broadcast_to(best, solution.action.shape).astype(jnp.int32)),
        error_bound=solution.error_bound + slack,
        tol=solution.tol + slack,
        **changes,
    )
