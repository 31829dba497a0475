"""The published answers for perishable inventory and savings."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import dense_values
from scipy import stats

import bellman_jax as bj

POLICIES = Path(__file__).parents[2] / "shared" / "data" / "inventory"


@pytest.mark.parametrize(
    ("arguments", "empty", "published"),
    [
        ((2, 1, "lifo"), -1603.5974, "m2_exp1_reported_policy"),
        ((2, 1, "fifo"), -1510.4701, "m2_exp2_reported_policy"),
        ((3, 2, "lifo"), -1576.9120, "m3_exp5_visojax"),
    ],
)
def test_de_moor(arguments, empty, published):
    solution = bj.solve(bj.problems.de_moor(*arguments))
    assert float(solution.value[0]) == pytest.approx(empty, abs=1e-4)
    if not POLICIES.exists():
        pytest.skip("the values agree; the published policies are not in ../shared/data")
    rows = (POLICIES / f"de_moor_perishable_{published}.csv").read_text().splitlines()[1:]
    if arguments[0] == 2:
        np.testing.assert_array_equal(
            solution.action.reshape(11, 11)[8::-1, :9], np.loadtxt(rows, delimiter=",")[:, 1:]
        )
    else:
        np.testing.assert_array_equal(solution.action, [int(row.rpartition(",")[2]) for row in rows])


@pytest.mark.parametrize(
    ("demands", "orders", "budget", "gain"), [((5, 5), (10, 10), None, 4.503), ((7, 3), (14, 6), 1e7, 4.523)]
)
def test_hendrix(demands, orders, budget, gain):
    solution = bj.solve_average(bj.problems.hendrix(2, demands, orders, memory_budget=budget))
    np.testing.assert_allclose(solution.gain, gain, atol=5e-4)


def test_hendrix_at_a_shelf_life_of_three_equals_a_sum_over_customers():
    def left(stock, demand):
        return np.diff(np.minimum(np.cumsum(stock), max(sum(stock) - demand, 0)), prepend=0)[:2]

    mdp = bj.problems.hendrix(3, (1.5, 1.0), (2, 1), substitution=0.3, prices=(1, 2))
    value = np.random.default_rng(0).random(mdp.state_shape)
    found = bj.q_values(mdp, value.ravel()).reshape(*mdp.state_shape, *mdp.action_shape)
    of_a, of_b = stats.poisson.pmf(np.arange(20), 1.5), stats.poisson.pmf(np.arange(20), 1.0)
    for a, b in [((2, 0, 1), (1, 1, 0)), ((1, 2, 2), (0, 0, 0)), ((0, 1, 0), (1, 0, 1))]:
        expected = -0.5 * np.add.outer(np.arange(3), np.arange(2))
        for for_a, for_b in itertools.product(range(20), repeat=2):
            unserved = max(for_b - sum(b), 0)
            for switched, share in enumerate(stats.binom.pmf(np.arange(unserved + 1), unserved, 0.3)):
                ahead = value[:, *left(a, for_a + switched)][..., *left(b, for_b)]
                revenue = min(for_a + switched, sum(a)) + 2 * min(for_b, sum(b))
                expected += of_a[for_a] * of_b[for_b] * share * (revenue + ahead)
        np.testing.assert_allclose(found[a + b], expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("make", "at"),
    [
        (lambda scale: bj.problems.de_moor(1, max_order=2, max_demand=3, demand_scale=scale), 0.7),
        (lambda share: bj.problems.hendrix(2, (2, 4 * share), (1, 1), substitution=share, max_demand=4), 0.3),
    ],
)
def test_a_traced_parameter_gives_the_same_model_and_its_slope(make, at):
    def backup(parameter):
        mdp = make(parameter)
        return bj.q_values(mdp, np.arange(mdp.num_states, dtype=float))

    found, slope = jax.jit(lambda parameter: jax.jvp(backup, (parameter,), (1.0,)))(at)
    np.testing.assert_allclose(found, backup(at), rtol=1e-10)
    np.testing.assert_allclose(slope, (backup(at + 1e-6) - backup(at - 1e-6)) / 2e-6, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "wrong", [{"mean_demands": (2, 2, 2)}, {"mean_demands": (-1, 2)}, {"prices": 1}, {"substitution": [0.1, 0.2]}]
)
def test_hendrix_names_a_wrong_argument(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} must"):
        bj.problems.hendrix(**wrong)


def test_aiyagari_equals_its_dense_table():
    grid, switching = np.linspace(0, 18, 30), np.array([[0.9, 0.1], [0.1, 0.9]])
    consumed = np.array([0.1, 1.0])[None, :, None] + 1.03 * grid[:, None, None] - grid
    reward = np.where(consumed > 0, np.log(np.abs(consumed)), -1e9).reshape(60, 30)
    transitions = np.einsum("k,ab,yz->kyabz", np.ones(30), np.eye(30), switching).reshape(60, 30, 60)
    solution = bj.solve(bj.problems.aiyagari(30, [0.01, 0.03]))
    np.testing.assert_allclose(
        solution.value[1], dense_values(transitions, reward, 0.96), rtol=0, atol=float(solution.error_bound[1])
    )
