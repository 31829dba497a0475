import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bellman_jax as bj

P = np.array([np.eye(2), np.eye(2)])
R = np.array([[1.0, 0.0], [0.0, 2.0]])


def test_batch_axes_broadcast_and_a_shared_table_is_not_copied():
    discount = np.array([[0.5], [0.9]])
    mdp = bj.MDP.dense(P, R * np.arange(1, 4)[:, None, None], discount)
    assert (mdp.batch_shape, mdp.num_states, mdp.num_actions) == ((2, 3), 2, 2)
    assert mdp.transitions.shape == (2, 2, 2)
    np.testing.assert_allclose(bj.solve(mdp).value[..., 1], 2 * np.arange(1, 4) / (1 - discount))


def test_a_discount_with_one_entry_for_each_state_is_still_a_batch():
    assert bj.MDP.dense(P, R, [0.5, 0.9]).batch_shape == (2,)


def test_a_reward_shaped_like_the_transitions_is_still_a_batch():
    assert bj.MDP.dense(P, np.ones((2, 2, 2)), 0.9).batch_shape == (2,)


@pytest.mark.parametrize(
    ("table", "reward", "expected"),
    [
        (P.astype(int), R.astype(int), np.float64),
        (P.astype(np.float16), jnp.asarray(R, jnp.bfloat16), np.float64),
        (P.astype(np.float32), R.astype(np.float32), np.float32),
        (P.astype(np.float32), R, np.float64),
        (P.tolist(), R.tolist(), np.float64),
    ],
)
def test_the_dtype_follows_the_input(table, reward, expected):
    assert bj.MDP.dense(table, reward, 0.9).dtype == expected


def test_without_x64_everything_is_float32(float32_default):
    assert bj.solve(bj.MDP.dense(P, R, 0.9)).value.dtype == np.float32


def test_later_writes_to_the_input_do_not_reach_the_model():
    reward, mask = R.copy(), np.ones((2, 2), bool)
    mdp = bj.MDP.dense(P, reward, 0.9, mask=mask)
    reward[:], mask[:] = 7, False
    np.testing.assert_array_equal(mdp.reward, R)
    assert mdp.mask.all()


def test_a_model_is_immutable_and_replace_makes_another():
    mdp = bj.MDP.dense(P, R, 0.9)
    with pytest.raises(dataclasses.FrozenInstanceError):
        mdp.reward = R
    np.testing.assert_allclose(bj.solve(mdp.replace(reward=2 * R, discount=0.5)).value, [4, 8])
    np.testing.assert_allclose(bj.solve(mdp).value, [18, 20])


def test_replace_can_add_a_batch():
    batch = bj.MDP.dense(P, R, 0.9).replace(reward=np.stack([R, R, R]))
    assert batch.batch_shape == (3,)
    assert batch.transitions.shape == (2, 2, 2)


def test_replace_checks_its_input():
    mdp = bj.MDP.dense(P, R, 0.9)
    with pytest.raises(ValueError, match="state 0, action 0: the reward is nan"):
        mdp.replace(reward=R * np.nan)
    with pytest.raises(TypeError, match="cannot replace rewards"):
        mdp.replace(rewards=R)


def test_replace_keeps_the_discount_that_float32_cannot_hold():
    mdp = bj.MDP.dense(P.astype(np.float32), R.astype(np.float32), 0.9999)
    solution = bj.solve(mdp.replace(reward=R.astype(np.float32) / 2))
    assert abs(float(solution.value[1]) - 10_000) <= solution.error_bound < 0.05


def test_start_is_uniform_over_states_that_are_not_terminal():
    np.testing.assert_allclose(bj.problems.corridor().start, [1 / 3, 1 / 3, 1 / 3, 0])
    np.testing.assert_allclose(bj.MDP.dense(P, R, 0.9, start=[0.25, 0.75]).start, [0.25, 0.75])


def test_normalize_accepts_a_bfloat16_softmax():
    rows = jax.nn.softmax(jax.random.normal(jax.random.key(0), (2, 2, 2), jnp.bfloat16))
    exact = np.asarray(rows, float)
    with pytest.raises(ValueError, match="normalize=True"):
        bj.MDP.dense(rows, R, 0.9)
    expected = bj.solve(bj.MDP.dense(exact / exact.sum(-1, keepdims=True), R, 0.9)).value
    np.testing.assert_allclose(bj.solve(bj.MDP.dense(rows, R, 0.9, normalize=True)).value, expected, rtol=1e-8)


def test_a_model_prints_as_a_summary():
    assert repr(bj.MDP.dense(P, R, [0.5, 0.9])) == "MDP(dense, 2 states, 2 actions, batch_shape=(2,), float64)"
