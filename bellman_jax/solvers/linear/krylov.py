"""Krylov steps, for chains that mix fast but for a few modes."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.hashing import scattered_bits
from bellman_jax.core.loops import while_loop
from bellman_jax.core.reductions import matmul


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
