"""The features of linear value functions: a table with a row for each state, or a function of the observation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, to_device
from bellman_jax.core.lookup import row
from bellman_jax.core.pytrees import array, pytree
from bellman_jax.core.reductions import row_dot
from bellman_jax.learn.engine.packing import Function, as_function
from bellman_jax.learn.runs import LinearRun
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults


@pytree
class Features:
    """One of the two forms is set."""

    table: jax.Array | None = array(rank=2)
    function: Function | None

    def of(self, world: World, state: Any) -> jax.Array:
        """The [D] features of `state`. Those of a terminal state are 0."""
        features = jnp.asarray(self.function(state) if self.function else row(jnp.asarray(self.table), state))
        if features.ndim != 1:
            raise ValueError(f"features must return a vector; got shape {features.shape}")
        return jnp.where(world.is_terminal(state), 0, features.astype(world.dtype))

    def whole_table(self, world: World) -> jax.Array:
        """The [S, D] features of numbered states."""
        return world.in_every_state(lambda state: self.of(world, state))

    def answer(self, world: World, weights: jax.Array) -> LinearRun:
        """The run of `weights`, which are in the model's own sign."""
        return LinearRun(weights, None if world.num_states is None else row_dot(self.whole_table(world), weights))

    def faults(self, world: World) -> Faults:
        """Where the features of numbered states are invalid."""
        return {} if world.num_states is None else feature_faults(self.whole_table(world))


def pseudoinverse(matrix: jax.Array) -> jax.Array:
    """Ignores directions that are lost in rounding. JAX's own cut-off grows with the rows, and drops real ones."""
    return jnp.linalg.pinv(matrix, rtol=float(np.finfo(matrix.dtype).eps) * (8 + min(matrix.shape)))


def feature_faults(table: jax.Array) -> Faults:
    """Where a table of features is invalid."""
    return {"state {}: feature {} is not finite": ~jnp.isfinite(table)}


def feature_table(given: ArrayLike, num_states: int, dtype: np.dtype) -> jax.Array:
    """A user's [..., S, D] features."""
    table = as_array("features", given)
    if table.ndim < 2 or table.shape[-2] != num_states or table.size == 0:
        raise ValueError(f"features must have shape [..., S, D] with S = {num_states}; got {table.shape}")
    return to_device(table, dtype)


def as_weights(name: str, given: ArrayLike, table: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """A user's [..., D] weights, for a `table` of features if there is one."""
    weights = as_array(name, given)
    batch_axes(name, weights, D=(weights.shape[-1:] or (1,))[0] if table is None else table.shape[-1])
    return to_device(weights, dtype)


def as_features(world: World, given: Any) -> Features:
    """The features that a user's table or function stands for."""
    if callable(given):
        return Features(None, as_function("features", given))
    if world.num_states is None:
        raise TypeError("the states are not numbered, so features must be a function of the observation")
    return Features(feature_table(given, world.num_states, world.dtype), None)
