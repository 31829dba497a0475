import jax
import numpy as np
import pytest
import scipy.sparse
from reference import dense_values

import bellman_jax as bj


def stored_bytes(mdp):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(mdp))


def with_one_long_row(states):
    """Action 0 moves on or stays. State 0 also has an action that leads anywhere."""
    walk = scipy.sparse.diags_array([0.5, 0.5, 0.5], offsets=[0, 1, 1 - states], shape=(states, states))
    table = scipy.sparse.vstack([walk, np.full((1, states), 1 / states)])
    reward = np.append(np.cos(np.arange(states)), 3)
    return np.append(np.arange(states), 0), np.append(np.zeros(states, int), 1), table, reward


def as_product(state, action, table, reward):
    transitions, rewards = np.zeros((table.shape[1], 2, table.shape[1])), np.full((table.shape[1], 2), -np.inf)
    transitions[state, action], rewards[state, action] = table, reward
    return transitions, rewards


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, lambda table: table.toarray()])
def test_pairs_in_any_order_and_form_give_the_product_form_answer(form):
    state, action, table, reward = with_one_long_row(50)
    order = np.random.default_rng(0).permutation(51)
    mdp = bj.MDP.from_pairs(state[order], action[order], form(table.tocsr()[order]), reward[order], 0.95)
    solution = bj.solve(mdp)
    expected = dense_values(*as_product(state, action, table.toarray(), reward), 0.95)
    np.testing.assert_allclose(solution.value, expected, atol=1e-7)
    assert solution.action[0] == 1
    assert (solution.q[1:, 1] == -np.inf).all()


def test_outcome_rewards_and_ends_reach_long_rows():
    state, action, table, reward = with_one_long_row(50)
    rng = np.random.default_rng(1)
    earned, done, dense = rng.normal(size=table.shape), rng.random(table.shape) < 0.2, table.toarray()
    mdp = bj.MDP.from_pairs(state, action, table, reward, 0.95, outcome_reward=earned, done=done)
    expected = dense_values(*as_product(state, action, dense * ~done, reward + (dense * earned).sum(1)), 0.95)
    np.testing.assert_allclose(bj.solve(mdp).value, expected, atol=1e-7)


def test_one_long_row_takes_memory_in_proportion_to_the_entries():
    state, action, table, reward = with_one_long_row(50_000)
    mdp = bj.MDP.from_pairs(state, action, table, reward, 0.9)
    assert stored_bytes(mdp) < 40 * table.nnz
    value = np.asarray(bj.solve(mdp).value)
    q = reward + 0.9 * (table @ value)
    np.testing.assert_allclose(value, np.append(max(q[0], q[-1]), q[1:-1]), atol=1e-7)


def test_a_large_sparse_identity_stays_sparse():
    state = np.arange(100_000)
    mdp = bj.MDP.from_pairs(state, 0 * state, scipy.sparse.identity(len(state)), state % 7, 0.999)
    assert stored_bytes(mdp) < 30 * len(state)
    np.testing.assert_allclose(bj.solve(mdp).value, state % 7 * 1000, atol=1e-5)


@pytest.mark.parametrize(
    ("state", "action", "message"),
    [
        ([0, 0, 1], [0, 0, 0], "state 0, action 0 is listed more than once"),
        ([0, 0, 2], [0, 1, 0], "pair 2: state 2 is not a whole number from 0 to 1"),
        ([0, 0, 1], [0, -1, 0], "pair 1: action -1"),
        ([0, 0, 0], [0, 1, 2], "state 1 has no allowed action"),
        ([0, 1], [0, 0], r"state must have shape \[L\] with L = 3"),
    ],
)
def test_bad_pairs_are_named(state, action, message):
    with pytest.raises(ValueError, match=message):
        bj.MDP.from_pairs(state, action, np.full((3, 2), 0.5), np.ones(3), 0.9)


def test_a_bad_long_row_is_named():
    state, action, table, reward = with_one_long_row(50)
    table = table.tolil()
    table[50, 3] = 0.5
    with pytest.raises(ValueError, match=r"state 0, action 1: .* sum to 1\.48"):
        bj.MDP.from_pairs(state, action, table, reward, 0.9)
