import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import least_solution
from reference import STRUCTURES, random_case, tables, values
from scipy.special import logsumexp

import bellman_jax as bj
from bellman_jax import problems
from bellman_jax.solvers.iteration.methods import METHODS
from bellman_jax.solvers.undiscounted import host

INF = np.inf


def deterministic(next_state, reward, **options):
    """Four states with two actions each. State 3 is terminal."""
    next_state, reward = np.vstack([next_state, [3, 3]])[..., None], np.vstack([reward, [0, 0]])
    return bj.MDP.sparse(next_state, np.ones(next_state.shape), reward, terminal=np.arange(4) == 3, **options)


def assert_attained(mdp, solution):
    np.testing.assert_allclose(bj.evaluate(mdp, action=solution.action).value, solution.value, atol=1e-7)


def test_the_uniform_policy_on_the_corner_grid():
    np.testing.assert_allclose(
        bj.evaluate(problems.corner_grid(), np.full((16, 4), 0.25)).value[:4], [0, -14, -20, -22]
    )


@pytest.mark.parametrize("method", METHODS)
def test_each_method_solves_the_corner_grid_where_the_first_action_never_ends(method):
    np.testing.assert_allclose(bj.solve(problems.corner_grid(), method=method).value[:4], [0, -1, -2, -3], atol=1e-9)


def test_a_policy_that_never_ends_is_worth_minus_infinity():
    solution = bj.evaluate(problems.corner_grid(), action=np.zeros(16, int))
    np.testing.assert_allclose(solution.value[:6], [0, -INF, -INF, -INF, -1, -INF])
    np.testing.assert_allclose(solution.q[1], [-INF, -INF, -INF, -1])
    assert solution.action[1] == 3


def test_cliff_walking():
    np.testing.assert_allclose(bj.solve(problems.cliff_walking()).value[36], -13)


@pytest.mark.parametrize("solve", [bj.solve, jax.jit(bj.solve)])
def test_the_gambler_never_stakes_nothing(solve):
    solution = solve(problems.gambler())
    np.testing.assert_allclose(solution.value[25:100:25], [0.16, 0.4, 0.64])
    assert (solution.action[1:100] > 0).all()


def test_russell_and_norvig():
    expected = [0.812, 0.868, 0.918, 1, 0.762, 0, 0.660, -1, 0.705, 0.655, 0.611, 0.388]
    np.testing.assert_allclose(bj.solve(problems.russell_norvig()).value, expected, atol=5e-4)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("SFFF FHFH FFFH HFFG", 14 / 17), ("SFFFFFFF FFFFFFFF FFFHFFFF FFFFFHFF FFFHFFFF FHHFFFHF FHFFHFHF FFFHFFFG", 1)],
)
def test_frozen_lake_with_no_step_limit(layout, expected):
    mdp = problems.grid_world(layout.split(), 1, slip=2 / 3)
    solution = bj.solve(mdp)
    assert abs(solution.value[0] - expected) <= solution.error_bound < 1e-9
    assert_attained(mdp, solution)


def test_haddad_and_monmege_is_right_or_fails():
    solution = bj.solve(problems.haddad_monmege(20))
    assert abs(solution.value[20] - 0.7) <= solution.error_bound < 1e-7
    with pytest.raises(bj.ConvergenceError, match="no bound on the total reward"):
        bj.solve(problems.haddad_monmege(100))


CYCLES = {
    "a free loop beats a costly exit": ([[0, 3], [0, 3], [2, 2]], [[0, -1], [-1, -2], [0, 0]], [0, -1, 0]),
    "a free cycle leads to its best exit": ([[1, 3], [2, 3], [0, 3]], [[0, 1], [0, 2], [0, 5]], [5, 5, 5]),
    "a trap": ([[1, 3], [1, 1], [1, 1]], [[9, 1], [-1, -2], [5, 5]], [1, -INF, -INF]),
    "an endless gain": ([[3, 1], [3, 2], [3, 1]], [[9, -5], [9, 0], [9, 1]], [INF, INF, INF]),
    "a cycle that gains more than it loses": ([[3, 1], [3, 0], [3, 3]], [[9, 3], [9, -2], [1, 2]], [INF, INF, 2]),
    "a cycle that loses more than it gains": ([[3, 1], [3, 0], [3, 3]], [[0, 2], [0, -3], [1, 2]], [2, 0, 2]),
}


@pytest.mark.parametrize("name", CYCLES)
def test_cycles(name):
    next_state, reward, expected = CYCLES[name]
    mdp = deterministic(next_state, reward)
    solution = bj.solve(mdp)
    np.testing.assert_allclose(solution.value[:3], expected, atol=1e-9)
    np.testing.assert_allclose(solution.q, mdp.reward + solution.value[mdp.next_state[..., 0]], atol=1e-9)
    assert_attained(mdp, solution)
    np.testing.assert_allclose(bj.solve(mdp.replace(reward=-mdp.reward, minimize=True)).value, -solution.value)


def test_under_jit_and_vmap_only_a_gaining_cycle_of_mixed_signs_fails():
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(deterministic(*case[:2]) for case in CYCLES.values()))
    expected = np.array([case[2] for case in CYCLES.values()], float)
    np.testing.assert_allclose(bj.solve(batch).value[:, :3], expected, atol=1e-9)
    expected[4] = np.nan
    np.testing.assert_allclose(jax.jit(jax.vmap(bj.solve))(batch).value[:, :3], expected, atol=1e-9)


def test_the_row_of_a_terminal_state_leads_nowhere():
    mdp = bj.MDP.dense([[[1, 0]], [[1, 0]]], [[1], [1]], terminal=[False, True])
    np.testing.assert_array_equal(bj.solve(mdp).value, [INF, 0])


def test_a_total_that_is_not_defined_is_refused():
    with pytest.raises(ValueError, match=r"state 0 is not defined: .* cancel"):
        bj.solve(deterministic([[1, 1], [0, 0], [3, 3]], [[1, 1], [-1, -1], [0, 0]]))
    with pytest.raises(ValueError, match=r"state 0 is not defined: .* at the risk of losing"):
        bj.solve(bj.MDP.dense([[[0, 0.5, 0.5]], [[0, 1, 0]], [[0, 0, 1]]], [[0], [1], [-1]]))


def test_a_long_free_corridor_is_walked_to_its_end():
    solution = bj.solve(problems.corridor(20_000, discount=1))
    np.testing.assert_allclose(solution.value[:-1], 1)
    assert (solution.action[:-1] == 1).all()


def test_a_free_set_leaves_by_a_long_row():
    ring = scipy.sparse.csr_array((np.ones(299), (np.arange(299), (np.arange(299) + 1) % 299)), (299, 300))
    table = scipy.sparse.vstack([ring, np.full((1, 300), 1 / 300)])
    state, action = np.append(np.arange(299), 7), np.arange(300) // 299
    solution = bj.solve(bj.MDP.from_pairs(state, action, table, action, terminal=np.arange(300) == 299))
    np.testing.assert_allclose(solution.value[:299], 300)


@pytest.mark.parametrize("x64", [True, False])
@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from(STRUCTURES), st.sampled_from([1e-6, 1, 1e6]), st.booleans())
def test_the_bound_is_true_against_a_linear_program_and_exact_evaluation(x64, seed, structure, scale, gains):
    """Each state can stop, most rewards are 0, and a positive one comes with a chance of ending."""
    rng = np.random.default_rng(seed)
    case = random_case(rng, structure, 1.0, plain=True)
    case.done[:, 0] = True
    case.done[..., 0] |= rng.random((6, 3)) < 0.2
    may_gain = gains & (case.done & (case.probability > 0.01)).any(-1)
    case.reward = scale * (rng.random((6, 3)) < 0.5) * rng.exponential(size=(6, 3)) * np.where(may_gain, 1, -1)
    with jax.enable_x64(x64):
        solution = jax.jit(bj.solve, static_argnames="throw")(case.model(), throw=False)
    value, bound = np.asarray(solution.value, float), float(solution.error_bound)
    transitions, reward = (table.astype(float) for table in tables(case))
    np.testing.assert_allclose(value, scale * least_solution(transitions, reward / scale), atol=bound + 1e-6 * scale)
    earned = values(dataclasses.replace(case, discount=None), np.eye(3)[np.asarray(solution.action)])[0]
    assert np.abs(value - earned.astype(float)).max() <= bound + 1e-25 * scale
    assert not x64 or solution.converged


def test_a_loose_tolerance_ends_a_solve_of_costs_early_with_a_true_bound():
    mdp = problems.random_dense(0, 20, 3, discount=1.0)
    mdp = mdp.replace(reward=-0.5 - mdp.reward**2, terminal=np.arange(20) < 2)
    tol = np.array([1, 1e-2, 1e-5, 1e-9])
    solution = bj.solve(mdp, tol, "value_iteration")
    live = np.asarray(~mdp.terminal)[:, None]
    true = least_solution(np.asarray(mdp.transitions) * live[..., None], np.asarray(mdp.reward) * live)
    error = np.abs(np.asarray(solution.value) - true[None]).max(1)
    assert (np.diff(solution.iterations) > 0).all()
    assert (error <= solution.error_bound).all()
    assert error[0] > 1e-3


def test_a_graph_is_analysed_only_if_a_cycle_may_matter(monkeypatch):
    monkeypatch.setattr(host, "_on_host", None)
    costly_cycle = deterministic([[1, 0], [2, 0], [0, 3]], [[-1, -1], [-1, -1], [-1, 5]])
    no_cycle = deterministic([[1, 2], [2, 3], [3, 3]], [[1, 0], [0, 0], [2, 3]])
    np.testing.assert_allclose(bj.solve(costly_cycle).value, [3, 4, 5, 0])
    np.testing.assert_allclose(bj.solve(no_cycle).value, [4, 3, 3, 0])


def test_the_soft_total_of_a_tree_is_the_log_sum_over_its_paths():
    reward = np.array([[1.0, 0.0], [2.0, -1.0], [0.5, 3.0]])
    solution = bj.solve(deterministic([[1, 2], [3, 3], [3, 3]], reward), temperature=0.5)
    paths = reward[0][:, None] + reward[1:]
    np.testing.assert_allclose(solution.value[0], 0.5 * logsumexp(paths / 0.5))
    np.testing.assert_allclose(solution.policy[0], np.exp(logsumexp(paths / 0.5, 1) - logsumexp(paths / 0.5)))


def test_an_absorbing_state_earns_entropy_for_ever_unless_there_is_a_prior():
    mdp = deterministic([[1, 1], [1, 1], [3, 3]], [[1, 1], [0, 0], [0, 0]])
    np.testing.assert_allclose(bj.solve(mdp, temperature=1, prior=np.full((4, 2), 0.5)).value, [1, 0, 0, 0])
    with pytest.raises(bj.ConvergenceError, match="mark absorbing states as terminal"):
        bj.solve(mdp, temperature=1)


def test_derivatives_of_a_geometric_wait_beside_a_free_loop_and_a_trap():
    def outputs(chance):
        table = jnp.array([[[1 - chance, chance, 0]], [[0, 1, 0]], [[0, 0, 1]]])
        solution = bj.solve(bj.MDP.dense(table, [[2], [0], [1]], minimize=True))
        return jnp.stack([solution.value[0], solution.q[0, 0]])

    np.testing.assert_allclose(jax.jacrev(outputs)(0.25), [-2 / 0.25**2] * 2)
    np.testing.assert_allclose(jax.jit(jax.hessian(outputs))(0.25), [4 / 0.25**3] * 2)


def test_the_soft_gradient_counts_visits():
    mdp = deterministic([[1, 2], [3, 3], [3, 3]], np.arange(6).reshape(3, 2) / 4)
    policy = np.asarray(bj.solve(mdp, temperature=1).policy)
    gradient = jax.grad(lambda reward: bj.solve(mdp.replace(reward=reward), temperature=1).value[0])(mdp.reward)
    np.testing.assert_allclose(gradient, np.array([1, *policy[0], 0])[:, None] * policy)
