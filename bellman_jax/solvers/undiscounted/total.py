"""Total reward: `solve` and `evaluate` at a discount of 1."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.derivatives import push, stand_in, with_tangents
from bellman_jax.core.pytrees import is_concrete
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.faults import first, member_prefix
from bellman_jax.models.mdp import MDP
from bellman_jax.operators.backups import q_values
from bellman_jax.operators.choice import Choice
from bellman_jax.solvers.failures import raise_for_failure
from bellman_jax.solvers.implicit import Point, tangents_at
from bellman_jax.solvers.iteration.job import Job
from bellman_jax.solvers.solution import Solution
from bellman_jax.solvers.staged.pacing import is_brief
from bellman_jax.solvers.staged.stages import StagedSolve
from bellman_jax.solvers.undiscounted.cycles import LOST, Cycles, classify, heading_for_exits
from bellman_jax.solvers.undiscounted.gains import SetJob, gains_of_sets
from bellman_jax.solvers.undiscounted.host import Pairs, on_graphs
from bellman_jax.solvers.undiscounted.total_member import TotalJob, TotalOutcome, solve_total_member, summarize


def solve_total(request: TotalJob) -> Solution:
    """Solves a batch, with a derivative, and raises for a failure if it can."""
    outcome = _solve_with_derivative(request)
    raise_for_failure(request.job, outcome.report, outcome.solution.iterations)
    return outcome.solution


def watch_total(request: TotalJob, progress: bool | None = None) -> Solution:
    """`solve_total`. If that may take long, Ctrl-C ends the wait, and a bar shows the time."""
    if is_concrete(request) and (progress or not is_brief(request.job)):
        with StagedSolve(request.job, progress, None) as staged:
            return staged.wait_for(functools.partial(solve_total, request))
    return solve_total(request)


def _solve(request: TotalJob) -> TotalOutcome:
    job, table = request.job, request.job.mdp.table
    is_needed, pairs, sign, misses, growing = over_batch(summarize, request)
    classified = functools.partial(classify, never=request.never)
    analyze = functools.partial(on_graphs, classified, Cycles.like(sign), is_needed, table, pairs, sign, misses)
    cycles, is_optimal = analyze(growing), not job.choice.is_given
    is_soft = is_optimal and job.choice.temperature is not None
    # Traced mixed cycles are taken to lose. If one does not, the bracket fails.
    if is_concrete(cycles) and not is_soft:
        if np.asarray(cycles.mixed.inside).any():
            cycles = analyze(_growing_actions(job, cycles))
        _raise_where(cycles.is_undefined, "it can gain without limit, but only at the risk of losing without limit")
    has_sets = is_optimal and not is_soft and (not is_concrete(cycles) or bool(np.asarray(cycles.free.distance).any()))
    outcome = over_batch(solve_total_member, dataclasses.replace(request, cycles=cycles, has_sets=has_sets))
    if not has_sets:
        return outcome
    action, inside = outcome.solution.action, Pairs(cycles.free.inside, jnp.zeros_like(pairs.ends))
    is_lost = action == LOST
    action = jnp.where(is_lost, on_graphs(heading_for_exits, action, is_lost.any(-1), table, inside, action), action)
    return outcome._replace(solution=dataclasses.replace(outcome.solution, action=action))


def _raise_where(flags: Any, cause: str) -> None:
    if np.asarray(flags).any():
        *member, state = first(flags)
        raise ValueError(
            f"{member_prefix(tuple(member))}the total reward of state {state} is not defined: {cause}. "
            "Use a discount below 1, or solve_average"
        )


def _growing_actions(job: Job, cycles: Cycles) -> jax.Array:
    """Actions that earn a positive mean reward in the mixed sets that have one, and -1 elsewhere."""
    is_mixed = np.asarray(cycles.mixed.inside).any(-1)
    found = over_batch(gains_of_sets, SetJob(job, cycles.mixed, jnp.asarray(is_mixed.any(-1))))
    gain, bound = np.asarray(found.gain), np.asarray(found.bound)
    _raise_where(
        is_mixed & ~(np.abs(gain) > bound), "it lies on a cycle whose gains and losses cancel, as far as rounding shows"
    )
    action = np.minimum(np.asarray(found.action), cycles.mixed.inside.shape[-1] - 1)
    return jax.device_put(np.where(is_mixed & (gain > 0), action, -1))


@jax.jit
def _tangents(job: Job, outcome: TotalOutcome, by_mdp: MDP, by_choice: Choice) -> dict[str, Any]:
    """Those of the policy that was found, in a model whose fixed states are terminal."""
    solution, mdp, choice = outcome.solution, job.mdp, job.choice
    value = stand_in(solution.value, jnp.isfinite(solution.value), 0.0)
    gains = -solution.advantage if mdp.minimize else solution.advantage
    gains = stand_in(gains, jnp.isfinite(gains), 0.0)
    terminal = (
        outcome.is_fixed if mdp.terminal is None else outcome.is_fixed | jnp.broadcast_to(mdp.terminal, value.shape)
    )
    if solution.mixed_policy is None:
        choice = dataclasses.replace(choice, action=solution.action)
    zeros, h = jnp.zeros_like(value), -value if mdp.minimize else value
    point = Point(
        dataclasses.replace(mdp, terminal=terminal),
        choice,
        h,
        zeros[..., 0],
        zeros,
        gains,
        jnp.isnan(solution.error_bound),
        solution.iterations,
    )
    moved = tangents_at(point, by_mdp, by_choice)
    by_q = push(lambda given: q_values(*given), (mdp, value), (by_mdp, moved["value"]))[1]
    by_q = jnp.where(jnp.isinf(solution.q), 0, by_q)
    by_advantage = jnp.where(jnp.isinf(solution.advantage), 0, by_q - moved["value"][..., None])
    policies = {
        name: moved[name] for name in ("mixed_policy", "mixed_log_policy") if getattr(solution, name) is not None
    }
    return {"value": moved["value"], "stored_q": by_q, "advantage": by_advantage, **policies}


def _rule(request: TotalJob, outcome: TotalOutcome, moved: TotalJob, zeros: TotalOutcome) -> TotalOutcome:
    fields = _tangents(request.job, outcome, moved.job.mdp, moved.job.choice)
    return zeros._replace(solution=dataclasses.replace(zeros.solution, **fields))


_solve_with_derivative = with_tangents(_solve, _rule)
