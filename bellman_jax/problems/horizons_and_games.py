"""Models that are usually solved over a finite horizon, and games."""

import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import Shape
from bellman_jax.models.game import MarkovGame
from bellman_jax.models.mdp import MDP
from bellman_jax.problems.grids import grid_world
from bellman_jax.problems.random import Key, random_dense

_LAKES = {
    4: "SFFF FHFH FFFH HFFG",
    8: "SFFFFFFF FFFFFFFF FFFHFFFF FFFFFHFF FFFHFFFF FHHFFFHF FHFFHFHF FFFHFFFG",
}


def puterman_inventory(discount: ArrayLike = 1.0, *, capacity: int = 3, demand: ArrayLike = (0.25, 0.5, 0.25)) -> MDP:
    """Puterman's stochastic inventory. The state is the stock, and the action an order, which arrives at once.

    An order of a > 0 costs 4 + 2a, each unit held after it 1, and each sale pays 8. `demand[k]` is the chance of k.
    """
    stock, order = np.ogrid[: capacity + 1, : capacity + 1]
    held = np.minimum(stock + order, capacity)[..., None]
    sold = np.minimum(held, np.arange(len(demand)))
    reward = 8 * sold @ np.asarray(demand) - np.where(order > 0, 4 + 2 * order, 0) - held[..., 0]
    return MDP.sparse(
        held - sold, np.broadcast_to(demand, sold.shape), reward, discount, mask=stock + order <= capacity
    )


def frozen_lake(size: int = 4, discount: ArrayLike = 1.0, *, slip: float = 2 / 3) -> MDP:
    """FrozenLake on its 4×4 or 8×8 map, as a `grid_world`. Gymnasium ends its episodes after 100 or 200 steps."""
    if size not in _LAKES:
        raise ValueError(f"size must be 4 or 8; got {size}. Pass any other map to grid_world")
    return grid_world(_LAKES[size].split(), discount, slip=slip)


def big_match(discount: ArrayLike = 0.9) -> MarkovGame:
    """Gillette's Big Match, played in state 0, whose value is `0.5 / (1 - discount)`.

    The top row absorbs: against the left column it pays 1 for ever (state 1), and against the right 0 (state 2).
    The bottom row pays 0 against the left and 1 against the right, and goes on.
    """
    next_state = np.array([[[1, 2], [0, 0]], [[1, 1], [1, 1]], [[2, 2], [2, 2]]])
    return MarkovGame.dense(np.eye(3)[next_state], [np.eye(2), np.ones((2, 2)), np.zeros((2, 2))], discount)


def random_game(
    key: Key,
    num_states: int,
    num_actions: int,
    num_opponent_actions: int,
    discount: ArrayLike = 0.99,
    *,
    batch_shape: Shape | int = (),
    dtype: ArrayLike = None,
) -> MarkovGame:
    """Dense games of simultaneous moves. Rows, rewards, `key` and batches are as in `random_dense`."""
    joint = random_dense(
        key, num_states, num_actions * num_opponent_actions, discount, batch_shape=batch_shape, dtype=dtype
    )
    return MarkovGame(joint, None, None, None, num_opponent_actions)
