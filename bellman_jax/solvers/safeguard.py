"""Keeps Newton steps on a game from cycling.

A Newton step fixes both players' strategies. It is fast near the solution but need not get there
(van der Wal 1978). Hoffman and Karp's (1966) iteration always does: it holds the first player's
strategy until the opponent has solved the MDP that this leaves. The guard moves from the one to the
other for as long as the least residual fails to halve, by asking for an ever closer solve of that MDP.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bellman_jax.core.reductions import largest
from bellman_jax.operators.minimax import TwoPlayers
from bellman_jax.solvers.certificate import Certificate
from bellman_jax.solvers.equation import Equation

_FREE_STEPS = 6
# After those, each new strategy tightens the opponent's solve by this factor.
_TIGHTENING = 0.7


class Guard(NamedTuple):
    """The `play` whose chain corrects the values.

    Attributes:
        record: the residual's radius when it last halved.
        misses: the first player's new strategies since then.
        held: the sweeps for which the present one has stood.
    """

    play: Any
    record: jax.Array
    misses: jax.Array
    held: jax.Array


def steer(
    equation: Equation, gains: jax.Array, play: Any, residual: jax.Array, proof: Certificate, guard: Guard
) -> tuple[jax.Array, Certificate, Guard]:
    """The centred residual that the next correction should undo, `proof` with its radius, and the play to use."""
    rule = equation.rule
    assert isinstance(rule, TwoPlayers)
    reply = rule.reply(gains, guard.play)
    left = rule.given(reply).value(gains)
    center, radius = equation.interval(*largest(left, -left))

    has_halved = proof.radius < 0.5 * guard.record
    misses = jnp.where(has_halved, 0, guard.misses)
    share = _TIGHTENING ** (misses - _FREE_STEPS).astype(radius.dtype)
    is_solved = radius <= jnp.maximum(share * proof.radius, proof.goal + proof.noise)
    # Rounding can keep the opponent's solve from ending, so a hold has a limit, which grows.
    holds = (misses > _FREE_STEPS) & ~is_solved & (guard.held < 4 * misses)

    rhs, radius, play = jax.tree.map(
        lambda held, fresh: jnp.where(holds, held, fresh),
        (left - center, radius, reply),
        (residual - proof.center, proof.radius, play),
    )
    record = jnp.where(has_halved, proof.radius, guard.record)
    counts = jnp.where(holds, misses, misses + 1), jnp.where(holds, guard.held + 1, 0)
    return rhs, proof._replace(radius=radius), Guard(play, record, *counts)
