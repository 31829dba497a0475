"""The probability of reaching a set of states, and the expected cost of doing so."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.inputs import ArrayLike, as_array, as_flags, batch_axes, common_batch, to_device
from bellman_jax.core.pytrees import array, pytree
from bellman_jax.core.reductions import unit_roundoff
from bellman_jax.core.schedule import vectorized
from bellman_jax.models.functions.table import FunctionTable
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member, has_fault
from bellman_jax.models.names import keeps_names
from bellman_jax.operators.choice import choose
from bellman_jax.solvers.iteration.job import make_job
from bellman_jax.solvers.solution import Solution
from bellman_jax.solvers.undiscounted.total import watch_total
from bellman_jax.solvers.undiscounted.total_member import TotalJob


@keeps_names
def reach_probability(mdp: MDP, target: ArrayLike, *, least: bool = False, **options: Any) -> Solution:
    """The greatest or `least` probability of ever being in a `target` state, and a policy that attains it.

    `target` [..., S] is True on the set. The rewards and the discount are ignored. The options are
    `policy=` or `action=`, to evaluate one, and `tol`, `method`, `max_iterations` and `throw` as in `solve`.

    >>> import bellman_jax as bj
    >>> bj.reach_probability(bj.problems.forest(), [False, False, True], least=True).value.tolist()
    [0.0, 0.0, 1.0]
    """
    question = _ask(mdp, target)
    entering, _ = _arrivals(question)
    table = mdp.table.mapped(lambda rows: dataclasses.replace(rows, outcome_reward=None))
    if isinstance(table, FunctionTable):
        table = dataclasses.replace(table, reward=jnp.zeros_like(table.reward), reward_error=None)
    model = dataclasses.replace(
        question.model(least),
        table=table,
        reward=jnp.where(jnp.isinf(entering), jnp.inf if least else -jnp.inf, entering),
    )
    solution = watch_total(_request(model, **options))
    # A policy collects each reward's rounding at most once.
    rounding = (2 * mdp.table.roundings + 4) * unit_roundoff(mdp.dtype)
    bound, inside = (
        solution.error_bound + rounding,
        jnp.broadcast_to(question.target, solution.value.shape).astype(mdp.dtype),
    )
    tol = (
        jnp.maximum(solution.tol + rounding, jnp.where(solution.converged, bound, 0))
        if options.get("tol") is None
        else solution.tol
    )
    changes: dict[str, Any] = {"value": solution.value + inside, "stored_q": solution.q + inside[..., None]}
    return dataclasses.replace(solution, **changes, error_bound=bound, tol=tol, converged=bound <= tol)


@keeps_names
def reach_cost(mdp: MDP, target: ArrayLike, *, least: bool = True, **options: Any) -> Solution:
    """The `least` or greatest expected sum of the rewards, read as costs, until a `target` state is reached.

    A policy that may miss the target costs +inf, even on a free cycle, as in PRISM and Storm. An
    episode that ends elsewhere has missed it. The other arguments are those of `reach_probability`.

    >>> import bellman_jax as bj
    >>> bj.reach_cost(bj.problems.two_states().replace(reward=[[0, 3], [0, 0]]), [False, True]).value.round(3).tolist()
    [3.0, 0.0]
    """
    question = _ask(mdp, target)
    if isinstance(mdp.table, FunctionTable) and not mdp.table.has_graph:
        raise ValueError(
            "reach_cost must know where each action can lead, which needs a model from MDP.from_function or "
            "MDP.from_post_decision whose outcomes fit in its memory_budget"
        )
    entering, misses = _arrivals(question)
    model = question.model(least)
    reward = jnp.where(
        jnp.isinf(entering), jnp.inf if least else -jnp.inf, jnp.where(jnp.isnan(entering), jnp.nan, model.reward)
    )
    request = _request(dataclasses.replace(model, reward=reward), **options)
    return watch_total(dataclasses.replace(request, misses=misses, never=-1 if least else 1))


@pytree
class _Question:
    mdp: MDP
    target: jax.Array = array(rank=1)

    def model(self, least: bool) -> MDP:
        """The undiscounted model that ends on the target."""
        mdp, target = self.mdp, self.target
        terminal = target if mdp.terminal is None else target | jnp.broadcast_to(mdp.terminal, target.shape)
        reward = jnp.broadcast_to(mdp.reward, (*target.shape, mdp.num_actions))
        return dataclasses.replace(mdp.without_discount(), reward=reward, terminal=terminal, minimize=bool(least))


def _ask(mdp: MDP, target: ArrayLike) -> _Question:
    choose(mdp)
    target = as_array("target", target)
    batch = common_batch({"the model": mdp.batch_shape, "target": batch_axes("target", target, S=mdp.num_states)})
    return _Question(mdp, to_device(as_flags("target", target), bool, (*batch, mdp.num_states)))


def _request(
    mdp: MDP,
    policy: ArrayLike = None,
    action: ArrayLike = None,
    tol: ArrayLike = None,
    method: str = "auto",
    max_iterations: ArrayLike = None,
    throw: bool = True,
) -> TotalJob:
    return TotalJob(make_job(mdp, choose(mdp, policy, action), tol, method, None, max_iterations, throw).lightened())


@jax.jit
def _arrivals(question: _Question) -> tuple[jax.Array, jax.Array]:
    """The [..., S, A] probabilities of entering the target, -inf if forbidden, and flags of ending outside it."""

    def of_member(question: _Question) -> tuple[jax.Array, jax.Array]:
        mdp, target = question.mdp.without_discount(), question.target

        def member_of(done: Any) -> Member:
            table = mdp.table.mapped(lambda rows: dataclasses.replace(rows, done=done(rows.done)))
            return Member(dataclasses.replace(mdp, table=table), differentiable=True)

        member = member_of(lambda _: None)
        entering = jnp.where(member.allowed, member.expect(target.astype(mdp.dtype)), -jnp.inf)
        misses = member.at_terminals(True, jnp.zeros(entering.shape, bool))
        if mdp.table.has_done:
            misses |= member_of(jnp.logical_not).expect((~target).astype(mdp.dtype)) > 0
        return jnp.where(has_fault(member.faults), jnp.nan, entering), misses & ~target[:, None]

    return vectorized(of_member, question)
