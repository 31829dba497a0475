"""The quantile Bellman operator of one model (Dabney et al. 2018).

A target's backup is a mixture of shifted next distributions. Its N quantiles at the levels
(2i + 1) / 2N are each one of that mixture's points, so a backup is a selection.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.loops import varying
from bellman_jax.core.reductions import SHORT_AXIS, take
from bellman_jax.distributional.backups.backup import Backup
from bellman_jax.distributional.ordering import (
    argsort,
    column_sums,
    is_worth_stepping,
    merged,
    permuted,
    running_sums,
    sort_keys,
)
from bellman_jax.distributional.statistics import level_slack

# Mixtures are put in order in pieces of at most this many points, and on a CPU of this many targets.
_POINTS_AT_ONCE = 1 << 22
_TARGETS_IN_CACHE = 128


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


def _points(quantiles: jax.Array, outcomes: _Outcomes) -> jax.Array:
    """The [..., N] points of each outcome. An impossible outcome's come last."""
    probability, reward, factor, row = (field[..., None] for field in outcomes)
    return jnp.where(probability > 0, reward + factor * take(quantiles, row[..., 0]), jnp.inf)


def _passed(points: jax.Array, running: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """How many levels the increasing `points` [L, T] have passed, and the loss between each and the next.

    The `running` sums of their weights are in units of one quantile's probability.
    """
    passed = jnp.minimum((running * (1 + level_slack(running.dtype)) + 0.5).astype(np.int32), size)
    gaps = jnp.diff(points, axis=0, append=points[-1:])
    gaps = jnp.where(gaps < jnp.inf, jnp.maximum(gaps, 0), 0)
    return passed, gaps * jnp.abs(running - passed.astype(running.dtype)) / size


def _first_past(passed: jax.Array, levels: int) -> jax.Array:
    """For each of so many `levels` i, the [T, levels] first rows at which `passed` [L, T] exceeds i."""
    length, lists = passed.shape
    column, level = (lax.broadcasted_iota(np.int32, (lists, levels), axis) for axis in (0, 1))

    def halve(row: jax.Array, stride: jax.Array) -> tuple[jax.Array, None]:
        further = jnp.minimum(row + stride, length - 1)
        return jnp.where(take(passed.ravel(), (further - 1) * lists + column) <= level, further, row), None

    strides = 2 ** np.arange((length - 1).bit_length(), dtype=np.int32)[::-1]
    return lax.scan(halve, varying(0 * level, passed[0, 0] < 0), jnp.asarray(strides))[0]


def _of_own_points(quantiles: jax.Array, outcomes: _Outcomes) -> tuple[jax.Array, jax.Array]:
    """Each quantile's place among its target's E·N points, and the loss, for `outcomes` [T, E]."""
    points = _points(quantiles, outcomes)
    lists, count, size = points.shape
    first = count * size * lax.iota(np.int32, lists)[:, None]
    is_merged = count <= SHORT_AXIS and is_worth_stepping(lists)
    order = merged(points) if is_merged else (first + argsort(points.reshape(lists, -1))).T
    running = running_sums(take(outcomes.probability.ravel(), lax.div(order, np.int32(size))))
    passed, loss = _passed(take(points.ravel(), order), running, size)
    return permuted(_first_past(passed, size), order.T) - first, column_sums(loss)


def _of_shared_points(
    points: jax.Array, order: jax.Array, size: int, outcomes: _Outcomes
) -> tuple[jax.Array, jax.Array]:
    """As `_of_own_points`, where each target only shifts and weighs the same `points`, which are in that `order`."""
    passed, loss = _passed(points[:, None], running_sums(take(outcomes.probability.T, order // size)), size)
    return take(order, _first_past(passed, size)), jnp.where(outcomes.factor.max(1) > 0, column_sums(loss), 0)


def _of_listed_points(quantiles: jax.Array, outcomes: _Outcomes, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `_of_own_points`, with places among all the points, for `outcomes` [E] and the `target` [E] of each."""
    (count, size), points = quantiles.shape, _points(quantiles, outcomes).ravel()
    keys = (target.repeat(size), sort_keys(points), lax.iota(np.int32, points.size))
    group, _, order = lax.sort(keys, num_keys=2, is_stable=False)
    running, _ = lax.associative_scan(
        lambda a, b: (jnp.where(a[1] == b[1], a[0], 0) + b[0], b[1]), (take(outcomes.probability, order // size), group)
    )
    passed, loss = _passed(take(points, order), running, size)
    loss = jax.ops.segment_sum(jnp.where(jnp.diff(group, append=group[-1:]) == 0, loss, 0), group, count)
    return take(order, _first_past((passed + size * group)[:, None], count * size)).reshape(count, size), loss


def _in_pieces(function: Callable[[_Outcomes], Any], outcomes: _Outcomes, size: int) -> Any:
    """`function` of `outcomes` [T, E], for a few targets at a time. The last piece repeats a target."""
    count, width = outcomes.row.shape
    at_once = _POINTS_AT_ONCE // (width * size)
    if is_worth_stepping(at_once):
        at_once = min(at_once, _TARGETS_IN_CACHE)
    pieces = -(-count // max(at_once, 1))
    if pieces == 1:
        return function(outcomes)
    rows = jnp.minimum(lax.iota(np.int32, pieces * -(-count // pieces)), count - 1).reshape(pieces, -1)
    found = lax.map(lambda rows: function(_Outcomes(*(take(field, rows) for field in outcomes))), rows)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], found)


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

    def _places(self, quantiles: jax.Array, outcomes: _Outcomes) -> tuple[jax.Array, jax.Array]:
        """Each quantile's place among the points of its target, or of all targets if they are ragged, and the loss."""
        backup, (count, size) = self.backup, quantiles.shape
        if len(self._blocks) > 1:  # Padding each target's outcomes to the most would cost more than one long sort.
            pairs = zip(backup.blocks, self._blocks, strict=True)
            targets = [rows.target.repeat(block.row.shape[1]) for rows, block in pairs]
            return _of_listed_points(quantiles, outcomes, jnp.concatenate(targets))
        outcomes = _Outcomes(*(field.reshape(count, -1) for field in outcomes))
        width = outcomes.row.shape[1]
        of_piece = functools.partial(_of_own_points, quantiles)
        if backup.has_shared_outcomes and is_worth_stepping(min(count, _POINTS_AT_ONCE // (width * size) // 2)):
            following = backup.member.at_terminals(0, take(quantiles, backup.choices))
            points = lax.stop_gradient(backup.discount) * following.ravel()
            order = argsort(points)
            of_piece = functools.partial(_of_shared_points, take(points, order), order, size)
        return _in_pieces(of_piece, outcomes, size)

    def select(self, quantiles: jax.Array) -> Selection:
        """The selection that backs up these `quantiles`, which may be in any order."""
        chex.assert_shape(quantiles, (self.backup.count, None))
        (count, size), ranks = quantiles.shape, argsort(quantiles)
        outcomes = jax.tree.map(lambda *fields: jnp.concatenate([field.ravel() for field in fields]), *self._blocks)
        place, loss = self._places(*lax.stop_gradient((permuted(ranks, quantiles), outcomes)))
        outcome, rank = lax.div(place, np.int32(size)), lax.rem(place, np.int32(size))
        if len(self._blocks) == 1:
            outcome += len(outcomes.row) // count * lax.iota(np.int32, count)[:, None]
        first = size * take(outcomes.row, outcome)
        fields = (
            take(outcomes.reward, outcome),
            take(outcomes.factor, outcome),
            first + take(ranks.ravel(), first + rank),
        )
        reward, factor, source = (jnp.where(self.backup.is_used[:, None], field, 0) for field in fields)
        return Selection(reward, factor, source, loss)
