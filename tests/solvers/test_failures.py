import jax
import numpy as np
import pytest

import bellman_jax as bj

CYCLE = [1.0, 0.0, 0.0]


def test_running_out_of_iterations_raises_and_names_the_member():
    mdp = bj.problems.cycle(CYCLE, [0.0, 0.99])
    with pytest.raises(bj.ConvergenceError, match="batch member 1: did not converge: after 3 iterations"):
        bj.solve(mdp, method="value_iteration", max_iterations=3)
    solution = bj.solve(mdp, method="value_iteration", max_iterations=3, throw=False)
    assert solution.converged.tolist() == [True, False]
    assert 0.01 < abs(solution.value[1, 0] - 1 / (1 - 0.99**3)) <= solution.error_bound[1]


def test_a_tolerance_under_the_floor_fails_fast_and_names_float64(float32_default):
    mdp = bj.problems.cycle(CYCLE, 0.9999)
    with pytest.raises(bj.ConvergenceError, match=r"after \d iterations.*use float64"):
        bj.solve(mdp, tol=1e-9)


def test_a_model_of_which_float32_certifies_nothing_names_float64(float32_default):
    with pytest.raises(bj.ConvergenceError, match="use float64"):
        bj.solve(bj.MDP.dense(np.eye(2)[:, None], [[0], [1]], 1 - 1e-9))


def test_values_that_fit_are_found_although_an_early_bound_overflows(float32_default):
    mdp = bj.problems.garnet(0, 6, 3, 2, 0.999999, batch_shape=20)
    mdp = mdp.replace(reward=mdp.reward - 0.5, terminal=np.arange(6) == 5)
    small, large = (bj.solve(mdp.replace(reward=mdp.reward * 2.0**power), throw=False) for power in (0, 97))
    assert (np.abs(large.value / 2.0**97 - small.value).max(1) <= small.error_bound + large.error_bound / 2.0**97).all()


def test_overflow_is_no_answer(float32_default):
    with pytest.raises(bj.ConvergenceError, match="overflow float32"):
        bj.solve(bj.problems.cycle([1e38, 1e38, 0], 0.99), throw=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "newton"}, "method must be one of 'auto'"),
        ({"tol": -1}, "tol must be at least 0"),
        ({"tol": np.nan}, "tol must be at least 0"),
        ({"max_iterations": 0}, "max_iterations must be"),
        ({"initial_value": [0, np.nan, 0]}, "initial_value must be finite; got nan for state 1"),
        ({"initial_value": [0, 0]}, "initial_value must have shape"),
    ],
)
def test_bad_arguments_raise_even_without_throw(arguments, message):
    with pytest.raises(ValueError, match=message):
        bj.solve(bj.problems.cycle(CYCLE), throw=False, **arguments)


def test_a_discount_of_one_in_part_of_a_batch_is_named():
    with pytest.raises(ValueError, match="batch member 1: the discount is 1"):
        bj.solve(bj.problems.cycle(CYCLE, [0.5, 1.0]))


def test_evaluate_needs_exactly_one_policy():
    with pytest.raises(TypeError, match="needs policy="):
        bj.evaluate(bj.problems.two_states())
    with pytest.raises(TypeError, match="not both"):
        bj.evaluate(bj.problems.two_states(), np.eye(2), action=[0, 1])


TRANSFORMS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "scan": lambda function: lambda *arguments: jax.lax.map(lambda member: function(*member), arguments),
}


@pytest.mark.parametrize(("transform", "throw"), [("jit", True), ("jit", False), ("vmap", True), ("scan", True)])
def test_traced_bad_members_are_nan_and_leave_the_others_alone(transform, throw):
    next_state, probability = np.tile([[[1]], [[0]]], (7, 1, 1, 1)), np.ones((7, 2, 1, 1))
    reward, discount = np.tile([[2.0], [-1.0]], (7, 1, 1)), np.full(7, 0.9)
    next_state[1, 0], next_state[2, 0], probability[3, 1], reward[4, 0], discount[5:] = 2, -1, 0.5, np.nan, (1, 1.1)

    def solve(*fields):
        return bj.solve(bj.MDP.sparse(*fields), throw=throw)

    solution = TRANSFORMS[transform](solve)(next_state, probability, reward, discount)
    np.testing.assert_allclose(solution.value[0], [110 / 19, 80 / 19])
    assert solution.converged.tolist() == [True] + [False] * 6
    assert (solution.action[1:] == -1).all()
    for field in (solution.value, solution.q, solution.policy, solution.log_policy, solution.error_bound):
        assert np.isnan(field[1:]).all()


def test_a_traced_solve_that_does_not_converge_is_nan():
    solution = jax.jit(lambda mdp: bj.solve(mdp, max_iterations=1))(bj.problems.cycle(CYCLE))
    assert np.isnan(solution.value).all()
    assert not solution.converged
