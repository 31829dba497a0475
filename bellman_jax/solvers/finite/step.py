"""One backup of a finite horizon, with its rounding and what shortcuts need to know of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.derivatives import stand_in
from bellman_jax.core.loops import when
from bellman_jax.core.pytrees import Batch, array, pytree, static
from bellman_jax.core.reductions import largest, row_max, take_action, unit_roundoff
from bellman_jax.models.chains import Chain
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member, has_fault
from bellman_jax.operators.rules import Greedy
from bellman_jax.solvers.finite.timeline import Timeline
from bellman_jax.solvers.iteration.certificate import GAIN_ROUNDINGS, q_rounding, sweep_rounding

# Values that move by no more than this many of their own roundings have settled.
_SETTLED_ROUNDINGS = 8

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


class Errors(NamedTuple):
    """Parts of the bound: of the sweeps' rounding, of other rounding, and beyond rounding."""

    sweeps: jax.Array
    other: jax.Array
    shortfall: jax.Array


class Sweep(NamedTuple):
    """One backup, which gave `h + rate`.

    If it `is_settled`, the values that it read are within `drift` of that `h`. While `lead` is positive,
    its actions are certain to be the best against that `h` too.
    """

    h: jax.Array
    rate: jax.Array
    spread: jax.Array
    errors: Errors
    drift: jax.Array
    is_settled: jax.Array
    lead: jax.Array
    decisions: Stages


class Course(NamedTuple):
    """The chain, rewards and their errors under one action in each state."""

    chain: Chain
    reward: jax.Array
    reward_error: jax.Array | None


def nearest_zero(ends: jax.Array, high: jax.Array, negated_low: jax.Array) -> jax.Array:
    """The constant to take out of a range. The end of an episode is worth 0, which pins it."""
    return jnp.where(ends, 0, jnp.clip(0, -negated_low, high))


def _least_lead(q: jax.Array, value: jax.Array, action: jax.Array) -> jax.Array:
    """The least by which a state's best action beats its second best."""
    return -largest(row_max(jnp.where(jax.nn.one_hot(action, q.shape[1], dtype=bool), -jnp.inf, q)) - value)[0]


class Step:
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
        self._center = self.harmless(nearest_zero(member.ends, *largest(guess, -guess)))
        self._reward = member.reward - self._center
        self.q_error = q_rounding(member, lax.stop_gradient(self._reward))
        self.complement = self.harmless(member.complement)

    def harmless(self, array: jax.Array) -> jax.Array:
        """`array`, or 0 in the derivative of a member that failed."""
        return array if self._failed is None else stand_in(array, ~self._failed, 0.0)

    def sweep(self, h: jax.Array, spread: jax.Array, offset: jax.Array, is_due: jax.Array | None = None) -> Sweep:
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

    def course(self, action: jax.Array) -> Course:
        """What `follow` needs of the [S] best actions."""
        error = self.member.reward_error
        chosen = take_action(self._reward, action), None if error is None else take_action(error, action)
        return Course(self.member.chain_of_action(action), *chosen)

    def follow(self, last: Sweep, course: Course) -> Sweep:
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
    ) -> Sweep:
        member, roundoff = self.member, unit_roundoff(h.dtype)
        measures = (value, -value, error, jnp.zeros_like(h) if shortfall is None else shortfall)
        high, negated_low, rule_error, shortfall = largest(*lax.stop_gradient(measures))
        center = self.harmless(nearest_zero(member.ends, high, negated_low))
        following, new_spread = self.harmless(value - center), jnp.maximum(high - center, negated_low + center)
        sweep_error, underflow = sweep_rounding(member, spread)
        other = rule_error + underflow + roundoff * (3 * (jnp.abs(self._center) + jnp.abs(center)) + new_spread)

        leeway = _SETTLED_ROUNDINGS * roundoff
        moves = jnp.abs(following - h)
        move, excess = largest(*lax.stop_gradient((moves, moves - leeway * (jnp.abs(following) + jnp.abs(center)))))
        # Each of two action values can shift by the largest move, and by rounding.
        lead = jnp.zeros_like(move) if lead is None else lead - 2.01 * move - 4 * (sweep_error + other + self.q_error)
        drift = (leeway + roundoff) * (new_spread + jnp.abs(center))
        errors = Errors(sweep_error, other, shortfall)
        return Sweep(following, self._center + center, new_spread, errors, drift, excess <= 0, lead, decisions)
