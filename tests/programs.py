"""Undiscounted answers from linear programs, solved by SciPy."""

import numpy as np
from scipy.optimize import linprog


def _pairs(transitions, reward):
    """The allowed pairs' rows of `P - I`, of `I`, and their rewards."""
    state, action = np.nonzero(reward > -np.inf)
    own = np.eye(len(reward))[state]
    return transitions[state, action] - own, own, reward[state, action]


def least_solution(transitions, reward):
    """The least `v >= T(v)` that is at least 0 wherever one can stay for ever for nothing: the total reward."""
    stays = (reward == 0) & (transitions.sum(-1) > 1 - 1e-12)
    for _ in reward:
        stays &= transitions @ ~stays.any(1) == 0
    drift, _, earned = _pairs(transitions, reward)
    return linprog(
        np.ones(len(reward)), drift, -earned, bounds=[(0 if free else None, None) for free in stays.any(1)]
    ).x


def best_gains(transitions, reward):
    """Each state's best gain, from the multichain program: the least g with `g >= Pg` and `g + h >= r + Ph`."""
    drift, own, earned = _pairs(transitions, reward)
    rows = np.block([[drift, 0 * own], [-own, drift]])
    objective = np.repeat([1, 0], len(reward))
    return linprog(objective, rows, np.append(0 * earned, -earned), bounds=(None, None)).x[: len(reward)]
