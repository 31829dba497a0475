"""Backward induction for one member, with a bound on its rounding.

Values are held as `h + offset`, so that rounding scales with their spread and not with the horizon.
The offset is the point of their range that is nearest 0, so tiny values beside a 0 keep their digits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.derivatives import nan_where, stand_in
from bellman_jax.core.loops import varying, when
from bellman_jax.core.pytrees import Batch, array, pytree, static
from bellman_jax.core.reductions import largest, row_max, take_action, unit_roundoff
from bellman_jax.models.chains import Chain
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member, has_fault
from bellman_jax.operators.rules import Greedy
from bellman_jax.solvers.finite.timeline import Timeline
from bellman_jax.solvers.iteration.certificate import (
    GAIN_ROUNDINGS,
    SIZE_SHARE,
    USELESS_SHARE,
    q_rounding,
    sweep_rounding,
)
from bellman_jax.solvers.iteration.loop import Status, first_status

# Values that move by no more than this many of their own roundings have settled.
_SETTLED_ROUNDINGS = 8
# Measuring the best actions' lead costs a quarter of a sweep, and is in vain wherever actions tie.
_SWEEPS_PER_LEAD = 4

# The fields of a solution that have a time axis, by name.
Stages = dict[str, jax.Array | None]


@pytree
class Induction:
    """The arguments of `solve_finite`. Only the pass that takes derivatives knows who `failed`."""

    timeline: Timeline
    terminal_value: jax.Array | None = array(rank=1)
    tol: jax.Array | None = array(rank=0)
    horizon: int = static()
    keep: str = static()
    throw: bool = static()
    entries: int = static()
    failed: jax.Array | None = array(rank=0, default=None)

    @property
    def mdp(self) -> MDP:
        """One member's model at time 0."""
        return self.timeline.at(0)[0]

    @property
    def workspace(self) -> int:
        """Roughly the bytes that one member needs, beyond its results."""
        return 32 * Batch(self).member_size()


class _Errors(NamedTuple):
    """Parts of the bound: of the sweeps' rounding, of other rounding, and beyond rounding."""

    sweeps: jax.Array
    other: jax.Array
    shortfall: jax.Array


class _Sweep(NamedTuple):
    """One backup, which gave `h + rate`.

    If it `is_settled`, the values that it read are within `drift` of that `h`. While `lead` is positive,
    its actions are certain to be the best against that `h` too.
    """

    h: jax.Array
    rate: jax.Array
    spread: jax.Array
    errors: _Errors
    drift: jax.Array
    is_settled: jax.Array
    lead: jax.Array
    decisions: Stages


class _Course(NamedTuple):
    """The chain, rewards and their errors under one action in each state."""

    chain: Chain
    reward: jax.Array
    reward_error: jax.Array | None


def _nearest_zero(ends: jax.Array, high: jax.Array, negated_low: jax.Array) -> jax.Array:
    """The constant to take out of a range. The end of an episode is worth 0, which pins it."""
    return jnp.where(ends, 0, jnp.clip(0, -negated_low, high))


def _least_lead(q: jax.Array, value: jax.Array, action: jax.Array) -> jax.Array:
    """The least by which a state's best action beats its second best."""
    return -largest(row_max(jnp.where(jax.nn.one_hot(action, q.shape[1], dtype=bool), -jnp.inf, q)) - value)[0]


class _Step:
    """The backup at one time."""

    def __init__(self, job: Induction, time: Any) -> None:
        mdp, choice = job.timeline.at(time)
        self._failed, self._keeps_q = job.failed, job.keep != "values"
        self.member = member = Member(mdp, differentiable=job.failed is not None)
        self._rule = choice.rule(member)
        self.has_shortcuts = job.failed is None and job.horizon > 1 and not any(job.timeline.varies)
        self.can_follow = self.has_shortcuts and not self._keeps_q and type(self._rule) is Greedy
        self.is_invalid = has_fault(member.faults | self._rule.faults)
        guess = lax.stop_gradient(self._rule.estimate(member.reward))
        self._center = self.harmless(_nearest_zero(member.ends, *largest(guess, -guess)))
        self._reward = member.reward - self._center
        self.q_error = q_rounding(member, lax.stop_gradient(self._reward))
        self.complement = self.harmless(member.complement)

    def harmless(self, array: jax.Array) -> jax.Array:
        """`array`, or 0 in the derivative of a member that failed."""
        return array if self._failed is None else stand_in(array, ~self._failed, 0.0)

    def sweep(self, h: jax.Array, spread: jax.Array, offset: jax.Array, is_due: jax.Array | None = None) -> _Sweep:
        """The backup of `h`, whose largest entry is `spread`. It measures the best actions' lead if that `is_due`."""
        member = self.member
        ahead = member.expect(h)
        if self._failed is not None:  # An outcome that cannot happen, but would end the episode, has a derivative.
            ahead -= member.ending * offset
        q = lax.optimization_barrier(self._reward + member.discount * ahead)  # Or XLA repeats it for each use.
        rule = self._rule.given(self._rule.play(q))
        value = lax.optimization_barrier(member.at_terminals(0, rule.value(q)))
        decisions = {
            "advantage": member.signed(rule.marked(q - value[:, None])) if self._keeps_q else None,
            "action": rule.best(q),
            "mixed_policy": rule.policy(q),
            "mixed_log_policy": rule.log_policy(q),
        }
        lead = None
        if self.can_follow and is_due is not None:
            lead = when(
                is_due,
                lambda _, *row: _least_lead(*row),
                jnp.zeros_like(spread),
                q,
                value,
                decisions["action"],
            )
        return self._measured(h, spread, value, rule.error(q, GAIN_ROUNDINGS), rule.shortfall(q), lead, decisions)

    def course(self, action: jax.Array) -> _Course:
        """What `follow` needs of the [S] best actions."""
        error = self.member.reward_error
        chosen = take_action(self._reward, action), None if error is None else take_action(error, action)
        return _Course(self.member.chain_of_action(action), *chosen)

    def follow(self, last: _Sweep, course: _Course) -> _Sweep:
        """The next backup, from the best actions alone."""
        value = lax.optimization_barrier(course.reward + self.member.discount * course.chain.expect(last.h))
        error = GAIN_ROUNDINGS * unit_roundoff(value.dtype) * jnp.abs(value)
        error = error if course.reward_error is None else error + course.reward_error
        return self._measured(last.h, last.spread, value, error, None, last.lead, last.decisions)

    def _measured(
        self,
        h: jax.Array,
        spread: jax.Array,
        value: jax.Array,
        error: jax.Array,
        shortfall: jax.Array | None,
        lead: jax.Array | None,
        decisions: Stages,
    ) -> _Sweep:
        member, roundoff = self.member, unit_roundoff(h.dtype)
        measures = (value, -value, error, jnp.zeros_like(h) if shortfall is None else shortfall)
        high, negated_low, rule_error, shortfall = largest(*lax.stop_gradient(measures))
        center = self.harmless(_nearest_zero(member.ends, high, negated_low))
        following, new_spread = self.harmless(value - center), jnp.maximum(high - center, negated_low + center)
        sweep_error, underflow = sweep_rounding(member, spread)
        other = rule_error + underflow + roundoff * (3 * (jnp.abs(self._center) + jnp.abs(center)) + new_spread)

        leeway = _SETTLED_ROUNDINGS * roundoff
        moves = jnp.abs(following - h)
        move, excess = largest(*lax.stop_gradient((moves, moves - leeway * (jnp.abs(following) + jnp.abs(center)))))
        # Each of two action values can shift by the largest move, and by rounding.
        lead = jnp.zeros_like(move) if lead is None else lead - 2.01 * move - 4 * (sweep_error + other + self.q_error)
        drift = (leeway + roundoff) * (new_spread + jnp.abs(center))
        errors = _Errors(sweep_error, other, shortfall)
        return _Sweep(following, self._center + center, new_spread, errors, drift, excess <= 0, lead, decisions)


class _Worst(NamedTuple):
    """The largest of each quantity over the times so far."""

    errors: _Errors
    size: jax.Array
    output_error: jax.Array
    is_invalid: jax.Array


class _State(NamedTuple):
    """The values `sweep.h + offset + carry`, where `carry` is what the offset's sums have rounded away."""

    sweep: _Sweep
    offset: jax.Array
    carry: jax.Array
    errors: _Errors
    worst: _Worst
    sweeps: jax.Array
    course: _Course | None
    is_following: jax.Array


def _values(member: Member, state: _State) -> jax.Array:
    return member.signed((state.sweep.h + state.carry) + state.offset)


def _start(job: Induction, last: _Step) -> _State:
    """The state at the horizon."""
    member = last.member
    value = jnp.zeros_like(member.reward[:, 0]) if job.terminal_value is None else member.sign * job.terminal_value
    value = last.harmless(member.at_terminals(0, value))
    high, negated_low = largest(*lax.stop_gradient((value, -value)))
    offset, size = _nearest_zero(member.ends, high, negated_low), jnp.maximum(high, negated_low)
    spread, zero = jnp.maximum(high - offset, negated_low + offset), jnp.zeros_like(size)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(last.sweep, value, spread, offset))
    errors = _Errors(zero, 3 * unit_roundoff(size.dtype) * size, zero)
    worst = _Worst(errors, size, errors.other, last.is_invalid | ~(size < jnp.inf))
    course = jax.eval_shape(last.course, blank.decisions["action"]) if last.can_follow else None
    progress = (jnp.zeros((), np.int32), jax.tree.map(jnp.zeros_like, course), jnp.asarray(False))
    return _State(blank._replace(h=value - offset, spread=spread), offset, zero, errors, worst, *progress)


def _with_shortcuts(step: _Step, state: _State) -> _State:
    """`state` with its next sweep, for a model that does not change with time.

    Once the differences between states have settled, every further sweep would repeat the last one.
    Before that, only the best actions need a sweep while no other can overtake them.
    """
    sweep, course = state.sweep, state.course
    follows = ~sweep.is_settled & (sweep.lead > 0)
    is_due = state.sweeps % _SWEEPS_PER_LEAD == _SWEEPS_PER_LEAD - 1
    is_full = ~sweep.is_settled & ~follows
    if course is not None:
        course = when(
            follows & ~state.is_following, lambda _, action: step.course(action), course, sweep.decisions["action"]
        )
        sweep = when(follows, lambda last: step.follow(last, course), sweep)
    sweep = when(is_full, lambda last: step.sweep(last.h, last.spread, state.offset, is_due), sweep)
    sweeps = state.sweeps + is_full.astype(np.int32)
    return state._replace(sweep=sweep, sweeps=sweeps, course=course, is_following=follows)


def _step_back(job: Induction, step: _Step, state: _State) -> _State:
    """The state one time earlier."""
    member, roundoff, earlier = step.member, unit_roundoff(state.offset.dtype), state.sweep
    if step.has_shortcuts:
        state = _with_shortcuts(step, state)
    else:
        # From a time at which episodes can end, the offset goes back into the values.
        moved = jnp.where(member.ends, state.offset + state.carry, 0)
        offset, carry = (jnp.where(member.ends, 0, part) for part in (state.offset, state.carry))
        sweep = step.sweep(earlier.h + moved, earlier.spread + jnp.abs(moved), offset)
        state = state._replace(sweep=sweep, offset=offset, carry=carry, sweeps=state.sweeps + 1)
    sweep, offset, carry, errors, worst = state[:5]
    is_reused = earlier.is_settled & step.has_shortcuts

    # A compensated sum (Knuth's two-sum), with the exact 1 - discount.
    forgone = step.complement * (offset + carry)
    change = (sweep.rate - forgone) + carry
    total = step.harmless(offset + change)
    landed = total - offset
    carry = step.harmless(lax.stop_gradient((offset - (total - landed)) + (change - landed)))
    other = roundoff * (6 * jnp.abs(forgone) + 3 * jnp.abs(change)) + jnp.where(is_reused, sweep.drift, 0)
    added = sweep.errors._replace(other=sweep.errors.other + other)
    # The recursion rounds too, so each step leans upward.
    errors = jax.tree.map(lambda old, new: (1 + 4 * roundoff) * (member.discount * old + new), errors, added)

    output_error = step.q_error + roundoff * (6 * jnp.abs(total) + 8 * (sweep.spread + earlier.spread))
    now = _Worst(errors, jnp.abs(total) + sweep.spread, output_error + sweep.errors.other, step.is_invalid)
    worst = jax.tree.map(jnp.maximum, worst, now)
    return state._replace(offset=total, carry=carry, errors=errors, worst=worst)


def _induce(job: Induction) -> tuple[Stages, _State]:
    """The stages that are kept, and the state at time 0."""
    last = _Step(job, max(job.horizon - 1, 0))
    start = _start(job, last)

    def step_at(time: Any) -> _Step:
        return _Step(job, time) if any(job.timeline.varies) else last

    def back(state: _State, time: jax.Array) -> tuple[_State, jax.Array]:
        step = step_at(time)
        state = _step_back(job, step, state)
        return state, _values(step.member, state)

    # A reverse derivative keeps only each time's state, and repeats the sweep.
    stepper = back if job.failed is None else jax.checkpoint(back, prevent_cse=False)
    is_by_time = job.keep != "first"

    def record(carry: tuple[_State, jax.Array, jax.Array], _: None) -> tuple[Any, Stages | None]:
        state, values, time = carry
        state, value = stepper(state, time - 1)
        if not is_by_time:
            return (state, value, time - 1), None
        values = lax.dynamic_update_index_in_dim(values, value, time - 1, 0, allow_negative_indices=False)
        return (state, values, time - 1), state.sweep.decisions

    # The values have one time more than a scan would stack, and joining it on would copy them.
    values = _values(last.member, start)
    values = jnp.broadcast_to(values, (job.horizon + 1, len(values))) if is_by_time else values
    first = varying((start, values, jnp.int32(job.horizon)), start.worst.is_invalid)
    (state, values, _), decisions = lax.scan(record, first, length=job.horizon, reverse=True)
    return {"value": values, **(decisions or state.sweep.decisions)}, state


def induce(job: Induction) -> tuple[Stages, dict[str, jax.Array], jax.Array]:
    """One member's stages, the fields of its certificate, and its `Report`."""
    stages, state = _induce(job)
    errors, size, output_error, is_invalid = state.worst
    value_bound = errors.sweeps + errors.other + errors.shortfall
    bound, floor = value_bound + output_error, errors.sweeps + errors.other + output_error
    if job.tol is None:
        attainable = jnp.minimum(2 * errors.sweeps, USELESS_SHARE * size)
        aim = jnp.maximum(SIZE_SHARE * size, attainable) + 2 * errors.other
        # The values must meet the aim alone, or the rounding of a huge q would excuse any error in them.
        tol = jnp.where(value_bound <= aim, aim + output_error, aim)
    else:
        tol, is_invalid = job.tol, is_invalid | ~(job.tol >= 0)
    status = first_status(
        (is_invalid, Status.INVALID),
        (~(bound < jnp.inf), Status.OVERFLOW),
        (bound <= tol, Status.CONVERGED),
        (jnp.asarray(True), Status.OUT_OF_PRECISION),
    )
    converged = status == np.int32(Status.CONVERGED)
    failed = ~converged if job.throw else status >= np.int32(Status.INVALID)

    def erased(shown: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan if leaf.dtype.kind == "f" else -1), shown)

    stages, proof = when(failed, erased, (stages, {"error_bound": bound, "tol": tol}))
    report = jnp.stack([status.astype(bound.dtype), bound, tol, floor])
    return stages, proof | {"converged": converged, "iterations": state.sweeps}, report


def differentiable_stages(job: Induction) -> Stages:
    """The float stages of one member of which it is known whether it `failed`."""
    stages = _induce(job)[0]
    del stages["action"]
    return jax.tree.map(lambda leaf: nan_where(jnp.asarray(job.failed), leaf), stages)
