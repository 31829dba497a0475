"""Runs a graph analysis over a batch of models: at once if they are concrete, and else as a host callback."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.host import aligned_empty, on_all_cores
from bellman_jax.core.loops import when
from bellman_jax.core.pytrees import Batch, array, is_concrete, pytree
from bellman_jax.models.functions.table import FunctionTable
from bellman_jax.models.member import Member, has_fault
from bellman_jax.models.tables import RaggedTable, SparseTable, Table
from bellman_jax.operators.rules import Rule
from bellman_jax.solvers.undiscounted.graph import Graph

Result = TypeVar("Result")

_MOVES_AT_ONCE = 1 << 21
_ENTRIES_PER_COMPARISON = 1 << 20


def may_enter(member: Member, states: jax.Array) -> jax.Array:
    """The [S, A] flags of the actions that may lead to one of the flagged `states`."""
    # The barrier keeps XLA from repeating the sweep, one entry at a time, for each use of the flags.
    return jax.lax.optimization_barrier(member.expect(states.astype(member.reward.dtype))) > 0


@pytree
class Pairs:
    """The part of a model that its graph is made of.

    Attributes:
        taken: [S, A] flags of the actions whose rows count. A terminal state and an invalid member have none.
        ends: flags of those that may end the episode. A rule that leaves no choice of actions merges
            them into one: then this is [S, 1], and otherwise [S, A].
    """

    taken: jax.Array = array(rank=2)
    ends: jax.Array = array(rank=2)

    @staticmethod
    def of(member: Member, rule: Rule) -> "Pairs":
        """One member's pairs."""
        ends = jnp.broadcast_to(member.ending > 0, member.reward.shape)
        if member.terminal is not None:
            ends |= member.terminal[:, None] | may_enter(member, member.terminal)
        policy = rule.policy(jnp.where(member.allowed, 0, member.reward))
        taken = member.allowed & ~has_fault(member.faults | rule.faults)
        if policy is None:
            return Pairs(member.at_terminals(False, taken), taken & ends)
        taken &= policy > 0
        return Pairs(member.at_terminals(False, taken), jnp.any(taken & ends, 1, keepdims=True))


def on_graphs(
    analyze: Callable[..., Any],
    like: Result,
    is_needed: Any,
    table: Table | FunctionTable,
    pairs: Pairs,
    *arrays: jax.Array,
) -> Result:
    """`analyze(graph, keep, *arrays)` for each member that `is_needed`, and zeros for the others.

    `keep` flags the graph's pairs that can be taken. `is_needed`, `arrays`, and the leaves of `like`, which gives
    the result's shapes, have the pairs' batch shape. `analyze` gets and returns them flat, for many members at once.
    """
    rank = pairs.taken.ndim - 2
    shapes, structure = jax.tree.flatten(like)
    shapes = [jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes]
    if is_concrete(is_needed) and not np.any(np.asarray(is_needed)):
        return jax.tree.unflatten(structure, _zeros(tuple(shapes)))
    if isinstance(table, FunctionTable):
        table, pairs = _graph_or_guess(jax.lax.stop_gradient(table), pairs)
    table = table.mapped(lambda rows: dataclasses.replace(rows, outcome_reward=None))
    run = functools.partial(_on_host, analyze, [(shape.shape[rank:], shape.dtype) for shape in shapes])
    if is_concrete((is_needed, table, pairs, arrays)):
        return jax.tree.unflatten(structure, jax.device_put(run(is_needed, table, pairs, arrays)))
    batch = Batch(jax.lax.stop_gradient(table))
    # A user's vmap adds its axis in front, so every leaf needs all the batch axes.
    leaves = [
        jnp.expand_dims(leaf, range(rank - len(own))) for leaf, own in zip(batch.leaves, batch.leaf_shapes, strict=True)
    ]

    def call(_: Any, is_needed: jax.Array, table: Table, *rest: Any) -> list[jax.Array]:
        return jax.pure_callback(run, shapes, is_needed, table.mapped(_in_float32), *rest, vmap_method="expand_dims")

    # A callback copies the table.
    arguments = (is_needed, batch.structure.unflatten(leaves), pairs, arrays)
    return jax.tree.unflatten(structure, when(jnp.any(is_needed), call, _zeros(tuple(shapes)), *arguments))


def _in_float32(rows: Any) -> Any:
    """Rows with the same moves. A callback's thread may not have float64, and its own cast would lose rare ones."""
    floored = jnp.where(rows.probability > 0, jnp.clip(rows.probability, 1e-30, 1e30), 0)
    return dataclasses.replace(rows, probability=floored.astype(np.float32))


@functools.partial(jax.jit, static_argnums=0)
def _zeros(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    return [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]


def _graph_or_guess(table: FunctionTable, pairs: Pairs) -> tuple[Table, Pairs]:
    """Where no graph can be had, it is taken to have no cycles. If one matters, the solver's proof fails."""
    if (rows := table.graph()) is not None:
        return rows, pairs
    shape = (*pairs.taken.shape[-2:], 1)
    ends = pairs.ends | pairs.taken.reshape(*pairs.ends.shape, -1).any(-1)
    return SparseTable(jnp.zeros(shape, np.float32), None, None, jnp.zeros(shape, np.int32)), Pairs(pairs.taken, ends)


def _on_host(
    analyze: Callable[..., Any], layout: list[Any], is_needed: Any, table: Table, pairs: Pairs, arrays: Any
) -> list[np.ndarray]:
    is_needed, table, pairs, arrays = jax.tree.map(np.asarray, (is_needed, table, pairs, arrays))
    tables = Batch(table)
    shape = np.broadcast_shapes(Batch((table, pairs)).shape, is_needed.shape)
    count, needed = math.prod(shape), np.flatnonzero(np.broadcast_to(is_needed, shape))
    parts = [
        np.broadcast_to(part, shape + part.shape[len(shape) :]).reshape(count, *part.shape[len(shape) :])
        for part in (pairs.taken, pairs.ends, *arrays)
    ]
    own_counts = map(math.prod, tables.leaf_shapes)
    by_member = [*parts, *(leaf.reshape(own, -1) for leaf, own in zip(tables.leaves, own_counts, strict=True))]
    is_shared = len(needed) > 1 and all(map(_has_one_pattern, by_member))
    results = [aligned_empty((count, *own), dtype) for own, dtype in layout]
    for result in results if len(needed) < count else ():
        result[...] = 0
    step = max(1, _MOVES_AT_ONCE // tables.member_size())
    for first in range(0, 1 if is_shared else len(needed), step):
        members = needed[first : 1 if is_shared else first + step]
        index = np.unravel_index(members, shape or (1,))[: len(shape)]
        leaves = [
            np.broadcast_to(leaf, shape + leaf.shape[len(own) :])[index] if shape else leaf[None]
            for leaf, own in zip(tables.leaves, tables.leaf_shapes, strict=True)
        ]
        taken, ends, *given = (part[members] for part in parts)
        moves = _moves(tables.structure.unflatten(leaves), taken, ends.shape[-1])
        keep = (taken.reshape(*ends.shape, -1).any(-1) | ends).ravel()
        found = analyze(Graph(moves, ends.ravel()), keep, *(part.ravel() for part in given))
        for result, part in zip(results, jax.tree.leaves(found), strict=True):
            result[needed if is_shared else members] = part.reshape(len(members), *result.shape[1:])
    return [result.reshape(shape + result.shape[1:]) for result in results]


def _has_one_pattern(members: np.ndarray) -> bool:
    """Whether the members [N, ...] are equal, but for the sizes of positive floats."""

    def pattern(part: np.ndarray) -> np.ndarray:
        return part > 0 if part.dtype.kind == "f" else part

    first, step = pattern(members[0]), max(1, _ENTRIES_PER_COMPARISON // members[0].size)
    differing: list[int] = []

    def compare(task: int) -> None:
        if not differing and (pattern(members[task * step : (task + 1) * step]) != first).any():
            differing.append(task)

    on_all_cores(compare, -(-len(members) // step))
    return not differing


def _moves(table: Table, taken: np.ndarray, num_choices: int) -> Any:
    """The moves of a table with one batch axis, by its `taken` actions, merged into `num_choices` for each state."""
    import scipy.sparse

    count, num_states, num_actions = taken.shape
    member = np.arange(count, dtype=np.int32)[:, None]
    shape = (count * num_states * num_choices, count * num_states)

    def entries(rows: Any, is_taken: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        is_move = is_taken[..., None] & (rows.probability > 0)
        if rows.done is not None:
            is_move &= ~rows.done
        successor = rows.next_state if isinstance(rows, SparseTable) else np.arange(num_states, dtype=np.int32)
        successor = np.broadcast_to(successor + num_states * member[..., None, None], is_move.shape)
        return rows.probability[is_move], successor[is_move], is_move

    probability, successor, is_move = entries(table.short if isinstance(table, RaggedTable) else table, taken)
    starts = np.append(0, np.count_nonzero(is_move.reshape(shape[0], -1), axis=1).cumsum())
    moves = scipy.sparse.csr_array((probability, successor, starts), shape)
    for rows in table.long if isinstance(table, RaggedTable) else ():
        probability, successor, is_move = entries(rows.table, taken[member, rows.state, rows.action][..., None])
        pair = (member * num_states + rows.state) * num_choices + rows.action * (num_choices == num_actions)
        pair = np.broadcast_to(pair[..., None, None], is_move.shape)[is_move]
        moves = moves + scipy.sparse.csr_array((probability, (pair, successor)), shape)
    return moves
