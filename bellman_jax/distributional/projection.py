"""The C51 projection (Bellemare et al. 2017): each mass is split between the two atoms around it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.derivatives import nan_where, stand_in
from bellman_jax.core.inputs import AnyArray, ArrayLike, as_array, common_batch, float_dtype, to_device
from bellman_jax.core.pytrees import is_concrete
from bellman_jax.core.reductions import magnitude, take
from bellman_jax.models.faults import first, member_prefix

BAD_ATOMS = "atoms must be finite and strictly increasing"

Result = TypeVar("Result")
Search = Callable[[jax.Array, jax.Array], jax.Array]


class Cells(NamedTuple):
    """For each value, the index of the atom `below` it, and the `share` of its mass that goes to the next atom."""

    below: jax.Array
    share: jax.Array


def as_atoms(given: ArrayLike, dtype: np.dtype) -> jax.Array:
    """A user's [..., M] support. Concrete atoms are checked at once."""
    atoms = as_array("atoms", given)
    if atoms.ndim == 0 or atoms.shape[-1] < 2:
        raise ValueError(f"atoms must be the [..., M] points of the support, at least two; got shape {atoms.shape}")
    if is_concrete(atoms):
        with np.errstate(over="ignore", invalid="ignore"):
            cast = np.asarray(atoms).astype(dtype)
            gaps = np.diff(cast)
        if (broken := ~((gaps > 0) & (gaps < np.inf))).any():
            *member, place = first(broken)
            low, high = cast[tuple(member)][place : place + 2]
            raise ValueError(
                f"{member_prefix(tuple(member))}{BAD_ATOMS} in {dtype}; atom {place} is {low} and the next is {high}"
            )
    return to_device(atoms, dtype)


def screened(atoms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The [M] `atoms`, or harmless ones in their place if they are invalid, and whether they are."""
    gaps = jnp.diff(atoms)
    is_valid = jnp.all((gaps > 0) & (gaps < jnp.inf))
    return stand_in(atoms, is_valid, 0.0) + jnp.where(is_valid, 0, lax.iota(atoms.dtype, len(atoms))), ~is_valid


def _by_division(values: jax.Array, atoms: jax.Array) -> jax.Array:
    last = len(atoms) - 1
    return jnp.clip(((values - atoms[0]) * (last / (atoms[-1] - atoms[0]))).astype(np.int32), 0, last - 1)


def _by_bisection(values: jax.Array, atoms: jax.Array) -> jax.Array:
    def halve(index: jax.Array, stride: ArrayLike) -> tuple[jax.Array, None]:
        higher = jnp.minimum(index + stride, len(atoms) - 2)
        return jnp.where(take(atoms, higher) <= values, higher, index), None

    strides = 2 ** np.arange((len(atoms) - 2).bit_length(), dtype=np.int32)[::-1]
    return lax.scan(halve, jnp.zeros_like(values, np.int32), strides)[0]


def _with_search(function: Callable[[Search], Result], atoms: jax.Array) -> Result:
    """`function` of the way to find the atom below a value: one division if the grid is even up to rounding."""
    chex.assert_rank(atoms, 1)
    span = atoms[-1] - atoms[0]
    deviation = (atoms - atoms[0]) - span / (len(atoms) - 1) * lax.iota(atoms.dtype, len(atoms))
    is_even = magnitude(lax.stop_gradient(deviation)) <= 4 * np.finfo(atoms.dtype).eps * span
    return lax.cond(is_even, lambda: function(_by_division), lambda: function(_by_bisection))


def _cells(values: jax.Array, atoms: jax.Array, search: Search) -> Cells:
    low, high = lax.stop_gradient((atoms[0], atoms[-1]))
    clipped = jnp.clip(lax.stop_gradient(values), low, high)
    index = search(clipped, lax.stop_gradient(atoms))
    # A value that only rounding has pushed outside keeps its derivative.
    is_inside = jnp.abs(values - clipped) <= 4 * np.finfo(atoms.dtype).eps * jnp.maximum(-low, high)
    below, gap = take(atoms, index), take(jnp.diff(atoms), index)
    return Cells(index, _share((jnp.where(is_inside, values, clipped) - below) / gap, is_inside))


@jax.custom_jvp
def _share(fraction: jax.Array, is_inside: jax.Array) -> jax.Array:
    """`fraction` within [0, 1]. At exactly 0 or 1 the derivative of `clip` would be halved."""
    return jnp.clip(fraction, 0, 1)


_share.defjvps(lambda tangent, _, fraction, is_inside: jnp.where(is_inside, tangent, 0), None)


def locate(values: jax.Array, atoms: jax.Array) -> Cells:
    """Where `values` of any shape lie among the [M] `atoms`. One outside the support goes to the nearer end."""
    return _with_search(lambda search: _cells(values, atoms, search), atoms)


def in_rows(cells: Cells, row: jax.Array, num_rows: int, num_atoms: int) -> Cells:
    """`cells` with their place in a flat table, in which each belongs to its `row`."""
    if num_rows * num_atoms >= 2**31:
        raise ValueError(f"{num_rows} distributions of {num_atoms} atoms are too many for one call; split the batch")
    return cells._replace(below=cells.below + num_atoms * row)


def deposit(table: jax.Array, cells: Cells, mass: jax.Array) -> jax.Array:
    """The flat `table` with each `mass` added to its cell's two atoms."""
    mass = lax.optimization_barrier(mass)  # Fused into the scatter, the work on it would not be vectorised.
    index, upper = cells.below.ravel(), (mass * cells.share).ravel()
    lower = mass.ravel() - upper

    def added(table: jax.Array, index: jax.Array, part: jax.Array) -> jax.Array:
        return table.at[index].add(part, mode="promise_in_bounds", wrap_negative_indices=False)

    def as_complex() -> jax.Array:
        """A CPU scatters one entry at a time, and both parts of a complex number cost no more than one."""
        parts = lax.complex(lower, upper)
        sums = added(jnp.zeros_like(table, parts.dtype), index, parts)
        return table + sums.real + jnp.pad(sums.imag[:-1], (1, 0))

    return lax.platform_dependent(cpu=as_complex, default=lambda: added(added(table, index, lower), index + 1, upper))


def onto(values: jax.Array, probabilities: jax.Array, atoms: jax.Array) -> jax.Array:
    """The projection of equally shaped [..., N] arrays onto valid [M] atoms, unchecked."""
    chex.assert_equal_shape([values, probabilities])
    batch, rows = values.shape[:-1], math.prod(values.shape[:-1])
    row = lax.iota(np.int32, rows).reshape(*batch, 1)

    def projected(search: Search) -> jax.Array:
        cells = in_rows(_cells(values, atoms, search), row, rows, len(atoms))
        return deposit(jnp.zeros(rows * len(atoms), atoms.dtype), cells, probabilities).reshape(*batch, len(atoms))

    return _with_search(projected, atoms)


@jax.jit
def _project(values: jax.Array, probabilities: jax.Array, atoms: jax.Array) -> jax.Array:
    if atoms.ndim > 1:
        with jax.numpy_rank_promotion("allow"):
            return jnp.vectorize(_project, signature="(n),(n),(m)->(m)")(values, probabilities, atoms)
    shape = np.broadcast_shapes(values.shape, probabilities.shape)
    atoms, is_invalid = screened(atoms)
    return nan_where(is_invalid, onto(jnp.broadcast_to(values, shape), jnp.broadcast_to(probabilities, shape), atoms))


def as_points(values: ArrayLike, probabilities: ArrayLike) -> tuple[AnyArray, AnyArray]:
    """A user's [..., N] values and their probabilities, once their shapes are known to agree."""
    values, probabilities = as_array("values", values), as_array("probabilities", probabilities)
    if not values.ndim or values.shape[-1:] != probabilities.shape[-1:]:
        raise ValueError(
            f"values and probabilities must both have shape [..., N]; got {values.shape} and {probabilities.shape}"
        )
    common_batch({"values": values.shape[:-1], "probabilities": probabilities.shape[:-1]})
    return values, probabilities


def project(values: ArrayLike, probabilities: ArrayLike, atoms: ArrayLike) -> jax.Array:
    """The [..., M] probabilities on `atoms` that are nearest, in Cramér distance, to `probabilities` at `values`.

    It keeps the total mass, and the mean too if no value lies outside the support. It has a derivative
    by all three arguments. It takes O(N + M) time on an even grid, and O(N log M + M) on any other.

    >>> import bellman_jax as bj
    >>> bj.distributional.project([0.5, 7.0], [0.5, 0.5], [0, 1, 2]).tolist()
    [0.25, 0.25, 0.5]

    Args:
        values: [..., N], in any order.
        probabilities: [..., N]. The map is linear in them, so they need not sum to 1.
        atoms: [M] or [..., M], strictly increasing.
    """
    values, probabilities = as_points(values, probabilities)
    dtype = float_dtype(values, probabilities, atoms if hasattr(atoms, "dtype") else None)
    atoms = as_atoms(atoms, dtype)
    common_batch({"values": values.shape[:-1], "probabilities": probabilities.shape[:-1], "atoms": atoms.shape[:-1]})
    return _project(to_device(values, dtype), to_device(probabilities, dtype), atoms)
