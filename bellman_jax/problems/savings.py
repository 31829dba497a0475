"""A household's savings problem."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.models.lean import LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.problems.parameters import as_floats


def aiyagari(
    assets: ArrayLike = 200,
    interest: ArrayLike = 0.01,
    wage: ArrayLike = 1.0,
    discount: ArrayLike = 0.96,
    *,
    productivity: ArrayLike = (0.1, 1.0),
    switching: ArrayLike = ((0.9, 0.1), (0.1, 0.9)),
    **options: Any,
) -> MDP | LeanMDP:
    """Aiyagari's (1994) household with logarithmic utility, by its post-decision state.

    A state is (asset level, productivity level), and an action is the next asset level. `assets` is a grid, or the
    number of even points from 0 to 18. `interest` and `wage` batch and differentiate; `options` go to
    `MDP.from_post_decision`.
    """
    grid = np.linspace(0, 18, assets) if np.ndim(assets) == 0 else assets
    params = [as_floats(part) for part in (grid, interest, wage, productivity, switching)]

    def decide(params: Any, state: jax.Array, saved: jax.Array) -> tuple[Any, jax.Array]:
        grid, (interest, wage), productivity = params[0], jnp.broadcast_arrays(*params[1:3]), params[3]
        consumed = wage * productivity[state[1]] + (1 + interest) * grid[state[0]] - grid[saved]
        return (saved, state[1]), jnp.where(consumed > 0, jnp.log(jnp.where(consumed > 0, consumed, 1)), -jnp.inf)

    def chance(params: Any, post: jax.Array, level: jax.Array) -> tuple[Any, jax.Array, float]:
        return (post[0], level), params[4][post[1], level], 0.0

    size, levels = len(grid), len(productivity)
    return MDP.from_post_decision(decide, chance, (size, levels), size, levels, discount, params, **options)
