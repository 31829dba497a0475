import jax
import numpy as np
import pytest
import scipy.stats

from bellman_jax.distributional import Quantiles, cramer, discrete, wasserstein

VALUES, WEIGHTS = [4.0, -10.0, 0.0, 7.0, -99.0], [0.6, 0.1, 0.2, 0.1, 0.0]
LEVELS = [0, 0.1, 0.2, 0.3, 0.9, 1]


def test_statistics_of_returns():
    returns = discrete(VALUES, WEIGHTS)
    np.testing.assert_allclose([returns.mean(), returns.variance()], [2.1, 24.5 - 2.1**2])
    np.testing.assert_allclose(returns.cdf([-11, -10, 0, 3.9, 7, np.inf]), [0, 0.1, 0.3, 0.3, 1, 1])
    np.testing.assert_array_equal(returns.quantile(LEVELS), [-10, -10, 0, 0, 4, 7])
    np.testing.assert_array_equal(returns.value_at_risk(LEVELS), [-10, -10, 0, 0, 4, 7])
    np.testing.assert_allclose(returns.cvar(LEVELS), [-10, -10, -5, -10 / 3, 1.4 / 0.9, 2.1])


def test_the_risk_of_costs_lies_in_the_upper_tail():
    costs = discrete(VALUES, WEIGHTS, minimize=True)
    np.testing.assert_array_equal(costs.value_at_risk(LEVELS), [7, 7, 4, 4, 0, -10])
    np.testing.assert_allclose(costs.cvar(LEVELS), [7, 7, 5.5, 5, 3.1 / 0.9, 2.1])


def test_distances_agree_with_scipy_and_with_sorted_samples():
    rng = np.random.default_rng(0)
    (u, v), (p, q) = rng.normal(size=(2, 6)), rng.dirichlet(np.ones(6), 2)
    left, right = discrete(u, p), discrete(v, q)
    np.testing.assert_allclose(wasserstein(left, right), scipy.stats.wasserstein_distance(u, v, p, q))
    np.testing.assert_allclose(cramer(left, right), scipy.stats.energy_distance(u, v, p, q) / 2**0.5)
    gaps = np.abs(np.sort(u) - np.sort(v[:3]).repeat(2))
    np.testing.assert_allclose(wasserstein(discrete(u), discrete(v[:3]), 3), np.mean(gaps**3) ** (1 / 3))
    np.testing.assert_allclose(wasserstein(discrete(u), discrete(v[:3]), np.inf), gaps.max())


def test_forbidden_and_failed_entries_are_told_apart():
    table = Quantiles(np.array([[3.0, 1.0], [-np.inf, -np.inf], [np.nan, np.nan]]))
    assert table.shape == (3,)
    np.testing.assert_array_equal(table.mean(), [2, -np.inf, np.nan])
    np.testing.assert_array_equal(table.quantile([0.5, 1]), [[1, 3], [-np.inf] * 2, [np.nan] * 2])
    np.testing.assert_array_equal(cramer(table, table), [0, 0, np.nan])
    assert len(list(table)) == 3


def test_derivatives_are_finite_at_ties_and_at_distance_zero():
    def measure(values):
        returns = discrete(values)
        return returns.cvar(0.5) + cramer(returns, discrete([0.0, 1.0, 2.0, 3.0]))

    np.testing.assert_allclose(jax.jit(jax.grad(measure))(np.array([3.0, 0.0, 2.0, 1.0])), [0, 0.5, 0, 0.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: discrete(VALUES).cvar(5), r"level must lie in \[0, 1\]; got 5"),
        (lambda: discrete([0, 1], [2, -1]), "at least 0; got -1"),
        (lambda: discrete([]), "at least one value"),
        (lambda: wasserstein(discrete(VALUES), discrete(VALUES), 0.5), "order must be at least 1"),
        (lambda: cramer(discrete(VALUES), VALUES), "expected a distribution"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
