"""Optimal values and policy values: discounted, or in total at a discount of 1."""

import jax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import is_concrete
from bellman_jax.core.schedule import over_batch
from bellman_jax.core.split import accepts_split
from bellman_jax.models.game import MarkovGame
from bellman_jax.models.mdp import MDP
from bellman_jax.models.names import keeps_names
from bellman_jax.operators.choice import choose
from bellman_jax.solvers.failures import raise_for_failure
from bellman_jax.solvers.games import solve_game
from bellman_jax.solvers.implicit import solve_batch
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.job import Job, begin, make_job, read_off, report, solve_member
from bellman_jax.solvers.iteration.loop import Iterate
from bellman_jax.solvers.lean import takes_lean
from bellman_jax.solvers.solution import Solution
from bellman_jax.solvers.staged.pacing import is_brief
from bellman_jax.solvers.staged.stages import Folder, StagedSolve, refuse_if_traced
from bellman_jax.solvers.undiscounted.average import has_whole_graph
from bellman_jax.solvers.undiscounted.total import TotalJob, watch_total


@keeps_names
@accepts_split()
@takes_lean
def solve(
    mdp: MDP | MarkovGame,
    tol: ArrayLike = None,
    method: str = "auto",
    temperature: ArrayLike = None,
    prior: ArrayLike = None,
    initial_value: ArrayLike = None,
    max_iterations: ArrayLike = None,
    throw: bool = True,
    *,
    progress: bool | None = None,
    checkpoint: Folder = None,
) -> Solution:
    """The optimal values and actions of a model or a batch, with a true bound on their error.

    Values, action values and a soft policy have derivatives of every order, in forward and reverse mode.

    >>> import bellman_jax as bj
    >>> solution = bj.solve(bj.problems.two_states())
    >>> solution.value.round(3).tolist(), solution.action.tolist()
    ([18.0, 20.0], [1, 1])

    Args:
        mdp: the model. A `MarkovGame` gives a `GameSolution`, and takes no temperature.
        tol: [...] the largest acceptable error. By default about 1e-9 of the largest value, or twice
            what rounding allows if that is more.
        method: "auto", "value_iteration", "policy_iteration" or "modified_policy_iteration".
        temperature: [...] a positive τ makes the problem soft: a policy also earns τ times its entropy.
        prior: [..., S, A] probabilities. A policy then pays τ times its KL divergence from them instead.
        initial_value: [..., S] values to start from.
        max_iterations: the most full sweeps. By default more than any method needs.
        throw: whether to fail if `tol` is not met. If False, the estimate so far comes with its true bound.
        progress: whether to show a bar with the falling bound. By default a terminal gets one after two seconds.
        checkpoint: a folder to save to as the solve goes on. The same call resumes from it.

    Raises:
        ValueError: for invalid input, or a checkpoint of another problem.
        MemoryError: if the solve would not fit.
        ConvergenceError: if `tol` is not met. Under `jit`, `vmap` or `scan` nothing can be raised,
            and the member that failed holds NaN.
    """
    if isinstance(mdp, MarkovGame):
        if mdp.joint.undiscounted:
            raise ValueError("the discount is 1, and a game without end needs one below 1; or use solve_finite")
        options = (tol, method, initial_value, max_iterations, throw)
        return solve_game(
            mdp,
            lambda joint, players: _run(make_job(joint, players, *options), progress, checkpoint),
            temperature=temperature,
            prior=prior,
        )
    choice = choose(mdp, None, None, temperature, prior)
    return _run(make_job(mdp, choice, tol, method, initial_value, max_iterations, throw), progress, checkpoint)


@keeps_names
@accepts_split()
@takes_lean
def evaluate(
    mdp: MDP,
    policy: ArrayLike = None,
    tol: ArrayLike = None,
    method: str = "auto",
    *,
    action: ArrayLike = None,
    temperature: ArrayLike = None,
    prior: ArrayLike = None,
    initial_value: ArrayLike = None,
    max_iterations: ArrayLike = None,
    throw: bool = True,
    progress: bool | None = None,
    checkpoint: Folder = None,
) -> Solution:
    """The values of a `policy` [..., S, A] of probabilities, or of one `action` [..., S] in each state.

    The other arguments are those of `solve`. `method="closed_form"` solves the linear system at once,
    as "policy_iteration" does here. The result's `action` is the best one against the policy's own
    action values: one step of policy improvement.

    >>> import bellman_jax as bj
    >>> bj.evaluate(bj.problems.two_states(), action=[0, 0]).value.round(3).tolist()
    [10.0, 9.0]
    """
    if policy is None and action is None:
        raise TypeError("evaluate needs policy= (probabilities) or action= (indices)")
    method = "policy_iteration" if method == "closed_form" else method
    choice = choose(mdp, policy, action, temperature, prior)
    return _run(make_job(mdp, choice, tol, method, initial_value, max_iterations, throw), progress, checkpoint)


def _run(job: Job, progress: bool | None, checkpoint: Folder) -> Solution:
    refuse_if_traced(job, progress, checkpoint)
    job = job.lightened() if checkpoint is None else job
    if job.mdp.undiscounted:
        return _run_total(job, progress, checkpoint)
    if not is_concrete(job):
        solution, reports, *_ = solve_batch(job)  # Only a derivative needs more results than these two.
    elif not progress and checkpoint is None and is_brief(job):
        solution, reports = over_batch(solve_member, job)
    else:
        with StagedSolve(job, progress, checkpoint) as staged:
            solution, reports = staged.run(solve_member, begin, _end, job)
    raise_for_failure(job, reports, solution.iterations)
    return solution


def _end(job: Job, equation: Equation, last: Iterate) -> tuple[Solution, jax.Array]:
    return read_off(equation, last.h, last, job.throw), report(last)


def _run_total(job: Job, progress: bool | None, checkpoint: Folder) -> Solution:
    if checkpoint is not None:
        raise ValueError("checkpoint= needs a discount below 1, or solve_average: a total reward is found in one piece")
    if not has_whole_graph(job):
        raise ValueError(
            "a total reward needs each model's whole graph in one process, and this one is split; "
            "use a discount below 1, solve_finite or solve_average"
        )
    return watch_total(TotalJob(job), progress)
