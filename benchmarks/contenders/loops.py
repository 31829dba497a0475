"""Peers that solve one model at a time, in a Python loop."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contenders import ACCURACY, Run, Variants
from benchmarks.problems import Problem

# Beyond this, a method that factorises a matrix can take hours on a random graph.
_MOST_STATES_TO_FACTORIZE = 2000


def quantecon_forms(problem: Problem) -> tuple[str, ...]:
    return ("pairs", "product") if problem.next_state is None else ("pairs",)


def quantecon_model(problem: Problem, member: int, form: str) -> Any:
    from quantecon.markov import DiscreteDP

    if form == "product":
        return DiscreteDP(problem.reward[member], problem.table(member), problem.discount)
    states, actions = problem.reward.shape[1:]
    table = problem.table(member).reshape(-1, states) if problem.next_state is None else problem.pair_matrix(member)
    reward, pairs = problem.reward[member].ravel(), np.arange(states * actions)
    if (is_forbidden := reward == -np.inf).any():
        reward, table, pairs = (part[~is_forbidden] for part in (reward, table, pairs))
    return DiscreteDP(reward, table, problem.discount, *np.divmod(pairs, actions))


def quantecon(problem: Problem, builds: bool = False, factorizes: bool = False) -> Variants:
    """It `builds` its models in the timed call, and `factorizes` even a large one, if asked."""
    states, build = problem.reward.shape[1], functools.partial(quantecon_model, problem)

    def prepare(form: str, **options: Any) -> Run:
        members = range(len(problem))
        models = None if builds else [build(member, form) for member in members]
        # Its values are within half of epsilon.
        options |= {"epsilon": 2 * ACCURACY, "max_iter": 10**6 if options["method"] == "mpi" else 250}
        return lambda: [ddp.solve(**options).v for ddp in models or (build(member, form) for member in members)]

    variants: Variants = {}
    for form in quantecon_forms(problem):
        for k in (5, 10, 20, 50):
            variants[f"modified policy iteration, k={k}, {form}"] = functools.partial(prepare, form, method="mpi", k=k)
        if factorizes or states <= _MOST_STATES_TO_FACTORIZE:
            variants[f"policy iteration, {form}"] = functools.partial(prepare, form, method="pi")
    return variants


def quantecon_from_numpy(problem: Problem) -> Variants:
    return quantecon(problem, builds=True)


def mdpsolver(problem: Problem) -> Variants:
    return mdpsolver_variants(problem, lambda _, value: value)


def mdpsolver_variants(problem: Problem, answer: Callable[[int, list[float]], Any], **criterion: str) -> Variants:
    """`answer(member, value)` reads a member's answer off its value vector."""
    import mdpsolver

    states, actions = problem.reward.shape[1:]

    def build(member: int) -> Any:
        if problem.next_state is None:
            table = {"tranMatWithZeros": problem.table(member).tolist()}
        else:
            rows = problem.pair_matrix(member).tolil()
            fields = {"tranMatProbs": rows.data, "tranMatColumns": rows.rows}
            table = {name: field.reshape(states, actions).tolist() for name, field in fields.items()}
        model = mdpsolver.model()
        model.mdp(discount=problem.discount, rewards=problem.reward[member].tolist(), **table)
        return model

    def prepare(**options: Any) -> Run:
        models = [build(member) for member in range(len(problem))]

        def solve(model: Any) -> list[float]:
            model.solve(algorithm="mpi", tolerance=ACCURACY, **criterion, **options)
            return model.getValueVector()

        return lambda: [answer(member, solve(model)) for member, model in enumerate(models)]

    return {
        f"modified policy iteration, {limit} sweeps, {'parallel' if parallel else 'serial'}": functools.partial(
            prepare, parIterLim=limit, parallel=parallel
        )
        for limit in (10, 100)
        for parallel in (True, False)
    }


def pymdptoolbox(problem: Problem) -> Variants:
    """Its value iteration and modified policy iteration stop on a policy, with values far from the solution."""
    from mdptoolbox.mdp import PolicyIteration

    def prepare() -> Run:
        tables = (np.ascontiguousarray(problem.table(member).swapaxes(0, 1)) for member in range(len(problem)))
        solvers = [
            PolicyIteration(table, reward, problem.discount, max_iter=250)
            for table, reward in zip(tables, problem.reward, strict=True)
        ]
        return lambda: [solver.run() or solver.V for solver in solvers]

    return {"policy iteration": prepare}
