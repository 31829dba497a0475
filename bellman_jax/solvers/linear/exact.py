"""Solves a chain's linear system when sweeps are too slow: in the way that its size and shape call for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.callbacks import call_on_host
from bellman_jax.core.loops import when
from bellman_jax.core.reductions import unit_roundoff
from bellman_jax.core.split import has_split_states
from bellman_jax.models.chains import Chain, DenseChain, SparseChain, sampled_reach
from bellman_jax.solvers.linear.factorization import BAND, solve_on_host, solve_transposed_on_host
from bellman_jax.solvers.linear.krylov import bicgstab
from bellman_jax.solvers.linear.structured import solve_deterministic, solve_line
from bellman_jax.solvers.linear.system import Approximation, System, Transposed, least_complement

# Up to here elimination keeps up with LAPACK, and a solver without library calls compiles to one function.
_ELIMINATION_STATES = 64
# Up to here a dense LU of a sparse chain beats the alternatives, and its matrix is small.
DENSE_LU_STATES = 256
_KRYLOV_STEPS = 100
_LARGE_GRID = 1 << 13
_DOUBLING_COST = 48
# Wider rows seldom stay on a line, and trying costs every such model compilation.
_LINE_WIDTH = 4
# A call to LAPACK, and one to the host, cost as much as a sweep of this many entries.
_LIBRARY_ENTRIES, _CALLBACK_ENTRIES = 3_000, 200_000
# Each outer iteration starts from a fresh residual, so this much progress is enough.
_ENOUGH_PROGRESS = 1e-3


def exact_cost(chain: Chain) -> jax.Array | float:
    """Roughly what `solve_exactly` costs, in sweeps of the chain."""
    if not isinstance(chain, SparseChain):
        return 64
    num_states, width = chain.probability.shape
    if _is_deterministic(chain):
        return _DOUBLING_COST
    cost: jax.Array | float = 24 + 16 * num_states / width
    if num_states > DENSE_LU_STATES:
        is_band = can_factorize(chain, num_states) and _reach(chain) <= BAND
        cost = jnp.where(is_band, 48 + _CALLBACK_ENTRIES / (num_states * width), 4096 / width)
    if _may_be_line(chain):
        cost = jnp.where(_reach(chain) <= 1, 12 + _LIBRARY_ENTRIES / (num_states * width), cost)
    return cost


def _may_be_line(chain: Chain) -> bool:
    if not isinstance(chain, SparseChain) or chain.extra or has_split_states(chain.probability):
        return False
    num_states, width = chain.probability.shape
    return num_states > _ELIMINATION_STATES and 1 < width <= _LINE_WIDTH


def _is_deterministic(chain: Chain) -> bool:
    return isinstance(chain, SparseChain) and chain.probability.shape[1] == 1 and not chain.extra


def _reach(chain: Chain) -> jax.Array | float:
    """How far the chain's states move, as far as a sample shows."""
    assert isinstance(chain, SparseChain)
    if chain.extra:
        return len(chain.probability)
    return sampled_reach(chain.next_state, chain.probability) if chain.reach is None else chain.reach


def can_factorize(chain: Chain, num_states: int) -> bool:
    """Whether one device can have the chain's matrix. If not, `solve_exactly` has only Krylov steps."""
    is_whole = isinstance(chain, DenseChain | SparseChain) and not any(map(has_split_states, jax.tree.leaves(chain)))
    return is_whole or num_states <= DENSE_LU_STATES


def solve_exactly(system: System, rhs: jax.Array, target: jax.Array) -> Approximation:
    """A solution whose residual meets `target` as far as rounding allows. The caller checks that."""
    if not _may_be_line(system.chain):
        return _in_general(system, rhs, target)

    def on_line(_: object, chain: Chain) -> tuple[Approximation, jax.Array]:
        regular = _regular(own := dataclasses.replace(system, chain=chain))
        y = solve_line(regular, rhs)
        return _checked(own, rhs, y), _is_short(own, rhs, target, _checked(regular, rhs, y))

    def otherwise(_: Approximation, chain: Chain) -> Approximation:
        # Under `vmap` every member comes here if one does. The others must not call the host.
        return _in_general(dataclasses.replace(system, chain=chain), rhs, jnp.where(is_short, target, jnp.inf))

    is_line = jnp.asarray(_reach(system.chain) <= 1)
    found, is_short = when(is_line, on_line, (_nothing(system, rhs), jnp.asarray(True)), system.chain)
    return when(is_short, otherwise, found, system.chain)


def _in_general(system: System, rhs: jax.Array, target: jax.Array) -> Approximation:
    regular = _regular(system)
    if _is_deterministic(system.chain) and not isinstance(system, Transposed):
        return _checked(system, rhs, solve_deterministic(regular, rhs))
    if len(rhs) <= _ELIMINATION_STATES:
        return _checked(system, rhs, _eliminate(regular.matrix(), rhs))
    has_factors = can_factorize(system.chain, len(rhs))
    if (has_factors and isinstance(system.chain, DenseChain)) or len(rhs) <= DENSE_LU_STATES:
        return _checked(system, rhs, jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(regular.matrix()), rhs))

    # Krylov steps suit chains whose factors would fill in. A factorisation suits the rest: cycles, queues and grids.
    # For a band or a large grid, it goes first.
    steps: jax.Array | int = _KRYLOV_STEPS
    if has_factors and isinstance(system.chain, SparseChain):
        steps = jnp.where(_reach(system.chain) <= (2 * len(rhs) ** 0.5 if len(rhs) >= _LARGE_GRID else BAND), 0, steps)
    krylov = _better(_nothing(system, rhs), _checked(system, rhs, bicgstab(system, rhs, target, steps)))
    if not has_factors:
        return krylov
    is_short = _is_short(system, rhs, target, krylov)

    def factorize(best: Approximation) -> Approximation:
        y = _factorized(regular, rhs, is_short)
        return _checked(system, rhs, jnp.where(_checked(regular, rhs, y).size < best.size, y, best.y))

    return when(is_short, factorize, krylov)


def _regular(system: System) -> System:
    """The system that direct solves take, and are judged in: where a policy never ends, the true one is singular."""
    complement = jnp.where(system.complement == 0, least_complement(system.complement.dtype), system.complement)
    return dataclasses.replace(system, complement=complement)


def _nothing(system: System, rhs: jax.Array) -> Approximation:
    return Approximation(jnp.zeros_like(rhs), rhs, system.norm(rhs))


def _is_short(system: System, rhs: jax.Array, target: jax.Array, found: Approximation) -> jax.Array:
    """Whether another way could do much better than what was `found`."""
    enough = jnp.maximum(target, _ENOUGH_PROGRESS * system.norm(rhs))
    return ~(found.size <= jnp.maximum(enough, 16 * unit_roundoff(rhs.dtype) * system.norm(found.y)))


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
