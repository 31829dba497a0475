"""A seeded slice of `python -m stress_distributions`, and chains on which plain backups are slow."""

import dataclasses

import numpy as np
import pytest
from distributional_cases import coin
from stress_distributions import SOUND, Trial, run

import bellman_jax as bj
from bellman_jax import distributional as dist
from bellman_jax.distributional.solvers import methods

SLICE = (
    Trial("quantile", "float32", "sparse", "policy", 11),  # Merges sorted runs.
    Trial("quantile", "float64", "dense", "pairs", 11),  # Sorts once for all targets.
    Trial("categorical", "float64", "sparse", "pairs", 11),
)


@pytest.mark.parametrize("trial", SLICE, ids=lambda trial: " ".join(map(str, trial)))
def test_no_false_bound_and_a_slightly_wrong_answer_would_be_caught(trial, monkeypatch):
    results = run(trial, 30, (0,))
    assert [result for result in results if result[0] not in SOUND] == []
    assert sum(name == "converged" for name, _ in results) >= 15

    def overconfident(*arguments, solver=getattr(dist, trial.solver), **options):  # noqa: B008
        answer = solver(*arguments, **options)
        return dataclasses.replace(answer, error_bound=answer.error_bound / 100)

    monkeypatch.setattr(dist, trial.solver, overconfident)
    assert "false bound" in dict(run(trial, 10, (0,)))


def test_a_ring_that_mixes_slowly_takes_few_backups():
    rng, states = np.random.default_rng(0), 300
    next_state = (np.arange(states)[:, None, None] + [1, 3]) % states
    mdp = bj.MDP.sparse(next_state, rng.dirichlet((1, 1), (states, 1)), rng.random((states, 1)), 0.999)
    returns = dist.categorical(mdp, action=np.zeros(states, int), num_atoms=11)
    assert returns.iterations < 100
    chain = np.zeros((states, states))
    np.put_along_axis(chain, next_state[:, 0], np.asarray(mdp.table.probability[:, 0]), 1)
    value = np.linalg.solve(np.eye(states) - 0.999 * chain, np.asarray(mdp.reward[:, 0]))
    np.testing.assert_allclose(returns.mean(), value, rtol=1e-8)


def test_a_krylov_step_that_wipes_out_all_mass_is_not_taken_for_the_answer(monkeypatch):
    monkeypatch.setattr(methods, "correction", lambda operator, residual, *_: 0 * residual - 1)
    returns = dist.categorical(coin(0.9), action=[0], num_atoms=13)
    np.testing.assert_allclose([returns.probabilities.sum(), returns.mean()[0]], [1, 5], atol=1e-7)
