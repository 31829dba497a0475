"""Remembers the row sums of large dense tables. Checking such a table again would cost as much as two sweeps."""

import dataclasses
import weakref
from typing import TYPE_CHECKING

import jax

from bellman_jax.core.schedule import can_run_now, over_batch
from bellman_jax.models.tables import DenseTable

if TYPE_CHECKING:
    from bellman_jax.models.mdp import MDP

_LEAST_ENTRIES, _LEAST_WIDTH = 1 << 16, 17

# By the identity of a table's array, for as long as that lives. Kept in the model, a sum would go stale whenever a
# user's optimiser or `tree.map` changed the table.
_masses: dict[int, jax.Array] = {}


def with_known_mass(mdp: "MDP") -> "MDP":
    """The model for one job, with the sums of its rows if they are worth keeping and can be had."""
    if not isinstance(table := mdp.table, DenseTable):
        return mdp
    rows = table.probability
    if isinstance(rows, jax.core.Tracer) or rows.size < _LEAST_ENTRIES or table.width < _LEAST_WIDTH:
        return mdp
    if id(rows) not in _masses:
        if not (isinstance(rows, jax.Array) and len(rows.sharding.device_set) == 1 and can_run_now()):
            return mdp
        _masses[id(rows)] = over_batch(_mass, DenseTable(rows, None, None))
        weakref.finalize(rows, _masses.pop, id(rows), None)
    return dataclasses.replace(mdp, table=dataclasses.replace(table, known_mass=_masses[id(rows)]))


def _mass(table: DenseTable) -> jax.Array:
    return table.screened(table.width).mass(table.width)
