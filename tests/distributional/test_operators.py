import functools

import jax
import numpy as np
import pytest
from distributional_cases import cramer_on, hats, make, midpoint_quantiles
from hypothesis import given, settings
from hypothesis import strategies as st

import bellman_jax as bj
from bellman_jax import distributional as dist
from bellman_jax.distributional.backups import categorical, quantile

ATOMS = np.array([-6, -3, -1, 0, 0.5, 2, 7.0])


def greedy(case, means):
    sign = -1 if case.mdp.minimize else 1
    q = means if means.ndim == 2 else np.asarray(bj.q_values(case.mdp, means))
    return np.eye(q.shape[1])[np.where(case.allowed, sign * q, -np.inf).argmax(-1)]


CASES = [("sparse", False, False), ("sparse", True, True), ("dense", True, False), ("ragged", False, False)]


@pytest.mark.parametrize(("kind", "per_action", "is_control"), CASES)
def test_the_categorical_operator_is_the_plain_one(kind, per_action, is_control):
    case = make(kind)
    table = np.random.default_rng(1).dirichlet(np.ones(7), case.allowed.shape[: 1 + per_action])
    policy = greedy(case, table @ ATOMS) if is_control else case.policy
    expected = case.backup(np.broadcast_to(ATOMS, table.shape), table, policy, functools.partial(hats, atoms=ATOMS))
    operator = dist.categorical_bellman_q if per_action else dist.categorical_bellman
    table[case.terminal] = np.nan
    result = operator(case.mdp, table, ATOMS, None if is_control else policy)
    np.testing.assert_allclose(result, np.nan_to_num(expected), atol=1e-14)


@pytest.mark.parametrize(
    ("kind", "per_action", "is_control"), [*CASES[::3], ("sparse", True, False), ("dense", False, True)]
)
def test_the_quantile_operator_is_the_plain_one(kind, per_action, is_control):
    case = make(kind)
    table = np.random.default_rng(1).normal(size=(*case.allowed.shape[: 1 + per_action], 7))
    policy = greedy(case, table.mean(-1)) if is_control else case.policy
    expected = case.backup(table, np.full(table.shape, 1 / 7), policy, functools.partial(midpoint_quantiles, count=7))
    result = (dist.quantile_bellman_q if per_action else dist.quantile_bellman)(
        case.mdp, table, None if is_control else policy
    )
    np.testing.assert_allclose(result, np.where(np.isnan(expected), np.inf, expected), atol=1e-14)


@settings(max_examples=25)
@given(st.integers(0, 2**31), st.floats(0, 1), st.floats(1e-3, 1))
def test_evaluation_contracts_by_the_root_of_the_discount_and_by_the_discount(seed, discount, nearness):
    case, rng = make("sparse", seed, discount), np.random.default_rng(seed)
    left, right = rng.dirichlet(np.full(7, 0.2), (2, 5))
    right = left + nearness * (right - left)
    images = [dist.categorical_bellman(case.mdp, table, ATOMS, case.policy) for table in (left, right)]
    assert cramer_on(ATOMS, *images) <= discount**0.5 * cramer_on(ATOMS, left, right) + 1e-14
    left, right = np.sort(10 * left), np.sort(10 * right)
    images = [dist.quantile_bellman(case.mdp, table, case.policy) for table in (left, right)]
    assert np.abs(images[0] - images[1]).max() <= discount * np.abs(left - right).max() + 1e-14


def test_work_in_pieces_gives_the_same_and_never_holds_atoms_by_atoms(monkeypatch):
    case, count = make("sparse"), 1001
    monkeypatch.setattr(categorical, "_ENTRIES_AT_ONCE", 7 * count)
    monkeypatch.setattr(quantile, "_POINTS_AT_ONCE", 20 * count)
    atoms, table = np.linspace(-9, 9, count), np.random.default_rng(1).dirichlet(np.ones(count), 5)

    def both(mdp, table):
        return dist.categorical_bellman(mdp, table, atoms, case.policy), dist.quantile_bellman(mdp, table, case.policy)

    program = jax.jit(both).lower(case.mdp, table).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * count * count / 4
    probabilities, quantiles = program(case.mdp, table)
    expected = case.backup(
        np.broadcast_to(atoms, table.shape), table, case.policy, functools.partial(hats, atoms=atoms)
    )
    np.testing.assert_allclose(probabilities, expected, atol=1e-14)
    expected = case.backup(
        table, 0 * table + 1 / count, case.policy, functools.partial(midpoint_quantiles, count=count)
    )
    np.testing.assert_allclose(quantiles, expected, atol=1e-14)


def test_bad_input_is_named():
    case, table = make("sparse"), np.full((5, 7), 1 / 7)
    with pytest.raises(ValueError, match=r"probabilities must have shape \[..., S, A, M\]"):
        dist.categorical_bellman_q(case.mdp, table, ATOMS)
    table[2, 0] = 1
    with pytest.raises(ValueError, match="state 2: the probabilities must be at least 0 and sum to 1"):
        dist.categorical_bellman(case.mdp, table, ATOMS, case.policy)
