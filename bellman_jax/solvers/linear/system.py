"""The linear system of a policy's chain, which evaluation, Newton steps and derivatives share."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.loops import while_loop
from bellman_jax.core.reductions import magnitude, row_sum, unit_roundoff
from bellman_jax.models.chains import Chain
from bellman_jax.models.member import Member


def least_complement(dtype: np.dtype) -> float:
    """What stands for a 1 - γ of 0 in a factorisation, where a policy that never ends would make it singular."""
    return unit_roundoff(dtype) ** (2 / 3)


def pin(member: Member) -> jax.Array:
    """The `pin` of a member's systems."""
    return jnp.where(member.ends, 0, member.discount)


@dataclasses.dataclass(frozen=True)
class System:
    """The matrix `I - γP + pin·1·e₀ᵀ`.

    If P's rows sum to 1, `I - γP` is nearly singular along the constant vector. `pin = γ` moves that
    one eigenvalue to 1, and changes solutions by a constant only: `(I - γP)⁻¹b = y + pin·y[0]/(1-γ)`.
    If episodes can end, `pin` is 0.
    """

    chain: Chain
    discount: jax.Array
    complement: jax.Array
    pin: jax.Array

    @classmethod
    def of(cls, member: Member, chain: Chain) -> Self:
        """The system of one of a member's chains."""
        return cls(chain, member.discount, member.complement, pin(member))

    def norm(self, y: jax.Array) -> jax.Array:
        """The norm in which γP contracts."""
        return magnitude(y)

    def carry(self, y: jax.Array) -> jax.Array:
        """`y` less the matrix times `y`."""
        return self.discount * self.chain.expect(y) - self.pin * y[0]

    def apply(self, y: jax.Array) -> jax.Array:
        """The matrix times `y`, with the exact 1 - γ."""
        return self.complement * y + self.discount * (y - self.chain.expect(y)) + self.pin * y[0]

    def matrix(self) -> jax.Array:
        """The dense matrix."""
        transitions = self.chain.matrix()
        row, column = (jax.lax.broadcasted_iota(np.int32, transitions.shape, axis) for axis in (0, 1))
        # Every term holds the chain. XLA would form any other before the loop, whether that needs it or not.
        free = jnp.where(
            row == column, self.complement + self.discount * (1 - transitions), -self.discount * transitions
        )
        return jnp.where(column == 0, free + self.pin, free)


class Transposed(System):
    """The transpose of a `System`, which moves mass forward along the chain."""

    def norm(self, y: jax.Array) -> jax.Array:
        return row_sum(jnp.abs(y))

    def carry(self, y: jax.Array) -> jax.Array:
        return self.discount * self.chain.advance(y) - self.pinned(y)

    def apply(self, y: jax.Array) -> jax.Array:
        return self.complement * y + self.discount * (y - self.chain.advance(y)) + self.pinned(y)

    def matrix(self) -> jax.Array:
        return super().matrix().T

    def pinned(self, y: jax.Array) -> jax.Array:
        """The pin's part of the matrix times `y`."""
        return jnp.where(jnp.arange(len(y)) == 0, self.pin * row_sum(y), 0)


class Approximation(NamedTuple):
    """A solution so far, its residual, and that residual's norm."""

    y: jax.Array
    residual: jax.Array
    size: jax.Array


def sweep(system: System, rhs: jax.Array, target: jax.Array, budget: jax.Array) -> tuple[Approximation, jax.Array]:
    """Iterates `y = rhs + carry(y)` until the residual meets `target`, or for about `budget` sweeps.

    Also returns the number of sweeps. They come in pairs, so that two buffers take turns with no copy.
    """

    def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
        _, _, size, count = state
        return (size > target) & (count < budget)

    def two_sweeps(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, ahead, _, count = state
        y = rhs + system.carry(ahead)
        ahead = rhs + system.carry(y)
        return y, ahead, system.norm(ahead - y), count + 2

    first: tuple[jax.Array, ...] = (jnp.zeros_like(rhs), rhs, jnp.full((), jnp.inf, rhs.dtype), jnp.zeros((), np.int32))
    y, ahead, size, count = while_loop(unfinished, two_sweeps, first)
    return Approximation(y, ahead - y, size), count
