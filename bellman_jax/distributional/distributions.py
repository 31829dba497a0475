"""Arrays of discrete distributions, with their statistics and the distances between them."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.derivatives import nan_where
from bellman_jax.core.inputs import ArrayLike, as_array, common_batch, float_dtype, to_device
from bellman_jax.core.pytrees import Shape, is_concrete, pytree, static
from bellman_jax.distributional import statistics
from bellman_jax.distributional.ordering import argsort, permuted
from bellman_jax.distributional.projection import as_points
from bellman_jax.distributional.statistics import Points
from bellman_jax.models.faults import first


@pytree
class Distribution(abc.ABC):
    """An array of distributions over returns: an immutable pytree. Each statistic has the array's `shape`.

    The axes of a `level` or a `value` come after those. A forbidden action has no mass: its mean and
    quantiles are -inf (+inf for costs), and its other statistics NaN. If `minimize`, the returns are
    costs, and risk lies in the upper tail.
    """

    _: dataclasses.KW_ONLY
    minimize: bool = static(default=False)

    @abc.abstractmethod
    def points(self) -> Points:
        """Equally shaped [..., N] values, in increasing order, and their probabilities."""

    @property
    def shape(self) -> Shape:
        """The axes of the array, such as [..., S]."""
        return jax.eval_shape(lambda: self.points()).values.shape[:-1]

    def __getitem__(self, index: Any) -> "Discrete":
        """Some of the distributions, indexed as an array of that `shape` is."""
        index = (*index, slice(None)) if isinstance(index, tuple) else (index, slice(None))
        return Discrete(*(field[index] for field in self.points()), minimize=self.minimize)

    def __iter__(self) -> Any:
        # JAX clamps an index, so Python's own iteration would never end.
        return (self[index] for index in range(self.shape[0]))

    def mean(self) -> jax.Array:
        """The expected return."""
        return _measure(self, statistics.mean, None, is_return=True)

    def variance(self) -> jax.Array:
        """The variance of the return."""
        return _measure(self, statistics.variance, None)

    def cdf(self, value: ArrayLike) -> jax.Array:
        """The probability of a return of at most `value`."""
        return _measure(self, statistics.cdf, as_array("value", value))

    def quantile(self, level: ArrayLike) -> jax.Array:
        """The least possible return at which the CDF reaches `level`."""
        return _measure(self, statistics.quantile, _as_level(level), is_return=True)

    def value_at_risk(self, level: ArrayLike) -> jax.Array:
        """The best return among the worst `level` of them: pass 0.05, not 0.95."""
        return _measure(self, statistics.quantile, _as_level(level), is_return=True, is_mirrored=self.minimize)

    def cvar(self, level: ArrayLike) -> jax.Array:
        """The mean of the worst `level` of the returns: the conditional value at risk."""
        return _measure(self, statistics.tail_mean, _as_level(level), is_return=True, is_mirrored=self.minimize)


@pytree
class Discrete(Distribution):
    """Increasing [..., N] `values`, and their `probabilities`. `discrete` builds one."""

    values: jax.Array
    probabilities: jax.Array

    def points(self) -> Points:
        return Points(self.values, self.probabilities)


@pytree
class Categorical(Distribution):
    """[..., M] `probabilities` on `atoms`, which are [M] or have some of the first batch axes.

    `inner_axes` counts the axes, such as states and actions, that the probabilities have after those.
    """

    probabilities: jax.Array
    atoms: jax.Array
    inner_axes: int = static(default=0, kw_only=True)

    def points(self) -> Points:
        atoms = jnp.expand_dims(self.atoms, range(-1 - self.inner_axes, -1))
        return Points(jnp.broadcast_to(atoms, self.probabilities.shape), self.probabilities)


@pytree
class Quantiles(Distribution):
    """[..., N] equally likely `quantiles`, at the levels (2i + 1) / 2N."""

    quantiles: jax.Array

    def points(self) -> Points:
        order = argsort(self.quantiles)  # Learned quantiles may cross.
        weights = jnp.where(jnp.isinf(self.quantiles), 0, 1 / self.quantiles.shape[-1]).astype(self.quantiles.dtype)
        return Points(permuted(order, self.quantiles), permuted(order, weights))


def discrete(values: ArrayLike, probabilities: ArrayLike = None, *, minimize: bool = False) -> Discrete:
    """Distributions with `probabilities` [..., N] at `values` [..., N], in any order. Rows are normalised.

    Without probabilities, the values are equally likely, as samples are.

    >>> import bellman_jax as bj
    >>> float(bj.distributional.discrete([4, 0, 2, 6]).cvar(0.5))
    1.0
    """
    values = as_array("values", values)
    dtype = float_dtype(values, probabilities)
    values, weights = as_points(values, np.ones(values.shape[-1:]) if probabilities is None else probabilities)
    if values.shape[-1] == 0:
        raise ValueError("a distribution needs at least one value")
    if is_concrete(weights) and (illegal := ~(np.isfinite(host := np.asarray(weights)) & (host >= 0))).any():
        raise ValueError(f"probabilities must be finite and at least 0; got {host[first(illegal)]} at {first(illegal)}")
    shape = np.broadcast_shapes(values.shape, weights.shape)
    points = statistics.in_order(to_device(values, dtype, shape), to_device(weights, dtype, shape))
    return Discrete(*points, minimize=bool(minimize))


def _as_level(given: ArrayLike) -> ArrayLike:
    level = as_array("level", given)
    if is_concrete(level) and (outside := ~(((host := np.asarray(level)) >= 0) & (host <= 1))).any():
        raise ValueError(f"level must lie in [0, 1]; got {host[first(outside)]}")
    return level


@functools.partial(jax.jit, static_argnames=("statistic", "is_return", "is_mirrored"))
def _measure(
    distribution: Distribution,
    statistic: Callable[..., jax.Array],
    argument: jax.Array | None,
    is_return: bool = False,
    is_mirrored: bool = False,
) -> jax.Array:
    """A `statistic` of each distribution, or of its negation and negated again, at each entry of its `argument`."""
    points, is_empty, is_broken = statistics.cleaned(distribution.points())
    if is_mirrored:
        points = Points(-points.values[..., ::-1], points.probabilities[..., ::-1])

    def at(*argument: jax.Array) -> jax.Array:
        result = (-1 if is_mirrored else 1) * statistic(points, *argument)
        nothing = (jnp.inf if distribution.minimize else -jnp.inf) if is_return else jnp.nan
        return nan_where(is_broken, jnp.where(is_empty, nothing, result))

    if argument is None:
        return at()
    result = jax.vmap(at, out_axes=-1)(argument.astype(points.values.dtype).ravel())
    return result.reshape(is_empty.shape + argument.shape)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _compare(left: Distribution, right: Distribution, distance: Callable[..., jax.Array], order: float) -> jax.Array:
    both = left.points(), right.points()
    shape = common_batch({"the first": both[0].values.shape[:-1], "the second": both[1].values.shape[:-1]})
    dtype = float_dtype(both[0].values, both[1].values)
    both = jax.tree.map(lambda field: jnp.broadcast_to(field.astype(dtype), (*shape, field.shape[-1])), both)
    points, is_empty, is_broken = zip(*map(statistics.cleaned, both), strict=True)
    result = jnp.where(
        is_empty[0] | is_empty[1], jnp.where(is_empty[0] & is_empty[1], 0, jnp.inf), distance(*points, order)
    )
    return nan_where(is_broken[0] | is_broken[1], result)


def _checked(*given: Any) -> tuple[Distribution, ...]:
    if others := [type(each).__name__ for each in given if not isinstance(each, Distribution)]:
        raise TypeError(f"expected a distribution, such as discrete(values, probabilities) builds; got {others[0]}")
    return given


def cramer(left: Distribution, right: Distribution) -> jax.Array:
    """The Cramér distances: the root of the integral of the squared difference of the CDFs. Shapes broadcast.

    Two forbidden actions are at distance 0, and either is infinitely far from any other.
    """
    return _compare(*_checked(left, right), statistics.between_cdfs, 2)


def wasserstein(left: Distribution, right: Distribution, order: float = 1) -> jax.Array:
    """The Wasserstein distances of an `order` from 1 to infinity. Otherwise as `cramer`.

    >>> from bellman_jax.distributional import discrete, wasserstein
    >>> float(wasserstein(discrete([0, 1]), discrete([0, 4])))
    1.5
    """
    if not order >= 1:
        raise ValueError(f"order must be at least 1; got {order}")
    distance = statistics.between_cdfs if order == 1 else statistics.between_quantiles
    return _compare(*_checked(left, right), distance, float(order))
