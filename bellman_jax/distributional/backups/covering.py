"""Atoms that cover a model's returns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.pytrees import pytree, static
from bellman_jax.distributional.backups.backup import Backup, Rows
from bellman_jax.learn.engine.execution import SEE_EXPLAIN, Explained, execute
from bellman_jax.learn.engine.settings import size
from bellman_jax.models.faults import describe_fault
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, Member, has_fault
from bellman_jax.operators.choice import choose
from bellman_jax.operators.rules import FixedAction, best_action

DEFAULT_SIZE = 101
UNBOUNDED = "the rewards and the discount set no finite bound on the returns; pass atoms="


def covering_atoms(backup: Backup, count: int) -> jax.Array:
    """An even grid over the least interval that no backup leaves. It is not finite if returns have no bound."""
    complement = backup.member.complement

    def highest(sign: int) -> jax.Array:
        def best(rows: Rows, probability: jax.Array) -> jax.Array:
            return jnp.where(probability > 0, sign * rows.reward, -jnp.inf).max()

        last = functools.reduce(jnp.maximum, [best(rows, rows.ending) for rows in backup.blocks])
        repeated = functools.reduce(jnp.maximum, [best(rows, rows.going_on) for rows in backup.blocks])
        is_divided = (complement > 0) & (repeated > -jnp.inf)
        forever = jnp.where(is_divided, repeated, 0) / jnp.where(is_divided, complement, 1)
        return jnp.maximum(last, jnp.where(is_divided, forever, jnp.where(repeated > 0, jnp.inf, -jnp.inf)))

    low, high = -highest(-1), highest(1)
    # Returns that are all alike still need atoms that the dtype can tell apart.
    size = jnp.maximum(-low, high)
    least_span = jnp.where(size > 0, (32 + count / 4) * float(np.finfo(low.dtype).eps) ** 0.5 * size, 2)
    margin = jnp.maximum(least_span - (high - low), 0) / 2
    return jnp.linspace(low - margin, high + margin, count, dtype=low.dtype)


@pytree
class _Cover(Explained):
    mdp: MDP
    count: int = static()

    def explain(self) -> str:
        return str(describe_fault(self.mdp, {}))

    def compute(self) -> tuple[jax.Array, Faults]:
        member = Member(self.mdp)
        # Over all pairs, the policy makes no difference.
        atoms = covering_atoms(
            Backup(self.mdp, member, FixedAction(member, best_action(member.reward)), True), self.count
        )
        return atoms, {SEE_EXPLAIN: has_fault(member.faults), UNBOUNDED: ~jnp.isfinite(atoms).all()}


def support(mdp: MDP, num_atoms: int = DEFAULT_SIZE) -> jax.Array:
    """[..., M] even atoms that cover the returns of every policy, so that no backup clips. They have no derivative.

    >>> import bellman_jax as bj
    >>> bj.distributional.support(bj.problems.two_states(), 3).round(3).tolist()
    [0.0, 10.0, 20.0]
    """
    choose(mdp)  # Refuses what is not a model.
    return execute(_Cover(lax.stop_gradient(mdp).with_events(), size("num_atoms", num_atoms, 2)))
