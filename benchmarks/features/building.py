"""Models from arrays, from other tools, and ready-made."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import bellman_jax as bj
from benchmarks.calls import on_host
from benchmarks.contenders.ours import model
from benchmarks.features import Case, on_models
from benchmarks.problems import Problem, dense, garnet

DISCOUNT = 0.95


def _arrays(problem: Problem) -> tuple[jax.Array, ...]:
    mdp = model(problem)
    return (
        (mdp.transitions, mdp.reward) if problem.next_state is None else (mdp.next_state, mdp.probability, mdp.reward)
    )


def _constructed(arrays: tuple[jax.Array, ...]) -> bj.MDP:
    return (bj.MDP.dense if len(arrays) == 2 else bj.MDP.sparse)(*arrays, DISCOUNT)  # type: ignore[operator]


def _pairs(states: int) -> tuple[Any, ...]:
    problem = garnet(1, states, 4, 3, DISCOUNT)
    return *np.divmod(np.arange(4 * states), 4), problem.pair_matrix(0), problem.reward.ravel(), DISCOUNT


def _toolbox(states: int) -> tuple[Any, ...]:
    _, _, matrix, reward, _ = _pairs(states)
    return [matrix[action::4] for action in range(4)], reward.reshape(-1, 4), DISCOUNT


def _quantecon(states: int) -> tuple[Any, ...]:
    from quantecon.markov import DiscreteDP

    state, action, matrix, reward, _ = _pairs(states)
    return (DiscreteDP(reward, matrix, DISCOUNT, state, action),)


def _single(states: int) -> tuple[bj.MDP]:
    return (model(garnet(1, states, 4, 3, DISCOUNT)),)


def _environment(states: int) -> tuple[Any, ...]:
    return bj.to_gymnasium(*_single(states)), DISCOUNT


def _walk(mdp: bj.MDP) -> None:
    env = bj.to_gymnasium(mdp)
    env.reset(seed=0)
    for _ in range(1000):
        env.step(1)


def _members(count: int, widths: tuple[int, ...]) -> tuple[list[bj.MDP]]:
    kinds = [garnet(1, 30, 4, width, DISCOUNT) if width else dense(1, 30, 4, DISCOUNT) for width in widths]
    return ([*map(model, kinds)] * (count // len(kinds)),)


def _sized(name: str, call: Callable[..., Any], arguments: Callable[[int], Any]) -> Iterator[Case]:
    for states in (12, 50_000):
        yield on_host(name, f"sparse S={states:,}", call, functools.partial(arguments, states))


def _problem(name: str, *arguments: Any, **options: Any) -> Case:
    size = ", ".join([*map(str, arguments), *(f"{key}={value}" for key, value in options.items())])
    return on_host(f"problems.{name}", size, lambda: getattr(bj.problems, name)(*arguments, **options))


CASES = (
    *on_models("MDP.dense, MDP.sparse", _constructed, build=_arrays),
    *on_models("replace", lambda mdp: mdp.replace(discount=0.5), ("NumPy",)),
    *_sized("MDP.from_pairs", bj.MDP.from_pairs, _pairs),
    *_sized("from_mdptoolbox", bj.from_mdptoolbox, _toolbox),
    *_sized("from_quantecon", bj.from_quantecon, _quantecon),
    *_sized("from_gymnasium", bj.from_gymnasium, _environment),
    *_sized("to_gymnasium, 1,000 steps", _walk, _single),
    on_host("stack", "1,000×S=30, dense", bj.stack, lambda: _members(1000, (0,))),
    on_host("stack", "1,000×S=30, sparse", bj.stack, lambda: _members(1000, (3, 4))),
    on_host("stack", "1,000×S=30, both", bj.stack, lambda: _members(1000, (0, 3))),
    _problem("random_dense", 0, 12, 4),
    _problem("random_dense", 0, 40, 4, batch_shape=500),
    _problem("garnet", 0, 12, 4, 3),
    _problem("garnet", 0, 50_000, 4, 3),
    _problem("garnet", 0, 1000, 4, 300),
    _problem("random_maze", 0, 200, 250),
    _problem("car_rental"),
    _problem("gambler", 1000),
    _problem("frozen_lake", 8),
    _problem("de_moor", 3, 2),
    _problem("hendrix", 2),
    _problem("aiyagari", 1000),
)
