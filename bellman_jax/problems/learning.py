"""Small cases on which learners show their faults."""

from typing import NamedTuple

import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.models.mdp import MDP


class NoisyProblem(NamedTuple):
    """A model, and the [S, A] standard deviations to pass to a learner as `reward_noise`."""

    mdp: MDP
    reward_noise: np.ndarray


class LinearProblem(NamedTuple):
    """A model with [S, D] `features`, a target `policy`, the `behavior` that acts, and [D] weights to start from."""

    mdp: MDP
    features: np.ndarray
    policy: np.ndarray
    behavior: np.ndarray
    initial_weights: np.ndarray


def maximization_bias(num_actions: int = 10, discount: ArrayLike = 1.0) -> NoisyProblem:
    """Sutton and Barto's example 6.7, on which noise makes a bad action look good.

    From state 0, action 1 ("right") ends the episode and action 0 ("left") leads to state 1. There each
    of `num_actions` ends it, and pays -0.1 plus standard normal noise. State 2 is the end.
    """
    if num_actions < 2:
        raise ValueError(f"num_actions must be at least 2; got {num_actions}")
    state, action = np.indices((3, num_actions))
    next_state = np.where((state == 0) & (action == 0), 1, 2)[..., None]
    mdp = MDP.sparse(
        next_state,
        np.ones(next_state.shape),
        np.where(state == 1, -0.1, 0),
        discount,
        mask=(state > 0) | (action < 2),
        terminal=[False, False, True],
        start=[1, 0, 0],
    )
    return NoisyProblem(mdp, (state == 1).astype(float))


def baird(discount: ArrayLike = 0.99) -> LinearProblem:
    """Baird's star, on which off-policy semi-gradient TD diverges although weights of 0 are exact.

    Action 0 leads to any of states 0 to 5, and action 1 to state 6. Nothing pays. The target policy
    always takes action 1, and the behaviour one time in seven, which visits all states alike.
    """
    transitions = np.tile([[1 / 6] * 6 + [0], [0] * 6 + [1]], (7, 1, 1))
    features = np.column_stack([np.diag([2.0] * 6 + [1.0]), [1] * 6 + [2]])
    policy, behavior = np.tile([0.0, 1.0], (7, 1)), np.tile([6 / 7, 1 / 7], (7, 1))
    mdp = MDP.dense(transitions, np.zeros((7, 2)), discount)
    return LinearProblem(mdp, features, policy, behavior, np.array([1.0] * 6 + [10.0, 1.0]))


def tsitsiklis_van_roy(discount: ArrayLike = 0.99, ending: float = 0.01) -> LinearProblem:
    """Two states valued w and 2w. The first leads to the second, which ends with probability `ending`.

    Nothing pays, yet fitted value iteration diverges for a discount above `5 / (6 - 4 * ending)`.
    """
    probability = [[[1, 0]], [[1 - ending, ending]]]
    mdp = MDP.sparse(np.ones((2, 1, 2), int), probability, np.zeros((2, 1)), discount, done=[[[False, True]]] * 2)
    return LinearProblem(mdp, np.array([[1.0], [2.0]]), np.ones((2, 1)), np.ones((2, 1)), np.ones(1))
