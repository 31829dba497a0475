import dataclasses

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from reference import STRUCTURES, random_case, tables

import bellman_jax as bj


def drawn(seed, structure):
    """A model, a policy, its exact chain among the states that are not terminal, and its expected rewards."""
    rng = np.random.default_rng(seed)
    case = dataclasses.replace(random_case(rng, structure, 0.9), minimize=seed % 2 == 1)
    policy = rng.random((6, 3)) * case.mask
    policy /= policy.sum(1, keepdims=True)
    transitions, reward = (table.astype(float) for table in tables(case))
    return case.model(), policy, np.einsum("sa,sat->st", policy, transitions) * ~case.terminal, reward


@pytest.mark.parametrize("seed", range(6))
def test_occupancy_and_return_match_the_linear_system(seed):
    mdp, policy, chain, reward = drawn(seed, "random")
    expected = np.linalg.solve(np.eye(6) - 0.9 * chain.T, np.asarray(mdp.start))[:, None] * policy
    np.testing.assert_allclose(bj.occupancy(mdp, policy), expected, atol=1e-8)
    np.testing.assert_allclose(bj.expected_return(mdp, policy), (expected * reward).sum(), atol=1e-7)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_the_stationary_distribution_is_the_long_run_mean_with_restarts(seed, structure):
    mdp, policy, chain, _ = drawn(seed, structure)
    start = np.asarray(mdp.start)
    lazy = (np.eye(6) + chain + (1 - chain.sum(1)).round(14)[:, None] * start) / 2
    for _ in range(40):
        lazy = lazy @ lazy
        lazy /= lazy.sum(1, keepdims=True)
    np.testing.assert_allclose(bj.stationary_distribution(mdp, policy), start @ lazy, atol=1e-8)


@pytest.mark.parametrize(("states", "dtype", "rtol"), [(3000, np.float64, 1e-6), (30, np.float32, 1e-3)])
def test_a_slowly_mixing_queue(states, dtype, rtol):
    up, next_state = 0.5 - 0.5 / states, np.clip(np.arange(states)[:, None, None] + [-1, 1], 0, states - 1)
    mdp = bj.MDP.sparse(
        next_state, np.broadcast_to(dtype([1 - up, up]), next_state.shape), np.zeros((states, 1), dtype)
    )
    expected = (up / (1 - up)) ** np.arange(states)
    np.testing.assert_allclose(
        bj.stationary_distribution(mdp, action=[0] * states), expected / expected.sum(), rtol=rtol
    )


def test_the_gradient_of_the_return_is_the_policy_gradient_theorem():
    mdp, policy = bj.problems.garnet(0, 6, 3, 2, 0.9), np.random.default_rng(0).dirichlet(np.ones(3), 6)
    gradient = jax.grad(lambda logits: bj.expected_return(mdp, jax.nn.softmax(logits)))(np.log(policy))
    np.testing.assert_allclose(gradient, bj.occupancy(mdp, policy) * bj.evaluate(mdp, policy).advantage, atol=1e-8)


@pytest.mark.parametrize(
    ("function", "structure"), [(bj.occupancy, "random"), (bj.stationary_distribution, "absorbing")]
)
def test_derivatives_agree_with_finite_differences(function, structure, default_promotion):
    rng = np.random.default_rng(0)
    case = random_case(rng, structure, 0.9, dense=True, plain=True)

    @jax.jit
    def result(scores, logits, start, discount):
        table = case.probability * jax.numpy.exp(scores)
        mdp = bj.MDP.dense(
            table, case.reward, discount, start=jax.nn.softmax(start), normalize=True, terminal=np.arange(6) == 5
        )
        return function(mdp, jax.nn.softmax(logits))

    check_grads(result, (rng.normal(size=(6, 3, 6)), rng.normal(size=(6, 3)), rng.normal(size=6), 0.9), order=1)


def test_a_derivative_is_right_where_the_start_is_already_stationary():
    def first_share(leave):
        table = jax.numpy.array([[[1 - leave, leave]], [[1e-7, 1 - 1e-7]]])
        return bj.stationary_distribution(bj.MDP.dense(table, np.zeros((2, 1))), action=[0, 0])[0]

    np.testing.assert_allclose(jax.jit(jax.grad(first_share))(1e-7), -0.25e7, rtol=1e-6)


def test_a_batch_of_policies_and_its_faults():
    mdp = bj.problems.two_states()
    np.testing.assert_allclose(bj.occupancy(mdp, action=[[0, 0], [1, 1]])[:, 0], [[9.5, 0], [0, 0.5]])
    with pytest.raises(ValueError, match="batch member 1: state 0: the action is out of range"):
        bj.occupancy(mdp, action=[[0, 0], [2, 1]])
    with pytest.raises(ValueError, match="must end its episodes"):
        bj.occupancy(mdp.replace(discount=1), action=[[0, 0], [1, 1]])


def test_undiscounted_visits_are_finite_only_if_episodes_end():
    mdp = bj.problems.corridor(discount=1).replace(start=[0, 1, 0, 0])
    np.testing.assert_allclose(bj.occupancy(mdp, action=[0, 1, 1, 0]), [[0, 0], [0, 1], [0, 1], [0, 0]], atol=1e-9)
    with pytest.raises(ValueError, match="must end its episodes"):
        bj.occupancy(mdp, action=[0, 0, 1, 0])
