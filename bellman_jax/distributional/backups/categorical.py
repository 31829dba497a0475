"""The categorical Bellman operator of one model, and what is known of its errors (Rowland et al. 2018)."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.reductions import largest, magnitude, row_sum, take, unit_roundoff
from bellman_jax.distributional.backups.backup import Backup, Rows
from bellman_jax.distributional.projection import Cells, deposit, in_rows, locate

# Outcomes with rewards of their own are projected in pieces of about this many entries.
_ENTRIES_AT_ONCE = 1 << 21


class CategoricalOperator:
    """Maps [T, M] probabilities on `atoms` to their projected backup. The map is `ended + carried(·)`."""

    def __init__(self, backup: Backup, atoms: jax.Array) -> None:
        self.backup, self.atoms = backup, atoms
        self.shape = (backup.count, len(atoms))
        self._carriers = [self._carrier(rows) for rows in backup.blocks]
        self._ended = jnp.zeros(backup.count * len(atoms), atoms.dtype)
        for rows in backup.blocks if backup.can_end else ():
            self._ended = deposit(self._ended, self._cells(rows.reward, rows.target), _by_reward(rows, rows.ending))

    def _cells(self, values: jax.Array, target: jax.Array) -> Cells:
        return in_rows(locate(values, self.atoms), target[:, None], *self.shape)

    def _shifted(self, reward: jax.Array, target: jax.Array) -> Cells:
        return self._cells(reward[:, None] + self.backup.discount * self.atoms[None], target)

    def _carrier(self, rows: Rows) -> Callable[[jax.Array, jax.Array], jax.Array]:
        """The function that adds to a flat table what these rows carry back from the states' probabilities."""
        width = rows.reward.shape[1]
        if width == 1:  # Outcomes that pay the same are mixed first, and projected once.
            cells = self._shifted(rows.reward[:, 0], rows.target)
            return lambda table, by_state: deposit(table, cells, self.backup.mixture(rows, by_state))

        outcomes = (rows.reward.ravel(), rows.target.repeat(width), rows.going_on.ravel(), rows.next_state.ravel())
        pieces = -(-rows.reward.size * len(self.atoms) // _ENTRIES_AT_ONCE)
        kept = self._shifted(*outcomes[:2]) if pieces == 1 else None

        def add(by_state: jax.Array, table: jax.Array, piece: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            reward, target, weight, next_state = piece
            cells = self._shifted(reward, target) if kept is None else kept
            return deposit(table, cells, weight[:, None] * take(by_state, next_state)), None

        if pieces == 1:
            return lambda table, by_state: add(by_state, table, outcomes)[0]
        split = tuple(jnp.pad(field, (0, -len(field) % pieces)).reshape(pieces, -1) for field in outcomes)
        return lambda table, by_state: lax.scan(jax.checkpoint(functools.partial(add, by_state)), table, split)[0]

    def _added(self, table: jax.Array, probabilities: jax.Array) -> jax.Array:
        chex.assert_shape(probabilities, self.shape)
        by_state = self.backup.by_state(probabilities)
        for carrier in self._carriers:
            table = carrier(table, by_state)
        return table.reshape(self.shape)

    def carried(self, probabilities: jax.Array) -> jax.Array:
        """The linear part: what the outcomes that go on contribute."""
        return self._added(jnp.zeros_like(self._ended), probabilities)

    def __call__(self, probabilities: jax.Array) -> jax.Array:
        return self._added(self._ended, probabilities)

    def _outside(self, values: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.maximum(self.atoms[0] - values, values - self.atoms[-1]), 0)

    @functools.cached_property
    def reach(self) -> jax.Array:
        """How far outside the support a backup can put any mass."""
        low, high = self.backup.discount * self.atoms[0], self.backup.discount * self.atoms[-1]
        reach = jnp.zeros((), self.atoms.dtype)
        for rows in self.backup.blocks:
            shifted = jnp.maximum(self._outside(rows.reward + low), self._outside(rows.reward + high))
            last = jnp.where(rows.ending > 0, self._outside(rows.reward), 0)
            reach = lax.max(reach, lax.max(*largest(jnp.where(rows.going_on > 0, shifted, 0), last)))
        return reach

    def overshoot(self, probabilities: jax.Array) -> jax.Array:
        """The [T] expected distances by which the backup of `probabilities` lies outside the support."""
        backup, by_state = self.backup, self.backup.by_state(probabilities)

        def of_outcomes(reward: jax.Array, mass: jax.Array) -> jax.Array:
            return row_sum(mass * self._outside(reward[:, None] + backup.discount * self.atoms[None]))

        def of_rows(rows: Rows) -> jax.Array:
            ended = row_sum(rows.ending * self._outside(rows.reward))
            if rows.reward.shape[1] == 1:
                return ended + of_outcomes(rows.reward[:, 0], backup.mixture(rows, by_state))
            each = lax.map(lambda at: of_outcomes(at[0], take(by_state, at[1])), (rows.reward.T, rows.next_state.T))
            return ended + row_sum(rows.going_on * each.T)

        return backup.total([of_rows(rows) for rows in backup.blocks])

    def noise(self) -> jax.Array:
        """The most that rounding, the cast of the model included, moves one backup in Cramér distance."""
        backup, atoms, roundoff = self.backup, self.atoms, unit_roundoff(self.atoms.dtype)
        gaps, span = jnp.diff(atoms), atoms[-1] - atoms[0]
        shift = roundoff * (8 * magnitude(atoms) + 16 * span + 4 * backup.cancelled)
        # A sum at one atom has so many terms from each of so many outcomes.
        crowd = jnp.minimum((2 * gaps.max() + self.reach + 2 * shift) / (backup.discount * gaps.min()) + 2, len(atoms))
        is_possible = [_by_reward(rows, rows.going_on + rows.ending) > 0 for rows in backup.blocks]
        outcomes = magnitude(backup.total([row_sum(flags.astype(atoms.dtype)) for flags in is_possible]))
        roundings = backup.roundings + outcomes * (crowd + 2) + 2 * len(atoms).bit_length() + 8
        return roundings * roundoff * jnp.sqrt(span) + shift / jnp.sqrt(gaps.min())

    def distance(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """The largest Cramér distance between two tables' rows, rounded up."""
        gaps, difference = jnp.diff(self.atoms), jnp.cumsum((left - right)[:, :-1], 1)
        span = self.atoms[-1] - self.atoms[0]
        margin = 1 + 4 * len(gaps) * unit_roundoff(gaps.dtype) * jnp.sqrt(span / gaps.min())
        return margin * jnp.sqrt(span * magnitude(row_sum(difference * difference * (gaps / span)[None])))


def _by_reward(rows: Rows, probability: jax.Array) -> jax.Array:
    """`probability` [R, K], summed over the outcomes if they all pay the same."""
    return row_sum(probability)[:, None] if rows.reward.shape[1] == 1 else probability
