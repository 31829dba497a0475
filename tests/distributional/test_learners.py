import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from distributional_cases import coin

import bellman_jax as bj
from bellman_jax import distributional as dist

ATOMS = np.linspace(0, 4, 9)
UNIFORM = np.array([1 / 8, 1 / 4, 1 / 4, 1 / 4, 1 / 8, 0, 0, 0, 0])
LEVELS = (np.arange(5) + 0.5) / 5


def fees():
    """Costs. In state 0, action 0 tosses the coin, action 1 pays 3 and ends, and action 2 is forbidden."""
    next_state = [[[0, 0], [1, 1], [0, 0]]] * 2
    return bj.MDP.sparse(
        next_state,
        np.full((2, 3, 2), 0.5),
        [[0, 3, np.inf]] * 2,
        0.5,
        outcome_reward=[[[0, 1], [0, 0], [0, 0]]] * 2,
        terminal=[False, True],
        minimize=True,
    )


def assert_is_the_answer(run, accuracy):
    np.testing.assert_allclose(run.q, [[1, 3, np.inf], [0, 0, 0]], atol=accuracy)
    np.testing.assert_allclose(run.distribution.mean(), run.q, atol=1e-12)
    if isinstance(run.distribution, dist.Categorical):
        np.testing.assert_allclose(run.distribution.probabilities[0, :2], [UNIFORM, ATOMS == 3], atol=accuracy)
    else:
        np.testing.assert_allclose(run.distribution.quantiles[0, :2], [2 * LEVELS, [3] * 5], atol=0.25 + accuracy)


def test_categorical_td_learns_the_closed_form_on_its_default_support():
    run = dist.categorical_td(jax.random.split(jax.random.key(0), 2), coin(), steps=20_000)
    assert run.distribution.probabilities.shape == (2, 1, 101)
    assert dist.wasserstein(run.distribution, dist.discrete(np.linspace(0, 2, 999))).max() < 0.05
    np.testing.assert_allclose(run.value, run.distribution.mean())


def test_quantile_td_needs_no_unit_and_a_given_rate_is_the_textbook_step():
    mdp = coin().replace(outcome_reward=np.array([1e-3, 1e4])[:, None, None, None] * [0, 1])
    run = dist.quantile_td(0, mdp, steps=20_000, num_quantiles=20)
    np.testing.assert_allclose(
        run.distribution.quantiles[:, 0] / np.array([[1e-3], [1e4]]), [np.arange(0.05, 2, 0.1)] * 2, atol=0.15
    )
    step = dist.quantile_td(0, coin().replace(reward=[[-5.0]]), steps=1, learning_rate=0.1, num_quantiles=5)
    np.testing.assert_allclose(step.distribution.quantiles[0], 0.1 * (LEVELS - 1))


def test_q_learning_finds_each_actions_distribution():
    assert_is_the_answer(dist.categorical_q_learning(0, fees(), 20_000, epsilon=0.5, atoms=ATOMS), 0.06)
    assert_is_the_answer(dist.quantile_q_learning(0, fees(), 20_000, epsilon=0.5, num_quantiles=5), 0.2)


def look_up(params, state):
    return params[state]


def test_c51_and_qr_dqn_find_each_actions_distribution():
    options = {"steps": 3000, "epsilon": 1.0, "learning_rate": optax.linear_schedule(0.05, 0.0, 3000)}
    assert_is_the_answer(dist.c51(0, fees(), look_up, np.zeros((2, 3, 9)), atoms=ATOMS, double=True, **options), 0.06)
    assert_is_the_answer(dist.qr_dqn(0, fees(), look_up, np.zeros((2, 3, 5)), **options), 0.2)


@pytest.mark.filterwarnings("ignore:Rlax categorical_cross_entropy")
def test_the_losses_and_their_gradients_are_those_of_rlax(default_promotion):
    rlax = pytest.importorskip("rlax")
    now, after = np.random.default_rng(0).normal(size=(2, 9))
    levels = (jnp.arange(9) + 0.5) / 9

    @jax.jit
    def ours(now):
        losses = [dist.categorical_loss(now, ATOMS, 0.7, discount, jax.nn.softmax(after)) for discount in (0.0, 0.9)]
        return jnp.stack(losses + [dist.quantile_loss(now, 0.7, 0.9, after, huber) for huber in (0.0, 0.5)])

    @jax.jit
    def theirs(now):
        losses = [rlax.categorical_td_learning(ATOMS, now, 0.7, discount, ATOMS, after) for discount in (0.0, 0.9)]
        return jnp.stack(
            losses + [rlax.quantile_regression_loss(now, levels, 0.7 + 0.9 * after, huber) for huber in (0.0, 0.5)]
        )

    np.testing.assert_allclose(ours(now), theirs(now), rtol=1e-7)  # rlax weighs quantile errors in float32.
    np.testing.assert_allclose(jax.jit(jax.jacobian(ours))(now), jax.jit(jax.jacobian(theirs))(now), atol=1e-7)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"apply must map one observation to shape \(3, 9\)"):
        dist.c51(0, fees(), look_up, np.zeros((2, 9, 3)), atoms=ATOMS, steps=1)
    with pytest.raises(TypeError, match="pass atoms="):
        dist.categorical_td(0, coin(), steps=1, reward_noise=1.0)
    with pytest.raises(ValueError, match="no finite bound on the returns"):
        dist.support(coin(1))
