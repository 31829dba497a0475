"""Keeps Newton steps on a game from cycling.

A Newton step fixes both players' strategies for ever. It is fast near the solution, but need not get there
(van der Wal 1978). For as long as the least residual fails to halve, a guard leans ever more on an iteration
that always converges. Like any choice of correction, this affects speed and never the certificate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.reductions import largest, magnitude
from bellman_jax.operators.minimax import Alternating, Moves
from bellman_jax.operators.search import Found
from bellman_jax.solvers.iteration.certificate import Certificate
from bellman_jax.solvers.iteration.equation import Equation

_FREE_STEPS = 6
_TIGHTENING = 0.7
_JUMP, _SHRINKING, _GROWTH = 1.5, 8, 1.5
_FIRST_SPELL = 64
_TURN_SHRINKING, _RETREAT_SHRINKING = 4, 1.3
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Holding(NamedTuple):
    """The guard for moves in turn: Hoffman and Karp's (1966) iteration, which ends after finitely many steps.

    It holds the first player's moves until the opponent has solved the MDP that they leave, ever more closely.

    Attributes:
        record: the residual's radius when it last halved.
        misses: the first player's new strategies since then.
        moves: those whose chain corrects the values.
        held: the sweeps for which the first player's have stood.
    """

    record: jax.Array
    misses: jax.Array
    moves: Moves
    held: jax.Array

    def after(self, equation: Equation, state: Any) -> tuple["Holding", jax.Array, Certificate]:
        """The guard after a sweep, the centred residual to undo, and the certificate with that residual's radius."""
        rule, proof = equation.rule, state.certificate
        assert isinstance(rule, Alternating)
        reply = rule.reply(state.play, self.moves)
        left = rule.given(reply).value(state.gains)
        center, radius = equation.interval(*largest(left, -left))
        record, misses = _progress(self, proof)
        share = _TIGHTENING ** (misses - _FREE_STEPS).astype(radius.dtype)
        is_solved = radius <= jnp.maximum(share * proof.radius, proof.goal + proof.noise)
        # Rounding can keep the opponent's solve from ending, so a hold has a limit, which grows.
        holds = (misses > _FREE_STEPS) & ~is_solved & (self.held < 4 * misses)
        rhs, radius, moves, misses, held = jax.tree.map(
            lambda old, new: jnp.where(holds, old, new),
            (left - center, radius, reply, misses, self.held + 1),
            (state.residual - proof.center, proof.radius, state.play, misses + 1, 0),
        )
        return Holding(record, misses, moves, held), rhs, proof._replace(radius=radius)

    def guarded(self, equation: Equation, play: Any) -> Equation:
        """The equation to linearise."""
        return equation.given(self.moves)


class Shortening(NamedTuple):
    """The guard for moves at once, where holding a mixed strategy can take thousands of steps.

    A step fixes the strategies only for a horizon, as in λ-policy iteration. That shrinks when the residual
    jumps, and otherwise grows back. Ever longer spells have a horizon of 1, which is value iteration.

    Near a discount of 1, values can swing widely while the residual hardly moves. So once it has failed to halve
    for a while, a step after which it jumps is halved until it does not, a step that turns back shrinks the horizon
    too, and steps are cut by shares that never repeat.

    Attributes:
        record: the residual's radius when it last halved.
        misses: the sweeps since then.
        leak: 1 over the horizon. At 1 - discount, the step is Newton's.
        h, radius, heading: the last values [S] that were accepted, their residual's radius, and the way to them [S].
        retreats: whether the next step goes half of the way back to those.
    """

    record: jax.Array
    misses: jax.Array
    leak: jax.Array
    h: jax.Array
    radius: jax.Array
    heading: jax.Array
    retreats: jax.Array

    def after(self, equation: Equation, state: Any) -> tuple["Shortening", jax.Array, Certificate]:
        """As `Holding.after`."""
        proof = state.certificate
        record, misses = _progress(self, proof)
        # A spell is the last eighth before each power of 2, where the count's three leading bits are set.
        is_spell = (misses >= _FIRST_SPELL) & (misses >> (29 - lax.clz(misses | 4)) == 7)
        is_slow, has_jumped, step = misses >= _FREE_STEPS, proof.radius > _JUMP * self.radius, state.h - self.h
        retreats, length = is_slow & has_jumped & ~is_spell, magnitude(step)
        heading = step / jnp.maximum(length, np.finfo(step.dtype).tiny)
        has_turned = is_slow & (jnp.sum(heading * self.heading) < 0)
        leak = jnp.where(has_turned, self.leak * _TURN_SHRINKING, self.leak / _GROWTH)
        leak = jnp.where(retreats, self.leak * _RETREAT_SHRINKING, jnp.where(has_jumped, self.leak * _SHRINKING, leak))
        leak = jnp.where(is_spell, 1, jnp.clip(leak, equation.member.complement, 1))
        # Half of the shares are 1, and the rest are spread evenly from 0.1 to 1.
        share = jnp.where(is_slow, jnp.minimum(0.1 + 1.8 * (misses.astype(leak.dtype) * _GOLDEN_RATIO % 1), 1), 1)
        rhs, size, h, radius, heading = jax.tree.map(
            lambda back, on: jnp.where(retreats, back, on),
            (-step / 2, length / 2, self.h, self.radius, self.heading),
            (share * (state.residual - proof.center), share * proof.radius, state.h, proof.radius, heading),
        )
        return Shortening(record, misses + 1, leak, h, radius, heading, retreats), rhs, proof._replace(radius=size)

    def guarded(self, equation: Equation, play: Any) -> Equation:
        """As `Holding.guarded`. At a horizon of 1, a correction is its own right-hand side."""
        return equation.given(play, jnp.where(self.retreats, 1, self.leak))


Guard = Holding | Shortening


def first_guard(play: Any, dtype: np.dtype) -> Guard | None:
    """The guard before the first sweep. One player needs none."""
    zero, count = jnp.zeros((), dtype), jnp.zeros((), np.int32)
    if isinstance(play, Moves):
        return Holding(zero + jnp.inf, count, play, count)
    if play is None or isinstance(play, Found):
        return None
    zeros = jnp.zeros(len(play.policy), dtype)
    return Shortening(zero + jnp.inf, count, zero, zeros, zero + jnp.inf, zeros, jnp.asarray(False))


def _progress(guard: Guard, proof: Certificate) -> tuple[jax.Array, jax.Array]:
    has_halved = proof.radius < 0.5 * guard.record
    return jnp.where(has_halved, proof.radius, guard.record), jnp.where(has_halved, 0, guard.misses)
