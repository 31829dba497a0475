"""The quantile Bellman operator of one model (Dabney et al. 2018).

A target's backup is a mixture of shifted next distributions. Its N quantiles at the levels
(2i + 1) / 2N are each one of that mixture's points, so a backup is a selection.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.reductions import take
from bellman_jax.distributional.backups.backup import Backup
from bellman_jax.distributional.statistics import level_slack

# Mixtures are sorted in pieces of about this many points.
_POINTS_AT_ONCE = 1 << 20


def midpoints(count: int, dtype: np.dtype) -> jax.Array:
    """The levels of `count` quantiles."""
    return (lax.iota(dtype, count) + 0.5) / count


class Selection(NamedTuple):
    """A backup as `reward + factor * quantiles.ravel()[source]`, each [T, N].

    `loss` [T] is the Wasserstein-1 distance from each mixture to its quantiles.
    """

    reward: jax.Array
    factor: jax.Array
    source: jax.Array
    loss: jax.Array

    def apply(self, quantiles: jax.Array) -> jax.Array:
        """The selected points, for these next `quantiles`."""
        return self.reward + self.factor * take(quantiles.ravel(), self.source)

    def twice(self) -> "Selection":
        """The selection applied twice."""
        factor, source = (take(field.ravel(), self.source) for field in (self.factor, self.source))
        return Selection(self.apply(self.reward), self.factor * factor, source, self.loss)


class _Outcomes(NamedTuple):
    """Equally shaped arrays. `row` is the target whose quantiles follow."""

    probability: jax.Array
    reward: jax.Array
    factor: jax.Array
    row: jax.Array


def _select(quantiles: jax.Array, outcomes: _Outcomes, target: jax.Array | None, count: int) -> Selection:
    """The selection of `count` targets, from E outcomes and the `target` [E] of each. One target needs no list."""
    size, dtype = quantiles.shape[1], quantiles.dtype
    probability, reward, factor, row = lax.stop_gradient(outcomes)
    points = reward[:, None] + factor[:, None] * take(lax.stop_gradient(quantiles), row)
    points = jnp.where(probability[:, None] > 0, points, jnp.inf).ravel()
    groups = () if target is None else (target.repeat(size),)
    *group, points, order = lax.sort(
        (*groups, points, lax.iota(np.int32, points.size)), num_keys=len(groups) + 1, is_stable=False
    )

    # In units of one quantile's probability. A sum by halves keeps the rounding within the slack.
    weight = take(probability, order // size)
    if group:
        running = lax.associative_scan(lambda a, b: (jnp.where(a[1] == b[1], a[0], 0) + b[0], b[1]), (weight, *group))[
            0
        ]
    else:
        running = lax.associative_scan(lax.add, weight)
    passed = jnp.minimum((running * (1 + level_slack(dtype)) + 0.5).astype(np.int32), size)
    gaps = jnp.diff(points, append=points[-1:])
    loss = jnp.where(gaps < jnp.inf, jnp.maximum(gaps, 0), 0) * jnp.abs(running - passed.astype(dtype)) / size
    if group:
        is_within = jnp.diff(group[0], append=group[0][-1:]) == 0
        loss = jax.ops.segment_sum(jnp.where(is_within, loss, 0), group[0], count)
        passed += size * group[0]
    # Quantile i is the first point by which more than i levels have been passed.
    before = jnp.cumsum(jnp.zeros(count * size + 1, np.int32).at[passed].add(1), dtype=np.int32)[:-1]
    chosen = take(order, jnp.minimum(before, len(order) - 1))
    outcome = chosen // size
    source = size * take(row, outcome) + chosen % size
    return Selection(
        take(outcomes.reward, outcome), take(outcomes.factor, outcome), source, loss if group else loss.sum()
    )


class QuantileOperator:
    """Selects the backup of [T, N] quantiles. A forbidden pair's are 0."""

    def __init__(self, backup: Backup) -> None:
        self.backup = backup
        self._blocks = []
        for rows in backup.blocks:
            # After a pair, each action that the policy may take next is an outcome of its own.
            fields = jnp.broadcast_arrays(
                (rows.going_on + rows.ending)[..., None] * take(backup.weights, rows.next_state),
                rows.reward[..., None],
                jnp.where(rows.going_on > 0, backup.discount, 0)[..., None],
                take(backup.choices, rows.next_state),
            )
            self._blocks.append(_Outcomes(*(field.reshape(len(field), -1) for field in fields)))

    def select(self, quantiles: jax.Array) -> Selection:
        """The selection that backs up these `quantiles`."""
        backup, blocks = self.backup, self._blocks
        chex.assert_shape(quantiles, (backup.count, None))
        if len(blocks) == 1:
            outcomes = jax.tree.map(lambda field: field.reshape(backup.count, -1), blocks[0])
            at_once = max(1, _POINTS_AT_ONCE // (outcomes.row.shape[1] * quantiles.shape[1]))
            one = functools.partial(_select, quantiles, target=None, count=1)
            found = jax.vmap(one)(outcomes) if at_once >= backup.count else lax.map(one, outcomes, batch_size=at_once)
        else:  # A target's outcomes lie in several blocks, and padding them would cost more than one long sort.
            outcomes = jax.tree.map(lambda *fields: jnp.concatenate([field.ravel() for field in fields]), *blocks)
            targets = [
                rows.target.repeat(block.row.shape[1]) for rows, block in zip(backup.blocks, blocks, strict=True)
            ]
            found = _select(quantiles, outcomes, jnp.concatenate(targets), backup.count)
        fields = (jnp.where(backup.is_used[:, None], field.reshape(quantiles.shape), 0) for field in found[:3])
        return Selection(*fields, found.loss)  # type: ignore[call-arg]
