"""The Bellman equation on JAX: batches of MDPs, solved with a true error bound."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from bellman_jax.convert.gymnasium import from_gymnasium, to_gymnasium
from bellman_jax.convert.mdptoolbox import from_mdptoolbox
from bellman_jax.convert.quantecon import from_quantecon
from bellman_jax.convert.stack import stack
from bellman_jax.files.storage import load, load_labels, save
from bellman_jax.models.game import MarkovGame
from bellman_jax.models.lean import LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.operators.backups import (
    advantages,
    bellman,
    bellman_q,
    bellman_residual,
    greedy_action,
    greedy_policy,
    q_values,
    unroll,
)
from bellman_jax.operators.rewards import implied_reward, shape_rewards
from bellman_jax.solvers.discounted import evaluate, solve
from bellman_jax.solvers.failures import ConvergenceError
from bellman_jax.solvers.finite.horizon import solve_finite
from bellman_jax.solvers.games import GameSolution
from bellman_jax.solvers.iterates import Iterates, iterates
from bellman_jax.solvers.matrix_games import solve_matrix_game
from bellman_jax.solvers.occupancy import expected_return, occupancy, stationary_distribution
from bellman_jax.solvers.solution import FiniteSolution, Solution
from bellman_jax.solvers.undiscounted.average import solve_average
from bellman_jax.solvers.undiscounted.average_solution import AverageSolution
from bellman_jax.solvers.undiscounted.reach import reach_cost, reach_probability

if TYPE_CHECKING:
    from bellman_jax import continuous, distributional, learn, plot, problems, scale, testing

__all__ = [
    "MDP",
    "AverageSolution",
    "ConvergenceError",
    "FiniteSolution",
    "GameSolution",
    "Iterates",
    "LeanMDP",
    "MarkovGame",
    "Solution",
    "advantages",
    "bellman",
    "bellman_q",
    "bellman_residual",
    "continuous",
    "distributional",
    "evaluate",
    "expected_return",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "greedy_action",
    "greedy_policy",
    "implied_reward",
    "iterates",
    "learn",
    "load",
    "load_labels",
    "occupancy",
    "plot",
    "problems",
    "q_values",
    "reach_cost",
    "reach_probability",
    "save",
    "scale",
    "shape_rewards",
    "solve",
    "solve_average",
    "solve_finite",
    "solve_matrix_game",
    "stack",
    "stationary_distribution",
    "testing",
    "to_gymnasium",
    "unroll",
]


def __getattr__(name: str) -> ModuleType:
    """Imports a subpackage at its first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
