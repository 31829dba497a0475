"""What is worth working out only once for a large dense table: its row sums, and its sparse form if it has one.

They are kept by the identity of the table's array, for as long as that lives. Kept in the model, they would go
stale whenever a user's optimiser or `tree.map` changed the table. The models that this file gives are for one job.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.host import on_all_cores
from bellman_jax.core.inputs import to_device
from bellman_jax.core.reductions import SHORT_AXIS
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.pairs import padded
from bellman_jax.models.tables import DenseTable, SparseTable

if TYPE_CHECKING:
    from bellman_jax.models.mdp import MDP

_LEAST_ENTRIES = 1 << 16
# On a CPU, an entry of a sparse row costs about this many of a dense one.
_SPARSE_COST = 12
_SAMPLED_ROWS = 61
_ENTRIES_PER_TASK = 1 << 20


def with_known_mass(mdp: "MDP") -> "MDP":
    """The model with the sums of its rows. Checking them again would cost as much as two sweeps."""
    if (mass := _mass(mdp.table)) is None:
        return mdp
    return dataclasses.replace(mdp, table=dataclasses.replace(mdp.table, known_mass=mass))  # type: ignore[call-arg]


def without_zeros(mdp: "MDP") -> "MDP":
    """The model with a sparse table, if its dense one is mostly zeros."""
    if (table := _sparse_form(mdp.table)) is None:
        return mdp
    assert isinstance(mdp.table, DenseTable)

    def listed(field: jax.Array | None) -> jax.Array | None:
        return None if field is None else _at_successors(field, table.next_state)

    table = dataclasses.replace(table, outcome_reward=listed(mdp.table.outcome_reward), done=listed(mdp.table.done))
    return dataclasses.replace(mdp, table=table)


@jax.jit
def _at_successors(field: jax.Array, next_state: jax.Array) -> jax.Array:
    rank = max(field.ndim, next_state.ndim)
    return jnp.take_along_axis(jax.lax.broadcast_to_rank(field, rank), jax.lax.broadcast_to_rank(next_state, rank), -1)


class _Remembered:
    """A function of a dense table's probabilities. It gives None for a table that is small, traced or split."""

    def __init__(self, compute: Callable[[jax.Array], Any]) -> None:
        self._compute = compute
        self.known: dict[int, Any] = {}

    def __call__(self, table: object) -> Any:
        if not isinstance(table, DenseTable) or (rows := table.probability).size < _LEAST_ENTRIES:
            return None
        if isinstance(rows, jax.core.Tracer | np.ndarray) or table.width <= SHORT_AXIS:
            return None
        if len(rows.sharding.device_set) > 1 or not jax.sharding.get_abstract_mesh().empty:
            return None
        if id(rows) not in self.known:
            with jax.core.eval_context():  # A function that is being traced can close over the table.
                self.known[id(rows)] = self._compute(rows)
            weakref.finalize(rows, self.known.pop, id(rows), None)
        return self.known[id(rows)]


def _mass_of_member(table: DenseTable) -> jax.Array:
    return table.screened(table.width).mass(table.width)


@_Remembered
def _mass(probability: jax.Array) -> jax.Array:
    return over_batch(_mass_of_member, DenseTable(probability, None, None))


@_Remembered
def _sparse_form(probability: jax.Array) -> SparseTable | None:
    """Its width is a power of 2, so that few programs serve all tables of one shape."""
    if (device := probability.devices().pop()).platform != "cpu":
        return None
    num_states = probability.shape[-1]
    rows, most = np.asarray(probability).reshape(-1, num_states), 1 << (num_states // _SPARSE_COST).bit_length() >> 1
    widths = [np.count_nonzero(rows[:: -(-len(rows) // _SAMPLED_ROWS) | 1], axis=1).max()]
    size = max(1, _ENTRIES_PER_TASK // num_states)
    places, lengths = [np.empty(0, int)] * -(-len(rows) // size), np.empty(len(rows), int)

    def find(task: int) -> None:
        if max(widths) <= most:
            own = slice(task * size, (task + 1) * size)
            found = np.flatnonzero(rows[own] != 0)
            lengths[own] = np.bincount(found // num_states, minlength=len(rows[own]))
            places[task] = found + own.start * num_states
            widths.append(lengths[own].max())

    if widths[0] <= most:
        on_all_cores(find, len(places))
    if (width := 1 << max(int(max(widths)) - 1, 0).bit_length()) > most:
        return None
    place, lengths = np.concatenate(places), lengths.reshape(probability.shape[:-1])
    entries = {"next_state": place % num_states, "probability": rows.ravel()[place]}
    fields = padded(entries, np.cumsum(lengths).reshape(lengths.shape) - lengths, lengths, width)
    with jax.default_device(device):
        return SparseTable(
            to_device(fields["probability"], rows.dtype), None, None, to_device(fields["next_state"], np.int32)
        )
