"""Every iterate of a solver, with its bound."""

import operator

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.loops import when
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import magnitude, unit_roundoff
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.mdp import MDP
from bellman_jax.models.names import keeps_names
from bellman_jax.operators.choice import choose
from bellman_jax.solvers.failures import raise_for_failure
from bellman_jax.solvers.iteration.job import Job, begin, make_job, read_off, report
from bellman_jax.solvers.iteration.loop import Iterate, Status, is_running


@pytree
class Iterates:
    """`value` [..., steps + 1, S] and true bounds on its error [..., steps + 1]. Entry 0 is the initial value."""

    value: jax.Array = array(rank=2)
    error_bound: jax.Array = array(rank=1)


@keeps_names
def iterates(
    mdp: MDP,
    steps: int,
    method: str = "value_iteration",
    *,
    policy: ArrayLike = None,
    action: ArrayLike = None,
    temperature: ArrayLike = None,
    prior: ArrayLike = None,
    initial_value: ArrayLike = None,
) -> Iterates:
    """The first `steps` iterates from `initial_value`, or from 0, to watch the contraction. This has no derivative.

    Value iteration gives the plain powers of `bellman`. Another method gives what `solve` would return
    after each full sweep. With `policy` or `action`, the iterates approach that policy's values.

    >>> import bellman_jax as bj
    >>> [round(bound, 1) for bound in bj.iterates(bj.problems.two_states(), 3).error_bound.tolist()]
    [20.0, 18.0, 16.2, 14.6]
    """
    if operator.index(steps) < 1:
        raise ValueError(f"steps must be at least 1; got {steps}")
    choice = choose(mdp, policy, action, temperature, prior)
    first = np.zeros(mdp.num_states) if initial_value is None else initial_value
    job = make_job(mdp, choice, 0.0, method, first, 1 if method == "value_iteration" else None, throw=False)
    result, reports = over_batch(_record, jax.lax.stop_gradient(_Recording(job, operator.index(steps))))
    raise_for_failure(job, reports, jnp.zeros(reports.shape[:-1], np.int32))
    return result


@pytree
class _Recording:
    job: Job
    steps: int = static()


def _record(recording: _Recording) -> tuple[Iterates, jax.Array]:
    job = recording.job
    equation, loop, start = begin(job)
    member = equation.member
    first = member.at_terminals(0, jnp.asarray(job.initial_value))

    def bound_of(value: jax.Array, estimate: jax.Array, bound: jax.Array) -> jax.Array:
        return (1 + 4 * unit_roundoff(value.dtype)) * (magnitude(value - estimate) + bound)

    def power(value: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        h = equation.centered(member.sign * value)
        solution = read_off(equation, h, loop.sweep(start._replace(h=h)), throw=False)
        following = member.sign * equation.rule.value(member.lookahead(member.sign * value))
        return following, (value, bound_of(value, solution.value, solution.error_bound))

    def advance(carry: tuple[jax.Array, Iterate]) -> tuple[jax.Array, Iterate]:
        state = loop.finish(carry[1])
        return state.h, loop.sweep(state)

    def estimate(carry: tuple[jax.Array, Iterate], _: None) -> tuple[tuple[jax.Array, Iterate], tuple[jax.Array, ...]]:
        carry = when(is_running(carry[1]), advance, carry)
        solution = read_off(equation, *carry, throw=False)
        return carry, (solution.value, solution.error_bound)

    if job.method == "value_iteration":
        values, bounds = jax.lax.scan(power, first, length=recording.steps + 1)[1]
    else:
        values, bounds = jax.lax.scan(estimate, (start.h, start), length=recording.steps)[1]
        values, bounds = jnp.vstack([first, values]), jnp.append(bound_of(first, values[-1], bounds[-1]), bounds)
    status = jnp.where(is_running(start) & jnp.isnan(bounds).any(), np.int32(Status.OVERFLOW), start.status)
    shown = jax.tree.map(lambda leaf: jnp.where(is_running(start), leaf, jnp.nan), Iterates(values, bounds))
    return shown, report(start._replace(status=status))
