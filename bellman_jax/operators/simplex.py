"""Solves one zero-sum matrix game by the parametric self-dual simplex method (Dantzig 1963).

The linear program is: minimise v, with `slack = v - payoff @ y >= 0`, `sum(y) = 1` and `y >= 0`. Its
reduced costs are the row player's strategy. The method adds μ times a generic vector to the constants
and the costs, and follows the optimum as μ falls to 0. So it starts from any basis, and meets no ties
however degenerate the game is. Payoffs are never shifted, so a huge one costs the others no digits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.loops import while_loop
from bellman_jax.core.pytrees import array, pytree
from bellman_jax.core.reductions import row_max, row_sum, sum_roundings, take, unit_roundoff
from bellman_jax.operators.rules import best_action

_MOST_ROUNDS = 12
_PIVOTS_PER_ACTION = 16
# Under this many roundings, μ is noise until a fresh tableau shows otherwise.
_FAINT_ROUNDINGS = 16


@pytree
class MatrixGame:
    """Payoffs [A, B] to the row player, who maximises, and flags of the allowed actions. Others hold 0."""

    payoff: jax.Array = array(rank=2)
    rows: jax.Array = array(rank=1)
    columns: jax.Array = array(rank=1)


class Strategies(NamedTuple):
    """Both players' probabilities, and flags of the square subgame that determines them."""

    policy: jax.Array
    opponent_policy: jax.Array
    rows: jax.Array
    columns: jax.Array


def against(payoff: jax.Array, strategy: jax.Array) -> jax.Array:
    """What each row of `payoff` [..., A, B] earns against `strategy` [..., B]."""
    return row_sum(payoff * strategy[..., None, :])


def pure_payoffs(game: MatrixGame) -> tuple[jax.Array, jax.Array]:
    """The least that each row earns, and the least that each column earns its own player."""
    rows, columns = game.rows[..., :, None], game.columns[..., None, :]
    return (
        jnp.where(game.rows, -row_max(jnp.where(columns, -game.payoff, -jnp.inf)), -jnp.inf),
        jnp.where(game.columns, -row_max(jnp.where(rows, game.payoff, -jnp.inf).mT), -jnp.inf),
    )


def duality_gap(
    game: MatrixGame, strategies: Strategies, roundings: int = 0, error: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """What the two best replies gain together, and how much rounding can hide of that.

    The second counts `roundings` of each payoff and its `error`, as far as they could change a best reply.
    """
    dtype = game.payoff.dtype
    roundings += 2 * max(sum_roundings(size, dtype) for size in game.payoff.shape[-2:]) + 5
    doubt = roundings * unit_roundoff(dtype) * jnp.abs(game.payoff)
    doubt = doubt if error is None else doubt + error

    def best_reply(payoff: jax.Array, doubt: jax.Array, allowed: jax.Array, other: jax.Array) -> list[jax.Array]:
        earned = jnp.where(allowed, against(payoff, other), -jnp.inf)
        top = row_max(earned)
        return [top, row_max((earned - top[..., None]) + against(doubt, other))]

    upper, above = best_reply(game.payoff, doubt, game.rows, strategies.opponent_policy)
    negated_lower, below = best_reply(-game.payoff.mT, doubt.mT, game.columns, strategies.policy)
    return upper + negated_lower, above + below


class _Tableau(NamedTuple):
    """The basic variables in terms of the free ones. Variable a is row a's slack, and A + b is y[b].

    `entries` is [A + 2, B + 2]. Column B holds the constants and row A the costs; μ weights those that follow.
    """

    entries: jax.Array
    basic: jax.Array
    free: jax.Array


def _count(size: int) -> jax.Array:
    return lax.iota(np.int32, size)


def _pivot(tableau: _Tableau, row: jax.Array, column: jax.Array) -> _Tableau:
    """Exchanges one basic variable with a free one."""
    entries, basic, free = tableau
    is_row, is_column = _count(len(basic) + 2) == row, _count(len(free) + 2) == column
    across = take(entries, row)
    solved = jnp.where(is_column, 1, -across) / take(across, column)
    # The barrier lets the update happen in place.
    solved, down, entering, leaving = lax.optimization_barrier(
        (solved[None], lax.dynamic_slice_in_dim(entries, column, 1, axis=1), take(free, column), take(basic, row))
    )
    return _Tableau(
        jnp.where(is_row[:, None], solved, jnp.where(is_column[None], 0, entries) + down * solved),
        jnp.where(is_row[:-2], entering, basic),
        jnp.where(is_column[:-2], leaving, free),
    )


def _generic(size: int, dtype: np.dtype, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(1, 2, size).astype(dtype)


def _tableau(game: MatrixGame, basis: Strategies, unit: jax.Array) -> _Tableau:
    """The tableau of a basis, by complete pivoting, which is stable whatever path led there."""
    payoff, (height, width) = game.payoff, game.payoff.shape
    row = best_action(jnp.where(basis.rows, basis.policy, -1))
    column = best_action(jnp.where(basis.columns, basis.opponent_policy, -1))
    is_row, is_column = _count(height) == row, _count(width) == column
    across, down = take(payoff, row), take(payoff.T, column)
    corner = take(across, column)
    # Eliminates v by the most probable row, and y[column] by the sum.
    body = jnp.where(is_column[None], 1, (across - corner)[None] - (payoff - down[:, None]))
    body = jnp.where(is_row[:, None], -(~is_column[None]).astype(payoff.dtype), body)
    body = jnp.where(game.rows[:, None] & game.columns[None], body, 0)
    constants = jnp.where(is_row | ~game.rows, 1, corner - down)
    costs = jnp.where(is_column | ~game.columns, 1, across - corner)
    entries = jnp.pad(jnp.vstack([jnp.column_stack([body, constants]), jnp.pad(costs, (0, 1))]), (0, 1))
    basic, free = jnp.where(is_row, height + column, _count(height)), jnp.where(is_column, row, height + _count(width))

    def choose(tableau: _Tableau) -> tuple[_Tableau, jax.Array, jax.Array]:
        rows, columns = basis.rows & (tableau.basic < height), basis.columns & (tableau.free >= height)
        sizes = jnp.where(rows[:, None] & columns[None], jnp.abs(tableau.entries[:height, :width]), 0).ravel()
        place = best_action(sizes)
        return tableau, place, take(sizes, place) > 0

    def exchange(state: tuple[_Tableau, jax.Array, jax.Array]) -> tuple[_Tableau, jax.Array, jax.Array]:
        return choose(_pivot(state[0], lax.div(state[1], np.int32(width)), lax.rem(state[1], np.int32(width))))

    entries, basic, free = while_loop(lambda state: state[2], exchange, choose(_Tableau(entries, basic, free)))[0]
    # Probabilities are perturbed in units of 1, and payoffs in their own.
    by_row = _generic(height, payoff.dtype, 0) * jnp.where(basic < height, unit, 1)
    by_column = _generic(width, payoff.dtype, 1) * jnp.where(free < height, 1, unit)
    return _Tableau(entries.at[:height, -1].set(by_row).at[-1, :width].set(by_column), basic, free)


def _read(tableau: _Tableau) -> Strategies:
    """The tableau's strategies, made distributions even if it is not yet optimal."""
    entries, basic, free = tableau
    height, width = len(basic), len(free)

    def gather(variables: jax.Array, holders: jax.Array, amounts: jax.Array) -> tuple[jax.Array, jax.Array]:
        held = row_max(jnp.where(variables[:, None] == holders[None], jnp.maximum(amounts, 0)[None], -1))
        weights = jnp.maximum(held, 0)
        return weights / row_sum(weights), held >= 0

    policy, rows = gather(_count(height), free, entries[height, :width])
    opponent_policy, columns = gather(height + _count(width), basic, entries[:height, width])
    return Strategies(policy, opponent_policy, rows, columns)


def _next_pivot(tableau: _Tableau) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The least μ at which the basis is optimal, and the row and column of the pivot that goes below it."""
    entries, height, width = tableau.entries, len(tableau.basic), len(tableau.free)
    plain, slope = (jnp.concatenate([entries[:height, width + k], entries[height + k, :width]]) for k in (0, 1))
    breaks = jnp.where((plain < 0) & (slope > 0), -plain / slope, 0)
    first = best_action(breaks)
    mu, is_dual = take(breaks, first), first < height
    row, column = jnp.minimum(first, height - 1), jnp.maximum(first - height, 0)
    pull = jnp.concatenate(
        [jnp.where(is_dual, 0, -take(entries.T, column)[:height]), jnp.where(is_dual, take(entries, row)[:width], 0)]
    )
    room = jnp.maximum(plain + mu * slope, unit_roundoff(mu.dtype) * jnp.abs(plain))
    second = best_action(jnp.where(pull > 0, pull / room, -1))
    mu = jnp.where(take(pull, second) > 0, mu, 0)
    return mu, jnp.where(is_dual, row, second), jnp.where(is_dual, second - height, column)


def _follow(tableau: _Tableau, is_needed: jax.Array) -> _Tableau:
    """Pivots until μ is faint, and has at least halved."""
    first = _next_pivot(tableau)
    faint = jnp.minimum(_FAINT_ROUNDINGS * unit_roundoff(tableau.entries.dtype), first[0] / 2)

    def step(state: tuple[_Tableau, tuple[jax.Array, ...], jax.Array]) -> tuple:
        tableau = _pivot(state[0], *state[1][1:])
        return tableau, _next_pivot(tableau), state[2] - 1

    budget = jnp.where(is_needed, np.int32(_PIVOTS_PER_ACTION * sum(tableau.entries.shape)), 0)
    return while_loop(lambda state: (state[1][0] > faint) & (state[2] > 0), step, (tableau, first, budget))[0]


class _Search(NamedTuple):
    basis: Strategies
    best: Strategies
    excess: jax.Array
    scale: jax.Array
    rounds: jax.Array


def equilibrium(game: MatrixGame) -> Strategies:
    """Optimal strategies, to within rounding. The caller certifies them by `duality_gap`.

    A round builds a fresh tableau, and pivots only if its strategies still leave a gap.
    """
    secured = pure_payoffs(game)
    unit = -row_max(secured[0]) - row_max(secured[1])  # The gap that pure strategies leave.
    flags = [_count(len(payoffs)) == best_action(payoffs) for payoffs in secured]
    pure = Strategies(flags[0].astype(unit.dtype), flags[1].astype(unit.dtype), *flags)

    def search(state: _Search) -> _Search:
        tableau = _tableau(game, state.basis, jnp.where(state.rounds == 0, unit, state.scale))
        found = _read(tableau)
        gap, rounding = duality_gap(game, found)
        is_better = gap - rounding < state.excess
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), found, state.best)
        excess = jnp.where(is_better, gap - rounding, state.excess)
        return _Search(
            _read(_follow(tableau, excess > 0)),
            best,
            excess,
            rounding / unit_roundoff(gap.dtype) / 16,
            state.rounds + 1,
        )

    # A saddle point needs no tableau.
    first = _Search(pure, pure, unit, unit, jnp.zeros((), np.int32))
    return while_loop(lambda state: (state.excess > 0) & (state.rounds < _MOST_ROUNDS), search, first).best
