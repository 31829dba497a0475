"""What the distributional solvers return."""

import dataclasses

import jax

from bellman_jax.core.pytrees import pytree
from bellman_jax.distributional.distributions import Categorical, Quantiles


@pytree
class Certified:
    """What a solver says of its distributions. Each field is [...], the batch's shape.

    The true return distributions lie within `error_bound + projection_error` of them. A member that
    failed under `jit`, `vmap` or `scan` holds NaN, and `converged` False.

    Attributes:
        error_bound: the greatest distance of a distribution from the operator's fixed point, rounding included.
        projection_error: what the finite number of atoms or quantiles adds. More iterations do not reduce it.
        tol: the bound that was asked for.
        converged: whether `error_bound <= tol`, and no real mass was clipped without leave.
        iterations: the backups taken, not counting those inside linear solves.
    """

    _: dataclasses.KW_ONLY
    error_bound: jax.Array
    projection_error: jax.Array
    tol: jax.Array
    converged: jax.Array
    iterations: jax.Array


@pytree
class CategoricalSolution(Categorical, Certified):
    """Categorical return distributions, with errors in Cramér distance.

    `clipping_error` [...] is the most by which the ends of the support have moved a mean.
    """

    clipping_error: jax.Array


@pytree
class QuantileSolution(Quantiles, Certified):
    """Return quantiles. `error_bound` covers each of them, and `projection_error` is a Wasserstein-1 distance."""
