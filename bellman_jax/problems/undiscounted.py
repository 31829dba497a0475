"""Small models with known total or average rewards."""

import math

import numpy as np

from bellman_jax.models.mdp import MDP
from bellman_jax.problems.grids import grid_moves, grid_world


def corner_grid(side: int = 4) -> MDP:
    """Sutton and Barto's episodic grid: each move pays -1, and two opposite corners are terminal."""
    next_state, probability = grid_moves(np.zeros((side, side), bool), slip=0)
    return MDP.sparse(
        next_state,
        probability,
        -np.ones((side * side, 4)),
        terminal=np.isin(np.arange(side * side), [0, side * side - 1]),
    )


def cliff_walking(height: int = 4, width: int = 12) -> MDP:
    """Each move pays -1. Between the bottom corners, start and goal, lies a cliff that costs 100 and restarts."""
    next_state, probability = grid_moves(np.zeros((height, width), bool), slip=0)
    state, start = np.arange(height * width), (height - 1) * width
    falls = (next_state > start) & (next_state < state[-1])
    reward = np.where(falls[..., 0], -100, -1)
    return MDP.sparse(
        np.where(falls, start, next_state), probability, reward, terminal=state == state[-1], start=state == start
    )


def gambler(goal: int = 100, heads: float = 0.4) -> MDP:
    """The state is a capital and the action a stake, which may be 0. Reaching `goal` pays 1."""
    capital, stake = np.arange(goal + 1)[:, None], np.arange(goal // 2 + 1)
    next_state = np.clip(np.stack([capital + stake, capital - stake], -1), 0, goal)
    return MDP.sparse(
        next_state,
        np.broadcast_to([heads, 1 - heads], next_state.shape),
        heads * (capital + stake == goal),
        mask=stake <= np.minimum(capital, goal - capital),
        terminal=capital[:, 0] % goal == 0,
    )


def russell_norvig(step_reward: float = -0.04) -> MDP:
    """Russell and Norvig's slippery 4×3 grid. Any action in an exit pays its +1 or -1 and ends the episode."""
    grid = grid_world(["....", ".#..", "S..."], 1, slip=0.2)
    reward = np.full((12, 4), step_reward)
    reward[3], reward[7] = 1, -1
    done = np.broadcast_to(np.isin(np.arange(12), [3, 7])[:, None, None], grid.next_state.shape)
    return grid.replace(reward=reward, outcome_reward=None, done=done)


def haddad_monmege(size: int = 20, down: float = 0.7) -> MDP:
    """A chain from 0 to 2·`size` that pays 1 on reaching 0, and on which value iteration stalls.

    The middle state goes `down` or up. Every other inner state goes outward or back to the middle, evenly.
    So the middle state is worth `down`, after about 2^`size` steps.
    """
    state = np.arange(2 * size + 1)
    next_state = np.stack([np.clip(state + np.sign(state - size), 0, 2 * size), 0 * state + size], -1)
    probability = np.full(next_state.shape, 0.5)
    next_state[size], probability[size] = (size - 1, size + 1), (down, 1 - down)
    reward = (probability * (next_state == 0)).sum(-1, keepdims=True)
    return MDP.sparse(
        next_state[:, None], probability[:, None], reward, terminal=state % (2 * size) == 0, start=state == size
    )


def multichain() -> MDP:
    """State 0 stays for 3, or leaves for 1. State 1 stays for 2. The gains are (3, 2)."""
    return MDP.from_pairs([0, 0, 1], [0, 1, 0], [[1, 0], [0, 1], [0, 1]], [3, 1, 2])


def access_control(servers: int = 10, freed: float = 0.06, priorities: tuple[float, ...] = (1, 2, 4, 8)) -> MDP:
    """Sutton and Barto's queue. The state is `free * len(priorities) + customer`; action 1 serves, for the priority.

    After that each busy server, one just assigned too, is `freed` with the given probability.
    """
    later = np.zeros((servers + 1, servers + 1))
    for busy in range(servers + 1):
        later[-1 - busy, -1 - busy :] = [
            math.comb(busy, k) * freed**k * (1 - freed) ** (busy - k) for k in range(busy + 1)
        ]
    kinds = len(priorities)
    free, serves = np.repeat(np.arange(servers + 1), kinds)[:, None], np.arange(2)
    transitions = np.repeat(later[np.maximum(free - serves, 0)], kinds, -1) / kinds
    return MDP.dense(transitions, np.tile(priorities, servers + 1)[:, None] * serves, mask=serves <= free)
