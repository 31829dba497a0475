"""The float parameters of ready-made models, which may be traced, and distributions that depend on them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import AnyArray, ArrayLike
from bellman_jax.core.pytrees import is_concrete


def as_floats(given: ArrayLike) -> AnyArray:
    """`given` as an array of floats, which is NumPy's unless it holds something traced."""
    return np.asarray(given, float) if is_concrete(given) else jnp.asarray(given).astype(float)


def log_factorials(most: int) -> np.ndarray:
    """The logarithms of 0! to `most`!."""
    return np.array([math.lgamma(count + 1) for count in range(most + 1)])


def log_power(xp: Any, base: Any, exponent: np.ndarray) -> Any:
    """The logarithm of `base ** exponent`, where 0 ** 0 is 1. `xp` is NumPy or `jax.numpy`."""
    return exponent.astype(float) * xp.log(xp.where(exponent == 0, 1, base))


def capped_poisson(xp: Any, mean: Any, cap: int) -> Any:
    """The distribution of `min(X, cap)` for a Poisson X."""
    head = xp.exp(log_power(xp, mean, np.arange(cap)) - mean - log_factorials(cap - 1))
    return xp.append(head, xp.maximum(1 - head.sum(), 0))


def tabulated(tables: Callable[..., Any], sizes: Any, *given: ArrayLike) -> Any:
    """`tables(xp, sizes, *given)`, by NumPy unless something is traced: compiling takes far longer than computing."""
    if is_concrete(given):
        with np.errstate(all="ignore"):  # The model's check reports what is not finite.
            return tables(np, sizes, *map(as_floats, given))
    with jax.default_matmul_precision("highest"):
        return jax.jit(tables, static_argnums=(0, 1))(jnp, sizes, *map(as_floats, given))
