import dataclasses
import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import STRUCTURES, densify, exact, random_case, tables
from stress.forms import stacked

import bellman_jax as bj
from bellman_jax.solvers.finite import parts

HORIZON = 40


def induction(cases, terminal_value, policies=None):
    """Exact values [T + 1, S] and action values [T, S, A], from one case for each time."""
    known = {id(case): tables(case) for case in cases}
    values, qs = [exact(terminal_value * ~cases[-1].terminal)], []
    for time, case in reversed(list(enumerate(cases))):
        transitions, reward = known[id(case)]
        q = reward + Fraction(float(case.discount)) * transitions.dot(values[0])
        best = min if case.minimize else max
        if policies is None:
            value = np.array([best(row[allowed]) for row, allowed in zip(q, case.mask, strict=True)])
        else:
            weights = exact(policies[time])
            value = (weights * q).sum(1) / weights.sum(1)
        # 200 bits are exact enough, and keep the fractions short.
        values.insert(0, np.array([Fraction(round(entry * 2**200), 2**200) for entry in value]))
        qs.insert(0, q)
    return np.array(values), np.array(qs)


def true_error(solution, cases, terminal_value, policies=None):
    value, q = induction(cases, terminal_value, policies)
    allowed = np.array([case.mask | case.terminal[:, None] for case in cases])
    errors = abs(exact(np.asarray(solution.value)) - value), abs(exact(np.asarray(solution.q)[allowed]) - q[allowed])
    return max(errors[0].max(), errors[1].max())


def by_time(cases):
    fields = {name: np.array([getattr(case, name) for case in cases]) for name in vars(cases[0]) if name != "minimize"}
    return dataclasses.replace(cases[0], **fields).model()


def test_putermans_inventory():
    solution = bj.solve_finite(bj.problems.puterman_inventory(), 3)
    assert solution.value.tolist() == [[4.1875, 8.0625, 12.125, 14.1875], [2, 6.25, 10, 10.5], [0, 5, 6, 5], [0] * 4]
    assert solution.action.tolist() == [[3, 0, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0]]
    assert solution.policy.shape == (3, 4, 4)
    assert solution.q[2, 1].tolist() == [5, 0, -3, -np.inf]
    with pytest.raises(AttributeError, match='keep="all"'):
        _ = pickle.loads(pickle.dumps(solution)).q


@pytest.mark.parametrize(("size", "steps", "chance"), [(4, 100, 0.7441903), (8, 200, 0.9132202)])
def test_frozen_lake_with_a_step_limit(size, steps, chance):
    solution = bj.solve_finite(bj.problems.frozen_lake(size), steps, keep="first")
    assert solution.value.shape == solution.action.shape == (size * size,)
    assert solution.value[0] == pytest.approx(chance, abs=5e-8)


@pytest.mark.parametrize("x64", [True, False])
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    structure=st.sampled_from(STRUCTURES),
    discount=st.sampled_from([0.0, 0.3, 0.9999, 1.0]),
    scale=st.sampled_from([1e-9, 1.0, 1e9]),
    offset=st.sampled_from([0.0, 3.0, -1e4]),
)
def test_the_bound_is_true_and_tight(x64, seed, structure, discount, scale, offset):
    rng = np.random.default_rng(seed)
    case = dataclasses.replace(random_case(rng, structure, discount, scale, offset), minimize=not x64)
    final = scale * rng.normal(size=6)
    with jax.enable_x64(x64):
        solution = bj.solve_finite(case.model(), HORIZON, final)
        assert true_error(solution, [case] * HORIZON, final) <= solution.error_bound.item() <= solution.tol.item()
        assert solution.error_bound.item() < (1e-12 if x64 else 1e-3) * max(np.abs(solution.value).max(), scale)


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
def test_every_field_may_change_with_time(seed):
    rng = np.random.default_rng(seed)
    cases = [random_case(rng, "random", rng.choice([0.5, 1]), offset=5) for _ in range(4)]
    final, policies = rng.normal(size=6), np.array([case.mask * rng.random((6, 3)) for case in cases])
    policies /= policies.sum(-1, keepdims=True)
    solution = bj.solve_finite(by_time(cases), 4, final, time_axis=0, keep="all")
    assert true_error(solution, cases, final) <= solution.error_bound.item() < 1e-11
    solution = bj.solve_finite(by_time(cases), 4, final, time_axis=-1, policy=policies, keep="all")
    assert true_error(solution, cases, final, policies) <= solution.error_bound.item() < 1e-11


def test_a_time_axis_among_batch_axes_and_a_policy_by_time():
    rng = np.random.default_rng(0)
    table, reward, final = rng.dirichlet(np.ones(4), (2, 4, 3)), rng.normal(size=(5, 2, 4, 3)), rng.normal(size=(2, 4))
    mdp, value = bj.MDP.dense(table, reward, 0.9), final
    for time in reversed(range(5)):
        value = (reward[time] + 0.9 * np.einsum("nsat,nt->nsa", table, value)).max(-1)
    best = bj.solve_finite(mdp, 5, final, time_axis=0)
    assert best.value.shape == (2, 6, 4)
    np.testing.assert_allclose(best.value[:, 0], value, atol=1e-13)
    followed = bj.solve_finite(mdp, 5, final, time_axis=0, action=best.action, by_time=True, keep="first")
    np.testing.assert_allclose(followed.value, value, atol=1e-13)


def test_a_horizon_in_parts_is_the_whole_one(monkeypatch):
    monkeypatch.setattr(parts, "_LONG_SECONDS", 0)
    monkeypatch.setattr(parts, "sweeps_at", lambda _: 12)
    rng = np.random.default_rng(0)
    cases = [random_case(rng, STRUCTURES[time % len(STRUCTURES)], 0.9) for time in range(HORIZON)]
    cases, final = [dataclasses.replace(case, minimize=False) for case in cases], rng.normal(size=(2, 6))
    solution = bj.solve_finite(stacked(cases).model(), HORIZON, final, time_axis=0, keep="all")
    assert solution.iterations.tolist() == [HORIZON] * 2
    second = jax.tree.map(lambda leaf: np.asarray(leaf)[1], solution)
    assert true_error(second, cases, final[1]) <= second.error_bound < 1e-9


def test_a_horizon_that_would_take_minutes_can_end_after_one_part():
    with pytest.raises(ValueError, match="terminal_value must be finite"):
        bj.solve_finite(bj.problems.two_states(), 2**31 - 1, [0, np.nan], keep="first")


def test_settled_values_need_no_more_sweeps_and_keep_their_digits(float32_default):
    rng = np.random.default_rng(0)
    table, reward = rng.dirichlet(np.ones(5), (5, 2)), 1000 + rng.integers(8, size=(5, 2)) / 8
    solution, value = bj.solve_finite(bj.MDP.dense(table, reward), 20_000, keep="first"), np.zeros(5)
    for _ in range(20_000):
        q = reward + table @ value
        value = q.max(1)
    assert solution.iterations < 30
    assert np.abs(np.asarray(solution.value) - value).max() <= solution.error_bound.item() < 1e-6 * value.max()
    np.testing.assert_allclose(solution.advantage, q - value[:, None], atol=1e-6)


def test_a_stable_policy_is_followed_only_while_it_is_best():
    """Selling pays 30.5 at once. Waiting pays 1 a step, but only after 20 steps."""
    next_state = np.minimum(np.arange(22)[:, None] + [1, 1], 20)
    next_state[0, 1] = next_state[21] = 21
    reward, mask = np.zeros((22, 2)), np.arange(22)[:, None] * [0, 1] == 0
    reward[20], reward[0, 1] = 1, 30.5
    solution = bj.solve_finite(bj.MDP.sparse(next_state[..., None], np.ones((22, 2, 1)), reward, mask=mask), 100)
    left = np.arange(100, 0, -1)
    assert solution.iterations < 40
    np.testing.assert_array_equal(solution.value[:-1, 0], np.maximum(left - 20, 30.5))
    np.testing.assert_array_equal(solution.action[:, 0], left <= 50)


def test_faint_news_from_far_away_still_arrives():
    solution = bj.solve_finite(bj.problems.corridor(80, discount=0.5), 100, keep="first")
    np.testing.assert_array_equal(solution.value[:-1], 0.5 ** np.arange(78, -1, -1))
    assert solution.action[:-1].all()


def test_a_soft_ragged_model_and_its_derivatives():
    rng = np.random.default_rng(0)
    rows = np.eye(30)[rng.integers(30, size=60)]
    rows[0] = rng.dirichlet(np.ones(30))
    pairs, prior = np.divmod(np.arange(60), 2), rng.dirichlet([1, 1], 30)

    def ours(reward, final, discount, temperature):
        mdp = bj.MDP.from_pairs(*pairs, scipy.sparse.csr_array(rows), reward, discount)
        solution = bj.solve_finite(mdp, 3, final, temperature=temperature, prior=prior)
        return solution.value[0].sum() + solution.log_policy[0, 0, 1]

    def plain(reward, value, discount, temperature):
        for _ in range(3):
            logits = (reward + discount * rows @ value).reshape(30, 2) / temperature + np.log(prior)
            value = temperature * jax.nn.logsumexp(logits, 1)
        return value.sum() + jax.nn.log_softmax(logits)[0, 1]

    point = (3 + rng.normal(size=60), rng.normal(size=30), 0.9, 0.5)
    found, expected = (jax.jit(jax.value_and_grad(function, range(4)))(*point) for function in (ours, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-11), found, expected)


def test_second_derivatives_and_those_by_the_table():
    case = random_case(np.random.default_rng(0), "random", 0.9, plain=True)
    table = densify(case.next_state, case.probability)

    def ours(table, discount):
        return bj.solve_finite(bj.MDP.dense(table, 2 + case.reward, discount), 4, keep="first").q[0, 1]

    def plain(table, discount):
        value = jnp.zeros(6)
        for _ in range(4):
            q = 2 + case.reward + discount * (table / table.sum(-1, keepdims=True)) @ value
            value = q.max(1)
        return q[0, 1]

    found, expected = (jax.jit(jax.jacfwd(jax.grad(function, (0, 1)), 1))(table, 0.9) for function in (ours, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-11), found, expected)


def test_failed_members_leave_the_others_and_their_gradients_alone():
    table = bj.problems.two_states().transitions
    rewards = np.array([[1.0, 0], [0, 2]]) * np.array([1, np.nan, 8e307])[:, None, None]

    @jax.jit
    def solved(discount, weights):
        def loss(discount):
            solution = jax.vmap(lambda reward: bj.solve_finite(bj.MDP.dense(table, reward, discount), 3))(rewards)
            return jnp.where(weights, solution.value[:, 0, 1], 0).sum(), solution

        return jax.grad(loss, has_aux=True)(discount)

    gradient, solution = solved(0.5, np.array([True, False, False]))
    assert gradient == 4
    assert solution.converged.tolist() == [True, False, False]
    assert solution.value[0, 0].tolist() == [1.75, 3.5]
    assert np.isnan(solution.value[1:]).all()
    assert (solution.action[1:] == -1).all()
    assert np.isnan(solved(0.5, np.array([True, True, False]))[0])


def test_a_sharded_batch_and_no_steps():
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    split, discounts = jax.P("batch"), np.array([0.0, 0.25, 0.5, 1.0])
    inside = jax.shard_map(
        lambda discount: bj.solve_finite(bj.problems.two_states(discount[0]), 2).value[:1, 1],
        mesh=mesh,
        in_specs=split,
        out_specs=split,
    )
    np.testing.assert_array_equal(jax.jit(inside)(discounts), 2 + 2 * discounts)
    solution = bj.solve_finite(bj.problems.two_states(), 0, [3, 4])
    assert (solution.value.tolist(), solution.policy.shape) == ([[3, 4]], (0, 2, 2))


def test_a_missed_tolerance_fails_unless_asked_not_to():
    mdp = bj.problems.puterman_inventory()
    with pytest.raises(bj.ConvergenceError, match="Rounding in float64"):
        bj.solve_finite(mdp, 3, tol=1e-17)
    solution = bj.solve_finite(mdp, 3, tol=1e-17, throw=False)
    assert not solution.converged
    assert solution.value[0, 0] == 4.1875


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"horizon": -1}, "horizon must be from 0"),
        ({"horizon": 2.5}, "Python integer"),
        ({"horizon": 0, "keep": "first"}, "horizon must be from 1"),
        ({"keep": "last"}, "keep must be one of"),
        ({"time_axis": 1}, r"one of the batch axes, whose shape is \(2,\)"),
        ({"time_axis": 0}, "one entry for each of the 3 steps"),
        ({"terminal_value": np.zeros((3, 2))}, r"terminal_value \(3,\)"),
        ({"terminal_value": [0, -np.inf]}, "member 0: terminal_value must be finite; got -inf for state 1"),
        ({"action": [0, 0], "by_time": True}, "an axis of 3 times"),
        ({"action": [[0, 0], [0, 2], [0, 0]], "by_time": True}, "time 1: state 1: the action is out of range"),
        ({"by_time": True}, "pass time_axis="),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bj.solve_finite(bj.problems.two_states([0.5, 1]), **{"horizon": 3} | arguments)
