"""Grid worlds. Cell (row, column) is state `row * width + column`; actions are up, right, down, left."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import Shape
from bellman_jax.models.mdp import MDP
from bellman_jax.problems.random import Key, draw, uniform

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
_REWARDS = {"G": 1.0, "H": 0.0}


def grid_moves(walls: np.ndarray, slip: float) -> tuple[np.ndarray, np.ndarray]:
    """The [S, 4, K] successors and probabilities of a grid with `walls` [height, width].

    A move goes to either side with probability `slip / 2`. Edges and walls hold.
    """
    if not 0 <= slip <= 1:
        raise ValueError(f"slip must lie in [0, 1]; got {slip}")
    height, width = walls.shape
    cell = np.arange(walls.size)[:, None]
    target = np.clip(cell // width + MOVES[:, 0], 0, height - 1) * width + np.clip(
        cell % width + MOVES[:, 1], 0, width - 1
    )
    target = np.where(walls.ravel()[target], cell, target)
    turns, weights = ([0, -1, 1], [1 - slip, slip / 2, slip / 2]) if slip else ([0], [1.0])
    next_state = target[:, (np.arange(4)[:, None] + turns) % 4]
    return next_state, np.broadcast_to(weights, next_state.shape).copy()


def grid_world(
    layout: str | Sequence[str],
    discount: ArrayLike = 0.99,
    *,
    slip: float = 0.0,
    step_reward: float = 0.0,
    rewards: Mapping[str, float] | None = None,
    exits: str = "GH",
) -> MDP:
    """A grid world from a text map, one row a line. Spaces and blank lines are ignored.

    `.` and `F` are floor, `#` is a wall and `S` a start. `G` is a goal that pays 1, and `H` a hole
    that pays 0. Walls and exits are terminal states. The rewards depend on where a move lands, so they
    are the model's `outcome_reward`; replace that with None to use rewards of your own.

    >>> import bellman_jax as bj
    >>> bj.solve(bj.problems.grid_world("S . G", discount=0.5)).value.tolist()
    [0.5, 1.0, 0.0]

    Args:
        layout: the map, as one string or a string for each row.
        discount: the discount.
        slip: the probability of moving to one side or the other, and not ahead.
        step_reward: what a move pays if it lands on a cell with no reward of its own.
        rewards: what a move pays if it lands on each symbol. These add to or replace `G` and `H`.
        exits: the symbols on which an episode ends.
    """
    paid = _REWARDS | dict(rewards or {})
    cells = read_map(layout, set(".F#S" + exits) | paid.keys())
    next_state, probability = grid_moves(cells == "#", slip)
    symbols = cells.ravel()
    landing = np.full(symbols.size, float(step_reward))
    for symbol, reward in paid.items():
        landing[symbols == symbol] = reward
    is_start = symbols == "S"
    return MDP.sparse(
        next_state,
        probability,
        np.zeros(next_state.shape[:2]),
        discount,
        outcome_reward=landing[next_state],
        terminal=np.isin(symbols, ["#", *exits]),
        start=is_start / is_start.sum() if is_start.any() else None,
    )


def read_map(layout: str | Sequence[str], known: set[str]) -> np.ndarray:
    """The [height, width] symbols of a text map, once each is `known`."""
    lines = layout.splitlines() if isinstance(layout, str) else layout
    rows = [row for line in lines if (row := "".join(line.split()))]
    if not rows:
        raise ValueError("the map is empty")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"row {number} of the map has {len(row)} cells, but row 0 has {len(rows[0])}")
        if unknown := sorted(set(row) - known):
            raise ValueError(
                f"row {number} of the map has the unknown symbol {unknown[0]!r}; "
                "give it a meaning in rewards= or exits="
            )
    return np.array([list(row) for row in rows])


def random_maze(
    key: Key,
    height: int,
    width: int,
    discount: ArrayLike = 0.999,
    *,
    slip: float = 0.2,
    batch_shape: Shape | int = (),
    dtype: ArrayLike = None,
) -> MDP:
    """Open grids in which leaving a cell costs a uniform draw from [0, 1), and the last cell is free and absorbing.

    The members share one transition table. `key` and batches are as in `random_dense`.
    """
    (reward,) = draw(_cell_rewards, key, batch_shape, (height, width), dtype)
    next_state, probability = grid_moves(np.zeros((height, width), bool), slip)
    next_state[-1] = height * width - 1
    return MDP.sparse(next_state, probability.astype(reward.dtype), reward, discount)


def _cell_rewards(key: jax.Array, shape: Shape, dtype: np.dtype) -> tuple[jax.Array]:
    cost = uniform(key, (shape[0] * shape[1], 1), dtype).at[-1].set(0)
    return (-cost.repeat(len(MOVES), axis=1),)
