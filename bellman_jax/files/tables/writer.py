"""Writes a model as a table of transitions."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from bellman_jax.convert.transitions import Transitions, as_one_table, list_transitions
from bellman_jax.files.tables.labels import BLANK, exact_cells
from bellman_jax.files.text import Cells
from bellman_jax.models.mdp import MDP


def write_csv(stream: BinaryIO, mdp: MDP, separator: str) -> None:
    """Writes a table that gives the same states and actions in the same order. It has no discount and no start."""
    mdp = as_one_table(mdp, "a table of transitions")
    rows = _with_places(list_transitions(mdp), mdp)
    columns = {
        "state": _cells(rows.state, mdp.state_names),
        "action": _cells(rows.action, mdp.action_names),
        "next_state": _cells(rows.next_state, mdp.state_names),
        "probability": rows.probability.astype(mdp.dtype),
        "cost" if mdp.minimize else "reward": rows.reward.astype(mdp.dtype),
    }
    if rows.done.any():
        columns["done"] = rows.done
    stream.write((separator.join(columns) + "\n").encode())
    pyarrow.csv.write_csv(
        pa.table(columns), stream, pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    )


def _cells(index: np.ndarray, names: Sequence[str] | None) -> Cells:
    cells = pa.array(index, mask=index == BLANK)
    return cells if names is None else pa.DictionaryArray.from_arrays(cells, exact_cells(names))


def _with_places(rows: Transitions, mdp: MDP) -> Transitions:
    """`rows` in order, with rows for terminal states and forbidden actions if a reader would misplace those."""
    rows, _, lengths = rows.by_pair(mdp.num_states, mdp.num_actions)
    is_terminal = ~lengths.any(1)
    forbidding = np.inf if mdp.minimize else -np.inf
    extra: list[tuple[Any, ...]] = []
    if not _is_kept(np.concatenate([rows.state, rows.next_state]), mdp.num_states, mdp.state_names):
        extra += [(state, BLANK, state, 1, 0, False) for state in np.flatnonzero(is_terminal)]
    if not is_terminal.all() and not _is_kept(rows.action, mdp.num_actions, mdp.action_names):
        state = is_terminal.argmin()
        extra += [(state, action, state, 1, forbidding, False) for action in np.flatnonzero(lengths[state] == 0)]
    if not extra:
        return rows
    added = zip(*extra, strict=True)
    rows = Transitions(
        *(np.append(field, np.array(more, field.dtype)) for field, more in zip(rows, added, strict=True))
    )
    return rows.take(np.lexsort((rows.action, rows.state)))


def _is_kept(index: np.ndarray, count: int, names: Sequence[str] | None) -> bool:
    """Whether a reader of these cells finds `count` labels, and names in their own order."""
    if not index.size or index.max() != count - 1:
        return False
    return names is None or bool((np.diff(np.maximum.accumulate(index), prepend=-1) <= 1).all())
