"""Each tabular learner approaches its own exact answer, on a model with costs and every option."""

import jax
import numpy as np
import optax
import pytest
from learning_cases import KEYS, model, policy

import bellman_jax as bj
from bellman_jax import learn

STEPS = 100_000
COSTS = model(minimize=True)


def assert_near(runs, exact, tolerance=0.03):
    np.testing.assert_allclose(runs, np.broadcast_to(exact, runs.shape), atol=2.5 * tolerance)
    np.testing.assert_allclose(np.mean(runs, 0), exact, atol=tolerance)


@pytest.mark.parametrize("learner", [learn.q_learning, learn.double_q_learning])
def test_off_policy_control_finds_the_optimum_despite_a_step_limit(learner):
    run, exact = learner(KEYS, COSTS, STEPS, epsilon=0.8, max_episode_steps=2), bj.solve(COSTS)
    assert_near(run.q, exact.q)
    assert_near(run.value, exact.value)
    assert_near(run.policy, exact.policy, 0)


@pytest.mark.parametrize("learner", [learn.sarsa, learn.expected_sarsa])
def test_on_policy_control_finds_the_best_exploring_policy(learner):
    q, uniform = bj.solve(COSTS).q, np.asarray(COSTS.mask) / np.asarray(COSTS.mask).sum(1, keepdims=True)
    for _ in range(5):
        q = bj.evaluate(COSTS, 0.8 * uniform + 0.2 * np.eye(3)[np.argmin(q, 1)] * np.asarray(COSTS.mask)).q
    assert np.abs(q[:4, 2] - bj.solve(COSTS).q[:4, 2]).max() > 0.3
    assert_near(learner(KEYS, COSTS, STEPS, epsilon=0.8, max_episode_steps=2).q, q)


@pytest.mark.parametrize("learner", [learn.soft_q_learning, learn.synchronous_q_learning])
def test_soft_learners_find_the_soft_optimum(learner):
    soft = {"temperature": 1.5, "prior": policy(2)}
    run, exact = learner(KEYS, COSTS, STEPS, **soft), bj.solve(COSTS, **soft)
    assert_near(run.q, exact.q)
    assert_near(run.value, exact.value)
    assert_near(run.policy, exact.policy)


def test_a_large_dense_model_with_many_actions():
    mdp = bj.problems.random_dense(0, 25, 40, 0.5, dtype=np.float32)
    mdp = mdp.replace(mask=np.random.default_rng(0).random((25, 40)) < 0.7)
    run = learn.q_learning(KEYS, mdp, STEPS, epsilon=0.9)
    assert_near(run.q, bj.solve(mdp).q, 0.01)
    np.testing.assert_array_equal(learn.q_learning(KEYS[3], mdp, STEPS, epsilon=0.9).q, run.q[3])


def test_synchronous_q_learning_with_full_steps_is_value_iteration():
    mdp = bj.problems.sutton_barto_grid()
    q = np.zeros((25, 4))
    for _ in range(3):
        q = bj.bellman_q(mdp, q)
    np.testing.assert_allclose(learn.synchronous_q_learning(0, mdp, 3, 1.0).q, q)


@pytest.mark.parametrize(
    ("learner", "options"),
    [
        (learn.td, {}),
        (learn.n_step_td, {"n": 3}),
        (learn.td_lambda, {"trace_decay": 0.7}),
        (learn.monte_carlo, {}),
        (learn.off_policy_td, {"behavior": policy(1)}),
    ],
)
def test_prediction_finds_the_policys_values_despite_a_step_limit(learner, options):
    run = learner(KEYS, COSTS, policy(0), STEPS, max_episode_steps=5, **options)
    assert_near(run.value, bj.evaluate(COSTS, policy(0)).value, 0.04)


def test_a_cap_moves_the_fixed_point_to_the_capped_policy():
    target, behavior = policy(0), policy(1) ** 4 / (policy(1) ** 4).sum(1, keepdims=True)
    capped = np.minimum(target, behavior)
    exact = bj.evaluate(COSTS, capped / capped.sum(1, keepdims=True)).value
    assert np.abs(exact - bj.evaluate(COSTS, target).value).max() > 0.2
    assert_near(learn.off_policy_td(KEYS, COSTS, target, STEPS, behavior=behavior, cap=1).value, exact)


def test_q_learning_finds_the_shortest_path_on_the_grid(float32_default):
    mdp = bj.problems.grid_world("S... \n .... \n .... \n ...G", 0.95, step_reward=-0.04)
    run = learn.q_learning(KEYS, mdp, 32_000, 0.1, optax.linear_schedule(0.1, 0, 32_000), record_every=8000)
    assert run.q.dtype == np.float32
    np.testing.assert_allclose(bj.evaluate(mdp, run.policy).value[:, 0], 0.592806, atol=1e-5)
    np.testing.assert_allclose(run.value[:, 0], 0.592806, atol=1e-4)
    np.testing.assert_allclose(run.curves.episodes.sum(1), 5000, rtol=0.05)
    assert (np.abs(run.q - bj.solve(mdp).q[None]).max((1, 2)) > 0.1).all()


def test_maximization_bias():
    mdp, noise = bj.problems.maximization_bias()
    keys = jax.random.split(jax.random.key(0), 4000)
    single, double = (
        np.mean(learner(keys, mdp, 600, 0.1, 0.1, reward_noise=noise, record_episodes=300).episodes.length == 2, 0)
        for learner in (learn.q_learning, learn.double_q_learning)
    )
    assert single[0] == pytest.approx(0.5, abs=0.03)
    assert single.max() == pytest.approx(0.94, abs=0.02)
    assert single[-10:].mean() == pytest.approx(0.12, abs=0.015)
    assert double[-10:].mean() == pytest.approx(0.07, abs=0.015)
    assert double.max() < 0.55
