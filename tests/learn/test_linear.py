import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from learning_cases import KEYS, S, model, policy

import bellman_jax as bj
from bellman_jax import learn

FEATURES = np.random.default_rng(0).normal(size=(S, 2))


@pytest.mark.usefixtures("unoptimized")
def test_baird_diverges_as_published_and_both_cures_hold():
    mdp, features, target, _, weights = bj.problems.baird()

    def run(method, steps, rate, **options):
        options |= {"steps": steps, "learning_rate": rate, "method": method, "initial_weights": weights}
        return learn.expected_td(mdp, features, target, **options)

    assert run("semi_gradient", 1000, 0.01).weights[7] == pytest.approx(335.0, abs=0.05)
    # The gradient method removes the Bellman error at once, and a constant offset only very slowly.
    value = run("gradient", 1000, 0.005, correction_rate=0.05).value
    assert np.abs(bj.bellman_residual(mdp, value, target)).max() < 0.05
    assert np.abs(value).max() < 2.1
    assert np.abs(run("emphatic", 10_000, 0.003).value).max() < 1e-3


@pytest.mark.usefixtures("unoptimized")
def test_baird_from_samples():
    mdp, features, target, behavior, weights = bj.problems.baird()
    arguments, options = (KEYS, mdp, features, target, 3000, 0.005), {"behavior": behavior, "initial_weights": weights}
    assert (learn.semi_gradient_td(*arguments, **options).weights[:, 7] > 100).all()
    value = learn.gradient_td(*arguments, correction_rate=0.05, **options).value
    assert np.abs(bj.bellman_residual(mdp, value, target)).max() < 0.1


@pytest.mark.usefixtures("unoptimized")
def test_baird_contracts_only_under_the_policys_own_distribution():
    mdp, features, target, *_ = bj.problems.baird()
    modulus = learn.contraction_modulus(mdp, features, target, distribution=[np.ones(7), np.eye(7)[6]])
    np.testing.assert_allclose(modulus, [0.99 * np.sqrt(7), 0.99])


@pytest.mark.usefixtures("unoptimized")
def test_tsitsiklis_and_van_roys_threshold():
    discounts = 5 / (6 - 4 * 0.1) * np.array([0.99, 1, 1.01])
    mdp, features, *_ = bj.problems.tsitsiklis_van_roy(discounts, ending=0.1)
    np.testing.assert_allclose(learn.contraction_modulus(mdp, features), [0.99, 1, 1.01])
    np.testing.assert_allclose(learn.projected_bellman(mdp, features, [3.0])[:, 0], [2.97, 3, 3.03])


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_the_modulus_is_the_operators_norm_and_on_policy_at_most_the_discount(seed):
    rng = np.random.default_rng(seed)
    table, features = rng.dirichlet(np.full(6, 0.3), (6, 1)), rng.normal(size=(6, 3))
    features[:, 2] = features[:, 0] - features[:, 1]
    mdp = bj.MDP.dense(table, rng.normal(size=(6, 1)), 0.9)
    stationary = np.linalg.matrix_power((np.eye(6) + table[:, 0]) / 2, 10_000)[0]
    assert learn.contraction_modulus(mdp, features, distribution=stationary) <= 0.9 + 1e-9
    root = rng.uniform(0.1, 1, 6)
    basis = np.linalg.qr(root[:, None] * features[:, :2])[0]
    expected = np.linalg.norm(basis.T @ (0.9 * root[:, None] * table[:, 0] / root) @ basis, 2)
    assert learn.contraction_modulus(mdp, features, distribution=root**2) == pytest.approx(expected)


@pytest.mark.usefixtures("unoptimized")
def test_a_full_basis_gives_the_plain_backup_and_the_exact_values():
    mdp, value = model(minimize=True), np.arange(S) - 2.0
    np.testing.assert_allclose(learn.projected_bellman(mdp, np.eye(S), value), bj.bellman(mdp, value), atol=1e-12)
    exact = bj.evaluate(mdp, policy(0)).value
    np.testing.assert_allclose(learn.td_fixed_point(mdp, np.eye(S), policy(0)), exact, atol=1e-7)


@pytest.mark.usefixtures("unoptimized")
def test_the_projected_backup_has_the_derivative_of_its_linear_part():
    def backup(weights):
        return learn.projected_bellman(model(), FEATURES, weights, policy(0))

    columns = [backup(unit) - backup(np.zeros(2)) for unit in np.eye(2)]
    np.testing.assert_allclose(jax.jacrev(backup)(np.ones(2)), np.transpose(columns))


def test_samples_lead_to_the_fixed_point_of_their_own_distribution():
    mdp, off_policy = model(minimize=True), {"policy": policy(0), "behavior": policy(1)}
    log = learn.simulate(0, mdp, policy(1), 200_000)
    setting = {"policy": policy(0), "distribution": np.bincount(log.state, minlength=S)}
    exact = learn.td_fixed_point(mdp, FEATURES, **setting)
    np.testing.assert_allclose(learn.projected_bellman(mdp, FEATURES, exact, **setting), exact)
    np.testing.assert_allclose(learn.lstd(log, FEATURES, **off_policy), exact, atol=0.02)
    run = learn.gradient_td(KEYS, mdp, FEATURES, steps=100_000, learning_rate=0.001, **off_policy)
    np.testing.assert_allclose(run.weights.mean(0), exact, atol=0.03)


@pytest.mark.usefixtures("unoptimized")
def test_features_and_policies_can_be_functions_of_a_continuous_state():
    """The state halves and pays itself, so its value is itself over 1 - discount / 2."""
    environment = learn.Environment(
        lambda key: jax.random.normal(key, (1,)),
        lambda key, state, action: (state / 2, state[0] * action.astype(float), False),
        num_actions=2,
        discount=0.8,
    )
    options = {"policy": lambda state: jnp.array([0.0, 1.0]), "steps": 3000, "max_episode_steps": 3}
    run = learn.semi_gradient_td(0, environment, jnp.asarray, learning_rate=0.05, **options)
    np.testing.assert_allclose(run.weights, [1 / 0.6])
    np.testing.assert_allclose(learn.lstd(learn.simulate(0, environment, **options), jnp.asarray), [1 / 0.6])
