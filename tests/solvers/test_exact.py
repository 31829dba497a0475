"""Each exact solver, against a dense one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bellman_jax.models.chains import SparseChain
from bellman_jax.solvers.linear.exact import solve_exactly
from bellman_jax.solvers.linear.system import System, Transposed

SIZE = 301
STATE = np.arange(SIZE)[:, None]
SUCCESSORS = {
    "queue": np.clip(STATE + np.array([-1, 0, 1]), 0, SIZE - 1),
    "band": np.clip(STATE + np.array([-5, 2, 2]), 0, SIZE - 1),
    "ring": (STATE + np.array([1, 3, -16])) % SIZE,
    "renewal": np.minimum(STATE + np.array([1, 1, 1]), SIZE - 1) * (STATE % 100 < 99),
    "replacement": np.minimum(STATE * np.array([1, 1, 0]) + np.array([0, 2, 1]) + 4 * (STATE % 2), SIZE - 1),
    "narrow ring": (STATE + np.array([-1, 0, 1])) % SIZE,
    "line with a rare jump": np.clip(STATE + np.array([-1, 1, 1]) + 100 * (STATE == 5), 0, SIZE - 1),
    "staying": STATE + np.array([0, 0, 0]),
    "deterministic": np.random.default_rng(0).integers(SIZE, size=(SIZE, 1)),
}


@jax.jit(static_argnums=0)
def solved(kind, chain, pin, rhs):
    system = kind(chain, jnp.asarray(1 - 1e-5), jnp.asarray(1e-5), pin)
    return solve_exactly(system, rhs, jnp.zeros(())).y, system.matrix()


@pytest.mark.parametrize("kind", [System, Transposed])
@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("name", SUCCESSORS)
def test_a_slow_chain_is_solved(name, ends, kind):
    rng, successors = np.random.default_rng(1), SUCCESSORS[name]
    probability = rng.dirichlet(np.ones(successors.shape[1]), SIZE) * np.where(ends & (STATE % 50 == 7), 0.5, 1)
    rhs = rng.standard_normal(SIZE)
    found, matrix = solved(
        kind, SparseChain(successors.astype(np.int32), probability), np.float64(0 if ends else 1 - 1e-5), rhs
    )
    expected = np.linalg.solve(matrix, rhs)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * np.abs(expected).max())
