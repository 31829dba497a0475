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
MOST_PAIRS = 2**31 - 1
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
    entries = {"next_state": matrix.indices, "probability": matrix.data}
    for name, table in tables.items():
        entries[name] = at_entries(table, matrix)
    first, lengths = (np.asarray(pairs.spread(part)) for part in (matrix.indptr[:-1], np.diff(matrix.indptr)))
    rectangular, ragged = lay_out(entries, first, lengths, float_dtype(matrix.data, entries.get("outcome_reward")))
    return fields | dict.fromkeys(tables) | rectangular, ragged


def at_entries(table: Any, matrix: Any) -> np.ndarray:
    """What a dense or SciPy sparse `table` holds at each stored entry of the CSR `matrix`."""
    import scipy.sparse

    if not matrix.nnz:  # SciPy answers an empty index with a sparse array.
        return np.zeros(0, table.dtype)
    table = scipy.sparse.csr_array(table) if scipy.sparse.issparse(table) else np.asarray(table)
    return np.asarray(table[np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)), matrix.indices])


def lay_out(
    entries: dict[str, np.ndarray], first: np.ndarray, lengths: np.ndarray, dtype: np.dtype, small: int = 0
) -> tuple[dict[str, np.ndarray], RaggedTable | None]:
    """The fields of a sparse table, or else a ragged one, for rows that lie in the flat `entries`.

    `first` and `lengths` [..., S, A] say where each row begins, and how many entries it has. A table that
    is `small` entries or fewer when it is padded to its longest row is never ragged.
    """
    *batch, num_states, num_actions = lengths.shape
    flat_first, flat_lengths = first.reshape(*batch, -1), lengths.reshape(*batch, -1)
    # Members share the blocks' shapes: the i-th longest row of each gets the same place.
    order = np.argsort(-flat_lengths, kind="stable") if batch else np.arange(lengths.size)
    longest = np.take_along_axis(flat_lengths, order, -1).max(tuple(range(len(batch))))
    is_small = lengths.size * int(longest.max()) <= small
    width = max(1, int(longest.max())) if is_small else _best_width(longest, num_states * num_actions)
    if longest.max() <= width:
        return padded(entries, first, lengths, width), None

    # Rows within a factor of 4 in length share a block, so padding stays in proportion.
    places = np.flatnonzero(longest > width)
    size_class = np.ceil(np.log2(longest[places]) / 2)
    long, short_lengths = [], flat_lengths.copy()
    for chosen in (places[size_class == level] for level in np.unique(size_class)):
        rows = order[..., chosen]
        own_first, own_lengths = (np.take_along_axis(part, rows, -1)[..., None] for part in (flat_first, flat_lengths))
        table = sparse_table(padded(entries, own_first, own_lengths, longest[chosen].max()), dtype)
        state, action = (to_device(part, np.int32) for part in np.divmod(rows, num_actions))
        long.append(LongRows(state, action, table))
        np.put_along_axis(short_lengths, rows, 0, -1)
    short = padded(entries, first, short_lengths.reshape(lengths.shape), width)
    return {}, RaggedTable(sparse_table(short, dtype), tuple(long))


def _locate(state: ArrayLike, action: ArrayLike, count: int, num_states: int) -> Pairs:
    indices = []
    for name, given, limit in (("state", state, num_states), ("action", action, MOST_PAIRS // num_states)):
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


def padded(entries: dict[str, Any], first: np.ndarray, lengths: np.ndarray, width: int) -> dict[str, Any]:
    """Rows of `entries`, filled up to `width` with zeros."""
    if (lengths == width).all() and (first.ravel() == np.arange(0, first.size * width, width)).all():
        return {name: flat[: first.size * width].reshape(*first.shape, width) for name, flat in entries.items()}
    position = np.where(np.arange(width) < lengths[..., None], first[..., None] + np.arange(width), -1)
    return {name: np.append(flat, flat.dtype.type(0))[position] for name, flat in entries.items()}


def sparse_table(rows: dict[str, np.ndarray], dtype: np.dtype) -> SparseTable:
    """The table with these fields, on the device."""
    return SparseTable(
        to_device(rows["probability"], dtype),
        to_device(rows["outcome_reward"], dtype) if "outcome_reward" in rows else None,
        to_device(as_flags("done", rows["done"]), bool) if "done" in rows else None,
        to_device(rows["next_state"], np.int32),
    )
