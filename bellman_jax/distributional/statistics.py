"""Statistics of discrete distributions, along the last axis. Values increase, and probabilities sum to 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.derivatives import stand_in
from bellman_jax.core.reductions import row_sum
from bellman_jax.distributional.ordering import argsort, permuted


class Points(NamedTuple):
    """Equally shaped [..., N] values and their probabilities."""

    values: jax.Array
    probabilities: jax.Array


def level_slack(dtype: np.dtype) -> float:
    """A cumulative probability within this share of a level reaches it: rounding must not break an exact tie."""
    return 16 * float(np.finfo(dtype).eps)


def normalized(probabilities: jax.Array) -> jax.Array:
    """Rows scaled to sum to 1. An empty row stays empty."""
    total = row_sum(probabilities)[..., None]
    return probabilities / jnp.where(total == 0, 1, total)


def _sorted(values: jax.Array, weights: jax.Array) -> Points:
    order = argsort(values)
    return Points(permuted(order, values), permuted(order, weights))


@jax.jit
def in_order(values: jax.Array, weights: jax.Array) -> Points:
    """The points sorted and normalised."""
    return _sorted(values, normalized(weights))


def cleaned(points: Points) -> tuple[Points, jax.Array, jax.Array]:
    """Finite, normalised points; which distributions have no mass; and which are not distributions at all."""
    values, weights = points
    is_finite, is_legal = jnp.isfinite(values), (weights >= 0) & (weights < jnp.inf)
    is_broken = jnp.any(~is_legal | (~is_finite & (weights > 0)), -1)
    weights = stand_in(weights, is_legal, 0.0)
    is_empty = (row_sum(weights) == 0) & ~is_broken
    return Points(stand_in(values, is_finite, 0.0), normalized(weights)), is_empty, is_broken


def _running(weights: jax.Array) -> jax.Array:
    """Cumulative sums by halves, whose rounding stays within `level_slack`."""
    return lax.associative_scan(lax.add, weights, axis=weights.ndim - 1)


def mean(points: Points) -> jax.Array:
    """The expectation."""
    return row_sum(points.values * points.probabilities)


def variance(points: Points) -> jax.Array:
    """The expected square of the distance from the mean."""
    return mean(points._replace(values=(points.values - mean(points)[..., None]) ** 2))


def cdf(points: Points, value: jax.Array) -> jax.Array:
    """The probability of at most `value`."""
    below = row_sum(jnp.where(points.values <= value, points.probabilities, 0))
    return jnp.where(jnp.isnan(value), jnp.nan, below / jnp.maximum(row_sum(points.probabilities), 0.5))


def quantile(points: Points, level: jax.Array) -> jax.Array:
    """The least possible value whose CDF reaches `level`, or NaN for a level outside [0, 1]."""
    values, weights = points
    is_reached = (weights > 0) & (_running(weights) >= level * (1 - level_slack(values.dtype)))
    # The slack must not hide the greatest value, however unlikely that is.
    greatest = jnp.where(weights > 0, values, -jnp.inf).max(-1)
    result = jnp.where((level < 1) & is_reached.any(-1), jnp.where(is_reached, values, jnp.inf).min(-1), greatest)
    return jnp.where((level >= 0) & (level <= 1), result, jnp.nan)


def tail_mean(points: Points, level: jax.Array) -> jax.Array:
    """The mean of the lowest `level` of the mass (Rockafellar and Uryasev 2000)."""
    edge = quantile(points, level)
    edge, is_finite = jnp.where(jnp.isinf(edge), 0, edge)[..., None], jnp.isfinite(edge)
    shortfall = row_sum(points.probabilities * jnp.where(points.values < edge, edge - points.values, 0))
    return jnp.where(is_finite, edge[..., 0] - shortfall / jnp.where(level > 0, level, 1), jnp.nan)


def _norm(sizes: jax.Array, widths: jax.Array, order: float) -> jax.Array:
    """The norm of a step function. Scaling keeps a high order from overflowing, and the derivative at 0 finite."""
    sizes = jnp.where(widths > 0, jnp.abs(sizes), 0)
    if order == np.inf:
        return sizes.max(-1)
    scale = lax.stop_gradient(sizes.max(-1))
    total = row_sum(widths * (sizes / jnp.where(scale > 0, scale, 1)[..., None]) ** order)
    return scale * jnp.where(scale > 0, total, 1) ** (1 / order)


def between_cdfs(left: Points, right: Points, order: float) -> jax.Array:
    """The norm of the difference of the CDFs."""
    signed = jnp.concatenate([left.probabilities, -right.probabilities], -1)
    values, signed = _sorted(jnp.concatenate([left.values, right.values], -1), signed)
    return _norm(_running(signed)[..., :-1], jnp.diff(values), order)


def between_quantiles(left: Points, right: Points, order: float) -> jax.Array:
    """The norm of the difference of the quantile functions."""
    ends = [_running(each.probabilities) for each in (left, right)]
    is_left = jnp.concatenate([jnp.ones_like(ends[0]), jnp.zeros_like(ends[1])], -1)
    levels, is_left = _sorted(jnp.concatenate(ends, -1), is_left)

    def just_below_each_level(points: Points, is_own: jax.Array) -> jax.Array:
        passed = jnp.cumsum(is_own, -1, np.int32) - is_own.astype(np.int32)
        return jnp.take_along_axis(points.values, passed, -1, mode="clip")

    gaps = just_below_each_level(left, is_left > 0) - just_below_each_level(right, is_left == 0)
    widths = jnp.diff(levels, prepend=jnp.zeros_like(levels[..., :1]))
    return _norm(gaps, jnp.where(widths > level_slack(levels.dtype) * levels, widths, 0), order)
