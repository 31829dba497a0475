import jax
import numpy as np
import pytest
from reference import random_case, tables

import bellman_jax as bj


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_every_backup_matches_its_definition(seed, dense):
    rng = np.random.default_rng(seed)
    case = random_case(rng, "random", 0.9, dense=dense)
    mdp, (transitions, reward) = case.model(dense), (table.astype(float) for table in tables(case))
    allowed, live = case.mask | case.terminal[:, None], ~case.terminal
    value, q = rng.normal(size=6), rng.normal(size=(6, 3))
    policy = rng.random((6, 3)) * case.mask
    policy /= policy.sum(1, keepdims=True)

    def ahead(value):
        return np.where(allowed, reward + 0.9 * transitions @ (value * live), -np.inf)

    def expected(q):
        return (policy * np.where(allowed, q, 0)).sum(1)

    best = ahead(value).max(1)
    for result, definition in [
        (bj.q_values(mdp, value), ahead(value)),
        (bj.bellman(mdp, value), best),
        (bj.bellman(mdp, value, policy), expected(ahead(value))),
        (bj.bellman_q(mdp, q), ahead(np.where(allowed, q, -np.inf).max(1))),
        (bj.bellman_q(mdp, q, policy), ahead(expected(q))),
        (bj.bellman_residual(mdp, value), best - value * live),
        (bj.advantages(mdp, value), ahead(value) - best[:, None]),
        (bj.greedy_policy(mdp, value), np.eye(3)[ahead(value).argmax(1)]),
        (bj.bellman(mdp, value, action=bj.greedy_action(mdp, value)), best),
    ]:
        np.testing.assert_allclose(result, definition, atol=1e-12)


def test_the_first_iterates_of_two_states():
    mdp, value = bj.problems.two_states(), [0, 0]
    for expected in [(1, 2), (1.9, 3.8), (3.42, 5.42)]:
        value = bj.bellman(mdp, value)
        np.testing.assert_allclose(value, expected)


def test_value_spreads_one_state_a_sweep():
    mdp, value = bj.problems.corridor(), np.zeros(4)
    for reached in (1, 2, 3):
        value = bj.bellman(mdp, value)
        assert np.count_nonzero(value) == reached


def test_costs_are_minimised_and_forbidden_ones_are_infinite():
    mdp = bj.problems.two_states().replace(minimize=True, mask=[[True, False], [True, True]])
    np.testing.assert_allclose(bj.q_values(mdp, [10, 20]), [[10, np.inf], [9, 20]])
    np.testing.assert_allclose(bj.bellman(mdp, [10, 20]), [10, 9])


def test_models_and_values_broadcast():
    result = bj.bellman(bj.problems.two_states([0.5, 1.0]), np.array([0.0, 4.0, 8.0])[:, None, None] * np.ones(2))
    np.testing.assert_allclose(result[..., 1], [[2, 2], [4, 6], [6, 10]])


def test_the_gradient_is_the_greedy_row_even_beside_nan_in_a_forbidden_one():
    transitions = np.array([[[0.25, 0.75], [np.nan, np.nan]], [[0, 1], [1, 0]]])
    mdp = bj.MDP.dense(transitions, [[1, np.nan], [0, 9]], 0.5, mask=[[True, False], [True, True]])
    np.testing.assert_allclose(jax.jacrev(bj.bellman, 1)(mdp, np.zeros(2)), [[0.125, 0.375], [0.5, 0]])
    by_discount = jax.grad(lambda discount: bj.bellman(mdp.replace(discount=discount), [4.0, 8.0]).sum())(0.5)
    np.testing.assert_allclose(by_discount, 7 + 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": [0, 0, 0]}, r"value must have shape \[..., S\] with S = 2; got \(3,\)"),
        ({"policy": [0, 1]}, "Pass one action for each state as action="),
        ({"policy": [[0.5, 0.6], [1, 0]]}, "state 0: the policy has probabilities that sum to 1.1"),
        ({"policy": [[1, 0], [0.5, 0.5]]}, "state 1: the policy gives positive probability to action 1"),
        ({"action": [0, 2]}, "state 1: the action is out of range"),
        ({"action": [[0, 0], [0, 1]]}, "batch member 1: state 1: action 1 is forbidden"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bj.bellman(bj.problems.puterman_two_states(), **{"value": [0, 0]} | arguments)
