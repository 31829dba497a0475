import gc

import jax
import numpy as np
import pytest
from reference import dense_values

import bellman_jax as bj
from bellman_jax.models import remembered

STATES = 150


def uniform(row_sum=1.0, **options):
    return bj.MDP.dense(np.full((STATES, 3, STATES), row_sum / STATES), np.ones((STATES, 3)), 0.5, **options)


def test_a_table_that_is_changed_as_a_pytree_is_checked_again():
    mdp = uniform(normalize=True)
    np.testing.assert_allclose(bj.solve(mdp).value, 2)
    np.testing.assert_allclose(bj.solve(jax.tree.map(lambda leaf: leaf * 1.5, mdp)).value, 1.5 / (1 - 0.75))
    with pytest.raises(ValueError, match="state 0, action 0: the row has a probability that is negative"):
        bj.solve(jax.tree.map(lambda leaf: -leaf if leaf.ndim == 3 else leaf, mdp))


def test_the_sums_are_kept_once_and_go_with_their_table():
    gc.collect()
    before, mdp = set(remembered._mass.known), uniform(3.0, normalize=True)
    np.testing.assert_allclose(bj.bellman(mdp.replace(discount=0.25), np.full(STATES, 4)), 2)
    assert len(set(remembered._mass.known) - before) == 1
    del mdp
    gc.collect()
    assert set(remembered._mass.known) <= before


def test_known_sums_leave_derivatives_as_they_were():
    mdp = uniform(3.0, normalize=True)
    by_reward = jax.grad(lambda reward: bj.evaluate(mdp.replace(reward=reward), action=[0] * STATES).value[0])
    np.testing.assert_allclose(by_reward(mdp.reward)[:, 0], (np.arange(STATES) == 0) + 1 / STATES)


def scattered(successors, seed=0):
    """Two dense tables, whose longest row has so many `successors`."""
    rng, table = np.random.default_rng(seed), np.zeros((2, STATES, 2, STATES))
    np.put_along_axis(table, rng.integers(STATES, size=(2, STATES, 2, 3)), rng.random((2, STATES, 2, 3)), -1)
    table[1, 77, 1] = np.arange(STATES) >= STATES - successors
    return table / table.sum(-1, keepdims=True), rng


@pytest.mark.parametrize(("successors", "width"), [(3, 4), (8, 8), (9, STATES)])
def test_a_table_of_mostly_zeros_is_solved_in_its_sparse_form(successors, width):
    table, rng = scattered(successors)
    reward, by_outcome, done = rng.random((STATES, 2)), rng.random(table.shape[1:]), rng.random(table.shape) < 0.1
    mdp = bj.MDP.dense(table, reward, 0.9, outcome_reward=np.where(table.any(0), by_outcome, np.nan), done=done)
    assert remembered.without_zeros(mdp).table.width == width
    for member, value in enumerate(bj.solve(mdp).value):
        earned = reward + (table[member] * by_outcome).sum(-1)
        np.testing.assert_allclose(value, dense_values(table[member] * ~done[member], earned, 0.9), rtol=1e-8)


def test_a_derivative_by_a_table_of_mostly_zeros_reaches_its_zeros():
    table, rng = scattered(3)
    mdp = bj.MDP.dense(table, rng.random((STATES, 2)), 0.9)
    solution = bj.solve(mdp)
    by_table = jax.grad(lambda rows: bj.solve(mdp.replace(transitions=rows)).value[0, 0])(mdp.transitions)
    row, value = (0, 0, int(solution.action[0, 0])), np.asarray(solution.value[0])
    chain = table[0, np.arange(STATES), np.asarray(solution.action[0])]
    visits = np.linalg.inv(np.eye(STATES) - 0.9 * chain)[0, 0]
    np.testing.assert_allclose(by_table[row], 0.9 * visits * (value - table[row] @ value), atol=1e-7)


def test_a_horizon_takes_time_from_a_table_of_mostly_zeros():
    table, rng = scattered(3)
    reward = rng.random((STATES, 2))
    last = (reward + table[1] @ np.arange(STATES)).max(1)
    solution = bj.solve_finite(bj.MDP.dense(table, reward), 2, np.arange(STATES), time_axis=0)
    np.testing.assert_allclose(solution.value[0], (reward + table[0] @ last).max(1))
