"""Transition tables: dense, sparse, and sparse with a few long rows.

Fields may have batch axes; methods are for one member. Rows are stored as given: not normalised,
and with anything at all in the rows that a model ignores.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from bellman_jax.core.derivatives import moving
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import (
    SHORT_AXIS,
    add_pairwise,
    matmul,
    row_dot,
    row_sum,
    sum_roundings,
    take,
    take_action,
)
from bellman_jax.core.split import has_split_states
from bellman_jax.models.chains import (
    DenseChain,
    ExtraRows,
    SparseChain,
    sampled_reach,
    sparse_dot,
    sparse_sum,
    weighted,
)

_CACHED_ENTRIES = 1 << 18


@pytree
class Outcomes:
    """What the rectangular tables share: [S, A, K] outcomes of each state and action."""

    probability: jax.Array = array(rank=3)
    outcome_reward: jax.Array | None = array(rank=3)
    done: jax.Array | None = array(rank=3)
    is_screened: bool = static(default=False, kw_only=True)

    @property
    def width(self) -> int:
        """The length of the longest row."""
        return self.probability.shape[-1]

    @property
    def roundings(self) -> int:
        """The most roundings that one term meets in a sum over a row."""
        return sum_roundings(self.probability.shape[-1], self.probability.dtype)

    @property
    def has_done(self) -> bool:
        """Whether outcomes can be marked as ending the episode."""
        return self.done is not None

    def is_legal(self, num_states: int) -> jax.Array:
        """Which outcomes can stand in a row that is used."""
        return self.probability >= 0

    def screened(self, num_states: int) -> Self:
        """A small table with NaN for its illegal outcomes, made in the pass that loads it into cache."""
        if self.probability.size > _CACHED_ENTRIES:
            return self
        probability = jnp.where(self.is_legal(num_states), self.probability, jnp.nan)
        return dataclasses.replace(self, probability=jax.lax.optimization_barrier(probability), is_screened=True)

    def mass(self, num_states: int) -> jax.Array:
        """Each row's sum, or NaN if it has an illegal outcome."""
        if self.is_screened:
            return row_sum(self.probability)
        if self.width <= SHORT_AXIS:
            return row_sum(jnp.where(self.is_legal(num_states), self.probability, jnp.nan))
        return jnp.where(self.probability.min(-1) >= 0, row_sum(self.probability), jnp.nan)

    def ending_mass(self) -> jax.Array | None:
        """The part of each row's sum after which the episode is over."""
        return None if self.done is None else row_sum(jnp.where(self.done, self.probability, 0))

    def reward_mass(self, transform: Callable[[jax.Array], jax.Array]) -> jax.Array | None:
        """Each row's sum of probability times `transform(outcome_reward)`."""
        if self.outcome_reward is None:
            return None
        is_finite = jnp.isfinite(self.outcome_reward)
        # Kept apart so that an infinite reward reaches neither impossible outcomes nor derivatives.
        infinite = jnp.where(~is_finite & (self.probability > 0), jax.lax.stop_gradient(self.outcome_reward), 0)
        return row_sum(self.probability * transform(jnp.where(is_finite, self.outcome_reward, 0)) + transform(infinite))

    def mapped(self, change: Callable[[Any], Any]) -> Self:
        """The table with `change` applied to each rectangular part of it."""
        return change(self)

    def continuing(self) -> Self:
        """The table of only those outcomes after which the episode goes on."""
        probability = self.probability if self.done is None else jnp.where(self.done, 0, self.probability)
        return dataclasses.replace(self, probability=probability, outcome_reward=None, done=None)

    def finite(self) -> Self:
        """The table with -1 for NaN and infinity: as illegal, but harmless to a derivative."""
        return dataclasses.replace(self, probability=_finite(self.probability))

    def differentiable(self) -> Self:
        """The table whose `expect` has a derivative that no ignored row can spoil."""
        return self.finite()


def _finite(probability: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(probability), probability, -1)


@jax.custom_jvp
def _product(rows: jax.Array, value: jax.Array) -> jax.Array:
    return matmul(rows, value)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> Any:
    """Only a derivative by the value mixes rows, so only that pays for a finite copy of the table."""
    (rows, value), (by_rows, by_value) = primals, moving(tangents)
    terms = [] if by_rows is None else [matmul(by_rows, value)]
    terms += [] if by_value is None else [matmul(_finite(rows), by_value)]
    return _product(rows, value), add_pairwise(terms)


@pytree
class DenseTable(Outcomes):
    """A table whose k-th outcome is state k. Only a job's has a `known_mass`, from `models.remembered`."""

    as_product: bool = static(default=False)
    known_mass: jax.Array | None = array(rank=2, default=None)

    def mass(self, num_states: int) -> jax.Array:
        return super().mass(num_states) if self.known_mass is None else self.known_mass

    def differentiable(self) -> Self:
        """Derivatives are vectorised, and only a matrix product then keeps a shared table shared."""
        return dataclasses.replace(self, as_product=True)

    def expect(self, value: jax.Array) -> jax.Array:
        """Each row's sum of probability times next value."""
        return (_product if self.as_product else row_dot)(self.probability, value)

    def staying_mass(self) -> jax.Array:
        """The part of each row's sum that leads back to its own state."""
        states, actions, _ = self.probability.shape
        if has_split_states(self.probability):
            return take_action(self.probability.swapaxes(1, 2), jnp.arange(states))
        state, action = (jax.lax.broadcasted_iota(jnp.int32, (states, actions), axis) for axis in (0, 1))
        return take(self.probability, (state, action, state))

    def pick(self, action: jax.Array, weight: jax.Array) -> DenseChain:
        """The chain of each state's row for `action`, times `weight` [S]."""
        return DenseChain(take_action(self.probability, action), weight)

    def mix(self, weight: jax.Array) -> DenseChain:
        """The chain of each state's rows, summed with `weight` [S, A]."""
        num_actions = weight.shape[1]
        if num_actions > SHORT_AXIS:
            return DenseChain(weighted(self.probability, weight).sum(1))
        return DenseChain(add_pairwise([weighted(self.probability[:, a], weight[:, a]) for a in range(num_actions)]))


def _is_legal(next_state: jax.Array, probability: jax.Array, num_states: int) -> jax.Array:
    return (probability >= 0) & (next_state >= 0) & (next_state < num_states)


@pytree
class SparseTable(Outcomes):
    """A table that lists each outcome's next state."""

    next_state: jax.Array = array(rank=3)

    def is_legal(self, num_states: int) -> jax.Array:
        """Which outcomes can stand in a row that is used."""
        return _is_legal(self.next_state, self.probability, num_states)

    def mass(self, num_states: int) -> jax.Array:
        """Each row's sum, or NaN if it has an illegal outcome."""

        def screened(successor: jax.Array, weight: jax.Array) -> jax.Array:
            return weight if self.is_screened else jnp.where(_is_legal(successor, weight, num_states), weight, jnp.nan)

        return sparse_sum(screened, self.next_state, self.probability)

    def expect(self, value: jax.Array) -> jax.Array:
        """Each row's sum of probability times next value."""
        return sparse_dot(self.next_state, self.probability, value)

    def staying_mass(self) -> jax.Array:
        """The part of each row's sum that leads back to its own state."""

        def staying(successor: jax.Array, weight: jax.Array) -> jax.Array:
            return jnp.where(successor == jax.lax.broadcasted_iota(successor.dtype, successor.shape, 0), weight, 0)

        return sparse_sum(staying, self.next_state, self.probability)

    def pick(self, action: jax.Array, weight: jax.Array) -> SparseChain:
        """The chain of each state's row for `action`, times `weight` [S]."""
        rows = take_action(self.next_state, action), weighted(take_action(self.probability, action), weight)
        return SparseChain(*rows, reach=sampled_reach(self.next_state, self.probability))

    def mix(self, weight: jax.Array) -> SparseChain:
        """The chain of each state's rows, summed with `weight` [S, A]."""
        shape = (len(weight), -1)
        return SparseChain(self.next_state.reshape(shape), weighted(self.probability, weight).reshape(shape))


@pytree
class LongRows:
    """Rows of similar length, as an [R, 1, K] table, with the state and action [R] of each."""

    state: jax.Array = array(rank=1)
    action: jax.Array = array(rank=1)
    table: SparseTable

    def weighted(self, weight: jax.Array) -> ExtraRows:
        """These rows of a chain, times `weight` [R]."""
        chain = self.table.mix(weight[:, None])
        return ExtraRows(self.state, chain.next_state, chain.probability)


@pytree
class RaggedTable:
    """A sparse table whose long rows are kept apart, so that they do not widen the others.

    A long row is all zeros in `short`. The methods are those of `SparseTable`.
    """

    short: SparseTable
    long: tuple[LongRows, ...]

    @property
    def width(self) -> int:
        return max(rows.table.width for rows in self.long)

    @property
    def roundings(self) -> int:
        return max(self.short.roundings, *(rows.table.roundings for rows in self.long))

    @property
    def has_done(self) -> bool:
        return self.short.has_done

    def _per_row(self, measure: Callable[[SparseTable], jax.Array | None]) -> jax.Array | None:
        result = measure(self.short)
        for rows in self.long:
            if result is not None and (part := measure(rows.table)) is not None:
                result = result.at[rows.state, rows.action].set(part[:, 0], unique_indices=True)
        return result

    def mapped(self, change: Callable[[SparseTable], SparseTable]) -> "RaggedTable":
        long = tuple(dataclasses.replace(rows, table=change(rows.table)) for rows in self.long)
        return RaggedTable(change(self.short), long)

    def mass(self, num_states: int) -> jax.Array:
        return jnp.asarray(self._per_row(lambda table: table.mass(num_states)))

    def ending_mass(self) -> jax.Array | None:
        return self._per_row(SparseTable.ending_mass)

    def reward_mass(self, transform: Callable[[jax.Array], jax.Array]) -> jax.Array | None:
        return self._per_row(lambda table: table.reward_mass(transform))

    def continuing(self) -> "RaggedTable":
        return self.mapped(SparseTable.continuing)

    def screened(self, num_states: int) -> "RaggedTable":
        return self.mapped(lambda table: table.screened(num_states))

    def finite(self) -> "RaggedTable":
        return self.mapped(SparseTable.finite)

    def differentiable(self) -> "RaggedTable":
        return self.finite()

    def expect(self, value: jax.Array) -> jax.Array:
        return jnp.asarray(self._per_row(lambda table: table.expect(value)))

    def staying_mass(self) -> jax.Array:
        """Leaves out the long rows: only a solver's first guess uses it."""
        return self.short.staying_mass()

    def pick(self, action: jax.Array, weight: jax.Array) -> SparseChain:
        extra = (
            rows.weighted(jnp.where(action[rows.state] == rows.action, weight[rows.state], 0)) for rows in self.long
        )
        return dataclasses.replace(self.short.pick(action, weight), extra=tuple(extra))

    def mix(self, weight: jax.Array) -> SparseChain:
        extra = (rows.weighted(weight[rows.state, rows.action]) for rows in self.long)
        return dataclasses.replace(self.short.mix(weight), extra=tuple(extra))


Table = DenseTable | SparseTable | RaggedTable
