"""Carries any pytree through a batch, whose schedule needs to know each leaf's own axes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.pytrees import Shape, array, pytree, static


@pytree
class Packed:
    """A pytree with each leaf flattened to one axis of its own, and keys as their data."""

    leaves: tuple[jax.Array, ...] = array(rank=1)
    structure: Any = static()
    shapes: tuple[Shape, ...] = static()
    key_kinds: tuple[Any, ...] = static()

    def unpack(self) -> Any:
        """One member's pytree."""
        leaves = []
        for leaf, shape, kind in zip(self.leaves, self.shapes, self.key_kinds, strict=True):
            leaves.append(
                leaf.reshape(shape) if kind is None else jax.random.wrap_key_data(leaf.reshape(shape), impl=kind)
            )
        return self.structure.unflatten(leaves)


def pack(tree: Any, batch_rank: int = 0) -> Packed:
    """Packs a pytree in which every leaf has `batch_rank` batch axes."""
    given, structure = jax.tree.flatten(tree)
    leaves, shapes, kinds = [], [], []
    for leaf in map(jnp.asarray, given):
        kinds.append(jax.random.key_impl(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else None)
        data = leaf if kinds[-1] is None else jax.random.key_data(leaf)
        shapes.append(data.shape[batch_rank:])
        leaves.append(data.reshape(*data.shape[:batch_rank], math.prod(shapes[-1])))
    return Packed(tuple(leaves), structure, tuple(shapes), tuple(kinds))


@pytree
class Function:
    """A user's function. The arrays of a `jax.tree_util.Partial` stay out of the compiled program."""

    packed: Packed

    def __call__(self, *arguments: Any) -> Any:
        return self.packed.unpack()(*arguments)


def as_function(name: str, given: Callable[..., Any]) -> Function:
    """Checks and packs a user's function."""
    if not callable(given):
        raise TypeError(f"{name} must be a function; got {type(given).__name__}")
    return Function(pack(given if isinstance(given, jax.tree_util.Partial) else jax.tree_util.Partial(given)))
