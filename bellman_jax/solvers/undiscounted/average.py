"""Average reward: the long-run mean reward per step."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import zero_from_primal

from bellman_jax.core.derivatives import moving, stand_in
from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import array, is_concrete, pytree
from bellman_jax.core.reductions import magnitude, unit_roundoff
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member
from bellman_jax.operators.choice import Choice, choose
from bellman_jax.operators.rules import Rule, one_hot_policy
from bellman_jax.solvers.certificate import SIZE_SHARE, USELESS_SHARE
from bellman_jax.solvers.failures import raise_for_failure
from bellman_jax.solvers.implicit import Point, tangents_at
from bellman_jax.solvers.job import Job, first_values, input_status, make_job
from bellman_jax.solvers.loop import Iterate, Status, first_status, undiscounted_iterations
from bellman_jax.solvers.undiscounted.bracket import Collapsed, bracket
from bellman_jax.solvers.undiscounted.cycles import Components, end_components
from bellman_jax.solvers.undiscounted.gains import GainCertifier, GainEquation, SetJob, gains_of_sets, settle
from bellman_jax.solvers.undiscounted.host import Pairs, on_graphs

# Most models are done within this many sweeps, and never need their graph.
_SWEEPS_BEFORE_ANALYSIS = {"value_iteration": 1000}
_USUAL_SWEEPS = 16


@pytree
class AverageSolution:
    """Gains, relative values and actions: an immutable pytree, with the batch axes in front.

    Attributes:
        gain: [..., S] the long-run mean reward per step from each state.
        bias: [..., S] relative values, with `gain + bias = r + P·bias` under the policy. Only differences
            within a closed class mean anything. State 0 holds 0, unless episodes can end: then the end does.
        advantage: [..., S, A] `r + P·bias - gain - bias`. An action that is forbidden, or that lowers the
            gain, holds -inf (+inf for costs).
        action: [..., S] best actions.
        error_bound: [...] bounds on the error of every gain, rounding included.
        tol, converged, iterations: as in a `Solution`.
    """

    gain: jax.Array = array(rank=1)
    bias: jax.Array = array(rank=1)
    advantage: jax.Array = array(rank=2)
    action: jax.Array = array(rank=1)
    error_bound: jax.Array = array(rank=0)
    tol: jax.Array = array(rank=0)
    converged: jax.Array = array(rank=0)
    iterations: jax.Array = array(rank=0)
    mixed_policy: jax.Array | None = array(rank=2)

    @property
    def policy(self) -> jax.Array:
        """The [..., S, A] probabilities that earn `gain`."""
        if self.mixed_policy is not None:
            return self.mixed_policy
        return one_hot_policy(self.action, self.advantage.shape[-1], self.gain.dtype)


def solve_average(
    mdp: MDP,
    tol: ArrayLike = None,
    method: str = "auto",
    temperature: ArrayLike = None,
    prior: ArrayLike = None,
    initial_value: ArrayLike = None,
    max_iterations: ArrayLike = None,
    throw: bool = True,
    *,
    policy: ArrayLike = None,
    action: ArrayLike = None,
) -> AverageSolution:
    """The best long-run mean reward per step, or that of a given `policy` or `action`. The discount is ignored.

    The other arguments are those of `solve`; `initial_value` is a bias, and "value_iteration" is relative.
    After an episode ends, nothing is earned. A model whose gain differs between states needs concrete
    arrays and no temperature; under `jit` that member fails. The gain and bias have derivatives where
    the policy has one closed class.

    >>> import bellman_jax as bj
    >>> bj.solve_average(bj.problems.cycle([2, -1])).gain.round(3).tolist()
    [0.5, 0.5]
    """
    choice = choose(mdp, policy, action, temperature, prior)
    job = make_job(mdp.without_discount(), choice, tol, method, initial_value, max_iterations, throw)
    if is_concrete(job):
        outcome = _solve(job)
    else:
        outcome = _solve_with_derivative(dataclasses.replace(jax.lax.stop_gradient(job), mdp=job.mdp, choice=choice))
    raise_for_failure(job, outcome.report, outcome.solution.iterations)
    return outcome.solution


class _Outcome(NamedTuple):
    solution: AverageSolution
    report: jax.Array
    has_one_gain: jax.Array


def _solve(job: Job) -> _Outcome:
    is_soft = job.choice.temperature is not None and job.choice.policy is None and job.choice.action is None
    if not is_concrete(job) or is_soft:
        return over_batch(_with_one_gain, job)
    limit = (
        undiscounted_iterations(job.method, job.mdp.num_states) if job.max_iterations is None else job.max_iterations
    )
    trial = _SWEEPS_BEFORE_ANALYSIS.get(job.method, _USUAL_SWEEPS)
    outcome = over_batch(
        _with_one_gain,
        dataclasses.replace(
            job,
            max_iterations=jax.device_put(np.int32(np.minimum(trial, limit))),
        ),
    )
    if not is_concrete(outcome):  # A concrete model inside a function that is being traced.
        return over_batch(_with_one_gain, job)
    status = np.asarray(outcome.report)[..., 0]
    if not status.any() or (status == Status.INVALID).any():
        return outcome
    pairs, may_end = over_batch(_pairs, job)
    sets = on_graphs(end_components, Components.like(pairs.ends), job.mdp.table, pairs)
    count = (np.asarray(sets.inside).any(-1) & (np.asarray(sets.distance) == 0)).sum(-1) + np.asarray(may_end)
    has_several = (count > 1) & (status > 0)
    if not has_several.all():
        most = np.where(has_several, 1, limit).astype(np.int32)
        outcome = over_batch(_with_one_gain, dataclasses.replace(job, max_iterations=jax.device_put(most)))
    if not has_several.any():
        return outcome
    several = over_batch(_with_several_gains, SetJob(job, sets, jax.device_put(has_several)))
    return jax.tree.map(
        lambda a, b: jnp.where(np.expand_dims(has_several, tuple(range(status.ndim, a.ndim))), a, b), several, outcome
    )


def _pairs(job: Job) -> tuple[Pairs, jax.Array]:
    member = Member(job.mdp)
    return Pairs.of(member, job.choice.rule(member)), member.ends


def _with_one_gain(job: Job) -> _Outcome:
    member = Member(job.mdp)
    rule = job.choice.rule(member)
    equation, status = GainEquation(rule), input_status(job, rule, True)
    last = settle(GainCertifier(equation, job.tol), job.method, first_values(job, equation), job.max_iterations, status)
    proof = last.certificate
    is_stuck = (last.status == np.int32(Status.OVERFLOW)) | (last.status == np.int32(Status.OUT_OF_PRECISION)) & (
        proof.radius > 4 * proof.noise
    )
    status = jnp.where(is_stuck & (proof.radius < jnp.inf), np.int32(Status.SEVERAL_GAINS), last.status)
    report = jnp.stack([status.astype(proof.bound.dtype), proof.radius + proof.floor, proof.tol, proof.floor])
    return _read_off(job, rule, last, jnp.broadcast_to(proof.offset, last.h.shape), report, True)


def _with_several_gains(request: SetJob) -> _Outcome:
    """Finds each closed set's gain, then the best ways to the sets, then relative values among those ways."""
    job, sets = request.job, request.sets
    whole, own = Member(job.mdp), gains_of_sets(request)
    is_linear, in_set = job.choice.rule(whole).is_linear, sets.inside.any(1)
    roundoff = unit_roundoff(own.gain.dtype)
    running = jnp.where(request.needed, np.int32(Status.RUNNING), np.int32(Status.INVALID))

    # What a state adds to its own set's gain is a total reward, of which staying is a free cycle.
    reward = jnp.where(whole.allowed, jnp.where(sets.inside, 0, whole.expect(own.gain) - own.gain[:, None]), -jnp.inf)
    member = whole.changed(reward=reward, **{"terminal": in_set} if is_linear else {"stops": sets.inside})
    member.reward_error = None
    rule = job.choice.rule(member) if is_linear else Collapsed(member, sets.root)
    size = magnitude(own.gain)
    ways = bracket(rule, "auto", jnp.zeros_like(own.gain), None, running, (2 * whole.roundings + 8) * roundoff * size)
    gain = own.gain + ways.value
    bound = ways.bound + own.bound.max() + 2 * roundoff * size

    keeps_gain = sets.inside | (ways.gains >= -4 * ways.noise)
    rule = job.choice.rule(
        whole.changed(reward=jnp.where(keeps_gain | is_linear, whole.reward - gain[:, None], -jnp.inf))
    )
    last = settle(GainCertifier(GainEquation(rule), slack=4 * bound), "auto", own.bias, None, running)
    attainable = jnp.minimum(2.5 * ways.floor + 4 * own.noise, USELESS_SHARE * size + 4 * own.noise)
    tol = jnp.maximum(SIZE_SHARE * size, attainable) if job.tol is None else job.tol
    is_settled = last.status == np.int32(Status.CONVERGED)
    status = first_status((is_settled & (bound <= tol), Status.CONVERGED), (request.needed, Status.OUT_OF_PRECISION))
    report = jnp.stack([status.astype(bound.dtype), jnp.where(is_settled, bound, jnp.inf), tol, bound])
    last = last._replace(iterations=own.iterations + ways.iterations + last.iterations)
    return _read_off(job, rule, last, gain, report, False, whole.ends)


def _read_off(
    job: Job,
    rule: Rule,
    last: Iterate,
    gain: jax.Array,
    report: jax.Array,
    has_one_gain: bool,
    ends: jax.Array | None = None,
) -> _Outcome:
    member, (status, bound, tol, _) = rule.member, report
    converged = status == float(Status.CONVERGED)
    is_shown = converged if job.throw else status < float(Status.INVALID)

    def shown(array: jax.Array) -> jax.Array:
        return jnp.where(is_shown, array, jnp.nan)

    bias = last.h - jnp.where(member.ends if ends is None else ends, 0, last.h[0])
    parts = (gain, bias, last.gains - last.residual[:, None])
    gain, bias, advantage = (shown(member.at_terminals(0, member.sign * part)) for part in parts)
    action, policy = jnp.where(is_shown, rule.best(last.gains), -1), jax.tree.map(shown, rule.policy(last.gains))
    solution = AverageSolution(
        gain, bias, advantage, action, shown(bound), shown(tol), converged, last.iterations, policy
    )
    return _Outcome(solution, report, jnp.asarray(has_one_gain))


_solve_with_derivative = jax.custom_jvp(_solve)


@functools.partial(_solve_with_derivative.defjvp, symbolic_zeros=True)
def _solve_jvp(primals: tuple[Job], tangents: tuple[Job]) -> tuple[_Outcome, _Outcome]:
    outcome, moved = _solve_with_derivative(*primals), moving(tangents[0])
    zeros = jax.tree.map(functools.partial(zero_from_primal, symbolic_zeros=True), outcome)
    fields = _tangents(primals[0], outcome, moved.mdp, moved.choice)
    return outcome, zeros._replace(solution=dataclasses.replace(zeros.solution, **fields))


@jax.jit
def _tangents(job: Job, outcome: _Outcome, by_mdp: MDP, by_choice: Choice) -> dict[str, Any]:
    solution, sign = outcome.solution, -1 if job.mdp.minimize else 1
    parts = (solution.bias, solution.gain[..., 0], solution.advantage)
    h, rate, gains = (stand_in(sign * part, ~jnp.isnan(part), 0.0) for part in parts)
    failed = jnp.isnan(solution.error_bound) | ~outcome.has_one_gain
    moved = tangents_at(
        Point(job.mdp, job.choice, h, rate, jnp.zeros_like(h), gains, failed, solution.iterations), by_mdp, by_choice
    )
    # The pinned system moves the gain by as much as it moves state 0.
    by_gain = jnp.broadcast_to(sign * moved["rate"][..., None], h.shape)
    by_bias = sign * moved["centered"] - by_gain
    return {"gain": by_gain, "bias": by_bias, "advantage": moved["advantage"], "mixed_policy": moved["mixed_policy"]}
