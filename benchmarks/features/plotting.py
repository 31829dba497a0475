"""Pictures, drawn into a PNG."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import bellman_jax as bj
from benchmarks.calls import on_host
from benchmarks.features import Case


def _drawn(name: str, size: str, arguments: Callable[[], tuple[Any, ...]]) -> Case:
    def draw(*arguments: Any) -> None:
        from matplotlib import pyplot

        figure = getattr(bj.plot, name)(*arguments).figure
        figure.savefig(io.BytesIO(), format="png")
        pyplot.close(figure)

    return on_host(f"plot.{name}", size, draw, arguments)


def _cases(side: int) -> Iterator[Case]:
    def maze() -> bj.MDP:
        return bj.problems.random_maze(0, side, side, 0.9)

    rng, count = np.random.default_rng(0), side * side
    yield _drawn("solution", f"S={count:,}", lambda: (bj.solve(maze()),))
    yield _drawn("solution", f"S={count:,}, 50 times", lambda: (bj.solve_finite(maze(), 50),))
    yield _drawn("grid", f"S={count:,}", lambda: (bj.solve(maze()), (side, side)))
    yield _drawn("convergence", f"{side} sweeps", lambda: (bj.iterates(bj.problems.forest(), side), 0.9))
    yield _drawn("learning_curves", f"20 seeds, {count:,} records", lambda: (rng.normal(size=(20, count)),))
    yield _drawn("distribution", f"{count:,} samples", lambda: (bj.distributional.discrete(rng.normal(size=count)),))


CASES = (*_cases(12), *_cases(400), _drawn("backup_diagrams", "", tuple))
