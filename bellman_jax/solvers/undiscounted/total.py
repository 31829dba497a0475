"""Total reward: `solve` and `evaluate` at a discount of 1."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import zero_from_primal

from bellman_jax.core.derivatives import moving, push, stand_in
from bellman_jax.core.loops import when
from bellman_jax.core.pytrees import array, is_concrete, pytree, static
from bellman_jax.core.reductions import row_max
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.faults import first, member_prefix
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member
from bellman_jax.operators.backups import q_values
from bellman_jax.operators.choice import Choice
from bellman_jax.operators.rules import Greedy, Rule
from bellman_jax.solvers.certificate import q_rounding
from bellman_jax.solvers.equation import Equation
from bellman_jax.solvers.failures import raise_for_failure
from bellman_jax.solvers.implicit import Point, tangents_at
from bellman_jax.solvers.job import Job, first_values, input_status, workspace
from bellman_jax.solvers.loop import Status, first_status
from bellman_jax.solvers.solution import Solution
from bellman_jax.solvers.undiscounted.bracket import Collapsed, bracket, exit_actions
from bellman_jax.solvers.undiscounted.cycles import Cycles, classify, heading_for_exits
from bellman_jax.solvers.undiscounted.gains import SetJob, gains_of_sets
from bellman_jax.solvers.undiscounted.host import Pairs, on_graphs


@pytree
class TotalJob:
    """A job at a discount of 1.

    Attributes:
        misses: [S, A] flags of the actions that may end an episode in a way that counts as never ending.
        never: what never ending on a free cycle is worth, when maximised: 0, or the sign of an infinity.
        cycles: the analysis, once it is made.
        has_sets: whether a free set may have several states.
    """

    job: Job
    misses: jax.Array | None = array(rank=2, default=None)
    never: int = static(default=0)
    cycles: Cycles | None = None
    has_sets: bool = static(default=True)

    @property
    def workspace(self) -> int:
        """Roughly the bytes that one member needs."""
        return workspace(self.job.mdp)


class _Outcome(NamedTuple):
    """`is_fixed` [S] flags the states whose value is infinite, or 0 because the policy stays on a free cycle."""

    solution: Solution
    report: jax.Array
    is_fixed: jax.Array


def solve_total(request: TotalJob) -> Solution:
    """Solves a batch, with a derivative, and raises for a failure if it can."""
    job = request.job
    if is_concrete(request):
        outcome = _solve(request)
    else:
        job = dataclasses.replace(jax.lax.stop_gradient(job), mdp=job.mdp, choice=job.choice)
        outcome = _solve_with_derivative(dataclasses.replace(request, job=job))
    raise_for_failure(job, outcome.report, outcome.solution.iterations)
    return outcome.solution


def _solve(request: TotalJob) -> _Outcome:
    job, table = request.job, request.job.mdp.table
    pairs, sign, misses, growing = over_batch(_summarize, request)
    analyze = functools.partial(
        on_graphs, functools.partial(classify, never=request.never), Cycles.like(sign), table, pairs, sign, misses
    )
    cycles, is_optimal = analyze(growing), job.choice.policy is None and job.choice.action is None
    is_soft = is_optimal and job.choice.temperature is not None
    # Traced mixed cycles are taken to lose. If one does not, the bracket fails.
    if is_concrete(cycles) and not is_soft:
        if np.any(cycles.mixed.inside):
            cycles = analyze(_growing_actions(job, cycles))
        _raise_where(cycles.is_undefined, "it can gain without limit, but only at the risk of losing without limit")
    has_sets = is_optimal and not is_soft and (not is_concrete(cycles) or bool(np.any(cycles.free.distance)))
    outcome = over_batch(_solve_member, dataclasses.replace(request, cycles=cycles, has_sets=has_sets))
    if not has_sets:
        return outcome
    action = outcome.solution.action
    action = on_graphs(heading_for_exits, action, table, Pairs(cycles.free.inside, jnp.zeros_like(pairs.ends)), action)
    return outcome._replace(solution=dataclasses.replace(outcome.solution, action=action))


def _raise_where(flags: Any, cause: str) -> None:
    if np.any(flags):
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


def _summarize(request: TotalJob) -> tuple[Pairs, jax.Array, jax.Array, jax.Array]:
    """The arguments of `classify` for one member, before any mean reward is known."""
    member = Member(request.job.mdp)
    rule = request.job.choice.rule(member)
    pairs, reward = Pairs.of(member, rule), member.reward
    if rule.is_linear:
        reward = rule.value(reward)[:, None]
    elif not isinstance(rule, Greedy):  # Only the bracket can tell what a soft cycle earns, unless it is nothing.
        is_free = (rule.value(reward) == 0) & (row_max(jnp.where(pairs.taken, jnp.abs(reward), 0)) == 0)
        reward = jnp.where(is_free, 0, -1)[:, None]
    misses = jnp.zeros_like(pairs.taken)
    if request.misses is not None:
        misses = request.misses & member.allowed & member.at_terminals(True, pairs.taken)
    misses = misses.reshape(*pairs.ends.shape, -1).any(-1)
    return pairs, jnp.sign(reward).astype(np.int8), misses, jnp.full(len(reward), -1, np.int32)


def _solve_member(request: TotalJob) -> _Outcome:
    job, cycles = request.job, request.cycles
    assert cycles is not None
    whole = Member(job.mdp)
    own_rule = job.choice.rule(whole)
    is_greedy, inside, is_free = isinstance(own_rule, Greedy), cycles.free.inside, cycles.free.inside.any(1)
    infinite = cycles.infinite if is_greedy or own_rule.is_linear else jnp.zeros_like(cycles.infinite)
    infinite_q = _infinite_q(request, whole, infinite)

    rule: Rule
    if is_greedy:
        reward = jnp.where((infinite_q != 0) | (inside & (request.never != 0)), -jnp.inf, whole.reward)
        member = whole.changed(reward=reward, stops=inside, terminal=infinite != 0)
        rule = Collapsed(member, cycles.free.root) if request.has_sets else Greedy(member)
    else:
        rule = job.choice.rule(whole.changed(terminal=is_free | (infinite != 0)))
    start = first_values(job, Equation(rule))
    is_undefined = cycles.is_undefined.any() & (is_greedy or own_rule.is_linear)
    status = first_status(
        (is_undefined, Status.INVALID), (~is_undefined, input_status(job, own_rule, True, infinite != 0))
    )
    found = bracket(rule, job.method, start, job.max_iterations, status)

    value = jnp.where(infinite == 0, found.value, infinite.astype(start.dtype) * jnp.inf)
    q = jnp.where(infinite_q == 0, whole.lookahead(found.value), infinite_q.astype(start.dtype) * jnp.inf)
    advantage = jnp.where(
        (q == value[:, None]) & whole.allowed, 0, jnp.where(whole.allowed, q - value[:, None], -jnp.inf)
    )
    action, is_fixed = own_rule.best(advantage), is_free
    if is_greedy:
        action, is_fixed = exit_actions(rule, found.gains, inside)
        action = jnp.where(infinite == 0, action, cycles.action)

    q_error = q_rounding(whole, whole.reward)
    bound = found.bound + q_error
    tol = jnp.where(found.bound <= found.tol, found.tol + q_error, found.tol) if job.tol is None else job.tol
    converged = (bound <= tol) & (found.status < np.int32(Status.INVALID))
    is_shown = converged if job.throw else found.status < np.int32(Status.INVALID)

    def shown(array: jax.Array) -> jax.Array:
        return jnp.where(is_shown, array, jnp.nan)

    def signed(array: jax.Array) -> jax.Array:
        """A terminal state holds 0, unless ending there is a miss."""
        is_finite = jnp.expand_dims(infinite == 0, range(1, array.ndim))
        return shown(jnp.where(is_finite, whole.at_terminals(0, whole.sign * array), whole.sign * array))

    policies = jax.tree.map(shown, (own_rule.policy(advantage), own_rule.log_policy(advantage)))
    solution = Solution(
        value=signed(value),
        advantage=signed(advantage),
        action=jnp.where(is_shown, action, -1),
        error_bound=shown(bound),
        tol=shown(tol),
        converged=converged,
        iterations=found.iterations,
        mixed_policy=policies[0],
        mixed_log_policy=policies[1],
        stored_q=signed(q),
    )
    status = jnp.where(converged, np.int32(Status.CONVERGED), found.status)
    return _Outcome(
        solution, jnp.stack([status.astype(bound.dtype), bound, tol, found.floor + q_error]), is_fixed | (infinite != 0)
    )


def _infinite_q(request: TotalJob, member: Member, infinite: jax.Array) -> jax.Array:
    """The [S, A] signs of infinite action values, and else 0. A risk of losing outweighs a chance of gaining."""

    def spread(_: jax.Array, infinite: jax.Array) -> jax.Array:
        loses, gains = (member.expect((infinite == sign).astype(member.reward.dtype)) > 0 for sign in (-1, 1))
        signs = jnp.where(loses, -1, gains.astype(np.int32))
        return signs if request.misses is None else jnp.where(request.misses & member.allowed, request.never, signs)

    is_needed = jnp.any(infinite != 0) | (request.misses is not None)
    return when(is_needed, spread, jnp.zeros(member.reward.shape, np.int32), infinite)


_solve_with_derivative = jax.custom_jvp(_solve)


@functools.partial(_solve_with_derivative.defjvp, symbolic_zeros=True)
def _solve_jvp(primals: tuple[TotalJob], tangents: tuple[TotalJob]) -> tuple[_Outcome, _Outcome]:
    outcome, moved = _solve_with_derivative(*primals), moving(tangents[0].job)
    zeros = jax.tree.map(functools.partial(zero_from_primal, symbolic_zeros=True), outcome)
    fields = _tangents(primals[0].job, outcome, moved.mdp, moved.choice)
    return outcome, zeros._replace(solution=dataclasses.replace(zeros.solution, **fields))


@jax.jit
def _tangents(job: Job, outcome: _Outcome, by_mdp: MDP, by_choice: Choice) -> dict[str, Any]:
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
