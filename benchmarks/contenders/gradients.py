"""The gradient of the first state's soft value by the rewards, for each member of a dense batch."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

import bellman_jax as bj
from benchmarks.contenders import ACCURACY, Run, Variants
from benchmarks.contenders.ours import model
from benchmarks.problems import Problem

TEMPERATURE = 0.1

# Takes a backup, its arguments and a first value; gives the fixed point.
Solver = Callable[[Callable, tuple, jax.Array], jax.Array]


def ours(problem: Problem, transform: Callable = jax.jit) -> Variants:
    def first_values(reward: jax.Array, mdp: bj.MDP) -> jax.Array:
        return bj.solve(mdp.replace(reward=reward), temperature=TEMPERATURE).value[..., 0].sum()

    def prepare() -> Run:
        mdp, gradient = model(problem), transform(jax.grad(first_values))
        return lambda: gradient(mdp.reward, mdp).block_until_ready()

    return {"implicit": prepare}


def ours_without_jit(problem: Problem) -> Variants:
    return ours(problem, lambda function: function)


def ours_under_vmap(problem: Problem) -> Variants:
    return ours(problem, lambda function: jax.jit(jax.vmap(function)))


def _variants(problem: Problem, solvers: dict[str, Solver]) -> Variants:
    """Each solver side by side, and one member at a time."""

    def backup(value: jax.Array, fields: tuple) -> jax.Array:
        return TEMPERATURE * jax.nn.logsumexp((fields[0] + problem.discount * fields[1] @ value) / TEMPERATURE, -1)

    def prepare(solver: Solver, is_vmapped: bool) -> Run:
        gradient = jax.grad(lambda reward, table: solver(backup, (reward, table), jnp.zeros(len(reward)))[0])
        fields = jax.device_put((problem.reward, problem.probability))
        in_turn = functools.partial(jax.lax.map, lambda member: gradient(*member))
        run = jax.jit((lambda fields: jax.vmap(gradient)(*fields)) if is_vmapped else in_turn)
        return lambda: run(fields).block_until_ready()

    return {
        f"{name}, {'vmap' if is_vmapped else 'lax.map'}": functools.partial(prepare, solver, is_vmapped)
        for name, solver in solvers.items()
        for is_vmapped in (True, False)
    }


def optimistix(problem: Problem) -> Variants:
    import optimistix

    def newton(backup: Callable, fields: tuple, first: jax.Array) -> jax.Array:
        return optimistix.fixed_point(backup, optimistix.Newton(rtol=0, atol=100 * ACCURACY), first, fields).value

    return _variants(problem, {"Newton": newton})


def jaxopt(problem: Problem) -> Variants:
    import jaxopt

    def solver(kind: type) -> Solver:
        options = {"tol": ACCURACY * (1 - problem.discount), "maxiter": 10**5}
        options["implicit_diff_solve"] = jaxopt.linear_solve.solve_lu
        return lambda backup, fields, first: kind(backup, **options).run(first, fields).params

    kinds = {"Anderson": jaxopt.AndersonAcceleration, "iteration": jaxopt.FixedPointIteration}
    return _variants(problem, {name: solver(kind) for name, kind in kinds.items()})


def unrolled(problem: Problem) -> Variants:
    steps = math.ceil(math.log(ACCURACY * (1 - problem.discount)) / math.log(problem.discount))

    def sweeps(backup: Callable, fields: tuple, first: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, steps, lambda _, value: backup(value, fields), first)

    return _variants(problem, {"value iteration": sweeps})
