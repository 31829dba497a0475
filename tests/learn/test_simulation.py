import jax
import jax.numpy as jnp
import numpy as np
import pytest
from learning_cases import KEYS, A, S, model, policy, rows

import bellman_jax as bj
from bellman_jax import learn

pytestmark = pytest.mark.usefixtures("unoptimized")

START = np.array([0.6, 0, 0.1, 0.2, 0.1])


@pytest.fixture(scope="module")
def logs():
    mdp = model(minimize=True).replace(start=START)
    return mdp, jax.device_get(learn.simulate(KEYS, mdp, policy(0), 20_000, max_episode_steps=4, reward_noise=0.5))


def test_episodes_restart_from_start_and_keep_to_the_limit_and_the_mask(logs):
    mdp, log = logs
    is_last = log.done | log.truncated
    assert (log.state[:, 1:] == log.next_state[:, :-1])[~is_last[:, :-1]].all()
    firsts = log.state[:, 1:][is_last[:, :-1]]
    np.testing.assert_allclose(np.bincount(firsts) / len(firsts), START, atol=0.01)
    stops = np.flatnonzero(is_last[0])
    lengths = np.diff(stops, prepend=-1)
    assert lengths.max() == 4
    np.testing.assert_array_equal(log.truncated[0, stops], (lengths == 4) & ~log.done[0, stops])
    assert np.asarray(mdp.mask)[log.state, log.action].all()
    assert log.done[log.next_state == 4].all()
    # An episode that starts in a terminal state is one step that pays nothing.
    assert (log.next_state[log.state == 4] == 4).all()
    assert not log.reward[log.state == 4].any()


def test_mean_td_error_is_the_bellman_residual(logs):
    mdp, log = logs
    value = np.array([1.0, -2, 0.5, 3, 0])
    errors = np.asarray(learn.td_errors(log, value))
    means = [errors[log.state == state].mean() for state in range(S)]
    np.testing.assert_allclose(means, bj.bellman_residual(mdp, value, policy(0)), atol=0.04)


def test_mean_return_is_the_value_once_cut_episodes_bootstrap(logs):
    mdp, log = logs
    value = bj.evaluate(mdp, policy(0)).value
    returns = np.asarray(learn.returns(log, value))
    np.testing.assert_allclose([returns[log.state == state].mean() for state in range(S)], value, atol=0.04)


def test_returns_stop_at_an_end_a_cut_a_jump_and_the_last_row():
    flags = {"done": [0, 1, 0, 0, 0, 0], "truncated": [0, 0, 1, 0, 0, 0]}
    log = learn.Log(
        [0, 1, 0, 1, 0, 1], 0, [1, 2, 3, 4, 5, 6], [1, 0, 1, 1, 1, 0], 0.5, num_states=2, num_actions=1, **flags
    )
    np.testing.assert_array_equal(learn.returns(log, [10, 20]), [2, 2, 13, 14, 10.5, 11])
    np.testing.assert_array_equal(learn.returns(log), [2, 2, 3, 4, 8, 6])


def test_reward_noise_has_its_size(logs):
    mdp, log = logs
    spread = np.cov(mdp.outcome_reward[0, 1], aweights=mdp.probability[0, 1], bias=True)
    assert log.reward[(log.state == 0) & (log.action == 1)].var() == pytest.approx(spread + 0.25, rel=0.04)


def test_empirical_models_approach_the_true_one(logs):
    mdp, log = logs
    estimate = learn.estimate_mdp(log)
    assert estimate.batch_shape == (8,)
    np.testing.assert_allclose(np.mean(bj.solve(estimate).q, 0)[:4], bj.solve(mdp).q[:4], atol=0.05)
    np.testing.assert_allclose(np.mean(estimate.start, 0), START, atol=0.01)


def test_unseen_actions_are_forbidden_in_the_empirical_model_and_for_q_learning():
    log = learn.Log(
        [0, 0, 0, 1], [1, 1, 1, 0], [-1, -3, -8, -2], [1, 1, 1, 2], 0.5, done=[0, 0, 1, 0], num_states=3, num_actions=2
    )
    expected = [[-np.inf, -4 - 2 / 3], [-2, -np.inf], [0, 0]]
    for estimate in (learn.estimate_mdp(log), jax.jit(learn.estimate_mdp)(log)):
        np.testing.assert_allclose(bj.solve(estimate).q, expected)
    np.testing.assert_allclose(learn.q_learning(0, log, 4000, learn.ByVisits(power=1)).q, expected, atol=0.01)
    with pytest.raises(ValueError, match=r"row 2 .* more than max_outcomes"):
        learn.estimate_mdp(log, max_outcomes=1)


def test_a_long_float32_log_keeps_its_mean_reward():
    log = learn.Log(0, 0, np.full(300_000, 0.1, np.float32), 0, 0.5, num_states=1, num_actions=1)
    assert float(learn.estimate_mdp(log).outcome_reward[0, 0, 0]) == pytest.approx(0.1, rel=5e-5)


def _reset(key):
    return {"cell": jax.random.randint(key, (), 0, 3), "key": key}


def _step(key, state, action):
    cell = jnp.maximum(state["cell"] + 2 * action.astype(int) - 1, 0)
    return {"cell": cell, "key": key}, cell == 3, cell == 3


CORRIDOR = learn.Environment(
    _reset, _step, num_actions=2, num_states=4, discount=0.9, observe=lambda state: state["cell"]
)


def test_learners_run_on_a_users_own_functions():
    run = learn.q_learning(KEYS, CORRIDOR, 3000, 0.5, 0.5)
    np.testing.assert_allclose(run.q, np.broadcast_to(bj.solve(bj.problems.corridor()).q, run.q.shape), atol=1e-6)
    for state, action, reward, next_state, done, _ in rows(learn.simulate(0, CORRIDOR, steps=50)):
        assert next_state == max(state + 2 * action - 1, 0)
        assert reward == done == (next_state == 3)


def test_an_environment_can_mask_actions_and_cut_episodes():
    environment = learn.Environment(
        lambda key: 0,
        lambda key, state, action: (1, 1 + action, False, True),
        num_actions=A,
        num_states=2,
        discount=0.5,
        allowed=lambda state: jnp.arange(A) > 0,
        minimize=True,
    )
    run = learn.q_learning(0, environment, 200, 1.0, 1.0, initial_q=10)
    np.testing.assert_array_equal(run.q, [[np.inf, 7, 8], [np.inf, 10, 10]])
