"""Markov games of simultaneous moves. A problem's action `a * B + b` is a pair, and both players have B actions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.optimize

import bellman_jax as bj
from benchmarks.contenders import ACCURACY, Run, Variants
from benchmarks.problems import Problem

_CHAIN_SWEEPS = 50


def game(problem: Problem) -> bj.MarkovGame:
    """The problem as a game. A batch of one is a single game."""
    side, members = math.isqrt(problem.reward.shape[2]), 0 if len(problem) == 1 else slice(None)
    tables = (table for table in (problem.next_state, problem.probability, problem.reward) if table is not None)
    fields = (table.reshape(*table.shape[:2], side, side, *table.shape[3:])[members] for table in tables)
    return (bj.MarkovGame.dense if problem.next_state is None else bj.MarkovGame.sparse)(*fields, problem.discount)


def _solving(problem: Problem, solve: Callable[[Any], Any], builds: bool = False) -> Variants:
    def prepare() -> Run:
        built = None if builds else game(problem)
        return lambda: jax.block_until_ready(solve(built or game(problem))).value

    return {"auto": prepare}


def direct(problem: Problem) -> Variants:
    return _solving(problem, bj.solve)


def under_jit(problem: Problem) -> Variants:
    return _solving(problem, jax.jit(bj.solve))


def under_jit_and_vmap(problem: Problem) -> Variants:
    return _solving(problem, jax.jit(jax.vmap(bj.solve)))


def from_numpy(problem: Problem) -> Variants:
    return _solving(problem, bj.solve, builds=True)


def _joint_strategy(payoff: np.ndarray) -> np.ndarray:
    """The probability of each pair in an equilibrium. One program gives both strategies, the first by its duals."""
    side = len(payoff)
    result = scipy.optimize.linprog(
        np.eye(side + 1)[-1],
        np.column_stack([payoff, -np.ones(side)]),
        np.zeros(side),
        [[1] * side + [0]],
        [1],
        [(0, None)] * side + [(None, None)],
        method="highs-ds",
        options={"presolve": False},
    )
    return np.outer(-result.ineqlin.marginals, result.x[:-1]).ravel()


def _by_programs(table: Any, reward: np.ndarray, discount: float) -> np.ndarray:
    """Newton's method with no safeguard, stopped on MacQueen's interval: few rounds of one program for each state."""
    side, value, reach = math.isqrt(reward.shape[1]), np.zeros(len(reward)), discount / (1 - discount)
    for _ in range(100):
        q = reward + discount * (table @ value).reshape(reward.shape)
        policy = np.array([_joint_strategy(row.reshape(side, side)) for row in q])
        residual = (policy * q).sum(1) - value
        if reach * np.ptp(residual) <= 2 * ACCURACY:
            break
        for _ in range(_CHAIN_SWEEPS):
            value = (policy * (reward + discount * (table @ value).reshape(reward.shape))).sum(1)
            value -= value[0]
    return value + residual + reach * (residual.max() + residual.min()) / 2


def scipy_programs(problem: Problem) -> Variants:
    def prepare() -> Run:
        tables = problem.probability if problem.next_state is None else [*map(problem.pair_matrix, range(len(problem)))]
        return lambda: list(map(functools.partial(_by_programs, discount=problem.discount), tables, problem.reward))

    return {"Newton steps, HiGHS dual simplex": prepare}
