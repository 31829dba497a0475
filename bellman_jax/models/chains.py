"""The Markov chain that a policy makes of one model. A row sums to less than 1 where episodes end."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.pytrees import pytree
from bellman_jax.core.reductions import add_pairwise, columns, largest, matmul, row_dot, row_sum_of, take

# Up to this width, a sum that is written out, and so fuses with its gathers, is twice as fast.
_FUSED_WIDTH = 32
_SAMPLED_STATES, _SAMPLED_ENTRIES = 32, 2048
# A chain still counts as a band if it also leads to this many states from afar, as a replacement or a reset does.
MOST_HUBS = 16


def weighted(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """`rows` times one weight each. A weight of 0 erases its row, NaN included."""
    weight = weight[..., None]
    return jnp.where(weight != 0, rows * weight, 0)


def sparse_sum(
    term: Callable[[jax.Array, jax.Array], jax.Array], next_state: jax.Array, probability: jax.Array
) -> jax.Array:
    """The sum of `term(next_state, probability)` over the last axis, with no more roundings than `row_sum` has."""
    if probability.shape[-1] > _FUSED_WIDTH:
        return row_sum_of(term, next_state, probability)
    # One term for each outcome fuses into a single pass over the table.
    return add_pairwise(list(map(term, columns(next_state), columns(probability))))


def sparse_dot(next_state: jax.Array, probability: jax.Array, value: jax.Array) -> jax.Array:
    """The sum of `probability * value[next_state]` over the last axis."""
    return sparse_sum(lambda successor, weight: weight * take(value, successor), next_state, probability)


def sampled_reach(next_state: jax.Array, probability: jax.Array) -> jax.Array:
    """The farthest that a sample of the states [S, ...] can move. It is at most 1 only along a line.

    A move round a ring counts the short way. One to a hub, where the neighbours in the sample go too, counts as 2.
    """
    num_states, width = len(probability), math.prod(probability.shape[1:])
    count = min(num_states, max(4, min(_SAMPLED_STATES, _SAMPLED_ENTRIES // width)))
    state = jnp.asarray(np.linspace(0, num_states - 1, count).astype(np.int32))
    target, weight = (take(rows, state).reshape(count, width) for rows in (next_state, probability))
    distance = jnp.where(weight > 0, jnp.abs(target - state[:, None]), 0)
    shortest = jnp.minimum(distance, num_states - distance)
    if width <= MOST_HUBS:
        shortest = jnp.where((target == jnp.roll(target, 1, 0)) | (target == jnp.roll(target, -1, 0)), 0, shortest)
    return largest(jnp.minimum(distance, jnp.maximum(shortest, 2)).astype(np.float32))[0]


@pytree
class DenseChain:
    """A chain as [S, S] rows, times a `weight` [S] if there is one. A weight of 0 erases its row, NaN included."""

    probability: jax.Array
    weight: jax.Array | None = None

    def expect(self, value: jax.Array) -> jax.Array:
        """The expected next value from each state."""
        result = row_dot(self.probability, value)
        return result if self.weight is None else weighted(result[:, None], self.weight)[:, 0]

    def advance(self, mass: jax.Array) -> jax.Array:
        """Where `mass` lies one step later: the transpose of `expect`."""
        return matmul(mass, self.matrix())

    def matrix(self) -> jax.Array:
        """The [S, S] transition matrix."""
        return self.probability if self.weight is None else weighted(self.probability, self.weight)

    def merged(self, source: jax.Array, root: jax.Array) -> "DenseChain":
        """The chain in which each set of states has the row of its `source` [S]. Read values at its `root` [S]."""
        return jax.tree.map(lambda leaf: take(leaf, source), self)


@pytree
class ExtraRows:
    """Rows [R, K] that add to those of the given states [R]."""

    state: jax.Array
    next_state: jax.Array
    probability: jax.Array


@pytree
class SparseChain:
    """A chain as [S, K] successors and probabilities, with long rows kept apart.

    `reach` is the `sampled_reach` of its table, which a solve need find only once.
    """

    next_state: jax.Array
    probability: jax.Array
    extra: tuple[ExtraRows, ...] = ()
    reach: jax.Array | None = None

    def expect(self, value: jax.Array) -> jax.Array:
        """The expected next value from each state."""
        result = sparse_dot(self.next_state, self.probability, value)
        for rows in self.extra:
            result = result.at[rows.state].add(sparse_dot(rows.next_state, rows.probability, value))
        return result

    def advance(self, mass: jax.Array) -> jax.Array:
        """Where `mass` lies one step later: the transpose of `expect`."""
        flow = (self.probability * mass[:, None]).ravel()
        result = jnp.zeros_like(mass).at[self.next_state.ravel()].add(flow, wrap_negative_indices=False)
        for rows in self.extra:
            result = result.at[rows.next_state].add(rows.probability * take(mass, rows.state)[:, None])
        return result

    def matrix(self) -> jax.Array:
        """The [S, S] transition matrix."""
        state, next_state, probability = self.entries()
        return jnp.zeros((len(self.probability),) * 2, probability.dtype).at[state, next_state].add(probability)

    def merged(self, source: jax.Array, root: jax.Array) -> "SparseChain":
        """As for a `DenseChain`. A long row goes to the root alone, so every move leads there."""
        extra = tuple(
            ExtraRows(
                root[rows.state],
                take(root, rows.next_state),
                jnp.where((source[rows.state] == rows.state)[:, None], rows.probability, 0),
            )
            for rows in self.extra
        )
        return SparseChain(take(root, take(self.next_state, source)), take(self.probability, source), extra)

    def entries(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Flat states, next states and probabilities. A next state of probability 0 may be out of range."""
        every_state = jnp.arange(len(self.probability), dtype=self.next_state.dtype)
        blocks = (ExtraRows(every_state, self.next_state, self.probability), *self.extra)
        return (
            jnp.concatenate([jnp.repeat(rows.state, rows.next_state.shape[1]) for rows in blocks]),
            jnp.concatenate([rows.next_state.ravel() for rows in blocks]),
            jnp.concatenate([rows.probability.ravel() for rows in blocks]),
        )


@pytree
class ComputedChain:
    """A chain that is applied and never stored, as `mixed(weight, value, is_transposed)`.

    If there is a `source` [S], each state has the row of that one.
    """

    mixed: jax.tree_util.Partial
    weight: jax.Array
    source: jax.Array | None = None

    def expect(self, value: jax.Array, is_transposed: bool = False) -> jax.Array:
        """The expected next value from each state."""
        result = self.mixed(self.weight, value, is_transposed)
        return result if self.source is None else take(result, self.source)

    def advance(self, mass: jax.Array) -> jax.Array:
        """Where `mass` lies one step later: the transpose of `expect`."""
        return jax.vjp(lambda value: self.expect(value, True), jnp.zeros_like(mass))[1](mass)[0]

    def matrix(self) -> jax.Array:
        """The [S, S] transition matrix, a column at a time."""
        return jax.lax.map(self.expect, jnp.eye(len(self.weight), dtype=self.weight.dtype)).T

    def merged(self, source: jax.Array, root: jax.Array) -> "ComputedChain":
        """As for a `DenseChain`."""
        return ComputedChain(self.mixed, self.weight, source)


Chain = DenseChain | SparseChain | ComputedChain
