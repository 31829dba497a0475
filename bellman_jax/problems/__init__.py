"""Ready-made models: random batches, grid worlds and textbook cases."""

from bellman_jax.problems.grids import grid_world, random_maze
from bellman_jax.problems.random import garnet, random_dense
from bellman_jax.problems.textbook import (
    car_rental,
    corridor,
    cycle,
    forest,
    puterman_two_states,
    sutton_barto_grid,
    two_states,
)

__all__ = [
    "car_rental",
    "corridor",
    "cycle",
    "forest",
    "garnet",
    "grid_world",
    "puterman_two_states",
    "random_dense",
    "random_maze",
    "sutton_barto_grid",
    "two_states",
]
