"""Solves a chain's linear system in full, for derivatives and occupancies."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.loops import while_loop
from bellman_jax.core.reductions import magnitude, unit_roundoff
from bellman_jax.solvers.iteration.certificate import SIZE_SHARE
from bellman_jax.solvers.linear.exact import can_factorize, exact_cost, solve_exactly
from bellman_jax.solvers.linear.system import System, sweep

_SWEEPS_PER_ROUND = 24
_TARGET_ROUNDINGS = 8
# Sweeps gain all digits within this many for each 1/(1-γ). With no discount they get the second number.
_SWEEPS_PER_HORIZON, _UNDISCOUNTED_SWEEPS = 64, 1 << 17


class _Progress(NamedTuple):
    y: jax.Array
    residual: jax.Array
    size: jax.Array
    target: jax.Array
    sweeps: jax.Array
    is_worth_it: jax.Array


def solve_fully(system: System, rhs: jax.Array, patience: jax.Array) -> jax.Array:
    """The solution for `rhs`, or NaN if its residual cannot be made small.

    The residual ends under 1e-9·(1-γ) of the solution, or at the level of rounding. Sweeps go first,
    and get `patience` of them before they must show progress. Exact solves do the rest.
    """
    scale, roundoff, cost = magnitude(rhs), unit_roundoff(rhs.dtype), exact_cost(system.chain)
    rhs = rhs / jnp.where(scale > 0, scale, 1)
    share = jnp.maximum(SIZE_SHARE * system.complement, _TARGET_ROUNDINGS * roundoff)

    def unfinished(state: _Progress) -> jax.Array:
        return (state.size > state.target) & state.is_worth_it

    def by_sweeps(state: _Progress) -> _Progress:
        step, count = sweep(system, state.residual, state.target, jnp.int32(_SWEEPS_PER_ROUND))
        y, sweeps = state.y + step.y, state.sweeps + count
        target = jnp.maximum(state.target, share * system.norm(y))
        is_fast = jnp.log(step.size / target) * _SWEEPS_PER_ROUND < cost * jnp.log(state.size / step.size)
        return _Progress(
            y, step.residual, step.size, target, sweeps, is_fast | (sweeps < jnp.minimum(patience, jnp.int32(cost)))
        )

    def exactly(state: _Progress) -> _Progress:
        # Or XLA would factorise before the loop, whether it runs or not.
        residual, chain = jax.lax.optimization_barrier((state.residual, system.chain))
        y = state.y + solve_exactly(dataclasses.replace(system, chain=chain), residual, state.target).y
        residual = rhs - system.apply(y)
        size = system.norm(residual)
        return _Progress(y, residual, size, share * system.norm(y), state.sweeps, size < 0.5 * state.size)

    def enough(state: _Progress) -> jax.Array:
        # Computing a residual rounds too, the more so where many states lead to one.
        return jnp.maximum(state.target, (4 * _TARGET_ROUNDINGS + len(rhs) ** 0.5) * roundoff * system.norm(state.y))

    size, true = system.norm(rhs), jnp.asarray(True)
    state = while_loop(
        unfinished, by_sweeps, _Progress(jnp.zeros_like(rhs), rhs, size, share * size / 2, jnp.int32(0), true)
    )
    state = while_loop(unfinished, exactly, state._replace(is_worth_it=true))
    if not can_factorize(system.chain, len(rhs)):  # Krylov steps stall on a long cycle. Sweeps are slow, but sure.
        most = jnp.where(system.complement > 0, _SWEEPS_PER_HORIZON / system.complement, _UNDISCOUNTED_SWEEPS)
        most = jnp.minimum(most, 2**30).astype(np.int32)
        state = while_loop(lambda state: (state.size > enough(state)) & (state.sweeps < most), by_sweeps, state)
    return jnp.where(state.size <= enough(state), scale * state.y, jnp.nan)
