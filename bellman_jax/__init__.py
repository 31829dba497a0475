"""The Bellman equation on JAX: batches of MDPs, solved with a true error bound."""

from bellman_jax import problems, testing
from bellman_jax.models.mdp import MDP
from bellman_jax.operators.backups import (
    advantages,
    bellman,
    bellman_q,
    bellman_residual,
    greedy_action,
    greedy_policy,
    q_values,
)
from bellman_jax.solvers.discounted import evaluate, solve
from bellman_jax.solvers.failures import ConvergenceError
from bellman_jax.solvers.iterates import Iterates, iterates
from bellman_jax.solvers.solution import Solution

__all__ = [
    "MDP",
    "ConvergenceError",
    "Iterates",
    "Solution",
    "advantages",
    "bellman",
    "bellman_q",
    "bellman_residual",
    "evaluate",
    "greedy_action",
    "greedy_policy",
    "iterates",
    "problems",
    "q_values",
    "solve",
    "testing",
]
