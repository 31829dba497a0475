"""Pieces of derivative rules: partial tangents, and failures that do not spread to other members."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from bellman_jax.core.pytrees import is_concrete

Tree = TypeVar("Tree")


def moving(tangents: Tree) -> Tree:
    """A derivative rule's tangents, with None for those that are known to be zero."""
    return jax.tree.map(lambda leaf: None if isinstance(leaf, SymbolicZero) else leaf, tangents)


def still(primals: Tree) -> Tree:
    """Tangents, in the form that `push` takes, of which none moves."""
    return jax.tree.map(lambda _: None, primals)


def push(function: Callable[[Tree], Any], primals: Tree, tangents: Tree) -> tuple[Any, Any]:
    """`jax.jvp` that does no work for a leaf whose tangent is None, such as a table that stays as it is."""
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    given = {place: leaf for place, leaf in enumerate(structure.flatten_up_to(tangents)) if leaf is not None}

    def of_given(changed: dict[int, jax.Array]) -> Any:
        return function(structure.unflatten([changed.get(place, leaf) for place, leaf in enumerate(leaves)]))

    return jax.jvp(of_given, ({place: leaves[place] for place in given},), (given,))


@jax.custom_jvp
def stand_in(array: jax.Array, is_valid: jax.Array, harmless: float) -> jax.Array:
    """`array` with `harmless` for its invalid entries, so that a zero cotangent never meets NaN.

    Unlike `where`, this lets a NaN cotangent through to those entries.
    """
    return jnp.where(is_valid, array, harmless)


stand_in.defjvps(lambda tangent, *_: tangent, None, None)


@jax.custom_jvp
def nan_where(failed: jax.Array, array: jax.Array) -> jax.Array:
    """`array` with NaN where it `failed`. There, a tangent or cotangent becomes NaN unless it is 0."""
    return jnp.where(failed, jnp.nan, array)


@nan_where.defjvp
def _nan_where_jvp(primals: tuple[jax.Array, jax.Array], tangents: tuple[Any, jax.Array]) -> Any:
    def spoil(_: Any, tangent: jax.Array) -> jax.Array:
        return jnp.where(primals[0] & (tangent != 0), jnp.nan, tangent)

    # A solver is the one place where JAX lets a linear map look at its argument.
    return nan_where(*primals), lax.custom_linear_solve(lambda tangent: tangent, tangents[1], spoil, symmetric=True)


def safe_log(array: jax.Array) -> jax.Array:
    """The logarithm, with a derivative of 0 where it is not finite."""
    is_positive = array > 0
    return jnp.where(is_positive, jnp.log(jnp.where(is_positive, array, 1)), jnp.log(lax.stop_gradient(array)))


def with_tangents(
    function: Callable[[Tree], Any], tangents: Callable[[Tree, Any, Tree, Any], Any]
) -> Callable[[Tree], Any]:
    """`function` of one pytree, with the derivative `tangents(argument, result, moving tangents, zero tangents)`.

    The rule takes the result from this very function, so it has derivatives of every order.
    """
    differentiable = jax.custom_jvp(function)

    def rule(primals: tuple[Tree], given: tuple[Tree]) -> tuple[Any, Any]:
        result = differentiable(*primals)
        zeros = jax.tree.map(lambda leaf: zero_from_primal(leaf, symbolic_zeros=True), result)
        return result, tangents(primals[0], result, moving(given[0]), zeros)

    differentiable.defjvp(rule, symbolic_zeros=True)
    # A custom rule costs more than a small solve.
    return lambda argument: function(argument) if is_concrete(argument) else differentiable(argument)
