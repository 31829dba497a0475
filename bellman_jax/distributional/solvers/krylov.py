"""The linear system of the categorical fixed point, preconditioned for Krylov steps.

At a discount near 1, a backup moves mass far between states and only a little between atoms. So it
is close to the chain of states applied to each atom alone, at a discount that stands for that little.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.reductions import magnitude, matmul
from bellman_jax.distributional.backups.categorical import CategoricalOperator
from bellman_jax.solvers.linear.exact import bicgstab

# The slow modes are the moments of the return, so each atom adds two steps to these.
_STEPS = 100
# A product with the chain's inverse costs about a backup for each hundred states.
_CHEAP_STATES, MOST_INVERTED_STATES = 256, 2048
# At a lower discount the chain says too little about a backup.
_LEAST_DISCOUNT = 0.75

_Map = Callable[[jax.Array], jax.Array]


class _System(NamedTuple):
    """The matrix of the fixed-point equation, after a map of tables to tables."""

    operator: CategoricalOperator
    precondition: _Map

    def apply(self, y: jax.Array) -> jax.Array:
        table = self.precondition(y.reshape(self.operator.shape))
        return (table - self.operator.carried(table)).ravel()

    def norm(self, y: jax.Array) -> jax.Array:
        return magnitude(y)


def correction(
    operator: CategoricalOperator, residual: jax.Array, share: jax.Array, lifetime: jax.Array, has_stalled: jax.Array
) -> jax.Array:
    """The change to a table that aims to leave a `share` of its `residual`. It may be of no use.

    `has_stalled` says that an earlier one was, so that a costlier preconditioner is due.
    """
    backup, (_, size) = operator.backup, operator.shape
    states, discount = len(backup.choices), jnp.maximum(1 - size / (1.5 * lifetime), 0)
    is_slow = discount > _LEAST_DISCOUNT

    def solved(invert: _Map | None) -> jax.Array:
        def through_states(table: jax.Array) -> jax.Array:
            assert invert is not None
            by_state = invert(backup.by_state(table))
            return table + discount * backup.following(by_state) if backup.per_action else by_state

        def precondition(table: jax.Array) -> jax.Array:
            return table if invert is None else lax.cond(is_slow, through_states, lambda table: table, table)

        flat = residual.ravel()
        y = bicgstab(_System(operator, precondition), flat, share * magnitude(flat), _STEPS + 2 * size)
        return precondition(y.reshape(operator.shape))

    def by_inverse() -> jax.Array:
        identity = jnp.eye(states, dtype=residual.dtype)
        inverse = lax.cond(is_slow, lambda: jnp.linalg.inv(identity - discount * backup.chain()), lambda: identity)
        return solved(functools.partial(matmul, inverse))

    def by_mean() -> jax.Array:
        """A chain that mixes fast and never ends soon forgets where it began."""
        boost = discount / (1 - discount)
        return solved(None if backup.can_end else lambda rows: rows + boost * rows.mean(0, keepdims=True))

    if states <= _CHEAP_STATES:
        return by_inverse()
    if states > MOST_INVERTED_STATES:
        return by_mean()
    return lax.cond(is_slow & has_stalled & (lifetime > states), by_inverse, by_mean)
