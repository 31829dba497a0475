"""Return distributions from a model: the fixed points of the two operators, with true bounds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import Batch, is_concrete
from bellman_jax.core.schedule import over_batch, vectorized
from bellman_jax.distributional.backups.covering import DEFAULT_SIZE, UNBOUNDED
from bellman_jax.distributional.projection import BAD_ATOMS, as_atoms
from bellman_jax.distributional.solutions import CategoricalSolution, QuantileSolution
from bellman_jax.distributional.solvers.job import (
    Findings,
    Request,
    Solved,
    categorical_member,
    differentiable_categorical,
    differentiable_quantile,
    quantile_member,
)
from bellman_jax.learn.engine.settings import size
from bellman_jax.models.faults import first, member_prefix
from bellman_jax.models.mdp import MDP
from bellman_jax.models.names import keeps_names
from bellman_jax.operators.choice import check_batches, choose
from bellman_jax.solvers.discounted import solve
from bellman_jax.solvers.failures import raise_for_failure
from bellman_jax.solvers.iteration.job import Job, Report, make_job
from bellman_jax.solvers.iteration.loop import Status


@keeps_names
def categorical(
    mdp: MDP,
    atoms: ArrayLike = None,
    policy: ArrayLike = None,
    *,
    action: ArrayLike = None,
    num_atoms: int | None = None,
    per_action: bool = False,
    clip: bool = False,
    tol: ArrayLike = None,
    max_iterations: ArrayLike = None,
    throw: bool = True,
) -> CategoricalSolution:
    """The return distributions of a policy on fixed atoms: the fixed point that C51 learns. Batch axes broadcast.

    The probabilities have derivatives by the model, the policy and the atoms.

    >>> import bellman_jax as bj
    >>> coin = bj.MDP.sparse([[[0, 0]]], [[[0.5, 0.5]]], [[0]], 0.5, outcome_reward=[[[0, 1]]])
    >>> returns = bj.distributional.categorical(coin, num_atoms=3)
    >>> returns.atoms.tolist(), returns.probabilities.round(4).tolist()
    ([0.0, 1.0, 2.0], [[0.25, 0.5, 0.25]])

    Args:
        mdp: the model. A discount of 1 needs episodes that end.
        atoms: [M] or [..., M], strictly increasing. By default each member gets an even grid that covers its returns.
        policy: [..., S, A] probabilities. With neither this nor `action`, the policy that `solve` finds.
        action: [..., S], one action in each state.
        num_atoms: M for the default atoms. By default 101.
        per_action: give [..., S, A, M], the returns of each first action, and not [..., S, M].
        clip: accept atoms that clip real mass, as C51 does.
        tol: [...] the largest acceptable Cramér distance from the fixed point. By default 1e-9 of the
            root of the support's width, or twice what rounding allows if that is more.
        max_iterations: the most backups.
        throw: whether to fail if `tol` is not met or mass is clipped. If False, `converged` says so.

    Raises:
        ValueError: for invalid input, and for atoms that clip real mass.
        ConvergenceError: if `tol` is not met. Under `jit`, `vmap` or `scan` the member holds NaN instead.
    """
    if atoms is not None and num_atoms is not None:
        raise TypeError("pass either atoms= or num_atoms=, not both")
    job = _job(mdp, policy, action, tol, max_iterations, throw)
    if atoms is not None:
        atoms = as_atoms(atoms, mdp.dtype)
        check_batches(mdp, job.choice, atoms=atoms.shape[:-1])
    count = size("num_atoms", DEFAULT_SIZE if num_atoms is None else num_atoms, 2) if atoms is None else atoms.shape[-1]
    request = Request(job, count, bool(per_action), atoms, bool(clip))
    solution = _run(request, categorical_member, differentiable_categorical, "probabilities")
    return solution if atoms is None else dataclasses.replace(solution, atoms=atoms)


@keeps_names
def quantile(
    mdp: MDP,
    num_quantiles: int = DEFAULT_SIZE,
    policy: ArrayLike = None,
    *,
    action: ArrayLike = None,
    per_action: bool = False,
    tol: ArrayLike = None,
    max_iterations: ArrayLike = None,
    throw: bool = True,
) -> QuantileSolution:
    """The return distributions of a policy as N quantiles: the fixed point that QR-DQN learns.

    The arguments are those of `categorical`, but the discount must be below 1, and `tol` bounds each
    quantile's error: by default 1e-9 of the largest. The quantiles have derivatives by the rewards
    and the discount. They change with a probability only by jumps.

    >>> import bellman_jax as bj
    >>> bj.distributional.quantile(bj.problems.two_states(), 3).quantiles.round(2).tolist()
    [[18.0, 18.0, 18.0], [20.0, 20.0, 20.0]]
    """
    job = _job(mdp, policy, action, tol, max_iterations, throw)
    request = Request(job, size("num_quantiles", num_quantiles), bool(per_action))
    return _run(request, quantile_member, differentiable_quantile, "quantiles")


def _job(mdp: MDP, policy: ArrayLike, action: ArrayLike, tol: ArrayLike, max_iterations: ArrayLike, throw: bool) -> Job:
    choice = choose(mdp, policy, action)
    if policy is None and action is None:
        # The control operator is no contraction, and may never settle. Evaluating an optimal policy does.
        choice = dataclasses.replace(choice, action=solve(_fixed(mdp), throw=throw).action)
    return make_job(mdp.with_events(), choice, tol, "auto", None, max_iterations, throw)


def _fixed(tree: Any) -> Any:
    return tree if is_concrete(tree) else lax.stop_gradient(tree)


_vectorized = jax.jit(vectorized, static_argnums=0)


def _run(
    request: Request, member: Callable[[Request], Any], differentiable: Callable[[Solved], Any], table: str
) -> Any:
    solution, findings = over_batch(member, _fixed(request))
    if is_concrete(findings):
        _raise_for_failure(_fixed(request), np.asarray(findings), solution.iterations, table == "quantiles")
    if is_concrete(request):
        return solution
    flat = getattr(solution, table).reshape(*findings.shape[:-1], -1)
    solved = Solved(request, flat, getattr(solution, "atoms", None), findings)
    return dataclasses.replace(solution, **_vectorized(differentiable, solved))


def _raise_for_failure(request: Request, rows: np.ndarray, iterations: jax.Array, is_quantile: bool) -> None:
    found = Findings(*np.moveaxis(rows, -1, 0))
    is_endless = found.status == Status.UNDISCOUNTED
    is_unsupported = (found.status == Status.OVERFLOW) & (found.has_bad_atoms > 0)
    if (failed := is_endless | is_unsupported | (request.job.throw & (found.real_clipping > 0))).any():
        index = first(failed)
        message = _describe(Batch(request).member(index), Findings(*rows[index].tolist()), is_quantile)
        raise ValueError(member_prefix(index) + message)
    if found.status.any():
        # The atoms may have batch axes that the job lacks.
        job = request.job
        job = dataclasses.replace(job, initial_value=jnp.zeros((*found.status.shape, job.mdp.num_states)))
        raise_for_failure(job, jnp.asarray(rows[..., : len(Report._fields)]), iterations)


def _describe(request: Request, found: Findings, is_quantile: bool) -> str:
    if found.status == Status.UNDISCOUNTED:
        if is_quantile:
            return "the discount is 1, where the quantile operator does not contract; lower it, or use categorical"
        return "the discount is 1, and under this policy some episodes never end, or last too long to certify"
    if found.has_bad_atoms:
        return UNBOUNDED if request.atoms is None else BAD_ATOMS
    assert request.atoms is not None
    backup = request.backup()[0]
    state, *action = np.unravel_index(int(found.most_clipped), backup.shape)
    low, high = np.asarray(dataclasses.replace(request, atoms=None).support(backup)[0])[[0, -1]]
    is_bounded = request.job.mdp.discount < 1
    return (
        f"the atoms from {request.atoms[0]:g} to {request.atoms[-1]:g} clip real mass, most of all in state {state}"
        f"{f', action {action[0]}' if action else ''}, which may move a mean by {found.real_clipping:.3g}. Widen them"
        f"{f' (from {low:g} to {high:g} covers all returns)' if is_bounded else ''}, or pass clip=True to accept that"
    )
