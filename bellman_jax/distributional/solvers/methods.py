"""How each operator is iterated: cheap steps that are sure to contract, and leaps that may save most of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.loops import while_loop
from bellman_jax.core.reductions import largest, magnitude, row_sum, unit_roundoff
from bellman_jax.distributional.backups.categorical import CategoricalOperator
from bellman_jax.distributional.backups.quantile import QuantileOperator, Selection
from bellman_jax.distributional.ordering import argsort, permuted
from bellman_jax.distributional.solvers.fixed_point import Method, Sweep
from bellman_jax.distributional.solvers.krylov import correction
from bellman_jax.distributional.statistics import normalized

_BACKUPS_PER_WALK = 15
# A leap that leaves more than this share of the residual has stalled.
_ENOUGH_PROGRESS = 1e-2


class CategoricalMethod(Method):
    """The operator contracts by √γ in Cramér distance. It is affine, so a leap is a Krylov solve."""

    tries = 1

    def __init__(self, operator: CategoricalOperator) -> None:
        self._operator, self._noise = operator, operator.noise()
        root = jnp.sqrt(operator.backup.discount)
        self.lifetime = operator.backup.lifetime(root, operator.backup.member.complement / (1 + root))

    def first_table(self) -> jax.Array:
        operator = self._operator
        return normalized(jnp.broadcast_to(operator.backup.is_used[:, None], operator.shape).astype(self._noise.dtype))

    def sweep(self, table: jax.Array) -> Sweep:
        table, atoms = normalized(table), self._operator.atoms
        image = self._operator(table)
        # A leap that fails can leave rows without mass. A backup keeps those as they are, though they are no answer.
        is_empty = self._operator.backup.is_used & (row_sum(table) < 0.5)
        residual = jnp.where(is_empty.any(), jnp.inf, self._operator.distance(image, table))
        return Sweep(table, image, residual, self._noise, jnp.sqrt(atoms[-1] - atoms[0]))

    def walk(self, sweep: Sweep, most: jax.Array) -> tuple[jax.Array, jax.Array]:
        count = jnp.minimum(most, _BACKUPS_PER_WALK)
        return while_loop(
            lambda at: at[1] < count, lambda at: (self._operator(at[0]), at[1] + 1), (sweep.image, 0 * count)
        )

    def blank_memory(self) -> tuple[jax.Array, jax.Array]:
        """The residual before the last leap, and whether any leap has stalled."""
        return jnp.full((), jnp.inf, self.lifetime.dtype), jnp.asarray(False)

    def leap(self, sweep: Sweep, goal: jax.Array, memory: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        has_stalled = memory[1] | (sweep.residual > jnp.maximum(_ENOUGH_PROGRESS * memory[0], sweep.noise))
        # Rounding leaves some mass in the residual, and no correction could remove that.
        residual = normalized(sweep.image) - sweep.table
        share = jnp.maximum(goal / sweep.residual / 2, unit_roundoff(goal.dtype) ** 0.75)
        change = correction(self._operator, residual, share, self.lifetime, has_stalled)
        return jnp.maximum(sweep.table + change, 0), (sweep.residual, has_stalled)

    def errors(self, table: jax.Array, bound: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The projection's error, the most that clipping moves a mean, and the target that it clips most."""
        operator, atoms = self._operator, self._operator.atoms
        lifetime = jnp.minimum(self.lifetime, 1 / operator.backup.member.complement)
        overshoot = operator.overshoot(table)
        # The fixed point's own overshoot differs from this table's by at most their Wasserstein-1 distance.
        certain = jnp.minimum(overshoot.max() + jnp.sqrt(atoms[-1] - atoms[0]) * bound, operator.reach)
        projection = jnp.sqrt(lifetime) * jnp.sqrt(jnp.diff(atoms).max() / 4 + lifetime * certain)
        return projection + self.lifetime * self._noise, lifetime * overshoot.max(), lax.argmax(overshoot, 0, np.int32)


class QuantileMethod(Method):
    """The operator contracts by γ in the Wasserstein-∞ distance.

    A leap repeats the last selection 2**depth times, by squaring it. That is a Newton step if it goes
    deep, but selections then swing, so leaps are damped, and go deeper only while the residual narrows.
    """

    tries = 256

    def __init__(self, operator: QuantileOperator, size: int) -> None:
        self._operator, self._backup, self._size = operator, operator.backup, size
        self.lifetime = 1 / operator.backup.member.complement

    def first_table(self) -> jax.Array:
        return jnp.zeros((self._backup.count, self._size), self.lifetime.dtype)

    def sweep(self, table: jax.Array) -> Sweep:
        selection = self._operator.select(table)
        image = selection.apply(table)
        residual, size = largest(jnp.abs(image - table), jnp.maximum(jnp.abs(table), jnp.abs(image)))
        noise = unit_roundoff(table.dtype) * (8 * size + 4 * self._backup.cancelled)
        return Sweep(table, image, residual, noise, size, selection)

    def walk(self, sweep: Sweep, most: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sweep.image, jnp.int32(0)

    def blank_memory(self) -> tuple[jax.Array, jax.Array]:
        return jnp.int32(0), jnp.full((), jnp.inf, self.lifetime.dtype)

    def leap(self, sweep: Sweep, goal: jax.Array, memory: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        is_used = self._backup.is_used[:, None]

        def extremes(change: jax.Array, selection: Selection) -> tuple[jax.Array, ...]:
            """The highest and the negated lowest change, and whether some selection ends the episode."""
            signed = (jnp.where(is_used, each, -jnp.inf) for each in (change, -change, -selection.factor))
            high, negated_low, negated_least = largest(*signed)
            return high, negated_low, negated_least == 0

        high, negated_low, ends = extremes(sweep.image - sweep.table, sweep.memo)
        width = jnp.where(ends, sweep.residual, high + negated_low)
        deepest = jnp.log2(40 * self.lifetime).astype(np.int32)
        depth = jnp.clip(memory[0] + jnp.where(width < memory[1], np.int32(1), np.int32(-2)), 0, deepest)
        selection = while_loop(
            lambda at: at[1] < depth, lambda at: (at[0].twice(), at[1] + 1), (sweep.memo, 0 * depth)
        )[0]
        image = selection.apply(sweep.table)
        change, factor = permuted(argsort(image), image) - sweep.table, magnitude(selection.factor)
        # Without ends, the constant part of the change goes on as a geometric series.
        high, negated_low, ends = extremes(change, selection)
        rest = jnp.where(ends | (factor >= 1), 0, factor / (1 - factor) * (high - negated_low) / 2)
        table = sweep.table + jnp.where(factor > 1e-3, (change + rest) / 2, change + rest)
        return jnp.where(is_used, table, 0), (depth, width)

    def projection_error(self, sweep: Sweep) -> jax.Array:
        """What the projection adds to the error bound, in Wasserstein-1 distance from the true returns."""
        backup = self._backup
        slack = 2 * (backup.roundings + 32) * unit_roundoff(sweep.size.dtype) * sweep.size
        return backup.lifetime(backup.discount, backup.member.complement) * (magnitude(sweep.memo.loss) + slack)
