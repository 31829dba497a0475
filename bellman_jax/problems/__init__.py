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
from bellman_jax.problems.undiscounted import (
    access_control,
    cliff_walking,
    corner_grid,
    gambler,
    haddad_monmege,
    multichain,
    russell_norvig,
)

__all__ = [
    "access_control",
    "car_rental",
    "cliff_walking",
    "corner_grid",
    "corridor",
    "cycle",
    "forest",
    "gambler",
    "garnet",
    "grid_world",
    "haddad_monmege",
    "multichain",
    "puterman_two_states",
    "random_dense",
    "random_maze",
    "russell_norvig",
    "sutton_barto_grid",
    "two_states",
]
