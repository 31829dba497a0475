import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import best_gains
from reference import ALMOST_ONE, STRUCTURES, exact, random_case, tables, values

import bellman_jax as bj
from bellman_jax import problems
from bellman_jax.solvers.iteration.methods import METHODS
from bellman_jax.solvers.undiscounted import average


@pytest.mark.parametrize("method", METHODS)
def test_access_control_and_a_periodic_chain_by_each_method(method):
    np.testing.assert_allclose(bj.solve_average(problems.access_control(), method=method).gain, 2.747642, atol=1e-6)
    solution = bj.solve_average(problems.cycle([2, -1, 0, 3]), method=method)
    np.testing.assert_allclose(solution.gain, 1)
    np.testing.assert_allclose(solution.bias, [0, -1, 1, 2], atol=1e-7)


def test_each_state_of_a_multichain_model_gets_its_own_gain():
    solution = bj.solve_average(problems.multichain())
    np.testing.assert_allclose(solution.gain, [3, 2])
    np.testing.assert_array_equal(solution.action, [0, 0])


def test_under_jit_a_member_with_several_gains_fails_alone():
    batch = problems.multichain().replace(reward=[[[3, 1], [2, -np.inf]], [[1, 1], [2, -np.inf]]])
    np.testing.assert_allclose(bj.solve_average(batch).gain, [[3, 2], [2, 2]])
    np.testing.assert_allclose(jax.jit(bj.solve_average)(batch).gain, [[np.nan, np.nan], [2, 2]])


def test_a_member_that_outlasts_the_first_try_goes_on_beside_one_with_several_gains(monkeypatch):
    monkeypatch.setattr(average, "_SMALL_MODEL_SWEEPS", 1)
    batch = problems.multichain().replace(reward=[[[3, 1], [2, -np.inf]], [[-np.inf, 1], [2, -np.inf]]])
    solution = bj.solve_average(batch)
    np.testing.assert_allclose(solution.gain, [[3, 2], [2, 2]])
    assert solution.iterations[1] > 1


def exact_gains(case, policy=None):
    return values(dataclasses.replace(case, discount=None), policy)[0] * (1 - ALMOST_ONE)


@pytest.mark.parametrize(("x64", "evaluates"), [(True, False), (False, False), (True, True)])
@settings(max_examples=80)
@given(
    st.integers(0, 2**32), st.sampled_from(STRUCTURES), st.sampled_from([1e-9, 1, 1e9]), st.sampled_from([0, 0, 1e3])
)
def test_the_bound_is_true_and_the_policy_earns_the_gain(x64, evaluates, seed, structure, scale, offset):
    rng = np.random.default_rng(seed)
    case = dataclasses.replace(random_case(rng, structure, 0.5, scale, offset), minimize=not x64)
    policy = rng.random((6, 3)) * case.mask * (rng.random((6, 3)) < 0.3) + np.eye(3)[case.mask.argmax(1)]
    policy = policy / policy.sum(1, keepdims=True) if evaluates else None
    with jax.enable_x64(x64):
        solution = bj.solve_average(case.model(), policy=policy, throw=False)
    gains, bound = exact_gains(case, policy), float(solution.error_bound)
    assert max(abs(exact(np.asarray(solution.gain)) - gains)) <= bound + 1e-30 * scale
    if x64:
        assert solution.converged
        assert bound < 1e-6 * scale * (1 + offset)
        assert max(abs(exact_gains(case, np.asarray(solution.policy)) - gains)) <= 1e-6 * scale * (1 + offset)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("seed", range(3))
def test_gains_match_the_linear_program_and_the_bias_solves_its_equation(structure, seed):
    case = random_case(np.random.default_rng(seed), structure, 0.5, plain=True)
    transitions, reward = (table.astype(float) for table in tables(case))
    solution = bj.solve_average(case.model())
    gain, bias = np.asarray(solution.gain), np.asarray(solution.bias)
    np.testing.assert_allclose(gain, best_gains(transitions, reward), atol=1e-6)
    keeps_gain = transitions @ gain > gain[:, None] - 1e-9
    np.testing.assert_allclose(
        gain + bias, np.where(keeps_gain, reward + transitions @ bias, -np.inf).max(1), atol=1e-6
    )


def test_tied_periodic_policies_do_not_trade_places_for_ever():
    next_state = np.array([[4, 2, 0], [4, 4, 0], [3, 0, 1], [4, 0, 2], [2, 0, 0]])[..., None]
    reward = [[0, 0, -9], [0, 2, -9], [1, 2, 2], [1, 2, 2], [1, 0, -9]]
    np.testing.assert_allclose(bj.solve_average(bj.MDP.sparse(next_state, np.ones((5, 3, 1)), reward)).gain, 5 / 3)


def test_large_rings_that_never_meet():
    reward = np.random.default_rng(0).normal(size=(3, 400))
    next_state = np.roll(np.arange(1200).reshape(3, 400), -1, 1).reshape(-1, 1, 1)
    solution = bj.solve_average(bj.MDP.sparse(next_state, np.ones((1200, 1, 1)), reward.reshape(-1, 1)))
    np.testing.assert_allclose(solution.gain, reward.mean(1).repeat(400), atol=1e-10)


def test_the_soft_gain_of_one_state():
    solution = bj.solve_average(bj.MDP.dense(np.ones((1, 2, 1)), [[0, 1]]), temperature=2)
    np.testing.assert_allclose(solution.gain, 2 * np.log(1 + np.exp(0.5)))


def test_the_derivatives_of_a_two_state_chain_entered_from_a_third():
    def solved(x):
        table = jnp.array([[[0, 1, 0]], [[0, 1 - x[0], x[0]]], [[0, x[1], 1 - x[1]]]])
        solution = bj.solve_average(bj.MDP.dense(table, jnp.array([[5], [x[2]], [0]]), minimize=True))
        return jnp.stack([solution.gain[0], solution.bias[1], solution.bias[1] - solution.bias[2]])

    def closed_form(x):
        gain = x[2] * x[1] / (x[0] + x[1])
        return jnp.stack([gain, gain - 5, x[2] / (x[0] + x[1])])

    x = np.array([0.2, 0.7, 3.0])
    np.testing.assert_allclose(jax.jacrev(solved)(x), jax.jacrev(closed_form)(x), atol=1e-8)
    np.testing.assert_allclose(jax.jit(jax.hessian(solved))(x), jax.hessian(closed_form)(x), atol=1e-7)


def test_several_gains_have_no_derivative():
    mdp = problems.multichain()
    assert np.isnan(jax.grad(lambda reward: bj.solve_average(mdp.replace(reward=reward)).gain[0])(mdp.reward)[0, 0])


def test_a_gain_of_zero_in_every_set_is_certified():
    solution = bj.solve_average(problems.corridor(300))
    assert np.abs(solution.gain).max() <= solution.error_bound < 1e-100
