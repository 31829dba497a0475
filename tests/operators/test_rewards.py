import dataclasses

import jax
import numpy as np
import pytest
from reference import random_case

import bellman_jax as bj


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_shaping_lowers_the_values_by_the_potential_and_keeps_the_advantages(seed, minimize):
    rng = np.random.default_rng(seed)
    case = dataclasses.replace(random_case(rng, "random", 0.9), minimize=minimize)
    potential = rng.normal(size=6)
    plain, shaped = bj.solve(case.model()), bj.solve(bj.shape_rewards(case.model(), potential))
    np.testing.assert_allclose(shaped.value, plain.value - potential * ~case.terminal, atol=1e-7)
    np.testing.assert_allclose(shaped.advantage, plain.advantage, atol=1e-7)


@pytest.mark.parametrize("has_prior", [False, True])
def test_the_implied_reward_is_the_true_one_shaped_by_its_value(has_prior):
    rng = np.random.default_rng(0)
    mdp = bj.problems.garnet(0, 6, 3, 2, 0.9).replace(mask=np.arange(18).reshape(6, 3) % 5 > 0)
    prior = rng.dirichlet(np.ones(3), 6) if has_prior else None
    solution = bj.solve(mdp, temperature=0.3, prior=prior)
    expected = np.where(mdp.mask, bj.shape_rewards(mdp, solution.value).reward, -np.inf)
    np.testing.assert_allclose(bj.implied_reward(solution.policy, 0.3, prior), expected, atol=1e-7)
    np.testing.assert_allclose(bj.implied_reward(None, 0.3, prior, log_policy=solution.log_policy), expected, atol=1e-7)


def test_the_implied_reward_has_a_finite_gradient_beside_zeros():
    def gap(logits):
        reward = bj.implied_reward(jax.nn.softmax(logits), 2.0, [[0.5, 0.5, 0]])
        return reward[0, 0] - reward[0, 1]

    np.testing.assert_allclose(jax.grad(gap)(np.array([[0.3, 0, -np.inf]])), [[2, -2, 0]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.5, 0.6]],), "state 0: the policy's probabilities"),
        (([[0.5, 0.5]], [1, -1]), "batch member 1: state 0: the temperature"),
        (([[0.5, 0.5]], 1, [[1, 0]]), "positive wherever the policy is"),
    ],
)
def test_bad_arguments_of_implied_reward_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bj.implied_reward(*arguments)
