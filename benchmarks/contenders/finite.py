"""Backward induction. Each program keeps the values and actions of every time, and answers with time 0."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import bellman_jax as bj
from benchmarks.contenders import Run, Variants
from benchmarks.contenders.ours import model
from benchmarks.problems import Problem

HORIZON = 100

_solve = functools.partial(bj.solve_finite, horizon=HORIZON)


def _solving(problem: Problem, solve: Callable[[bj.MDP], Any], builds: bool = False) -> Variants:
    def prepare() -> Run:
        mdp = None if builds else model(problem)
        return lambda: np.asarray(jax.block_until_ready(solve(mdp or model(problem))).value)[..., 0, :].copy()

    return {"backward induction": prepare}


def direct(problem: Problem) -> Variants:
    return _solving(problem, _solve)


def under_jit(problem: Problem) -> Variants:
    return _solving(problem, jax.jit(_solve))


def under_jit_and_vmap(problem: Problem) -> Variants:
    return _solving(problem, jax.jit(jax.vmap(_solve)))


def from_numpy(problem: Problem) -> Variants:
    return _solving(problem, _solve, builds=True)


def quantecon(problem: Problem) -> Variants:
    from quantecon.markov import backward_induction

    from benchmarks.contenders.loops import quantecon_forms, quantecon_model

    def prepare(form: str) -> Run:
        with warnings.catch_warnings(action="ignore"):  # It warns that a discount of 1 needs a finite horizon.
            models = [quantecon_model(problem, member, form) for member in range(len(problem))]
        return lambda: [backward_induction(ddp, HORIZON)[0][0] for ddp in models]

    return {f"backward induction, {form}": functools.partial(prepare, form) for form in quantecon_forms(problem)}
