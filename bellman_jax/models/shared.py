"""A dense table that the members of a batch share. Side by side, their sweeps are matrix products."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from bellman_jax.core.pytrees import Batch, pytree
from bellman_jax.core.reductions import SHORT_AXIS, matmul, row_sum, sum_roundings
from bellman_jax.models.chains import DenseChain
from bellman_jax.models.tables import DenseTable

# Below these sizes a member's own sweep, in cache, is as fast.
_LEAST_STATES, _LEAST_MEMBERS = 128, 8
# A product sums in an unknown order, so float32 is summed in pieces of this many terms, and those pairwise.
_PIECE = 32


def _product(rows: jax.Array, value: jax.Array) -> jax.Array:
    if rows.dtype == jnp.float64:
        return matmul(rows, value)
    padding = -len(value) % _PIECE
    pieces = jnp.pad(rows, ((0, 0), (0, 0), (0, padding))).reshape(*rows.shape[:2], -1, _PIECE)
    return row_sum(
        jnp.einsum("sapk,pk->sap", pieces, jnp.pad(value, (0, padding)).reshape(-1, _PIECE), precision="highest")
    )


@pytree
class SharedTable(DenseTable):
    """A `DenseTable` whose chains, for a few actions, use the whole table, which no member then copies."""

    @staticmethod
    def if_shared(table: object, job: object) -> "SharedTable | None":
        """`table` in this form, if that pays for the batch of a `job`."""
        if type(table) is not DenseTable or table.width < _LEAST_STATES or math.prod(Batch(job).shape) < _LEAST_MEMBERS:
            return None
        # Outcomes that end an episode change the table, and their rewards do not.
        is_shared = not Batch(dataclasses.replace(table, outcome_reward=None)).shape
        return SharedTable(**vars(table)) if is_shared else None

    @property
    def roundings(self) -> int:
        dtype, pieces = self.probability.dtype, -(-self.width // _PIECE)
        return super().roundings if dtype == jnp.float64 else _PIECE + sum_roundings(pieces, dtype)

    @property
    def has_whole_chains(self) -> bool:
        """Whether a sweep of a chain is one of the whole table."""
        return self.probability.shape[-2] <= SHORT_AXIS

    def expect(self, value: jax.Array) -> jax.Array:
        return super().expect(value) if self.as_product else _product(self.probability, value)

    def pick(self, action: jax.Array, weight: jax.Array) -> DenseChain:
        if not self.has_whole_chains:
            return super().pick(action, weight)
        return self.mix(jnp.where(jax.nn.one_hot(action, self.probability.shape[1], dtype=bool), weight[:, None], 0))

    def mix(self, weight: jax.Array) -> DenseChain:
        return _SharedChain(self.probability, weight) if self.has_whole_chains else super().mix(weight)


@pytree
class _SharedChain(DenseChain):
    """[S, A, S] rows, summed with a `weight` [S, A]."""

    def expect(self, value: jax.Array) -> jax.Array:
        weight = jnp.asarray(self.weight)
        # A correction's rounding costs nothing in the bound.
        return row_sum(jnp.where(weight != 0, weight * matmul(self.probability, value), 0))

    def matrix(self) -> jax.Array:
        return DenseTable(self.probability, None, None).mix(jnp.asarray(self.weight)).matrix()

    def merged(self, source: jax.Array, root: jax.Array) -> DenseChain:
        return DenseChain(self.matrix()).merged(source, root)
