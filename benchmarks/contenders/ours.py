"""bellman_jax with default arguments, through each way of calling it."""

from collections.abc import Callable

import jax

import bellman_jax as bj
from benchmarks.contenders import Run, Variants
from benchmarks.problems import Problem


def model(problem: Problem) -> bj.MDP:
    """The problem as a model. A batch of one is a single model."""
    members = 0 if len(problem) == 1 else slice(None)
    if problem.next_state is None:
        return bj.MDP.dense(problem.probability[members], problem.reward[members], problem.discount)
    return bj.MDP.sparse(
        problem.next_state[members], problem.probability[members], problem.reward[members], problem.discount
    )


def _solving(problem: Problem, solve: Callable[[bj.MDP], bj.Solution]) -> Variants:
    def prepare() -> Run:
        mdp = model(problem)
        return lambda: solve(mdp).value.block_until_ready()

    return {"auto": prepare}


def direct(problem: Problem) -> Variants:
    return _solving(problem, bj.solve)


def under_jit(problem: Problem) -> Variants:
    return _solving(problem, jax.jit(bj.solve))


def under_jit_and_vmap(problem: Problem) -> Variants:
    return _solving(problem, jax.jit(jax.vmap(bj.solve)))


def from_numpy(problem: Problem) -> Variants:
    return {"auto": lambda: lambda: bj.solve(model(problem)).value.block_until_ready()}
