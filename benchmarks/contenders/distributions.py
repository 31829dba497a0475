"""The C51 projection and categorical evaluation: ours, and built from rlax's projection."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import bellman_jax as bj
from benchmarks.contenders import ACCURACY, Run, Variants
from benchmarks.contenders.ours import model
from benchmarks.problems import Problem
from benchmarks.targets import NUM_ATOMS, Targets


def _timing(function: Callable[..., jax.Array], arguments: Callable[[], Any]) -> Callable[[], Run]:
    def prepare() -> Run:
        given = arguments()
        return lambda: function(*given).block_until_ready()

    return prepare


def _projecting(function: Callable[..., jax.Array], problem: Targets) -> Variants:
    return {"even grid": _timing(function, lambda: jax.device_put(problem))}


def project(problem: Targets) -> Variants:
    return _projecting(bj.distributional.project, problem)


def project_under_jit(problem: Targets) -> Variants:
    return _projecting(jax.jit(bj.distributional.project), problem)


def project_under_jit_and_vmap(problem: Targets) -> Variants:
    return _projecting(jax.jit(jax.vmap(bj.distributional.project, (0, 0, None))), problem)


def project_from_numpy(problem: Targets) -> Variants:
    return {"even grid": _timing(bj.distributional.project, lambda: problem)}


def rlax_project(problem: Targets) -> Variants:
    import rlax

    return _projecting(jax.jit(jax.vmap(rlax.categorical_l2_project, (0, 0, None))), problem)


def _atoms(problem: Problem) -> np.ndarray:
    return np.linspace(0, 1 / (1 - problem.discount), NUM_ATOMS)


def _evaluating(problem: Problem, transform: Callable[..., Any]) -> Variants:
    """The returns of action 0."""
    atoms, action = _atoms(problem), np.zeros(problem.reward.shape[1], int)

    def evaluate(mdp: bj.MDP) -> jax.Array:
        return bj.distributional.categorical(mdp, atoms, action=action, tol=ACCURACY).probabilities

    return {"auto": _timing(transform(evaluate), lambda: (model(problem),))}


def evaluate(problem: Problem) -> Variants:
    return _evaluating(problem, lambda function: function)


def evaluate_under_jit(problem: Problem) -> Variants:
    return _evaluating(problem, jax.jit)


def evaluate_under_jit_and_vmap(problem: Problem) -> Variants:
    return _evaluating(problem, lambda function: jax.jit(jax.vmap(function)))


def rlax_evaluate(problem: Problem) -> Variants:
    """Mixes the next states' probabilities and projects once for each state, until our own bound is met."""
    import rlax

    atoms, discount = jnp.asarray(_atoms(problem)), problem.discount
    project_all = jax.vmap(rlax.categorical_l2_project, (0, 0, None))

    def iterate(next_state: jax.Array, probability: jax.Array, reward: jax.Array) -> jax.Array:
        def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            mixed = (probability[..., None] * state[0][next_state]).sum(1)
            new = project_all(reward[:, None] + discount * atoms[None], mixed, atoms)
            return new, jnp.sqrt(((new - state[0]).cumsum(1)[:, :-1] ** 2 @ jnp.diff(atoms)).max())

        first = (jnp.full((len(reward), NUM_ATOMS), 1 / NUM_ATOMS), jnp.asarray(jnp.inf))
        root = discount**0.5
        return jax.lax.while_loop(lambda state: root * state[1] > ACCURACY * (1 - root), step, first)[0]

    fields = (problem.next_state, problem.probability, problem.reward)
    return {
        "iteration": _timing(jax.jit(jax.vmap(iterate)), lambda: jax.device_put([field[:, :, 0] for field in fields]))
    }
