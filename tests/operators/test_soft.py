import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax, xlogy

import bellman_jax as bj
from bellman_jax.operators.soft import function_roundings
from bellman_jax.solvers.iteration.methods import METHODS

rng = np.random.default_rng(0)
P, R = rng.dirichlet(np.ones(5), (5, 3)), rng.normal(size=(5, 3))
PRIOR, POLICY = rng.dirichlet(np.ones(3), (2, 5))
VALUE = rng.normal(size=5)


@pytest.fixture
def mdp():
    return bj.MDP.dense(P, R, 0.9)


@pytest.mark.parametrize("prior", [None, PRIOR])
def test_the_soft_backups_match_their_definitions(mdp, prior):
    q, weights, soft = R + 0.9 * P @ VALUE, 1 if prior is None else prior, {"temperature": 0.5, "prior": prior}
    backed_up = 0.5 * logsumexp(q / 0.5, 1, b=weights)
    expected = (POLICY * q - 0.5 * xlogy(POLICY, POLICY / weights)).sum(1)
    np.testing.assert_allclose(bj.bellman(mdp, VALUE, **soft), backed_up)
    np.testing.assert_allclose(bj.bellman(mdp, VALUE, POLICY, **soft), expected)
    np.testing.assert_allclose(bj.bellman_q(mdp, q, **soft), R + 0.9 * P @ backed_up)
    np.testing.assert_allclose(bj.greedy_policy(mdp, VALUE, **soft), softmax(q / 0.5 + np.log(weights), 1))
    bj.testing.assert_contraction(lambda value: bj.bellman(mdp, value, **soft), VALUE, 0.9)
    bj.testing.assert_monotone(lambda value: bj.bellman(mdp, value, **soft), VALUE)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_the_soft_fixed_point_and_its_gibbs_policy(mdp, method):
    solution = bj.solve(mdp, None, method, 0.5, PRIOR)
    q = R + 0.9 * P @ np.asarray(solution.value)
    np.testing.assert_allclose(solution.value, 0.5 * logsumexp(q / 0.5, 1, b=PRIOR), atol=1e-8)
    np.testing.assert_allclose(solution.policy, softmax(q / 0.5 + np.log(PRIOR), 1), atol=1e-7)
    np.testing.assert_allclose(solution.log_policy, np.log(solution.policy), atol=1e-12)
    np.testing.assert_array_equal(solution.action, np.argmax(solution.policy, 1))


def test_the_gibbs_policy_earns_the_soft_value(mdp):
    solution = bj.solve(mdp, temperature=0.5, prior=PRIOR)
    np.testing.assert_allclose(bj.evaluate(mdp, solution.policy, temperature=0.5, prior=PRIOR).value, solution.value)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cold_is_the_hard_solution_and_hot_is_the_prior(dtype):
    mdp = bj.MDP.dense(P.astype(dtype), R.astype(dtype), 0.9)
    soft = bj.solve(mdp, temperature=[1e-6, 1e6], prior=PRIOR)
    hard = bj.solve(mdp)
    np.testing.assert_allclose(soft.value, [hard.value, bj.evaluate(mdp, PRIOR).value], atol=1e-4)
    np.testing.assert_allclose(soft.policy, [hard.policy, PRIOR], atol=1e-5)
    assert np.isfinite(soft.log_policy).all()
    assert (soft.error_bound < 1e-3).all()


def test_a_prior_is_normalised_over_the_allowed_actions_and_zero_excludes():
    mdp = bj.MDP.dense(np.ones((1, 4, 1)), [[9, 0, 0, 9]], 0.5, mask=[[False, True, True, True]])
    solution = bj.solve(mdp, temperature=1e-3, prior=[[np.nan, 0.1, 0.3, 0]])
    np.testing.assert_allclose(solution.policy, [[0, 0.25, 0.75, 0]])
    np.testing.assert_allclose(solution.q, [[-np.inf, 0, 0, 9]], atol=1e-12)
    assert solution.action[0] == 2


def test_a_terminal_state_earns_no_entropy():
    solution = bj.solve(
        bj.MDP.dense(np.eye(2)[np.ones((2, 2), int)], np.zeros((2, 2)), 0.9, terminal=[0, 1]), temperature=2
    )
    np.testing.assert_allclose(solution.value, [2 * np.log(2), 0])
    np.testing.assert_allclose(solution.policy, 0.5)


def test_a_prior_too_small_for_float32_does_not_forbid(float32_default):
    mdp = bj.MDP.dense(np.ones((1, 2, 1)), [[0, 1]], 0.0)
    solution = bj.solve(mdp, temperature=1e-4, prior=[[1, 1e-60]])
    assert abs(solution.value[0] - (1 + 1e-4 * np.log(1e-60).item())) <= solution.error_bound < 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": 0}, "temperature must be positive"),
        ({"temperature": [1, np.nan]}, "batch member 1: temperature must be positive"),
        ({"prior": 2 * PRIOR}, "state 0: over the allowed actions, the prior has probabilities that sum to 2"),
        (
            {"prior": np.eye(3)[[0, 0, 0, 0, 1]], "action": [0] * 5},
            "state 4: the policy takes action 0, whose prior is 0",
        ),
        ({"prior": [PRIOR] * 3, "temperature": [1, 2]}, r"temperature \(2,\), prior \(3,\)"),
    ],
)
def test_bad_soft_arguments_are_named(mdp, arguments, message):
    with pytest.raises(ValueError, match=message):
        bj.bellman(mdp, VALUE, **{"temperature": 1} | arguments)


def test_a_prior_needs_a_temperature(mdp):
    with pytest.raises(TypeError, match="needs temperature"):
        bj.solve(mdp, prior=PRIOR)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "low", "high"), [("exp", -80, 0), ("expm1", -2, 0), ("log", 1e-3, 9), ("log1p", -0.5, 0)]
)
def test_xla_is_as_accurate_as_the_bound_assumes(name, low, high, dtype):
    x = np.linspace(low, high, 100_000, endpoint=False).astype(dtype)
    exact = getattr(np, name)(x.astype(np.longdouble))
    allowed = function_roundings(dtype) if name == "log1p" else 8
    assert (
        abs(np.asarray(jax.jit(getattr(jnp, name))(x)) - exact) <= allowed * np.finfo(dtype).eps / 2 * abs(exact)
    ).all()


@pytest.mark.parametrize("soft", [{}, {"temperature": 0.5}])
def test_unroll_is_repeated_backups_with_their_derivative(mdp, soft):
    def by_hand(reward):
        value = jnp.asarray(VALUE)
        for _ in range(4):
            q = reward + 0.9 * P @ value
            value = 0.5 * jax.nn.logsumexp(q / 0.5, 1) if soft else q.max(1)
        return value

    def unrolled(reward):
        return bj.unroll(mdp.replace(reward=reward), 4, VALUE, **soft)

    np.testing.assert_allclose(unrolled(R), by_hand(R))
    np.testing.assert_allclose(jax.jacrev(unrolled)(R), jax.jacrev(by_hand)(R), atol=1e-14)


def test_an_invalid_member_of_a_backup_spoils_a_gradient_only_if_it_counts():
    @jax.jit
    def gradient(weights):
        def backup(value):
            return bj.bellman(bj.MDP.dense(P, rewards, discounts), value, temperature=1.0)

        rewards, discounts = jnp.asarray([R, R * np.nan]) + 0 * weights[0], jnp.asarray([0.9, np.nan]) + 0 * weights
        return jax.vjp(backup, VALUE)[1](jnp.broadcast_to(weights[:, None], (2, 5)))[0]

    np.testing.assert_allclose(gradient(np.array([1.0, 0.0])).sum(), 5 * 0.9)
    assert np.isnan(gradient(np.array([1.0, 1.0]))).all()
