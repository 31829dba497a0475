"""Backward induction for one member, with a bound on its rounding.

Values are held as `h + offset`, so that rounding scales with their spread and not with the horizon.
The offset is the point of their range that is nearest 0, so tiny values beside a 0 keep their digits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.derivatives import nan_where
from bellman_jax.core.loops import varying, when
from bellman_jax.core.pytrees import boxed
from bellman_jax.core.reductions import largest, unit_roundoff
from bellman_jax.models.member import Member
from bellman_jax.solvers.finite.step import Course, Errors, Induction, Stages, Step, Sweep, nearest_zero
from bellman_jax.solvers.iteration.certificate import (
    SIZE_SHARE,
    USELESS_SHARE,
)
from bellman_jax.solvers.iteration.loop import Status, first_status

# Measuring the best actions' lead costs a quarter of a sweep, and is in vain wherever actions tie.
_SWEEPS_PER_LEAD = 4


class _Worst(NamedTuple):
    """The largest of each quantity over the times so far."""

    errors: Errors
    size: jax.Array
    output_error: jax.Array
    is_invalid: jax.Array


class _State(NamedTuple):
    """The values `sweep.h + offset + carry`, where `carry` is what the offset's sums have rounded away."""

    sweep: Sweep
    offset: jax.Array
    carry: jax.Array
    errors: Errors
    worst: _Worst
    sweeps: jax.Array
    course: Course | None
    is_following: jax.Array


def _values(member: Member, state: _State) -> jax.Array:
    return member.signed((state.sweep.h + state.carry) + state.offset)


def _start(job: Induction, last: Step) -> _State:
    """The state at the horizon."""
    member = last.member
    value = jnp.zeros_like(member.reward[:, 0]) if job.terminal_value is None else member.sign * job.terminal_value
    value = last.harmless(member.at_terminals(0, value))
    high, negated_low = largest(*lax.stop_gradient((value, -value)))
    offset, size = nearest_zero(member.ends, high, negated_low), jnp.maximum(high, negated_low)
    spread, zero = jnp.maximum(high - offset, negated_low + offset), jnp.zeros_like(size)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(last.sweep, value, spread, offset))
    errors = Errors(zero, 3 * unit_roundoff(size.dtype) * size, zero)
    worst = _Worst(errors, size, errors.other, last.is_invalid | ~(size < jnp.inf))
    course = jax.eval_shape(last.course, blank.decisions["action"]) if last.can_follow else None
    progress = (jnp.zeros((), np.int32), jax.tree.map(jnp.zeros_like, course), jnp.asarray(False))
    return _State(blank._replace(h=value - offset, spread=spread), offset, zero, errors, worst, *progress)


def _with_shortcuts(step: Step, state: _State) -> _State:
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


def _step_back(job: Induction, step: Step, state: _State) -> _State:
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


# A `_State`, as leaves that can carry batch axes. Its course is left out, since that can be as large as a table.
Bookmark = tuple[Any, ...]


def _induce(job: Induction, steps: int, time: Any, bookmark: Bookmark | None = None) -> tuple[Stages, _State]:
    """The stages that are kept of so many `steps` back from `time`, and the state after them."""
    last = Step(job, max(job.horizon - 1, 0))
    start = _start(job, last)
    if bookmark is not None:
        kept = jax.tree.unflatten(jax.tree.structure(start._replace(course=None)), jax.tree.leaves(bookmark))
        start = kept._replace(course=start.course, is_following=start.is_following)

    def step_at(time: Any) -> Step:
        return Step(job, time) if any(job.timeline.varies) else last

    def back(state: _State, time: jax.Array) -> tuple[_State, jax.Array]:
        step = step_at(time)
        state = _step_back(job, step, state)
        return state, _values(step.member, state)

    # A reverse derivative keeps only each time's state, and repeats the sweep.
    stepper = back if job.failed is None else jax.checkpoint(back, prevent_cse=False)
    is_by_time = job.keep != "first"

    def record(carry: tuple[_State, jax.Array, jax.Array], _: None) -> tuple[Any, Stages | None]:
        state, values, place = carry
        state, value = stepper(state, time - steps + place)
        if not is_by_time:
            return (state, value, place - 1), None
        values = lax.dynamic_update_index_in_dim(values, value, place, 0, allow_negative_indices=False)
        return (state, values, place - 1), state.sweep.decisions

    # The horizon's values make one time more than a scan would stack, and joining them on would copy the rest.
    values = _values(last.member, start)
    values = jnp.broadcast_to(values, (steps + (bookmark is None), len(values))) if is_by_time else values
    first = varying((start, values, jnp.int32(steps - 1)), start.worst.is_invalid)
    (state, values, _), decisions = lax.scan(record, first, length=steps, reverse=True)
    return {"value": values, **(decisions or state.sweep.decisions)}, state


def _certify(job: Induction, state: _State) -> tuple[dict[str, jax.Array], jax.Array]:
    """The fields of the certificate of all times so far, and its `Report`."""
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
    proof = {"error_bound": bound, "tol": tol, "converged": converged, "iterations": state.sweeps}
    return proof, jnp.stack([status.astype(bound.dtype), bound, tol, floor])


def induce(job: Induction) -> tuple[Stages, dict[str, jax.Array], jax.Array]:
    """One member's stages, the fields of its certificate, and its `Report`."""
    stages, state = _induce(job, job.horizon, job.horizon)
    proof, report = _certify(job, state)
    failed = ~proof["converged"] if job.throw else report[0] >= float(Status.INVALID)

    def erased(shown: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan if leaf.dtype.kind == "f" else -1), shown)

    stages, bounds = when(failed, erased, (stages, {name: proof[name] for name in ("error_bound", "tol")}))
    return stages, proof | bounds, report


def induce_part(job: Induction, steps: int, time: jax.Array, bookmark: Bookmark | None) -> tuple[Stages, Bookmark, Any]:
    """The stages of so many `steps` back from `time`, where to go on from, and the certificate and report so far."""
    stages, state = _induce(job, steps, time, bookmark)
    leaves = jax.tree.leaves(state._replace(course=None))
    return stages, tuple(boxed(leaf.ndim)(leaf) for leaf in leaves), _certify(job, state)


def differentiable_stages(job: Induction) -> Stages:
    """The float stages of one member of which it is known whether it `failed`."""
    stages = _induce(job, job.horizon, job.horizon)[0]
    del stages["action"]
    return jax.tree.map(lambda leaf: nan_where(jnp.asarray(job.failed), leaf), stages)
