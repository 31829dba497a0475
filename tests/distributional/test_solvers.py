import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from distributional_cases import coin, cramer_on, hats, make, midpoint_quantiles

import bellman_jax as bj
from bellman_jax import distributional as dist

ATOMS = np.sinh(np.linspace(-3.7, 3.7, 41))


def exact_probabilities(case, atoms):
    """The fixed point of the plain operator, which is affine, by a linear solve."""
    shape = (len(case.terminal), len(atoms))
    matrix, constant = np.zeros(shape * 2), np.zeros(shape)
    for state, action, k in np.ndindex(case.probability.shape):
        after, reward = case.next_state[state, action, k], case.reward[state, action, k]
        weight = case.policy[state, action] * case.probability[state, action, k]
        if case.terminal[state] or case.ends[state, action, k] or case.terminal[after]:
            constant[state] += hats(np.array([reward * ~case.terminal[state]]), np.array([weight]), atoms)
        else:
            matrix[state, :, after] += hats(reward + case.discount * atoms, weight * np.eye(len(atoms)), atoms)
    system = np.vstack(
        [np.eye(constant.size) - matrix.reshape(constant.size, -1), np.kron(np.eye(shape[0]), np.ones(shape[1]))]
    )
    return np.linalg.lstsq(system, np.append(constant, np.ones(shape[0])))[0].reshape(shape)


def of_case(case, atoms=ATOMS, tol=1e-9, max_iterations=10**6, **options):
    """Every call has the same shapes, so that one program serves."""
    return dist.categorical(
        case.mdp, atoms, case.policy, tol=tol, max_iterations=max_iterations, throw=False, **options
    )


def test_a_fair_coin_gives_the_uniform_return():
    returns = dist.categorical(coin(), num_atoms=9)
    np.testing.assert_array_equal(returns.atoms, np.linspace(0, 2, 9))
    np.testing.assert_allclose(returns.probabilities, [[1 / 16, *[1 / 8] * 7, 1 / 16]], atol=1e-9)
    uniform = dist.discrete((np.arange(4000) + 0.5) / 2000)
    assert 0.04 < dist.cramer(returns, uniform)[0] <= returns.projection_error < 0.4


@pytest.mark.parametrize("discount", [0, 0.5, 0.9, 0.9999, 1])
@pytest.mark.parametrize("seed", range(2))
def test_the_categorical_bound_is_true_early_and_late(seed, discount):
    case = make("sparse", seed, discount)
    exact = exact_probabilities(case, ATOMS)
    for tol, limit in [(1e-9, 1), (1e-9, 3), (1e-2, 10**6), (1e-9, 10**6)]:
        returns = of_case(case, tol=tol, max_iterations=limit)
        assert cramer_on(ATOMS, returns.probabilities, exact) <= returns.error_bound
        assert returns.iterations <= limit
    assert returns.error_bound <= 1e-9


@pytest.mark.parametrize("discount", [0, 0.9, 0.99])
def test_float32_has_a_true_bound_against_the_model_as_given(discount, float32_default):
    case = make("dense", 0, discount)
    returns = dist.categorical(case.mdp, policy=case.policy, num_atoms=41)
    assert returns.probabilities.dtype == np.float32
    atoms = np.asarray(returns.atoms, float)
    error = cramer_on(atoms, returns.probabilities, exact_probabilities(case, atoms))
    assert error <= returns.error_bound <= returns.tol < 0.02 * np.ptp(atoms) ** 0.5
    assert error < 1e-4 * np.ptp(atoms) ** 0.5


def test_float32_fails_where_it_can_certify_nothing(float32_default):
    case = make("dense", 0, 0.999999)
    with pytest.raises(bj.ConvergenceError, match="use float64"):
        dist.categorical(case.mdp, policy=case.policy, num_atoms=41)


def test_both_solvers_lie_within_their_stated_errors_of_monte_carlo():
    case = make("sparse")
    samples = dist.discrete(case.sample_returns(10_000, steps=50))
    returns = of_case(case)
    assert returns.converged
    np.testing.assert_allclose(returns.mean(), bj.evaluate(case.mdp, case.policy).value, atol=1e-5)
    assert dist.cramer(returns, samples).max() < min(0.2, returns.projection_error)
    returns = dist.quantile(case.mdp, 41, case.policy)
    assert dist.wasserstein(returns, samples).max() < returns.projection_error + 0.03 < 0.3


@pytest.mark.parametrize("discount", [0, 0.9, 0.999])
def test_quantiles_are_the_plain_operators_fixed_point(discount):
    case = make("sparse", 1, discount)
    returns = dist.quantile(case.mdp, 41, case.policy)
    table = np.asarray(returns.quantiles)
    image = case.backup(table, 0 * table + 1 / 41, case.policy, functools.partial(midpoint_quantiles, count=41))
    assert np.abs(image - table).max() / (1 - discount) <= returns.error_bound <= 2e-9 * np.abs(table).max()
    assert returns.iterations < 1000


def test_control_over_pairs_has_the_means_of_solve():
    case = make("sparse")
    returns = dist.categorical(case.mdp, per_action=True)
    assert returns.probabilities.shape == (5, 3, 101)
    np.testing.assert_allclose(returns.mean(), bj.solve(case.mdp).q, atol=1e-7)
    assert returns.clipping_error < 1e-12


def test_a_batch_on_a_ragged_table_gets_a_support_for_each_member():
    case = make("ragged")
    mdp = case.mdp.replace(discount=[0.5, 0.99, 0.9999])
    returns = dist.categorical(mdp, policy=case.policy, num_atoms=21)
    assert returns.atoms.shape == (3, 21)
    np.testing.assert_allclose(returns.mean(), bj.evaluate(mdp, case.policy).value, atol=1e-4)


def test_a_support_that_clips_does_not_pass_silently():
    mdp, atoms = coin(), np.linspace(0, 1.5, 9)
    with pytest.raises(ValueError, match=r"clip real mass, most of all in state 0.*from 0 to 2 covers.*clip=True"):
        dist.categorical(mdp, atoms)
    case = make("sparse")
    returns = of_case(case, ATOMS / 10)
    assert not returns.converged
    moved = np.abs(returns.mean() - bj.evaluate(case.mdp, case.policy).value).max()
    assert 0.1 < moved <= returns.clipping_error


def test_under_vmap_a_failed_member_spoils_neither_the_others_nor_their_derivative():
    case = make("dense")
    reward = np.asarray(case.mdp.reward)

    def means(reward, discount):
        mdp = bj.MDP.dense(case.mdp.transitions, reward, discount)
        returns = dist.categorical(mdp, policy=case.policy, num_atoms=11)
        return jnp.stack([returns.mean()[0], returns.variance()[0]])

    both = jax.jit(lambda reward, weights: _pulled(jax.vmap(means, (None, 0)), reward, weights))
    value, slope = both(reward, np.array([[1.0, 0], [0, 0]]))
    assert np.isnan(value[1]).all()
    chain = np.einsum("sa,sat->st", case.policy, case.mdp.transitions)
    visits = np.linalg.inv(np.eye(5) - 0.8 * chain)[0][:, None] * case.policy
    np.testing.assert_allclose(value[0, 0], (visits * reward).sum(), atol=1e-7)
    np.testing.assert_allclose(slope, visits, atol=1e-7)

    weights, step = np.array([[0, 1.0], [0, 0]]), 1e-5 * np.random.default_rng(0).normal(size=reward.shape)
    change = both(reward + step, weights)[0] - both(reward - step, weights)[0]
    np.testing.assert_allclose((both(reward, weights)[1] * step).sum(), change[0, 1] / 2, rtol=1e-3)
    assert np.isnan(both(reward, np.ones((2, 2)))[1]).any()


def _pulled(function, reward, weights):
    value, pull = jax.vjp(lambda reward: function(reward, np.array([0.8, np.nan])), reward)
    return value, pull(weights)[0]


def test_the_derivative_by_a_probability_of_zero_sees_its_outcome():
    def mean(chance):
        probability = jnp.array([[[1 - chance, chance]], [[1, 0]]])
        mdp = bj.MDP.sparse([[[0, 1]], [[1, 1]]], probability, [[0], [1]], 0.5, outcome_reward=[[[0, 3]], [[0, 0]]])
        return dist.categorical(mdp, np.arange(9.0), action=[0, 0]).mean()[0]

    # The outcome pays 3 and then half of 2, and state 0 is visited twice.
    np.testing.assert_allclose(jax.grad(mean)(0.0), 8, rtol=1e-6)


def test_quantiles_have_a_derivative_by_the_discount():
    # With two quantiles, the lower is 0 + γ·lower, and the upper 1 + γ·lower.
    def of_discount(discount):
        return dist.quantile(coin(discount).replace(reward=[[1.0]]), 2, action=[0]).quantiles[0]

    value, slope = jax.jit(lambda discount: jax.jvp(of_discount, (discount,), (1.0,)))(0.5)
    np.testing.assert_allclose([value, slope], [[2, 3], [4, 4]], atol=1e-7)


def test_bad_input_is_named():
    case = make("sparse")
    with pytest.raises(ValueError, match="state 1: the policy"):
        dist.quantile(case.mdp, 41, np.full((5, 3), 1 / 3))
    with pytest.raises(ValueError, match="the discount is 1, where the quantile operator"):
        dist.quantile(case.mdp.replace(discount=1), 41, case.policy)
    with pytest.raises(ValueError, match="tol must be at least 0"):
        of_case(case, tol=-1)
    with pytest.raises(ValueError, match="some episodes never end"):
        dist.categorical(coin(1), num_atoms=9, action=[0])
    with pytest.raises(TypeError, match="not both"):
        dist.categorical(case.mdp, ATOMS, num_atoms=3)
