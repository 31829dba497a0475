"""Lays out a model that is given as a list of state-action pairs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import (
    AnyArray,
    ArrayLike,
    as_array,
    as_flags,
    as_indices,
    batch_axes,
    float_dtype,
    to_device,
)
from bellman_jax.core.pytrees import is_concrete
from bellman_jax.models.tables import LongRows, RaggedTable, SparseTable

# Results hold an entry for every state and action, listed or not.
_MOST_PAIRS = 2**31 - 1
# An entry of a long row costs about this many entries of the rectangular table.
_LONG_ENTRY_COST = 4


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Where the L listed pairs lie in an [S, A] table."""

    state: np.ndarray
    action: np.ndarray
    shape: tuple[int, int]

    def spread(self, listed: AnyArray, rank: int = 0) -> AnyArray:
        """[..., L, *own] entries as [..., S, A, *own], where `own` has `rank` axes. Other pairs hold 0."""
        split = listed.ndim - rank
        shape = (*listed.shape[: split - 1], *self.shape, *listed.shape[split:])
        index: Any = (..., self.state, self.action, *[slice(None)] * rank)
        if isinstance(listed, jax.Array):
            return jnp.zeros(shape, listed.dtype).at[index].set(listed)
        result = np.zeros(shape, listed.dtype)
        result[index] = listed
        return result


def fields_of_pairs(
    state: ArrayLike, action: ArrayLike, transitions: Any, given: dict[str, Any]
) -> tuple[dict[str, Any], RaggedTable | None]:
    """A model's fields by name, and its table if that needs long rows."""
    import scipy.sparse  # Slow to import, and needed only here.

    if not scipy.sparse.issparse(transitions):
        transitions = as_array("transitions", transitions)
    if transitions.ndim < 2 or 0 in transitions.shape:
        raise ValueError(f"transitions must have shape [L, S], one row for each pair; got {transitions.shape}")
    count, num_states = transitions.shape[-2:]
    pairs = _locate(state, action, count, num_states)

    fields = dict(given)
    for name, default in (("reward", None), ("mask", np.ones(count, bool))):
        listed = as_array(name, default if given[name] is None else given[name])
        batch_axes(name, listed, L=count)
        fields[name] = pairs.spread(listed)

    tables = {"transitions": transitions} | {
        name: given[name] for name in ("outcome_reward", "done") if given[name] is not None
    }
    tables = {name: table if scipy.sparse.issparse(table) else as_array(name, table) for name, table in tables.items()}
    for name, table in tables.items():
        batch_axes(name, table, L=count, S=num_states)
    is_plain = all(table.ndim == 2 and is_concrete(table) for table in tables.values())
    is_mostly_unlisted = _LONG_ENTRY_COST * count < np.prod(pairs.shape)
    if not any(map(scipy.sparse.issparse, tables.values())) and not (is_plain and is_mostly_unlisted):
        return fields | {name: pairs.spread(table, 1) for name, table in tables.items()}, None
    if not is_plain:
        raise ValueError("beside a SciPy sparse table, outcome_reward and done must be concrete and have shape [L, S]")

    matrix = scipy.sparse.csr_array(tables.pop("transitions"))
    lengths = np.diff(matrix.indptr)
    entries = {"next_state": matrix.indices, "probability": matrix.data}
    for name, table in tables.items():
        table = scipy.sparse.csr_array(table) if scipy.sparse.issparse(table) else np.asarray(table)
        entries[name] = np.asarray(table[np.repeat(np.arange(count), lengths), matrix.indices])
    width = _best_width(lengths, int(np.prod(pairs.shape)))
    short = _padded(entries, matrix.indptr[:-1], np.where(lengths <= width, lengths, 0), width)
    short = {name: pairs.spread(rows, 1) for name, rows in short.items()}
    if lengths.max() <= width:
        return fields | short, None

    dtype = float_dtype(matrix.data, entries.get("outcome_reward"))
    # Rows within a factor of 4 in length share a block, so padding stays in proportion.
    size_class = np.where(lengths > width, np.ceil(np.log2(np.maximum(lengths, 2)) / 2), 0)
    long = []
    for rows in (np.flatnonzero(size_class == level) for level in np.unique(size_class[size_class > 0])):
        block = _padded(entries, matrix.indptr[rows], lengths[rows], lengths[rows].max())
        table = _sparse_table({name: array[:, None] for name, array in block.items()}, dtype)
        long.append(LongRows(to_device(pairs.state[rows], np.int32), to_device(pairs.action[rows], np.int32), table))
    return fields | dict.fromkeys(tables), RaggedTable(_sparse_table(short, dtype), tuple(long))


def _locate(state: ArrayLike, action: ArrayLike, count: int, num_states: int) -> Pairs:
    indices = []
    for name, given, limit in (("state", state, num_states), ("action", action, _MOST_PAIRS // num_states)):
        if not is_concrete(given):
            raise TypeError(f"{name} sets the model's shape, so it cannot be traced; pass a NumPy array")
        listed = np.asarray(as_array(name, given))
        if listed.shape != (count,):
            raise ValueError(
                f"{name} must have shape [L] with L = {count}, the rows of transitions; got {listed.shape}"
            )
        index = np.asarray(as_indices(listed, limit), np.int64)
        if (outside := np.flatnonzero((index < 0) | (index >= limit))).size:
            raise ValueError(
                f"pair {outside[0]}: {name} {listed[outside[0]]} is not a whole number from 0 to {limit - 1}"
            )
        indices.append(index)
    states, actions = indices
    num_actions = int(actions.max()) + 1
    flat = np.sort(states * num_actions + actions, kind="stable")
    if (repeated := flat[1:][flat[1:] == flat[:-1]]).size:
        raise ValueError("state {}, action {} is listed more than once".format(*divmod(repeated[0], num_actions)))
    return Pairs(states, actions, (num_states, num_actions))


def _best_width(lengths: np.ndarray, num_pairs: int) -> int:
    """The width of the rectangular table that makes a sweep cheapest."""
    entries = np.bincount(lengths, weights=lengths, minlength=2)
    cost = num_pairs * np.arange(len(entries)) + _LONG_ENTRY_COST * (entries.sum() - np.cumsum(entries))
    return 1 + int(cost[1:].argmin())


def _padded(entries: dict[str, Any], start: np.ndarray, lengths: np.ndarray, width: int) -> dict[str, Any]:
    """Rows of `entries`, filled up to `width` with zeros."""
    is_entry = np.arange(width) < lengths[:, None]
    position = np.where(is_entry, start[:, None] + np.arange(width), -1)
    return {name: np.append(flat, flat.dtype.type(0))[position] for name, flat in entries.items()}


def _sparse_table(rows: dict[str, np.ndarray], dtype: np.dtype) -> SparseTable:
    return SparseTable(
        to_device(rows["probability"], dtype),
        to_device(rows["outcome_reward"], dtype) if "outcome_reward" in rows else None,
        to_device(as_flags("done", rows["done"]), bool) if "done" in rows else None,
        to_device(rows["next_state"], np.int32),
    )
