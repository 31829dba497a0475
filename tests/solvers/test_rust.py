"""Rust (1987), Table IX: bus group 4 at a discount of 0.9999."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bellman_jax as bj

RECORDS = Path(__file__).parents[3] / "shared" / "data" / "rust" / "rust_group4.csv"
pytestmark = pytest.mark.skipif(not RECORDS.exists(), reason=f"Rust's records are not at {RECORDS}")


def log_likelihoods():
    records = np.genfromtxt(RECORDS, delimiter=",", names=True)
    records = records[records["period"] > 0]
    state, decision, usage = (records[name].astype(int) for name in ("state", "decision", "usage"))
    mileage = np.arange(90)
    next_state = np.minimum(np.stack([mileage, 0 * mileage], 1)[..., None] + np.arange(3), 89)
    probability = np.broadcast_to(np.bincount(usage) / len(usage), next_state.shape)

    def each(parameters):
        replacement, slope = parameters
        reward = jnp.stack([-slope * (0.001 * mileage), jnp.full(90, -replacement)], 1)
        return bj.solve(bj.MDP.sparse(next_state, probability, reward, 0.9999), temperature=1).log_policy[
            state, decision
        ]

    return each


def test_table_ix():
    each = log_likelihoods()
    scores_of, parameters = jax.jit(jax.jacfwd(each)), np.array([5.0, 1.0])
    for _ in range(200):
        scores = np.asarray(scores_of(parameters))
        parameters += 0.5 * np.linalg.solve(scores.T @ scores, scores.sum(0))
    np.testing.assert_allclose(parameters, [10.0749422, 2.29309298], atol=1e-5)
    np.testing.assert_allclose(np.sqrt(np.diag(np.linalg.inv(scores.T @ scores))), [1.582, 0.639], atol=1e-3)
    np.testing.assert_allclose(each(parameters).sum(), -163.584284, atol=1e-6)


def test_float32_keeps_the_likelihood_and_its_gradient():
    def total(parameters):
        return log_likelihoods()(parameters).sum()

    for parameters in ([10.0749422, 2.29309298], [9.0, 2.0], [11.0, 3.0], [10.0, 2.5]):
        double = jax.value_and_grad(total)(np.array(parameters))
        with jax.enable_x64(False):
            single = jax.value_and_grad(total)(np.float32(parameters))
        assert abs(float(single[0]) - float(double[0])) < 2e-4
        np.testing.assert_allclose(single[1], double[1], atol=1e-3)
