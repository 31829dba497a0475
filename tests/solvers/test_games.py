import dataclasses
import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import STRUCTURES, exact, random_case, tables, values

import bellman_jax as bj
from bellman_jax.operators import minimax


def program_value(payoff):
    """A matrix game's value by SciPy."""
    rows, columns = payoff.shape
    return scipy.optimize.linprog(
        np.eye(columns + 1)[-1],
        np.column_stack([payoff, -np.ones(rows)]),
        np.zeros(rows),
        [[1] * columns + [0]],
        [1],
        [(0, None)] * columns + [(None, None)],
    ).fun


def exact_value(payoff):
    """The value for two rows of fractions: the highest point of the columns' lower envelope."""
    slope = payoff[0] - payoff[-1]
    pairs = itertools.combinations(range(len(slope)), 2)
    crossings = [(payoff[-1, j] - payoff[-1, i]) / (slope[i] - slope[j]) for i, j in pairs if slope[i] != slope[j]]
    return max(min(payoff[-1] + share * slope) for share in [0, 1, *crossings] if 0 <= share <= 1)


def hard_matrices(rng, count, rows, columns):
    shape = (count, rows, columns)
    whole, noise = rng.integers(-1, 2, shape), rng.normal(size=shape)
    low_rank = rng.normal(size=(count, rows, 2)) @ rng.normal(size=(count, 2, columns))
    return np.array([noise, whole, 0 * whole, whole / 3, whole + noise * 10 ** rng.uniform(-17, -3, shape), low_rank])


@pytest.mark.parametrize(("rows", "columns", "dtype"), [(5, 4, np.float64), (3, 18, np.float32)])
def test_degenerate_matrix_games_are_solved_to_rounding(rows, columns, dtype):
    rng = np.random.default_rng(0)
    payoff = hard_matrices(rng, 300, rows, columns).astype(dtype)
    mask, opponent_mask = (rng.random((300, size)) < 0.8 for size in (rows, columns))
    mask[:, 1] = opponent_mask[:, 2] = True
    solution = jax.tree.map(np.asarray, bj.solve_matrix_game(payoff, mask=mask, opponent_mask=opponent_mask))
    x, y, eps = solution.policy.astype(float), solution.opponent_policy.astype(float), np.finfo(dtype).eps
    assert solution.value.dtype == dtype
    for strategy, allowed in ((x, mask), (y, opponent_mask)):
        assert strategy.min() == 0
        np.testing.assert_allclose((strategy * allowed).sum(-1), 1, atol=8 * eps)
    upper = np.where(mask, np.einsum("...ab,...b", payoff, y), -np.inf).max(-1)
    lower = np.where(opponent_mask, np.einsum("...ab,...a", payoff, x), np.inf).min(-1)
    assert (upper - lower <= 32 * eps * np.abs(payoff).max((-1, -2))).all()
    assert (np.maximum(upper - solution.value, solution.value - lower) <= solution.error_bound).all()
    for kind, number in np.ndindex(len(payoff), 8):
        game = payoff[kind, number][mask[number]][:, opponent_mask[number]]
        assert solution.value[kind, number] == pytest.approx(program_value(game), abs=4e-6)


def test_huge_and_infinite_payoffs_cost_the_others_no_digits():
    payoff = np.array([[3, -1, 1e30, np.inf], [-2, 2, 0, np.inf], [-1e30, 9, 9, np.inf], [-np.inf] * 4])
    solution = bj.solve_matrix_game(payoff)
    assert solution.value == pytest.approx(0.5, abs=1e-15)
    np.testing.assert_allclose(solution.opponent_policy, [0.375, 0.625, 0, 0], atol=1e-15)
    assert (solution.q[0, 3], solution.q[3, 0]) == (np.inf, -np.inf)


def test_a_duality_gap_widens_the_bound_but_not_the_tolerance(monkeypatch):
    def first_actions(game):
        rows, columns = (np.arange(size) == 0 for size in game.payoff.shape)
        return minimax.Strategies(jnp.asarray(rows, float), jnp.asarray(columns, float), rows, columns)

    monkeypatch.setattr(minimax, "equilibrium", first_actions)
    payoff = np.eye(7)[:2] + np.eye(7)[2:4] + np.array([0, 0, 0, 0, 1, 1, 1])
    game = bj.MarkovGame.dense(np.ones((1, 2, 7, 1)), payoff[None], 0.5)
    for solution, value in [
        (bj.solve_matrix_game(payoff, throw=False), 0.5),
        (bj.solve(game, method="value_iteration", max_iterations=5, throw=False), 1),
    ]:
        assert solution.tol < 1e-8 < 0.4 < abs(solution.value.item() - value) <= solution.error_bound


def test_the_big_match():
    discount = np.array([0, 0.5, 0.9, 0.9999])
    solution = bj.solve(bj.problems.big_match(discount), initial_value=np.zeros(3))
    assert (np.abs(solution.value[:, 0] - 0.5 / (1 - discount)) <= solution.error_bound).all()
    np.testing.assert_allclose(solution.policy[:, 0, 0], (1 - discount) / (2 - discount), rtol=1e-7)
    np.testing.assert_allclose(solution.opponent_policy[:, 0], 0.5, rtol=1e-7)
    assert solution.q.shape == (4, 3, 2, 2)
    # With n steps left the value is n/2, and the top row has probability 1/(n + 1).
    solution = bj.solve_finite(bj.problems.big_match(1.0), 9)
    np.testing.assert_allclose(solution.value[:, 0], np.arange(9, -1, -1) / 2, atol=1e-14)
    np.testing.assert_allclose(solution.policy[:, 0, 0], 1 / np.arange(10, 1, -1), atol=1e-14)


def test_derivatives_of_the_big_match():
    def top_and_value(discount):
        solution = bj.solve(bj.problems.big_match(discount))
        return solution.policy[0, 0] + solution.value[0]

    first, second = jax.jit(lambda at: jax.jvp(jax.grad(top_and_value), (at,), (1.0,)))(0.5)
    assert first == pytest.approx(-1 / 1.5**2 + 2, rel=1e-7)
    assert second == pytest.approx(-2 / 1.5**3 + 8, rel=1e-7)


@pytest.mark.parametrize("kind", ["at once", "in turn", "finite"])
def test_gradients_match_differences_beside_a_failed_member(kind):
    rng = np.random.default_rng(0)
    table, reward = rng.dirichlet(np.ones(3), (3, 2, 3)), np.eye(2, 3) + 0.3 * rng.normal(size=(3, 2, 3))
    spoiled, direction = np.array([0, np.nan])[:, None, None, None], rng.normal(size=reward.shape)

    def loss(reward):
        game = bj.MarkovGame.dense(table, reward[None] + spoiled, 0.9)
        game = bj.MarkovGame.turn_based(game.joint, [0, 1, 0]) if kind == "in turn" else game
        solution = bj.solve_finite(game, 3) if kind == "finite" else bj.solve(game)
        return sum(
            jnp.sin(field[0]).sum() for field in (solution.value, solution.q, solution.opponent_policy)
        ), solution

    run = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (_, solution), gradient = run(reward)
    assert solution.converged.tolist() == [True, False]
    assert np.isnan(solution.opponent_policy[1]).all()
    assert (solution.opponent_action[1] == -1).all()
    slope = (run(reward + 1e-5 * direction)[0][0] - run(reward - 1e-5 * direction)[0][0]) / 2e-5
    assert (gradient * direction).sum() == pytest.approx(slope.item(), rel=1e-5)


@pytest.mark.parametrize("x64", [True, False])
@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**32),
    structure=st.sampled_from(STRUCTURES),
    discount=st.sampled_from([0.0, 0.9, 0.99]),
    scale=st.sampled_from([1e-9, 1.0, 1e9]),
    offset=st.sampled_from([0.0, 100.0]),
)
def test_the_bound_of_moves_at_once_is_true(x64, seed, structure, discount, scale, offset):
    rng, sign = np.random.default_rng(seed), 1 if x64 else -1
    case = random_case(rng, structure, discount, scale, offset, states=4, actions=6)
    rows, columns = rng.random((4, 2)) < 0.8, rng.random((4, 3)) < 0.8
    rows[:, 0] = columns[:, 1] = True
    case.mask = (rows[:, :, None] & columns[:, None]).reshape(4, 6)
    fields = {
        name: getattr(case, name).reshape(4, 2, 3, 3)
        for name in ("next_state", "probability", "outcome_reward", "done")
    }
    with jax.enable_x64(x64):
        options = {"mask": rows, "opponent_mask": columns, "terminal": case.terminal, "minimize": not x64}
        game = bj.MarkovGame.sparse(reward=case.reward.reshape(4, 2, 3), discount=discount, **fields, **options)
        solution = jax.tree.map(np.asarray, bj.solve(game))

    # Exact sweeps from the answer, until their own residual proves that the truth lies within its bound.
    transitions, reward = tables(case)
    value, gamma = exact(solution.value), Fraction(discount)
    for _ in range(3000):
        q = (reward + gamma * transitions.dot(value)).reshape(4, 2, 3)
        backup = np.array([sign * exact_value(sign * q[s][rows[s]][:, columns[s]]) for s in range(4)])
        doubt = max(abs(backup - value)) / (1 - gamma)
        allowed = case.mask.reshape(q.shape)
        errors = [*abs(exact(solution.value) - value), *abs(exact(solution.q[allowed]) - q[allowed])]
        if is_proved := max(errors) + doubt <= solution.error_bound.item():
            break
        value = np.array([Fraction(round(entry * 2**150), 2**150) for entry in backup])
    assert is_proved
    assert solution.tol <= (2e-9 if x64 else 2e-3) * (np.abs(solution.value).max() + scale * (1 + offset))


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), structure=st.sampled_from(STRUCTURES), discount=st.sampled_from([0.5, 0.9999]))
def test_moves_in_turn_match_the_best_of_all_strategies(seed, structure, discount):
    case, turn = random_case(np.random.default_rng(seed), structure, discount, states=4), np.array([1, 0, 1, 0], bool)
    solution = bj.solve(bj.MarkovGame.turn_based(case.model(), turn))
    secured = []
    for moves in itertools.product(*map(np.flatnonzero, case.mask[~turn])):
        mask = case.mask.copy()
        mask[~turn] = np.eye(3, dtype=bool)[list(moves)]
        secured.append(values(dataclasses.replace(case, mask=mask, minimize=True))[0])
    assert max(abs(exact(np.asarray(solution.value)) - np.max(secured, 0))) <= solution.error_bound.item()
    q = np.asarray(solution.advantage)
    np.testing.assert_array_equal(solution.action, np.where(turn, q.argmin(1), q.argmax(1)))


@pytest.mark.parametrize("in_turn", [False, True])
def test_games_on_which_newton_steps_cycle(in_turn):
    """Unguarded, policy iteration never ends on several of these."""
    rng = np.random.default_rng(0)
    next_state = rng.integers(12, size=(300, 12, 3, 1 if in_turn else 3, 1))
    next_state[:, :3] = np.arange(3).reshape(3, 1, 1, 1)
    reward, turn = rng.normal(size=next_state.shape[:-1]), rng.random((300, 12)) < 0.5
    game = bj.MarkovGame.sparse(next_state, np.ones(next_state.shape), reward, 0.999)
    solution = bj.solve(
        bj.MarkovGame.turn_based(game.joint, turn) if in_turn else game, method="policy_iteration", max_iterations=300
    )
    value = np.asarray(solution.value)
    for member in np.argsort(solution.iterations)[-2:]:
        q = reward[member] + game.discount[0].item() * value[member][next_state[member, ..., 0]]
        backup = np.where(turn[member], q.min((1, 2)), q.max((1, 2))) if in_turn else list(map(program_value, q))
        np.testing.assert_allclose(backup, value[member], atol=1e-5)


def test_a_finite_game_in_turn_is_nim():
    pile = np.arange(10)[:, None, None] - np.array([1, 2, 3])[:, None]
    wins = np.where(np.arange(6)[:, None, None] % 2, -1, 1) * (pile[..., 0] == 0)
    mdp = bj.MDP.sparse(
        np.maximum(pile, 0), np.ones(pile.shape), wins, mask=pile[..., 0] >= 0, terminal=np.arange(10) == 0
    )
    game = bj.MarkovGame.turn_based(mdp, np.repeat(np.arange(6)[:, None] % 2, 10, 1))
    assert bj.solve_finite(game, 6, time_axis=0).value[0].tolist() == [0, 1, 1, 1, -1, 1, 1, 1, -1, 1]


def test_a_game_is_a_pytree_that_can_be_mapped_and_changed():
    game = bj.problems.big_match([0.5, 0.75]).replace(opponent_mask=[[0, 1]] * 3)
    assert (game.batch_shape, game.num_actions, game.transitions.shape) == ((2,), 2, (3, 2, 2, 3))
    doubled = game.replace(reward=2 * game.reward)
    assert jax.vmap(lambda game: bj.solve(game, method="value_iteration"), (game.in_axes,))(doubled).value[:, 0].round(
        6
    ).tolist() == [4, 8]
    assert bj.problems.random_game(0, 4, 2, 3, batch_shape=5).reward.shape == (5, 4, 2, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.ones((1, 2, 1))}, r"shape \[..., S, A, B, S\]"),
        ({"reward": np.ones((1, 3, 2))}, "reward must have shape .* A = 2, B = 3"),
        ({"reward": [[[0, 0, 0], [0, 0, np.nan]]]}, r"state 0, actions \(1, 2\): the reward is nan"),
        ({"reward": [[[0, -np.inf, 0], [0, 0, 0]]]}, r"actions \(0, 1\): .* whole row or column"),
        ({"reward": [[[0, 0, 0], [np.inf] * 3]]}, r"actions \(1, 0\): .* whole row or column"),
        ({"opponent_mask": [[0, 0, 0]]}, "state 0 has no allowed action"),
        ({"opponent_mask": [[1, 1]]}, "opponent_mask must have shape"),
        ({"temperature": 1.0}, "temperature= does not apply"),
        ({"discount": 1.0}, "discount is 1"),
    ],
)
def test_bad_input_is_named(changes, message):
    fields = {"transitions": np.ones((1, 2, 3, 1)), "reward": np.ones((1, 2, 3)), "discount": 0.5} | changes
    temperature = fields.pop("temperature", None)
    with pytest.raises((TypeError, ValueError), match=message):
        bj.solve(bj.MarkovGame.dense(**fields), temperature=temperature)
