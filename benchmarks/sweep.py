"""Times `solve` beside QuantEcon over a grid of shapes and structures that no row is tuned to."""

import argparse
import dataclasses
import functools
import signal
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import bellman_jax as bj
from benchmarks import problems
from benchmarks.contenders import ACCURACY, loops
from benchmarks.problems import Problem
from benchmarks.stopwatch import best_seconds

_PEER_MEMBERS = 8
_MOST_SWEEPS = 3000


@dataclasses.dataclass(frozen=True)
class Cell:
    """A batch of one kind. Members may share a table, have a sparse one stored dense, or be easy but for the last."""

    kind: str
    count: int
    states: int
    actions: int
    discount: float = 0.99
    dtype: str = "float64"
    twist: str = ""

    def __str__(self) -> str:
        words = [self.kind, self.twist, f"{self.count:,}×S={self.states:,} A={self.actions} γ={self.discount}"]
        return " ".join(filter(None, words)) + " float32" * (self.dtype == "float32")

    def problem(self) -> Problem:
        """The arrays. A large batch repeats its first 256 members."""
        made = min(self.count, 256)
        problem = _KINDS[self.kind](made, self.states, self.actions, self.discount)
        if self.twist == "stored dense":
            problem = Problem(None, np.stack(list(map(problem.table, range(made)))), problem.reward, self.discount)
        index = np.arange(self.count) % made
        tables = np.zeros(1, int) if self.twist == "shared" else index
        next_state = None if problem.next_state is None else problem.next_state[tables]
        if self.twist == "one hard":
            next_state[:-1] = np.random.default_rng(0).integers(self.states, size=next_state[:-1].shape)
        return Problem(next_state, problem.probability[tables], problem.reward[index], self.discount)


_KINDS: dict[str, Callable[..., Problem]] = {
    "dense": problems.dense,
    "garnet": lambda count, states, actions, discount: problems.garnet(count, states, actions, 5, discount),
    "deterministic": lambda count, states, actions, discount: problems.garnet(count, states, actions, 1, discount),
    "periodic": problems.ring,
    "queue": problems.queue,
    "replacement": lambda count, states, _, discount: problems.replacement(count, states, discount),
    "savings": problems.savings,
    "stock": problems.stock,
    "absorbing": lambda count, states, _, discount: problems.maze(count, round(states**0.5), discount),
}

CELLS = (
    *(Cell("dense", *shape) for shape in [(100_000, 2, 2), (20_000, 10, 4), (1, 100, 10), (64, 256, 4), (1, 2000, 4)]),
    *(Cell("dense", *shape) for shape in [(6, 1000, 4), (256, 20, 500), (1, 300, 100)]),
    *(Cell("dense", 1024, 48, 6, discount) for discount in (0.5, 0.9999)),
    Cell("dense", 1024, 100, 6, dtype="float32"),
    Cell("dense", 1, 2000, 4, dtype="float32"),
    Cell("dense", 1024, 200, 8, twist="shared"),
    Cell("dense", 64, 1000, 4, twist="shared"),
    *(Cell("garnet", *shape) for shape in [(1, 1000, 4), (64, 5000, 4), (1, 2000, 500), (1, 1_000_000, 2)]),
    Cell("garnet", 512, 500, 4, 0.9999),
    Cell("garnet", 512, 500, 4, dtype="float32"),
    Cell("garnet", 256, 2000, 8, twist="shared"),
    *(Cell("deterministic", *shape) for shape in [(1024, 100, 4), (1, 100_000, 4), (64, 1000, 2, 0.9999)]),
    *(Cell("periodic", *shape) for shape in [(512, 50, 2), (16, 1000, 3, 0.9999), (1, 50_000, 2, 0.999)]),
    *(Cell("queue", *shape) for shape in [(512, 100, 3), (32, 1000, 5, 0.9999), (1, 100_000, 3, 0.999)]),
    Cell("queue", 512, 200, 3, 0.9999, twist="one hard"),
    *(Cell("replacement", count, states, 2, 0.9999) for count, states in [(256, 90), (8, 3000)]),
    *(Cell("savings", *shape, 0.96) for shape in [(16, 400, 200), (1, 2100, 300)]),
    *(Cell("stock", *shape, 0.98) for shape in [(64, 50, 20), (1, 1000, 100)]),
    Cell("savings", 1, 400, 200, 0.96, twist="stored dense"),
    Cell("queue", 64, 100, 3, 0.999, twist="stored dense"),
    *(Cell("absorbing", *shape) for shape in [(2048, 64, 4, 0.9), (16, 4096, 4, 0.9999)]),
)


def _ours(cell: Cell, problem: Problem, ways: list[str], repeat_for: float) -> Iterator[tuple[str, float, Any]]:
    """The time and solution of each way that converges."""
    members = 0 if cell.count == 1 else slice(None)
    probability, reward = (part[members].astype(cell.dtype) for part in (problem.probability, problem.reward))
    if problem.next_state is None:
        mdp = bj.MDP.dense(probability, reward, cell.discount)
    else:
        mdp = bj.MDP.sparse(problem.next_state[members], probability, reward, cell.discount)
    for way in ways:
        solve = functools.partial(bj.solve, method=way, max_iterations=_MOST_SWEEPS, throw=False)
        if way in ("auto", "vmap"):
            solve = bj.solve if way == "auto" else jax.jit(jax.vmap(bj.solve, (mdp.in_axes,)) if members else bj.solve)
        if (solution := solve(mdp)).converged.all():
            yield way, best_seconds(functools.partial(solve, mdp), repeat_for), solution


def _peer(cell: Cell, problem: Problem, ours: bj.Solution, repeat_for: float, patience: float) -> float:
    """QuantEcon's best time among the settings that agree with ours, scaled from the first members and the last."""

    def give_up(*_: object) -> None:
        raise TimeoutError

    def time_of(members: np.ndarray) -> float:
        tables = 0 * members if cell.twist == "shared" else members
        next_state = None if problem.next_state is None else problem.next_state[tables]
        part = Problem(next_state, problem.probability[tables], problem.reward[members], cell.discount)
        expected, best = np.asarray(ours.value).reshape(cell.count, -1)[members], np.inf
        variants = loops.quantecon(part, factorizes=cell.kind not in ("dense", "garnet", "absorbing"))
        for prepare in reversed(variants.values()):
            run = prepare()
            try:
                signal.setitimer(signal.ITIMER_REAL, min(patience, 1 + 3 * best))
                agrees = np.abs(run() - expected).max() <= 2 * ACCURACY + float(ours.error_bound.max())
            except TimeoutError:
                continue
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            best = min(best, best_seconds(run, repeat_for / 4)) if agrees else best
        return best / len(members)

    signal.signal(signal.SIGALRM, give_up)
    others = (cell.count - 1) * time_of(np.arange(min(cell.count - 1, _PEER_MEMBERS))) if cell.count > 1 else 0
    return others + time_of(np.array([cell.count - 1]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the cells whose description holds one of these")
    parser.add_argument("--methods", action="store_true", help="also time our other methods, and jit of vmap")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long to repeat each call")
    parser.add_argument(
        "--patience", type=float, default=15, help="the seconds after which a peer's setting is dropped"
    )
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    others = ["vmap", "value_iteration", "modified_policy_iteration", "policy_iteration"] if arguments.methods else []
    for warm in (problems.dense(1, 3, 2, 0.5), problems.garnet(1, 3, 2, 2, 0.5)):  # Compiles the peer.
        for prepare in loops.quantecon(warm).values():
            prepare()()
    print("| cell | ours | sweeps | QuantEcon | speed-up | our other ways |\n|" + " --- |" * 6)
    for cell in CELLS:
        if arguments.words and not any(word in str(cell) for word in arguments.words):
            continue
        problem = cell.problem()
        (_, ours, solution), *rest = _ours(cell, problem, ["auto", *others], arguments.seconds)
        peer = _peer(cell, problem, solution, arguments.seconds, arguments.patience)
        figures = (
            f"{ours * 1e3:.3g} ms",
            int(solution.iterations.max()),
            f"{peer * 1e3:.4g} ms",
            f"{peer / ours:.1f}×",
        )
        ways = ", ".join(f"{way} {seconds / ours:.2f}" for way, seconds, _ in rest)
        print("| " + " | ".join(map(str, (cell, *figures, ways))) + " |", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
