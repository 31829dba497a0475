"""ε-greedy Q-learning as a hand-written Numba loop on all cores, with Numba's generator and with an inlined one."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from benchmarks.contenders import Run, Variants
from benchmarks.contenders.learners import EPSILON, LEARNING_RATE, STEPS, in_float32
from benchmarks.problems import Problem


@numba.njit(inline="always")
def _from_numba(seed: np.uint64) -> tuple[np.uint64, np.float32, np.float32]:
    return seed, np.float32(np.random.random()), np.float32(np.random.random())  # noqa: NPY002


@numba.njit(inline="always")
def _from_xorshift(seed: np.uint64) -> tuple[np.uint64, np.float32, np.float32]:
    """Marsaglia's 64-bit xorshift: weaker than the other generators here, and the fastest."""
    seed ^= seed << np.uint64(13)
    seed ^= seed >> np.uint64(7)
    seed ^= seed << np.uint64(17)
    unit = np.float32(2**-24)
    return seed, np.float32(seed >> np.uint64(40)) * unit, np.float32(seed & np.uint64(2**24 - 1)) * unit


def _loop(draw: Any) -> Callable[..., np.ndarray]:
    @numba.njit(parallel=True, fastmath=True)
    def learn(next_state: np.ndarray, cumulative: np.ndarray, reward: np.ndarray, discount: float) -> np.ndarray:
        members, states, actions, outcomes = next_state.shape
        tables = np.zeros((members, states, actions), np.float32)
        for member in numba.prange(members):
            q = tables[member]
            seed, start, _ = draw(np.uint64(member + 1) * np.uint64(0x9E3779B97F4A7C15))
            state = min(int(start * states), states - 1)
            for _ in range(STEPS):
                seed, explore, chance = draw(seed)
                if explore < EPSILON:
                    action = min(int(explore * (actions / EPSILON)), actions - 1)
                else:
                    action, ties = 0, 1
                    for other in range(1, actions):
                        if q[state, other] > q[state, action]:
                            action, ties = other, 1
                        elif q[state, other] == q[state, action]:
                            ties += 1
                            seed, coin, _ = draw(seed)
                            action = other if coin * ties < 1 else action
                outcome = 0
                for k in range(outcomes - 1):
                    outcome += cumulative[member, state, action, k] <= chance
                after = next_state[member, state, action, outcome]
                best = q[after, 0]
                for other in range(1, actions):
                    best = max(best, q[after, other])
                error = reward[member, state, action] + discount * best - q[state, action]
                q[state, action] += np.float32(LEARNING_RATE) * error
                state = after
        return tables

    return learn


def _variants(name: str, draw: Any, problem: Problem) -> Variants:
    def prepare() -> Run:
        single = in_float32(problem)
        tables = (single.next_state, single.probability.cumsum(-1), single.reward, np.float32(problem.discount))
        return functools.partial(_loop(draw), *tables)

    return {name: prepare}


own_generator = functools.partial(_variants, "np.random", _from_numba)
xorshift = functools.partial(_variants, "inlined xorshift", _from_xorshift)
