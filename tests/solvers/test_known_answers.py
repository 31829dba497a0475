import numpy as np
import pytest

import bellman_jax as bj
from bellman_jax import problems
from bellman_jax.solvers.iteration.methods import METHODS


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (problems.two_states, [18, 20]),
        (problems.corridor, [0.81, 0.9, 1, 0]),
        (lambda: problems.corridor(discount=0.5), [0.25, 0.5, 1, 0]),
        (problems.cycle, [110 / 19, 80 / 19]),
        (problems.forest, [26.244, 29.484, 33.484]),
        (problems.puterman_two_states, [-60 / 7, -20]),
    ],
)
def test_small_cases(build, expected):
    solution = bj.solve(build())
    assert np.abs(solution.value - np.array(expected, float)).max() <= solution.error_bound + 1e-13 < 1e-7


@pytest.mark.parametrize("method", METHODS)
def test_car_rental(method):
    solution = bj.solve(problems.car_rental(), method=method)
    np.testing.assert_allclose(solution.value[np.array([0, -1])], [421.414063, 636.989607], atol=2e-6, rtol=0)


def test_sutton_and_barto_optimal_values():
    top_row = bj.solve(problems.sutton_barto_grid()).value[:5]
    np.testing.assert_allclose(top_row, [22.0, 24.4, 22.0, 19.4, 17.5], atol=0.05)


@pytest.mark.parametrize("method", ["auto", "value_iteration", "closed_form"])
def test_sutton_and_barto_uniform_policy(method):
    top_row = bj.evaluate(problems.sutton_barto_grid(), np.full((25, 4), 0.25), method=method).value[:5]
    np.testing.assert_allclose(top_row, [3.3, 8.8, 4.4, 5.3, 1.5], atol=0.05)


def test_the_fields_of_a_solution():
    solution = bj.solve(problems.puterman_two_states())
    np.testing.assert_allclose(solution.q, [[-60 / 7, -9], [-20, -np.inf]])
    np.testing.assert_allclose(solution.advantage, [[0, -3 / 7], [0, -np.inf]], atol=1e-8)
    np.testing.assert_array_equal(solution.action, [0, 0])
    np.testing.assert_array_equal(solution.policy, [[1, 0], [1, 0]])
    np.testing.assert_array_equal(solution.log_policy, [[0, -np.inf], [0, -np.inf]])
    assert solution.converged
    assert solution.error_bound <= solution.tol


def test_evaluate_keeps_its_policy_and_offers_a_better_action():
    solution = bj.evaluate(problems.puterman_two_states(), action=[1, 0])
    np.testing.assert_allclose(solution.value, [-9, -20])
    np.testing.assert_array_equal(solution.policy, [[0, 1], [1, 0]])
    np.testing.assert_array_equal(solution.action, [0, 0])
