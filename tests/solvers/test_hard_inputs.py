import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from reference import dense_values, densify

import bellman_jax as bj
from bellman_jax.solvers.iteration.methods import METHODS

rng = np.random.default_rng(0)
P, R = rng.dirichlet(np.ones(5), (5, 3)), rng.normal(size=(5, 3))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_the_same_values(method):
    mdp = bj.problems.garnet(1, 80, 20, 2, 0.99)
    expected = dense_values(densify(mdp.next_state, mdp.probability), np.asarray(mdp.reward), 0.99)
    solution = bj.solve(mdp, method=method)
    assert np.abs(solution.value - expected).max() <= solution.error_bound + 1e-11 < 1e-6


def test_zero_rewards_and_discount_zero():
    np.testing.assert_array_equal(bj.solve(bj.MDP.dense(P, 0 * R, 0.99)).value, 0)
    np.testing.assert_allclose(bj.solve(bj.MDP.dense(P, R, 0.0)).q, R, atol=1e-15)


def test_one_state_and_one_action():
    np.testing.assert_allclose(bj.solve(bj.MDP.dense([[[1]]], [[3]], 0.75)).value, [12])


@pytest.mark.parametrize("junk", [0, np.nan, np.inf, -5])
def test_what_stands_in_forbidden_actions_and_terminal_states_is_ignored(junk):
    mask, terminal = np.arange(15).reshape(5, 3) % 4 > 0, np.arange(5) == 4
    used = mask & ~terminal[:, None]
    mdp = bj.MDP.dense(np.where(used[..., None], P, junk), np.where(used, R, junk), 0.9, mask=mask, terminal=terminal)
    solution = bj.solve(mdp)
    reward = np.where(terminal[:, None], 0, np.where(mask, R, -np.inf))
    np.testing.assert_allclose(solution.value, dense_values(P * used[..., None], reward, 0.9), atol=1e-8)
    np.testing.assert_array_equal(solution.q == -np.inf, reward == -np.inf)
    assert (solution.value[4], solution.action[4], *solution.q[4]) == (0, 0, 0, 0, 0)


def test_float32_rows_that_do_not_sum_to_one_exactly():
    rows = np.broadcast_to(np.float32([0.1, 0.2, 0.7]), (3, 1, 3))
    solution = bj.solve(bj.MDP.dense(rows, np.ones((3, 1), np.float32), 0.9999))
    assert np.abs(solution.value - 10_000).max() <= solution.error_bound < 0.02


@pytest.mark.parametrize("discount", [0.999, 0.999999])
def test_two_absorbing_states_take_a_few_sweeps(discount):
    solution = bj.solve(bj.MDP.dense(np.eye(2)[:, None], [[0], [1]], discount))
    np.testing.assert_allclose(solution.value, [0, 1 / (1 - discount)], atol=float(solution.error_bound) + 1e-9)
    assert solution.iterations < 5


def test_policy_iteration_ends_on_a_grid_full_of_ties():
    mdp = bj.problems.grid_world(["." * 9] * 4 + ["....G...."] + ["." * 9] * 4, 0.99, slip=0.2, step_reward=-1)
    solution = bj.solve(mdp, method="policy_iteration")
    grid = np.asarray(solution.value).reshape(9, 9)
    np.testing.assert_allclose(grid, grid[::-1].T, atol=1e-7)
    assert solution.iterations < 20


@pytest.mark.parametrize("states", [100, 3000])
def test_auto_leaves_sweeps_on_a_long_cycle(states):
    reward, discount = np.random.default_rng(1).normal(size=states), 0.999999
    solution = bj.solve(bj.problems.cycle(reward, discount))
    ring = scipy.sparse.diags_array([1, -discount, -discount], offsets=[0, 1, 1 - states], shape=(states, states))
    np.testing.assert_allclose(solution.value, scipy.sparse.linalg.spsolve(ring.tocsc(), reward), rtol=1e-8)
    assert solution.iterations < 10


@pytest.mark.parametrize(("scale", "offset", "penalty"), [(1e-20, 0, 0), (1e20, 0, 0), (1, 1000, 0), (1, 0, -1e30)])
def test_float32_actions_survive_units_offsets_and_penalties(scale, offset, penalty):
    mdp = bj.problems.garnet(2, 50, 4, 3, 0.9999, dtype=np.float32)
    reward = (scale * (np.asarray(mdp.reward) + offset)).astype(np.float32)
    reward[:, 0] += penalty
    table = densify(mdp.next_state, mdp.probability)
    table /= table.sum(-1, keepdims=True)
    q = reward + 0.9999 * table @ dense_values(table, reward.astype(float), 0.9999)
    np.testing.assert_array_equal(bj.solve(mdp.replace(reward=reward)).action, q.argmax(1))
