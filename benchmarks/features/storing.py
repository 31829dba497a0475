"""Saving and loading."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import bellman_jax as bj
from benchmarks.calls import on_host
from benchmarks.contenders.ours import model
from benchmarks.features import Case
from benchmarks.problems import garnet

_FOLDER = tempfile.TemporaryDirectory()


def named_model(states: int) -> bj.MDP:
    """A model of 12 transitions for each state."""
    return model(garnet(1, states, 4, 3, 0.95)).replace(state_names=[f"state {state}" for state in range(states)])


def saved(suffix: str, states: int) -> Path:
    """A file of that model, which lasts as long as this process."""
    path, mdp = Path(_FOLDER.name, f"model{suffix}"), named_model(states)
    if suffix != ".tra":
        bj.save(path, mdp)
        return path
    # The format lists each successor once.
    state, action, outcome = np.indices(mdp.next_state.shape).reshape(3, -1)
    places = state, action, (np.asarray(mdp.next_state)[state, action, 0] + outcome) % states
    for file, amount in (
        (path, np.ravel(mdp.probability)),
        (path.with_suffix(".trew"), np.ravel(mdp.reward).repeat(3)),
    ):
        header = f"{states} {4 * states} {len(state)}"
        np.savetxt(file, np.stack([*places, amount], 1), "%d %d %d %.17g", header=header, comments="")
    return path


def _saving(suffix: str, states: int) -> tuple[Any, ...]:
    return Path(_FOLDER.name, f"saved{suffix}"), named_model(states)


def _cases(states: int) -> Iterator[Case]:
    size = f"{12 * states:,} transitions"
    for suffix in (".npz", ".csv"):
        yield on_host(f"save {suffix}", size, bj.save, functools.partial(_saving, suffix, states))
    for suffix in (".npz", ".csv", ".tra"):
        yield on_host(f"load {suffix}", size, bj.load, lambda suffix=suffix: (saved(suffix, states),))  # type: ignore[misc]


CASES = (*_cases(10), *_cases(50_000))
