"""Average reward, and the total reward until the last state of a sparse problem is reached."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import bellman_jax as bj
from benchmarks.contenders import ACCURACY, Run, Variants
from benchmarks.contenders.loops import mdpsolver_variants
from benchmarks.contenders.ours import model
from benchmarks.problems import Problem


def ours_average(problem: Problem, solve: Callable = bj.solve_average) -> Variants:
    def prepare() -> Run:
        mdp = model(problem)
        return lambda: np.asarray(solve(mdp).gain)[..., 0]

    return {"auto": prepare}


def ours_average_under_jit(problem: Problem) -> Variants:
    return ours_average(problem, jax.jit(bj.solve_average))


def mdpsolver(problem: Problem) -> Variants:
    def gain(member: int, bias: list[float]) -> float:
        """It returns relative values alone."""
        ahead = [[bias[state] for state in row] for row in problem.next_state[member, 0].tolist()]
        return (problem.reward[member, 0] + (problem.probability[member, 0] * ahead).sum(-1)).max() - bias[0]

    return mdpsolver_variants(problem, gain, criterion="average")


def pymdptoolbox(problem: Problem) -> Variants:
    from mdptoolbox.mdp import RelativeValueIteration

    actions = problem.reward.shape[-1]

    def prepare(is_sparse: bool) -> Run:
        def table(member: int) -> Any:
            rows = problem.pair_matrix(member)
            return [rows[a::actions] if is_sparse else rows[a::actions].toarray() for a in range(actions)]

        solvers = [RelativeValueIteration(table(i), reward, ACCURACY) for i, reward in enumerate(problem.reward)]
        return lambda: [solver.run() or solver.average_reward for solver in solvers]

    forms = {"sparse": True, "dense": False}
    return {f"relative value iteration, {form}": functools.partial(prepare, flag) for form, flag in forms.items()}


def ours_total(problem: Problem, solve: Callable = bj.solve) -> Variants:
    def prepare() -> Run:
        states = problem.reward.shape[1]
        mdp = model(problem).replace(terminal=np.arange(states) == states - 1)
        return lambda: solve(mdp).value.block_until_ready()

    return {"auto": prepare}


def ours_total_under_jit(problem: Problem) -> Variants:
    return ours_total(problem, jax.jit(bj.solve))


def storm(problem: Problem) -> Variants:
    """The least expected cost, by each of Storm's sound methods."""
    import stormpy
    from stormpy import environments, models

    states, actions = problem.reward.shape[1:]
    (question,) = stormpy.parse_properties('Rmin=? [F "goal"]')

    def build(member: int) -> Any:
        rows = problem.pair_matrix(member).tocoo()
        matrix = stormpy.datastructures.SparseMatrixBuilder[float](has_custom_row_grouping=True, force_dimensions=False)
        matrix.add_next_values(
            rows.row.tolist(), rows.col.tolist(), rows.data.tolist(), range(0, states * actions, actions)
        )
        labels = models.StateLabeling(states)
        for label, state in (("init", 0), ("goal", states - 1)):
            labels.add_label(label)
            labels.add_label_to_state(label, state)
        costs = models.SparseRewardModel[float](
            optional_state_action_reward_vector=(-problem.reward[member]).ravel().tolist()
        )
        return models.SparseMdp[float](models.SparseModelComponents[float](matrix.build(), labels, {"cost": costs}))

    def prepare(method: str) -> Run:
        mdps, sound = [build(member) for member in range(len(problem))], environments.sound()
        solver = sound.solver().min_max()
        solver.method = environments.MinMaxMethod[method.upper().replace(" ", "_")]
        solver.precision, solver.relative_termination_criterion = stormpy.Rational(ACCURACY), False
        return lambda: [
            -np.array(stormpy.model_checking(mdp, question, environment=sound).get_value_vector()) for mdp in mdps
        ]

    methods = ("optimistic value iteration", "sound value iteration", "interval iteration", "topological")
    return {method: functools.partial(prepare, method) for method in methods}
