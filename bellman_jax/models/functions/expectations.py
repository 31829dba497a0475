"""Dynamics from an expectation operator, which maps next values to their means under each state and action."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.hashing import scattered_bits
from bellman_jax.core.pytrees import pytree, static
from bellman_jax.core.reductions import take, take_action, unit_roundoff
from bellman_jax.models.functions.dynamics import Block, Dynamics, Findings, over_grid
from bellman_jax.models.functions.traced import Traced


@pytree
class Expectations(Dynamics):
    """`operator` takes [S] values and a block's number, and gives [n, A] means. `reward` takes a pair.

    Attributes:
        own_roundings: those of the operator's arithmetic.
        is_checked: whether the operator is known to act as an expectation.
        is_normalized: whether its rows are also known to sum to 1, as far as `roundings` says.
    """

    operator: Traced
    reward: Traced
    own_roundings: int = static()
    is_checked: bool = static(default=False)
    is_normalized: bool = static(default=False)

    @property
    def block_size(self) -> int:
        return self.operator.output(0).shape[0]

    @property
    def roundings(self) -> int:
        return self.own_roundings + 1

    def expecter(self, value: jax.Array) -> Callable[[Block], jax.Array]:
        def expect(block: Block) -> jax.Array:
            means = self.operator(value[: self.states.size], block.number)[0].astype(value.dtype)
            if self.action is None:
                return means
            return take_action(means, take(self.action, self.states_of(block.number)))[:, None]

        return expect

    def examiner(self) -> Callable[[Block], Findings]:
        ones = jnp.ones(self.states.size, self.dtype)
        half = (scattered_bits(len(ones)) >> 31).astype(self.dtype).at[0].set(1).at[-1].set(0)
        of_all, of_half, of_rest = map(self.expecter, (ones, half, ones - half))

        def examine(block: Block) -> Findings:
            mass = jnp.ones(block.shape, self.dtype) if self.is_normalized else of_all(block)
            if not self.is_checked:
                # The chances of a scattered half of the states, and of the rest, must make up the whole.
                parts, slack = (of_half(block), of_rest(block)), 4 * self.roundings * unit_roundoff(self.dtype) * mass
                is_legal = (jnp.minimum(*parts) >= -slack) & (jnp.abs(parts[0] + parts[1] - mass) <= slack)
                mass = jnp.where(is_legal, mass, jnp.nan)
            return Findings(mass, over_grid(self.reward, block.state, block.action)[0].astype(self.dtype), None)

        return examine

    def describe(self, state: int, action: int) -> str | None:
        mass = self.examiner()(self.block(jnp.int32(state // self.block_size))).mass
        if not np.isnan(mass[state % self.block_size, action if self.action is None else 0]):
            return None
        return ": the operator is no expectation here; it must be linear, with finite weights of at least 0"
