import jax
import numpy as np
import pytest
import scipy.stats
from learning_cases import assert_same

from bellman_jax import learn

KEYS = jax.random.split(jax.random.key(0), 2000)
MEANS = np.array([0.2, 0.7, 0.5])


def test_epsilon_greedy_pays_for_exploring_for_ever():
    run = learn.epsilon_greedy_bandit(KEYS[:200], learn.Bandit.gaussian(MEANS, 0.2), 4000, 0.3, record_every=2000)
    loss = 0.3 * (0.7 - MEANS).mean()
    assert np.diff(run.curves.regret).mean() / 2000 == pytest.approx(loss, rel=0.02)
    assert run.curves.reward[:, 1].mean() == pytest.approx(0.7 - loss, abs=0.003)
    np.testing.assert_allclose(run.regret, np.asarray(run.pulls) @ (0.7 - MEANS))
    np.testing.assert_allclose(run.value.mean(0), MEANS, atol=0.005)


def test_a_constant_step_size_forgets_the_initial_value():
    run = learn.epsilon_greedy_bandit(0, learn.Bandit.gaussian([1.0], 0), 3, learning_rate=0.5, initial_value=9)
    assert run.value.tolist() == [2]


def test_ucb_follows_its_index():
    pulls = np.ones(3)
    for step in range(3, 500):
        pulls[np.argmax(MEANS + 0.8 * np.sqrt(np.log(step) / pulls))] += 1
    np.testing.assert_array_equal(learn.ucb_bandit(0, learn.Bandit.gaussian(MEANS, 0), 500, 0.8).pulls, pulls)


def test_thompson_sampling_matches_a_loop_in_numpy():
    rng, runs = np.random.default_rng(0), np.arange(2000)
    for bandit, options in (
        (learn.Bandit.bernoulli(MEANS), {}),
        (learn.Bandit.gaussian(MEANS, 0.5), {"prior_mean": 1, "prior_std": 0.4}),
    ):
        pulls, total = np.zeros((2, len(runs), 3))
        for _ in range(100):
            if bandit.std is None:
                arm = rng.beta(1 + total, 1 + pulls - total).argmax(1)
                total[runs, arm] += rng.random(len(runs)) < MEANS[arm]
            else:
                precision = 1 / 0.16 + pulls / 0.25
                arm = rng.normal((1 / 0.16 + total / 0.25) / precision, precision**-0.5).argmax(1)
                total[runs, arm] += rng.normal(MEANS[arm], 0.5)
            pulls[runs, arm] += 1
        run = learn.thompson_bandit(KEYS, bandit, 100, **options)
        assert scipy.stats.ks_2samp(np.round(run.regret, 6), np.round(pulls @ (0.7 - MEANS), 6)).pvalue > 1e-3


def test_a_bandit_run_is_the_same_alone_and_in_two_parts():
    bandit = learn.Bandit.bernoulli(MEANS)
    rest = learn.thompson_bandit(KEYS[7], bandit, 50, state=learn.thompson_bandit(KEYS[7], bandit, 50).state)
    assert_same(rest, jax.tree.map(lambda leaf: leaf[7], learn.thompson_bandit(KEYS, bandit, 100)))
