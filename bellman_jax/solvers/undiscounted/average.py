"""Average reward: the long-run mean reward per step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.derivatives import stand_in, with_tangents
from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.processes import spans_processes, to_host
from bellman_jax.core.pytrees import Batch, is_concrete
from bellman_jax.core.schedule import over_batch
from bellman_jax.core.split import accepts_split, has_split_states
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member
from bellman_jax.models.names import keeps_names
from bellman_jax.operators.choice import Choice, choose
from bellman_jax.solvers.failures import ConvergenceError, raise_for_failure
from bellman_jax.solvers.implicit import Point, tangents_at
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.job import Job, first_values, input_status, make_job
from bellman_jax.solvers.iteration.loop import Iterate, Loop, Status, undiscounted_iterations
from bellman_jax.solvers.lean import takes_lean
from bellman_jax.solvers.staged.stages import Folder, StagedSolve, refuse_if_traced
from bellman_jax.solvers.undiscounted.average_solution import AverageOutcome, AverageSolution, read_off_average
from bellman_jax.solvers.undiscounted.cycles import Components, end_components
from bellman_jax.solvers.undiscounted.gains import GainCertifier, GainEquation, SetJob, gain_loop
from bellman_jax.solvers.undiscounted.host import Pairs, on_graphs
from bellman_jax.solvers.undiscounted.multichain import with_several_gains

# Most models are done within this many sweeps, and never need their graph. Small ones can afford to try for longer.
_SWEEPS_BEFORE_ANALYSIS = {"value_iteration": 1000}
_USUAL_SWEEPS, _SMALL_MODEL_SWEEPS, _SMALL_STATES = 32, 128, 1024


@keeps_names
@accepts_split()
@takes_lean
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
    progress: bool | None = None,
    checkpoint: Folder = None,
) -> AverageSolution:
    """The best long-run mean reward per step, or that of a given `policy` or `action`. The discount is ignored.

    The other arguments are those of `solve`; `initial_value` is a bias, and "value_iteration" is relative.
    After an episode ends, nothing is earned. A model whose gain differs between states needs concrete
    arrays, no temperature and states that are not split; under `jit` that member fails. The gain and bias
    have derivatives where the policy has one closed class.

    >>> import bellman_jax as bj
    >>> bj.solve_average(bj.problems.cycle([2, -1])).gain.round(3).tolist()
    [0.5, 0.5]
    """
    choice = choose(mdp, policy, action, temperature, prior)
    job = make_job(mdp.without_discount(), choice, tol, method, initial_value, max_iterations, throw)
    refuse_if_traced(job, progress, checkpoint)
    job = job.lightened() if checkpoint is None else job
    outcome = _solve(job, progress, checkpoint) if is_concrete(job) else _solve_with_derivative(job)
    try:
        raise_for_failure(job, outcome.report, outcome.solution.iterations)
    except ConvergenceError as error:
        if not has_whole_graph(job):
            error.args = (f"{error}. If the gain may differ between states, solve the model without splitting it",)
        raise
    return outcome.solution


def has_whole_graph(job: Job) -> bool:
    """Whether this process can analyse each member's graph without gathering a model that was split."""
    return not has_split_states(job.mdp.reward) and not spans_processes(job)


def _solve(job: Job, progress: bool | None = None, checkpoint: Folder = None) -> AverageOutcome:
    if not is_concrete(job):
        return over_batch(_with_one_gain, job)
    with StagedSolve(job, progress, checkpoint) as staged:
        return _solve_concrete(job, staged)


def _solve_concrete(job: Job, staged: StagedSolve) -> AverageOutcome:
    """Tries for one gain. Only the members that this leaves unsolved have their graphs analysed."""
    if job.choice.temperature is not None and not job.choice.is_given:
        return staged.run(_with_one_gain, _begin, _end, job)
    shape = Batch(job).shape

    def with_one_gain(limit: Any) -> AverageOutcome:
        """Every limit has one shape, so that all runs share a program."""
        limited = dataclasses.replace(job, max_iterations=np.full(shape, limit, np.int32))  # type: ignore[arg-type]
        return staged.run(_with_one_gain, _begin, _end, limited)

    default = undiscounted_iterations(job.method, job.mdp.num_states)
    limit = np.asarray(default if job.max_iterations is None else to_host(job.max_iterations))
    usual = _SMALL_MODEL_SWEEPS if job.mdp.num_states <= _SMALL_STATES else _USUAL_SWEEPS
    trial = np.minimum(_SWEEPS_BEFORE_ANALYSIS.get(job.method, usual), limit)
    outcome = with_one_gain(trial)
    if not is_concrete(outcome):  # A concrete model inside a function that is being traced.
        return over_batch(_with_one_gain, job)
    status = to_host(outcome.report)[..., 0]
    if not np.count_nonzero(status) or (status == Status.INVALID).any():
        return outcome
    goes_on = (status == Status.OUT_OF_ITERATIONS) & (trial < limit)
    if has_whole_graph(job):
        pairs, may_end = over_batch(_pairs, job)
        sets = on_graphs(end_components, Components.like(pairs.ends), status > 0, job.mdp.table, pairs)
        count = (np.asarray(sets.inside).any(-1) & (np.asarray(sets.distance) == 0)).sum(-1) + np.asarray(may_end)
        if (has_several := count > 1).any():
            request = SetJob(job, sets, jax.device_put(has_several))
            outcome = _merged(has_several, staged.wait_for(lambda: over_batch(with_several_gains, request)), outcome)
        goes_on &= ~has_several
    return _merged(goes_on, with_one_gain(np.where(goes_on, limit, 1)), outcome) if goes_on.any() else outcome


@jax.jit
def _merged(is_new: jax.Array, new: AverageOutcome, old: AverageOutcome) -> AverageOutcome:
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(is_new, range(is_new.ndim, a.ndim)), a, b), new, old)


def _pairs(job: Job) -> tuple[Pairs, jax.Array]:
    member = Member(job.mdp)
    return Pairs.of(member, job.choice.rule(member)), member.ends


def _with_one_gain(job: Job) -> AverageOutcome:
    equation, loop, start = _begin(job)
    return _end(job, equation, loop.run(start))


def _begin(job: Job) -> tuple[Equation, Loop, Iterate]:
    rule = job.choice.rule(Member(job.mdp))
    equation, status = GainEquation(rule), input_status(job, rule, True)
    certifier, first = GainCertifier(equation, job.tol), first_values(job, equation)
    return equation, *gain_loop(certifier, job.method, first, job.max_iterations, status)


def _end(job: Job, equation: Equation, last: Iterate) -> AverageOutcome:
    proof = last.certificate
    is_stuck = (last.status == np.int32(Status.OVERFLOW)) | (last.status == np.int32(Status.OUT_OF_PRECISION)) & (
        proof.radius > 4 * proof.noise
    )
    status = jnp.where(is_stuck & (proof.radius < jnp.inf), np.int32(Status.SEVERAL_GAINS), last.status)
    report = jnp.stack([status.astype(proof.bound.dtype), proof.radius + proof.floor, proof.tol, proof.floor])
    return read_off_average(job, equation.rule, last, jnp.broadcast_to(proof.offset, last.h.shape), report, True)


@jax.jit
def _tangents(job: Job, outcome: AverageOutcome, by_mdp: MDP, by_choice: Choice) -> dict[str, Any]:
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


def _rule(job: Job, outcome: AverageOutcome, moved: Job, zeros: AverageOutcome) -> AverageOutcome:
    return zeros._replace(
        solution=dataclasses.replace(zeros.solution, **_tangents(job, outcome, moved.mdp, moved.choice))
    )


_solve_with_derivative = with_tangents(_solve, _rule)
