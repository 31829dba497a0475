"""Optimal values and policy values over a finite horizon."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.derivatives import push, with_tangents
from bellman_jax.core.inputs import ArrayLike, common_batch
from bellman_jax.core.processes import to_host
from bellman_jax.core.pytrees import Batch, is_concrete
from bellman_jax.core.schedule import over_batch, vectorized
from bellman_jax.core.split import accepts_split
from bellman_jax.models.faults import first
from bellman_jax.models.game import MarkovGame
from bellman_jax.models.lean import LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.models.names import keeps_names
from bellman_jax.models.remembered import without_zeros
from bellman_jax.operators.choice import Choice, as_field, check_batches, choose, describe_choice_fault
from bellman_jax.operators.search import refuse_mixing
from bellman_jax.solvers.failures import raise_for_failure
from bellman_jax.solvers.finite.induction import differentiable_stages, induce, induce_part
from bellman_jax.solvers.finite.lean import solve_lean
from bellman_jax.solvers.finite.parts import in_parts, part_length
from bellman_jax.solvers.finite.step import Induction, Stages
from bellman_jax.solvers.finite.timeline import Timeline
from bellman_jax.solvers.games import solve_game
from bellman_jax.solvers.iteration.job import as_tol
from bellman_jax.solvers.iteration.loop import Status
from bellman_jax.solvers.solution import FiniteSolution, Solution

KEEPS = ("all", "values", "first")


@keeps_names
@accepts_split()
def solve_finite(
    mdp: MDP | LeanMDP | MarkovGame,
    horizon: int,
    terminal_value: ArrayLike = None,
    time_axis: int | None = None,
    *,
    policy: ArrayLike = None,
    action: ArrayLike = None,
    by_time: bool = False,
    temperature: ArrayLike = None,
    prior: ArrayLike = None,
    keep: str = "values",
    tol: ArrayLike = None,
    throw: bool = True,
) -> Any:
    """The values and best actions at each time up to `horizon`, by backward induction, with a true bound.

    The discount applies, and may be 1. Values, action values and mixed policies have derivatives of every order.

    >>> import bellman_jax as bj
    >>> bj.solve_finite(bj.problems.puterman_inventory(), 3).value[0].tolist()
    [4.1875, 8.0625, 12.125, 14.1875]

    Args:
        mdp: the model, or a `MarkovGame`.
        horizon: the number of decisions. It sets shapes, so it is a Python integer.
        terminal_value: [..., S] what each state is worth after the last decision; 0 by default.
        time_axis: the batch axis that is time, and so has length `horizon`. Entry t governs the step from t to t + 1.
            It counts among the broadcast batch axes of the model, `policy`, `action`, `temperature` and `prior`.
        policy: [..., S, A] probabilities to evaluate, instead of choosing the best.
        action: [..., S] actions to evaluate.
        by_time: `policy` or `action` has a time axis of its own before S, as a solution's has.
        temperature: [...] makes the problem soft, as in `solve`.
        prior: [..., S, A], as in `solve`.
        keep: "values" keeps the values, actions and policies of all times, and finds q if it is asked for.
            "all" keeps q too, as a game always does. "first" keeps only time 0, without a time axis, in memory
            that does not grow with the horizon.
        tol: [...] the largest acceptable error. By default 1e-9 of the largest value, or twice what rounding allows.
        throw: whether to fail if `tol` is not met.

    Returns:
        A `FiniteSolution`, a `Solution` for `keep="first"`, or a game's `GameSolution`.
    """
    if not is_concrete(horizon) or not hasattr(horizon, "__index__"):
        raise TypeError(f"horizon must be a Python integer, and static under jit; got {horizon!r}")
    horizon = operator.index(horizon)
    if keep not in KEEPS:
        raise ValueError(f"keep must be one of {', '.join(map(repr, KEEPS))}; got {keep!r}")
    if not (least := int(keep == "first")) <= horizon < 2**31:
        raise ValueError(f"horizon must be from {least} to 2**31 - 1; got {horizon}")
    if by_time and policy is None and action is None:
        raise TypeError("by_time=True needs policy= or action=. For a model that changes with time, pass time_axis=")

    def solve(mdp: MDP, choice: Choice, keep: str) -> Any:
        check_batches(mdp, dataclasses.replace(choice, policy=None, action=None) if by_time else choice)
        mdp = without_zeros(mdp)
        timeline = Timeline.of(mdp, choice, horizon, time_axis, bool(by_time))
        final = None if terminal_value is None else as_field("terminal_value", terminal_value, mdp, "S")
        entries = (1 + horizon) * mdp.num_states * mdp.num_actions + Batch(mdp).member_size()
        job = Induction(
            timeline, final, None if tol is None else as_tol(tol, mdp.dtype), horizon, keep, bool(throw), entries
        )
        _check_batches(job)
        return _run(job, mdp)

    if isinstance(mdp, LeanMDP):
        refuse_mixing({"policy": policy, "temperature": temperature, "prior": prior})
        options = {"time_axis": time_axis, "keep": keep, "throw": throw}
        return solve_lean(solve_finite, mdp, horizon, terminal_value, action, by_time, tol, **options)
    if isinstance(mdp, MarkovGame):
        solver = functools.partial(solve, keep="first" if keep == "first" else "all")
        return solve_game(mdp, solver, policy=policy, action=action, temperature=temperature, prior=prior)
    return solve(mdp, choose(mdp, policy, action, temperature, prior), keep)


def _run(job: Induction, mdp: MDP) -> Any:
    if (steps := part_length(job, mdp)) is None:
        stages, proof, reports = _induce_batch(job)
    else:  # Nothing needs erasing, since a concrete failure is raised.
        stages, (proof, reports) = in_parts(induce_part, job, steps, job.keep != "first", _is_hopeless)
    raise_for_failure(job, reports, proof["iterations"], _describe_input)
    fields: dict[str, Any] = stages | proof
    if job.keep == "first":
        return Solution(**fields)
    solution = FiniteSolution(kept_advantage=fields.pop("advantage"), **fields, num_actions=mdp.num_actions)
    if job.keep == "all":
        return solution
    # Storing q takes A times the memory of the values, and more time than the sweeps.
    return solution.finding_advantage(lambda: _run(dataclasses.replace(job, keep="all"), mdp).advantage)


def _is_hopeless(outcome: tuple[Any, jax.Array]) -> bool:
    return bool((to_host(outcome[1])[..., 0] >= Status.INVALID).any())


def _check_batches(job: Induction) -> None:
    shapes = Batch(job.timeline).leaf_shapes
    named = {"the model" + " or policy" * bool(place): shape for place, shape in enumerate(dict.fromkeys(shapes))}
    if job.terminal_value is not None:
        named["terminal_value"] = job.terminal_value.shape[:-1]
    if job.tol is not None:
        named["tol"] = job.tol.shape
    common_batch(named)


def _describe_input(job: Induction) -> str:
    varies = any(job.timeline.varies)
    for time in range(job.horizon if varies else 1):
        if (fault := describe_choice_fault(*job.timeline.at(time))) is not None:
            return f"time {time}: {fault}" if varies else fault
    if job.tol is not None and not job.tol >= 0:
        return f"tol must be at least 0; got {job.tol}"
    value, terminal = to_host(job.terminal_value), job.timeline.at(job.horizon - 1)[0].terminal
    (state,) = first(~(np.isfinite(value) | (False if terminal is None else to_host(terminal))))
    return (
        f"terminal_value must be finite; got {value[state]} for state {state}. Use a large penalty to rule a state out"
    )


@jax.jit
def _tangents(job: Induction, tangents: Induction, error_bound: jax.Array) -> Stages:
    """A second pass, vectorised and with no shortcut, that knows which members failed."""
    job = dataclasses.replace(job, failed=jnp.isnan(error_bound))
    return push(functools.partial(vectorized, differentiable_stages), job, tangents)[1]


def _rule(job: Induction, result: Any, moved: Induction, zeros: Any) -> Any:
    return zeros[0] | _tangents(job, moved, result[1]["error_bound"]), *zeros[1:]


_induce_batch = with_tangents(functools.partial(over_batch, induce), _rule)
