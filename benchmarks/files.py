"""Times `bellman_jax.load` on a CSV of transitions, model building included, beside `pandas.read_csv`."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import bellman_jax as bj


def random_table(count: int, actions: int, outcomes: int) -> pd.DataFrame:
    """About `count` transitions to random successors, each with its own reward."""
    rng, states = np.random.default_rng(0), max(1, count // (actions * outcomes))
    state, action, _ = np.indices((states, actions, outcomes)).reshape(3, -1)
    table = pd.DataFrame({"state": state, "action": action, "next_state": rng.integers(states, size=len(state))})
    table["probability"] = rng.dirichlet(np.ones(outcomes), states * actions).ravel()
    return table.assign(reward=rng.normal(size=len(state)))


def named(table: pd.DataFrame) -> pd.DataFrame:
    """The table with names such as state-17 and action-2."""
    prefixes = {"state": "state-", "action": "action-", "next_state": "state-"}
    return table.assign(**{column: prefix + table[column].astype(str) for column, prefix in prefixes.items()})


def tables(count: int) -> Iterator[tuple[str, pd.DataFrame]]:
    table = random_table(count, 4, 5)
    short, shuffled = (
        table.assign(probability=0.2, reward=(3 * table["reward"]).astype(int)),
        table.sample(frac=1, random_state=0),
    )
    for suffix, rows in (("", table), (", short cells", short), (", shuffled", shuffled)):
        yield f"numbers{suffix}", rows
        yield f"names{suffix}", named(rows)
    many = named(random_table(count, 2, 2))
    yield "names, one for each 4 rows", many
    yield "the same, short cells", many.assign(probability=0.5, reward=(3 * many["reward"]).astype(int))


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    parser.add_argument("--transitions", type=int, default=10**6, help="the rows of each file")
    parser.add_argument("--repeats", type=int, default=7, help="the best of so many runs counts")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print("| file | size | `pandas.read_csv` | `bj.load` | ratio |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.csv"
        for name, table in tables(arguments.transitions):
            table.to_csv(path, index=False)
            mdp = bj.load(path, 0.99)
            np.testing.assert_allclose(
                np.sum(np.asarray(mdp.probability) * mdp.outcome_reward) + np.sum(mdp.reward),
                table["probability"] @ table["reward"],
            )
            contenders = (lambda: pd.read_csv(path), lambda: jax.block_until_ready(bj.load(path, 0.99)))
            peer, ours = np.min([[timed(work) for work in contenders] for _ in range(arguments.repeats)], 0)
            size = f"{path.stat().st_size / 1e6:.0f} MB"
            print(f"| {name} | {size} | {peer * 1e3:.0f} ms | {ours * 1e3:.0f} ms | {ours / peer:.1f} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
