"""Direct solves on the device for chains of a simple shape: deterministic ones, and those along a line."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.loops import while_loop
from bellman_jax.core.reductions import largest, row_sum, take, unit_roundoff
from bellman_jax.models.chains import SparseChain
from bellman_jax.solvers.linear.system import System, Transposed


def solve_deterministic(system: System, rhs: jax.Array) -> jax.Array:
    """Sums the rewards along the chain, whose length each step doubles."""
    assert isinstance(system.chain, SparseChain)
    # Near 1, the logarithm of a discount keeps the digits that its powers would lose.
    going_on, roundoff = system.chain.probability[:, 0], unit_roundoff(rhs.dtype)
    log_weight = jnp.where(going_on > 1 - 4 * roundoff, 0, jnp.log(going_on)) + jnp.log1p(-system.complement)
    least = float(np.log(roundoff))

    def double(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        total, log_weight, ahead, count = state
        total += jnp.exp(log_weight) * take(total, ahead)
        return total, log_weight + take(log_weight, ahead), take(ahead, ahead), count + 1

    first: tuple[jax.Array, ...] = (rhs, log_weight, system.chain.next_state[:, 0], jnp.int32(0))
    return _pinned(system, while_loop(lambda state: (largest(state[1])[0] > least) & (state[3] < 64), double, first)[0])


def solve_line(system: System, rhs: jax.Array) -> jax.Array:
    """Solves the tridiagonal system of a chain that moves one state at most. Any farther move is left out."""
    chain = system.chain
    assert isinstance(chain, SparseChain)
    move = chain.next_state - lax.broadcasted_iota(np.int32, chain.next_state.shape, 0)
    down, up = (system.discount * row_sum(jnp.where(move == step, chain.probability, 0)) for step in (-1, 1))
    # Without ends the diagonal follows from the rest of its row, so rounding in a row's sum does no harm.
    lost = jnp.where(system.pin > 0, 0, jnp.maximum(1 - row_sum(chain.probability), 0))
    diagonal = (system.complement + system.discount * lost) + (down + up)
    if not isinstance(system, Transposed):
        return _pinned(system, lax.linalg.tridiagonal_solve(-down, diagonal, -up, rhs[:, None])[:, 0])
    total = row_sum(rhs)
    rhs = rhs.at[0].add(jnp.where(system.pin > 0, system.complement * total - total, 0))
    return lax.linalg.tridiagonal_solve(-jnp.roll(up, 1), diagonal, -jnp.roll(down, -1), rhs[:, None])[:, 0]


def _pinned(system: System, x: jax.Array) -> jax.Array:
    """The system's solution, from that of `I - γP`."""
    return jnp.where(system.pin > 0, (x - x[0]) + system.complement * x[0], x)
