"""Solves a chain's linear system when sweeps are too slow: by LU, doubling, BiCGSTAB or a sparse factorisation."""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.callbacks import call_on_host
from bellman_jax.core.loops import when, while_loop
from bellman_jax.core.reductions import largest, matmul, scattered_bits, take, unit_roundoff
from bellman_jax.core.split import has_split_states
from bellman_jax.models.chains import Chain, DenseChain, SparseChain, sampled_reach
from bellman_jax.solvers.linear.factorization import BAND, solve_on_host, solve_transposed_on_host
from bellman_jax.solvers.linear.system import Approximation, System, Transposed, least_complement

# Up to here elimination keeps up with LAPACK, and a solver without library calls compiles to one function.
_ELIMINATION_STATES = 64
# Up to here a dense LU of a sparse chain beats the alternatives, and its matrix is small.
DENSE_LU_STATES = 256
_KRYLOV_STEPS = 100
_LARGE_GRID = 1 << 13
_DOUBLING_COST = 48
# A call to the host costs as much as a sweep of this many entries.
_CALLBACK_ENTRIES = 200_000
# Each outer iteration starts from a fresh residual, so this much progress is enough.
_ENOUGH_PROGRESS = 1e-3


def exact_cost(chain: Chain) -> jax.Array | float:
    """Roughly what `solve_exactly` costs, in sweeps of the chain."""
    if not isinstance(chain, SparseChain):
        return 64
    num_states, width = chain.probability.shape
    if _is_deterministic(chain):
        return _DOUBLING_COST
    if num_states <= DENSE_LU_STATES:
        return 24 + 16 * num_states / width
    is_band = can_factorize(chain, num_states) and _reach(chain) <= BAND
    return jnp.where(is_band, 48 + _CALLBACK_ENTRIES / (num_states * width), 4096 / width)


def _is_deterministic(chain: Chain) -> bool:
    return isinstance(chain, SparseChain) and chain.probability.shape[1] == 1 and not chain.extra


def _reach(chain: Chain) -> jax.Array | float:
    """How far the chain's states move, as far as a sample shows."""
    assert isinstance(chain, SparseChain)
    if chain.extra:
        return len(chain.probability)
    return sampled_reach(chain.next_state, chain.probability) if chain.reach is None else chain.reach


def _doubled(system: System, rhs: jax.Array) -> jax.Array:
    """Sums the rewards along a deterministic chain, whose length each step doubles."""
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
    x = while_loop(lambda state: (largest(state[1])[0] > least) & (state[3] < 64), double, first)[0]
    return jnp.where(system.pin > 0, (x - x[0]) + system.complement * x[0], x)


def can_factorize(chain: Chain, num_states: int) -> bool:
    """Whether one device can have the chain's matrix. If not, `solve_exactly` has only Krylov steps."""
    is_whole = isinstance(chain, DenseChain | SparseChain) and not any(map(has_split_states, jax.tree.leaves(chain)))
    return is_whole or num_states <= DENSE_LU_STATES


def solve_exactly(system: System, rhs: jax.Array, target: jax.Array) -> Approximation:
    """A solution whose residual meets `target` as far as rounding allows. The caller checks that."""
    complement = jnp.where(system.complement == 0, least_complement(rhs.dtype), system.complement)
    regular = dataclasses.replace(system, complement=complement)
    if _is_deterministic(system.chain) and not isinstance(system, Transposed):
        return _checked(system, rhs, _doubled(regular, rhs))
    if len(rhs) <= _ELIMINATION_STATES:
        return _checked(system, rhs, _eliminate(regular.matrix(), rhs))
    has_factors = can_factorize(system.chain, len(rhs))
    if (has_factors and isinstance(system.chain, DenseChain)) or len(rhs) <= DENSE_LU_STATES:
        return _checked(system, rhs, jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(regular.matrix()), rhs))

    # Krylov steps suit chains that mix fast but for a few modes, whose factors would fill in.
    # A factorisation suits the rest: cycles, queues and grids. For a band or a large grid, it goes first.
    nothing = Approximation(jnp.zeros_like(rhs), rhs, system.norm(rhs))
    steps: jax.Array | int = _KRYLOV_STEPS
    if has_factors and isinstance(system.chain, SparseChain):
        steps = jnp.where(_reach(system.chain) <= (2 * len(rhs) ** 0.5 if len(rhs) >= _LARGE_GRID else BAND), 0, steps)
    krylov = _better(nothing, _checked(system, rhs, bicgstab(system, rhs, target, steps)))
    if not has_factors:
        return krylov
    enough = jnp.maximum(target, _ENOUGH_PROGRESS * nothing.size)
    is_short = krylov.size > jnp.maximum(enough, 16 * unit_roundoff(rhs.dtype) * system.norm(krylov.y))

    def factorize(best: Approximation) -> Approximation:
        # Judged in the regular system: where a policy never ends, no step lowers the true residual.
        y = _factorized(regular, rhs, is_short)
        return _checked(system, rhs, jnp.where(_checked(regular, rhs, y).size < best.size, y, best.y))

    return when(is_short, factorize, krylov)


def _eliminate(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    """Gauss-Jordan elimination. With the pinned column last, diagonal dominance makes pivoting needless."""
    rows = lax.broadcasted_iota(np.int32, (len(rhs), 1), 0)

    def clear_column(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        k, augmented = state
        column = lax.dynamic_slice_in_dim(augmented, k, 1, axis=1)
        row = lax.dynamic_slice_in_dim(augmented, k, 1) / lax.dynamic_slice_in_dim(column, k, 1)
        column, row = lax.optimization_barrier((column, row))  # Lets the update happen in place.
        return k - 1, jnp.where(rows == k, row, augmented - column * row)

    first = (jnp.asarray(len(rhs) - 1, np.int32), jnp.column_stack([matrix, rhs]))
    return lax.while_loop(lambda state: state[0] >= 0, clear_column, first)[1][:, -1]


def _checked(system: System, rhs: jax.Array, y: jax.Array) -> Approximation:
    residual = rhs - system.apply(y)
    return Approximation(y, residual, system.norm(residual))


def _better(old: Approximation, new: Approximation) -> Approximation:
    return jax.tree.map(functools.partial(jnp.where, new.size < old.size), new, old)


def _factorized(system: System, rhs: jax.Array, is_needed: jax.Array) -> jax.Array:
    assert isinstance(system.chain, SparseChain)
    arguments = (is_needed, *system.chain.entries(), system.discount, system.complement, system.pin, rhs)

    solve = solve_transposed_on_host if isinstance(system, Transposed) else solve_on_host

    def on_host(*arguments: jax.Array) -> jax.Array:
        return call_on_host(solve, rhs, *arguments)

    # A host call cannot be lowered for a platform that this process lacks. Sweeps and Krylov steps then go on alone.
    elsewhere = (lambda *_: jnp.zeros_like(rhs)) if jax.default_backend() == "cpu" else on_host
    return lax.platform_dependent(*arguments, cpu=on_host, default=elsewhere)


class _Krylov(NamedTuple):
    y: jax.Array
    residual: jax.Array
    direction: jax.Array
    size: jax.Array
    steps: jax.Array


class LinearMap(Protocol):
    """All that Krylov steps need of a system."""

    def apply(self, y: jax.Array, /) -> jax.Array: ...

    def norm(self, y: jax.Array, /) -> jax.Array: ...


def bicgstab(system: LinearMap, rhs: jax.Array, target: jax.Array, steps: jax.Array | int) -> jax.Array:
    """Van der Vorst's (1992) method. It can break down or diverge, so the result must be checked."""
    scale = system.norm(rhs)
    rhs, target = rhs / scale, target / scale
    # The usual shadow, the right-hand side, breaks down at once on a cycle. Hashed indices do not.
    shadow = (scattered_bits(len(rhs)) >> 8).astype(rhs.dtype) / 2**23 - 1

    def step(state: _Krylov) -> _Krylov:
        image = system.apply(state.direction)
        along = matmul(shadow, image)
        alpha = matmul(shadow, state.residual) / along
        half = state.residual - alpha * image
        half_image = system.apply(half)
        omega = matmul(half_image, half) / jnp.maximum(matmul(half_image, half_image), np.finfo(rhs.dtype).tiny)
        residual = half - omega * half_image
        beta = matmul(shadow, residual) / (along * omega)
        y = state.y + alpha * state.direction + omega * half
        return _Krylov(
            y, residual, residual + beta * (state.direction - omega * image), system.norm(residual), state.steps + 1
        )

    def unfinished(state: _Krylov) -> jax.Array:
        return (state.size > target) & (state.size < 1e6) & (state.steps < steps)

    first = _Krylov(jnp.zeros_like(rhs), rhs, rhs, jnp.ones((), rhs.dtype), jnp.zeros((), np.int32))
    return scale * while_loop(unfinished, step, first).y
