"""The total reward of one member: what its graph analysis needs, and its solution after that."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.loops import when, while_loop
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import row_max
from bellman_jax.models.member import Member
from bellman_jax.operators.rules import Greedy, Rule
from bellman_jax.solvers.iteration.certificate import q_rounding
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.job import Job, first_values, input_status, workspace
from bellman_jax.solvers.iteration.loop import Status, first_status
from bellman_jax.solvers.solution import Solution
from bellman_jax.solvers.undiscounted.bracket import Collapsed, bracket, exit_actions
from bellman_jax.solvers.undiscounted.cycles import Cycles
from bellman_jax.solvers.undiscounted.host import Pairs, may_enter

# Up to here, a sweep for each state costs less than the host's analysis.
_FEW_STATES = 64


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


class TotalOutcome(NamedTuple):
    """`is_fixed` [S] flags the states whose value is infinite, or 0 because the policy stays on a free cycle."""

    solution: Solution
    report: jax.Array
    is_fixed: jax.Array


class Summary(NamedTuple):
    """Whether a member's graph needs an analysis, and the arguments of `classify` before any mean reward is known."""

    needs_analysis: jax.Array
    pairs: Pairs
    sign: jax.Array
    misses: jax.Array
    growing: jax.Array


def summarize(request: TotalJob) -> Summary:
    """One member's summary."""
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
    sign = jnp.sign(reward).astype(np.int8)
    is_plain = ~misses.any() & _plainly_ends(member, pairs, (sign < 0) & (request.never <= 0))
    return Summary(~is_plain, pairs, sign, misses, jnp.full(len(reward), -1, np.int32))


def _plainly_ends(member: Member, pairs: Pairs, loses: jax.Array) -> jax.Array:
    """Whether a few sweeps show that no cycle matters, which is far cheaper than an analysis on the host.

    That is so if every policy ends, or if one does and every pair that cannot end `loses`.
    """
    num_states = len(pairs.ends)

    def merged(flags: jax.Array) -> jax.Array:
        return row_max((flags & pairs.taken).reshape(*pairs.ends.shape, -1))

    going_on = merged(pairs.taken) & ~pairs.ends
    one_way_suffices = ~jnp.any(going_on & ~loses)

    def ending(enters: jax.Array) -> tuple[jax.Array, jax.Array]:
        known = row_max(pairs.ends | enters) & (one_way_suffices | ~row_max(going_on & ~enters))
        return known, known.sum(dtype=np.int32)

    def is_quick(state: tuple[jax.Array, ...]) -> jax.Array:
        """Goes on while the known states double, or the others halve."""
        _, count, before = state
        enough = 1 if num_states <= _FEW_STATES else jnp.clip(num_states - count, 1, jnp.maximum(before, 1))
        return (count < num_states) & (count - before >= enough)

    def spread(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        known, count, _ = state
        return *ending(merged(may_enter(member, known))), count

    first: tuple[jax.Array, ...] = (*ending(jnp.zeros_like(going_on)), jnp.int32(0))
    return while_loop(is_quick, spread, first)[1] == num_states


def solve_total_member(request: TotalJob) -> TotalOutcome:
    """Solves for the finite values, and puts the infinite ones beside them."""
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
    found = bracket(rule, job.method, start, job.max_iterations, status, job.tol)

    value = jnp.where(infinite == 0, found.value, infinite.astype(start.dtype) * jnp.inf)
    q = lax.optimization_barrier(whole.lookahead(lax.optimization_barrier(found.value)))  # One fused sweep.
    q = jnp.where(infinite_q == 0, q, infinite_q.astype(start.dtype) * jnp.inf)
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
        return shown(jnp.where(is_finite, whole.signed(array), array if whole.sign > 0 else 0 - array))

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
    return TotalOutcome(
        solution, jnp.stack([status.astype(bound.dtype), bound, tol, found.floor + q_error]), is_fixed | (infinite != 0)
    )


def _infinite_q(request: TotalJob, member: Member, infinite: jax.Array) -> jax.Array:
    """The [S, A] signs of infinite action values, and else 0. A risk of losing outweighs a chance of gaining."""

    def spread(_: jax.Array, infinite: jax.Array) -> jax.Array:
        loses, gains = (may_enter(member, infinite == sign) for sign in (-1, 1))
        signs = jnp.where(loses, -1, gains.astype(np.int32))
        return signs if request.misses is None else jnp.where(request.misses & member.allowed, request.never, signs)

    is_needed = jnp.any(infinite != 0) | (request.misses is not None)
    return when(is_needed, spread, jnp.zeros(member.reward.shape, np.int32), infinite)
