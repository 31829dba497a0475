"""Matrix games, as games of one state and one step."""

import functools
from typing import Any

import jax
import numpy as np

from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, float_dtype
from bellman_jax.models.game import MarkovGame
from bellman_jax.solvers.finite.horizon import solve_finite
from bellman_jax.solvers.games import GameSolution


def solve_matrix_game(
    payoff: ArrayLike,
    *,
    mask: ArrayLike = None,
    opponent_mask: ArrayLike = None,
    tol: ArrayLike = None,
    throw: bool = True,
) -> GameSolution:
    """The value and optimal mixed strategies for `payoff` [..., A, B] to the row player, who maximises.

    The result has no axis of states. `mask` [..., A] and `opponent_mask` [..., B] are True where an action is
    allowed. `tol`, `throw`, the bound and the derivatives are those of `solve`.

    >>> import bellman_jax as bj
    >>> solution = bj.solve_matrix_game([[3, -1], [-2, 2]])
    >>> solution.value.item(), solution.policy.tolist(), solution.opponent_policy.tolist()
    (0.5, [0.5, 0.5], [0.375, 0.625])
    """
    payoff = as_array("payoff", payoff)
    if payoff.ndim < 2 or payoff.size == 0:
        raise ValueError(f"payoff must have shape [..., A, B], with no empty axis; got {payoff.shape}")
    rows, columns = payoff.shape[-2:]
    masks: dict[str, Any] = {}
    for name, flags, size in (("mask", mask, {"A": rows}), ("opponent_mask", opponent_mask, {"B": columns})):
        if flags is not None:
            flags = as_array(name, flags)
            batch_axes(name, flags, **size)
            masks[name] = flags[..., None, :]
    stay = np.ones((1, rows, columns, 1), float_dtype(payoff))
    try:
        game = MarkovGame.dense(stay, payoff[..., None, :, :], **masks)
    except ValueError as error:
        message = str(error).replace("state 0, ", "").replace("state 0", "a player").replace("reward", "payoff")
        raise ValueError(message.partition("; allow one")[0]) from None
    solution = solve_finite(game, 1, keep="first", tol=tol, throw=throw)
    return _without_states(solution, solution.converged.ndim)


@functools.partial(jax.jit, static_argnums=1)
def _without_states(solution: GameSolution, axis: int) -> GameSolution:
    return jax.tree.map(lambda leaf: leaf.squeeze(axis) if leaf.ndim > axis else leaf, solution)
