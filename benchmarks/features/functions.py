"""Models from a user's functions, of discrete and of continuous states. Each is built anew for a parameter."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import bellman_jax as bj
from benchmarks.features import Case

_ORDERS, _DEMANDS = 6, 20


def _sell(mean: jax.Array, stock: jax.Array, demand: jax.Array) -> tuple[jax.Array, ...]:
    weights = jnp.exp(-jnp.arange(_DEMANDS) / mean)
    return jnp.maximum(stock - demand, 0), (weights / weights.sum())[demand], 2.0 * jnp.minimum(stock, demand)


def _order(states: int, _: jax.Array, stock: jax.Array, order: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.minimum(stock + 3 * order, states - 1), -3.0 * order - 0.01 * stock


def _from_function(states: int, mean: jax.Array) -> Any:
    def step(mean: jax.Array, stock: jax.Array, order: jax.Array, demand: jax.Array) -> tuple[jax.Array, ...]:
        held, paid = _order(states, mean, stock, order)
        left, probability, earned = _sell(mean, held, demand)
        return left, probability, paid + earned

    return bj.MDP.from_function(step, states, _ORDERS, _DEMANDS, 0.95, mean)


def _from_post_decision(states: int, mean: jax.Array) -> Any:
    return bj.MDP.from_post_decision(functools.partial(_order, states), _sell, states, _ORDERS, _DEMANDS, 0.95, mean)


def _from_operator(states: int, mean: jax.Array) -> Any:
    def expect(mean: jax.Array, value: jax.Array) -> jax.Array:
        return jnp.stack([value / mean + (1 - 1 / mean) * jnp.roll(value, shift) for shift in range(_ORDERS)], -1)

    return bj.MDP.from_operator(expect, lambda *given: _order(states, *given)[1], states, _ORDERS, 0.95, mean)


def _plane(states: int) -> bj.continuous.Grid:
    return bj.continuous.Grid(*[np.linspace(-2, 2, round(states**0.5))] * 2)


def _discretize(states: int, mass: jax.Array) -> bj.MDP:
    def step(mass: jax.Array, state: jax.Array, push: jax.Array, shock: jax.Array) -> tuple[jax.Array, jax.Array]:
        return state + 0.1 * jnp.stack([state[1], push / mass - jnp.sin(state[0]) + shock]), -(state**2).sum()

    shocks, pushes = bj.continuous.normal_shocks(3), np.linspace(-1, 1, _ORDERS)
    return bj.continuous.discretize(step, _plane(states), pushes, 0.95, shocks=shocks, params=mass, outside="clip")


def _upwind(states: int, mass: jax.Array) -> bj.MDP:
    def dynamics(mass: jax.Array, state: jax.Array, push: jax.Array) -> tuple[Any, ...]:
        return jnp.stack([state[1], push / mass - jnp.sin(state[0])]), 0.3, -(state**2).sum()

    return bj.continuous.upwind(dynamics, _plane(states), np.linspace(-1, 1, _ORDERS), 0.1, params=mass)


def _cases(name: str, make: Callable[[int, jax.Array], Any]) -> Iterator[Case]:
    for states in (25, 40_000):
        call = functools.partial(make, states)
        yield Case(name, f"S={states:,}", lambda: np.float64(4), jnp.asarray, call, ("direct", "jit", "grad"))


def _interpolated(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
    return _plane(len(arrays[0])).interpolate(*arrays)


def _table_and_points(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random(40_000), rng.uniform(-2, 2, (count, 2))


CASES = (
    *_cases("MDP.from_function", _from_function),
    *_cases("MDP.from_post_decision", _from_post_decision),
    *_cases("MDP.from_operator", _from_operator),
    *_cases("continuous.discretize", _discretize),
    *_cases("continuous.upwind", _upwind),
    *(
        Case(
            "Grid.interpolate",
            f"{count:,} points",
            functools.partial(_table_and_points, count),
            jax.device_put,
            _interpolated,
            ("NumPy", "direct", "jit", "grad"),
        )
        for count in (10, 10**6)
    ),
)
