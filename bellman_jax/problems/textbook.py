"""Small models with known solutions."""

import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.models.mdp import MDP
from bellman_jax.problems.grids import grid_moves
from bellman_jax.problems.parameters import capped_poisson


def _deterministic(next_state: ArrayLike, reward: ArrayLike, discount: ArrayLike, terminal: ArrayLike = None) -> MDP:
    successors = np.asarray(next_state)[..., None]
    return MDP.sparse(successors, np.ones(successors.shape), reward, discount, terminal=terminal)


def two_states(discount: ArrayLike = 0.9) -> MDP:
    """Action a leads to state a. Staying pays 1 in state 0 and 2 in state 1. At 0.9 the values are (18, 20)."""
    return MDP.dense([np.eye(2), np.eye(2)], [[1, 0], [0, 2]], discount)


def corridor(length: int = 4, discount: ArrayLike = 0.9) -> MDP:
    """States in a line. Action 0 goes left and 1 right; entering the last state pays 1 and ends the episode."""
    state = np.arange(length)
    next_state = np.clip(state[:, None] + [-1, 1], 0, length - 1)
    return _deterministic(next_state, next_state == length - 1, discount, terminal=state == length - 1)


def cycle(rewards: ArrayLike = (2, -1), discount: ArrayLike = 0.9) -> MDP:
    """A ring with one action: each state pays its reward and leads to the next."""
    reward = np.asarray(rewards)[:, None]
    return _deterministic(np.roll(np.arange(len(reward)), -1)[:, None], reward, discount)


def forest(
    num_ages: int = 3,
    discount: ArrayLike = 0.9,
    *,
    fire: float = 0.1,
    wait_reward: float = 4.0,
    cut_reward: float = 2.0,
) -> MDP:
    """pymdptoolbox's forest. Action 0 waits, at the risk of `fire`; action 1 cuts.

    The oldest forest pays `wait_reward` or `cut_reward`. Cutting at any other age but 0 pays 1.
    """
    if num_ages < 1:
        raise ValueError(f"num_ages must be at least 1; got {num_ages}")
    next_state = np.zeros((num_ages, 2, 2), int)
    next_state[:, 0, 0] = np.minimum(np.arange(1, num_ages + 1), num_ages - 1)
    reward = np.zeros((num_ages, 2))
    reward[1:, 1] = 1
    reward[-1] = wait_reward, cut_reward
    return MDP.sparse(next_state, np.broadcast_to([1 - fire, fire], next_state.shape), reward, discount)


def puterman_two_states(discount: ArrayLike = 0.95) -> MDP:
    """Puterman's two states. State 0 takes 5 and may stay, or 10 and leaves; state 1 pays -1 for ever."""
    return MDP.from_pairs([0, 0, 1], [0, 1, 0], [[0.5, 0.5], [0, 1], [0, 1]], [5, 10, -1], discount)


def sutton_barto_grid(discount: ArrayLike = 0.9) -> MDP:
    """Sutton and Barto's 5×5 grid. Two cells pay 10 and 5 and jump; walking off the edge costs 1."""
    next_state = grid_moves(np.zeros((5, 5), bool), slip=0)[0][..., 0]
    reward = np.where(next_state == np.arange(25)[:, None], -1, 0)
    next_state[1], reward[1] = 21, 10
    next_state[3], reward[3] = 13, 5
    return _deterministic(next_state, reward, discount)


def car_rental(discount: ArrayLike = 0.9, *, capacity: int = 20, most_moved: int = 5) -> MDP:
    """Jack's car rental, from Sutton and Barto.

    With i and j cars at the two sites the state is `i * (capacity + 1) + j`. Action a moves
    `a - most_moved` cars from the first site to the second, and is allowed if they are there.
    """
    first, second = np.divmod(np.arange((capacity + 1) ** 2)[:, None], capacity + 1)
    moved = np.arange(-most_moved, most_moved + 1)
    left = [np.clip(first - moved, 0, capacity), np.clip(second + moved, 0, capacity)]
    (first_next, first_rented), (second_next, second_rented) = _site(capacity, 3, 3), _site(capacity, 4, 2)
    transitions = first_next[left[0]][..., None] * second_next[left[1]][..., None, :]
    reward = 10 * (first_rented[left[0]] + second_rented[left[1]]) - 2 * np.abs(moved)
    return MDP.dense(
        transitions.reshape(*reward.shape, -1), reward, discount, mask=(moved <= first) & (-moved <= second)
    )


def _site(capacity: int, requests: float, returns: float) -> tuple[np.ndarray, np.ndarray]:
    """For each morning's stock: the distribution of the evening's, and the mean number of cars rented."""
    after_rentals, after_returns = np.zeros((2, capacity + 1, capacity + 1))
    for cars in range(capacity + 1):
        after_rentals[cars, : cars + 1] = capped_poisson(np, requests, cars)[::-1]
        after_returns[cars, cars:] = capped_poisson(np, returns, capacity - cars)
    stock = np.arange(capacity + 1)
    return after_rentals @ after_returns, stock - after_rentals @ stock
