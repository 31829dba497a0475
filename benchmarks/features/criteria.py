"""Finite horizons, average and total reward, reachability, games and occupancies."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import bellman_jax as bj
from benchmarks.contenders.games import game
from benchmarks.contenders.ours import model
from benchmarks.features import WAYS, Case, on_models
from benchmarks.problems import Problem, dense, garnet, queue, ring

_BATCHED = ("NumPy", "direct", "jit", "vmap")
_SHAPES = {
    "deterministic 100×S=500": lambda: garnet(100, 500, 4, 1, 0.95),
    "periodic 100×S=200": lambda: ring(100, 200, 3, 0.95),
    "queue 100×S=200": lambda: queue(100, 200, 3, 0.95),
}


def _on_shapes(name: str, call: Callable[[Any], Any], build: Callable[[Any], Any] = model) -> Iterator[Case]:
    """A feature on chains that mix slowly or never."""
    return (Case(name, size, arrays, build, call, ("direct", "jit")) for size, arrays in _SHAPES.items())


def _is_goal(states: int) -> np.ndarray:
    return np.arange(states) % 50 == 0


def _episodic(problem: Problem) -> bj.MDP:
    """Every step costs, until one of a few states is reached."""
    members, states = problem.reward.shape[:2]
    costs = dataclasses.replace(problem, reward=np.abs(problem.reward), discount=1.0)
    is_goal = _is_goal(states) if members == 1 else np.tile(_is_goal(states), (members, 1))
    return model(costs).replace(terminal=is_goal, minimize=True)


def _risky(problem: Problem) -> bj.MDP:
    """A few states end the episode short of the goal."""
    members, states = problem.reward.shape[:2]
    is_trap = np.arange(states) % 10 == 5
    return model(problem).replace(terminal=is_trap if members == 1 else np.tile(is_trap, (members, 1)))


def _uniform(mdp: bj.MDP) -> jnp.ndarray:
    return jnp.full((mdp.num_states, mdp.num_actions), 1 / mdp.num_actions)


def _finite(mdp: bj.MDP) -> jnp.ndarray:
    return bj.solve_finite(mdp, 50).value


def _gain(mdp: bj.MDP) -> jnp.ndarray:
    return bj.solve_average(mdp, throw=False).gain


def _value(mdp: bj.MDP | bj.MarkovGame) -> jnp.ndarray:
    return bj.solve(mdp).value


def _chance(mdp: bj.MDP) -> jnp.ndarray:
    return bj.reach_probability(mdp, _is_goal(mdp.num_states)).value


def _stationary(mdp: bj.MDP) -> jnp.ndarray:
    return bj.stationary_distribution(mdp, _uniform(mdp))


def _in_turn(problem: Problem) -> bj.MarkovGame:
    members, states = problem.reward.shape[:2]
    is_odd = np.arange(states) % 2 == 1
    return bj.MarkovGame.turn_based(model(problem), is_odd if members == 1 else np.tile(is_odd, (members, 1)))


def _payoffs(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape)


def _one_hard_member() -> Problem:
    """Garnets, and a queue that takes far more sweeps than they do."""
    easy, hard = garnet(500, 200, 3, 3, 0.95), queue(1, 200, 3, 0.95)
    for name in ("next_state", "probability", "reward"):
        getattr(easy, name)[0] = getattr(hard, name)[0]
    return easy


_some_ways = functools.partial(on_models, without=("NumPy", "vmap"))

CASES = (
    *on_models("solve_finite", _finite),
    *_on_shapes("solve_finite", _finite),
    *on_models("solve_average", _gain),
    *_on_shapes("solve_average", _gain),
    Case("solve_average", "500×S=200, one hard", _one_hard_member, model, _gain, _BATCHED),
    *on_models("total reward", _value, build=_episodic),
    *_on_shapes("total reward", _value, _episodic),
    *_some_ways("reach_probability", _chance, build=_risky),
    *_on_shapes("reach_probability", _chance, _risky),
    *_some_ways("reach_cost", lambda mdp: bj.reach_cost(mdp, _is_goal(mdp.num_states)).value),
    *on_models("game, at once", _value, build=game, scale=0.4),
    *_some_ways("game, in turn", _value, build=_in_turn),
    Case("game, finite", "dense 200×S=40", lambda: dense(200, 40, 4, 0.95), game, _finite, _BATCHED),
    *(
        Case(
            "solve_matrix_game",
            "×".join(f"{size:,}" for size in shape),
            functools.partial(_payoffs, *shape),
            jnp.asarray,
            lambda payoff: bj.solve_matrix_game(payoff).value,
            tuple(way for way in WAYS if way != "vmap" or len(shape) > 2),
        )
        for shape in ((3, 3), (10_000, 4, 4), (200, 200))
    ),
    *_some_ways("expected_return", lambda mdp: bj.expected_return(mdp, _uniform(mdp))),
    *on_models("occupancy", lambda mdp: bj.occupancy(mdp, _uniform(mdp))),
    *on_models("stationary_distribution", _stationary),
    *_on_shapes("stationary_distribution", _stationary),
)
