"""Finds what is wrong with a concrete model, and says where."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from bellman_jax.core.inputs import AnyArray
from bellman_jax.core.processes import spans_processes, to_host
from bellman_jax.core.pytrees import Batch, Shape
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.functions.table import FunctionTable
from bellman_jax.models.member import SUM_TOLERANCE, Faults, Member, has_fault
from bellman_jax.models.remembered import with_known_mass
from bellman_jax.models.tables import DenseTable, RaggedTable, SparseTable

if TYPE_CHECKING:
    from bellman_jax.models.mdp import MDP

FLOAT64_ADVICE = 'use float64: call jax.config.update("jax_enable_x64", True), then build the model from float64 input'


def first(flags: Any) -> Shape:
    """The index of the first true entry."""
    flags = to_host(flags)
    return tuple(int(position) for position in np.unravel_index(flags.argmax(), flags.shape))


def member_prefix(index: Shape) -> str:
    """How a message names the batch member at `index`."""
    return f"batch member {index[0] if len(index) == 1 else index}: " if index else ""


def first_fault(faults: Faults, order: tuple[str, ...]) -> tuple[str, Shape] | None:
    """The kind and place of the first fault."""
    return next(((kind, first(faults[kind])) for kind in order if kind in faults and np.any(faults[kind])), None)


def _is_faulty(mdp: "MDP") -> jax.Array:
    return has_fault(Member(mdp).faults)


@jax.jit
def _faults(mdp: "MDP") -> Faults:
    return Member(mdp).faults


def check_model(mdp: "MDP", given: dict[str, AnyArray]) -> None:
    """Raises ValueError for an invalid model. `given` holds fields as they were before any cast."""
    if (faulty := to_host(over_batch(_is_faulty, with_known_mass(mdp)))).any():
        index = first(faulty)
        uncast = {
            name: np.broadcast_to(given[name], mdp.batch_shape + given[name].shape[-rank:])[index]
            for name, rank in (("reward", 2), ("next_state", 3))
            if name in given and not spans_processes(given[name])
        }
        raise ValueError(member_prefix(index) + str(describe_fault(Batch(mdp).member(index), uncast)))


def describe_fault(mdp: "MDP", uncast: dict[str, np.ndarray]) -> str | None:
    """What is wrong with an unbatched model, if anything."""
    match first_fault(_faults(mdp), ("discount", "row", "reward", "stuck", "start")):
        case "discount", _:
            return f"discount must lie in [0, 1]; got {float(mdp.discount) + float(mdp.discount_residual):.12g}"
        case "row" | "reward" as kind, (state, action) if isinstance(mdp.table, FunctionTable):
            return _describe_computed(mdp, mdp.table, kind, state, action)
        case "row", (state, action):
            return f"state {state}, action {action}: {_describe_row(mdp, state, action, uncast)}"
        case "reward", (state, action):
            return f"state {state}, action {action}: {_describe_reward(mdp, state, action, uncast)}"
        case "stuck", (state,):
            return f"state {state} has no allowed action; allow one, or mark the state as terminal"
        case "start", _:
            return f"start {describe_weights(to_host(mdp.given_start), 'state')}"
    return None


def describe_weights(weights: np.ndarray, entry: str) -> str:
    """Why `weights` is not a distribution."""
    if (illegal := ~(np.isfinite(weights) & (weights >= 0))).any():
        (position,) = first(illegal)
        cause = "negative" if weights[position] < 0 else "not finite"
        return f"has a probability that is {cause}: {weights[position]:.7g} for {entry} {position}"
    return f"has probabilities that sum to {weights.sum(dtype=np.float64):.7g}, not 1"


def _describe_computed(mdp: "MDP", table: FunctionTable, kind: str, state: int, column: int) -> str:
    place, action = table.dynamics.place(state, column)
    if (cause := table.dynamics.describe(state, action)) is not None:
        return place + cause
    if kind == "reward":
        return f"{place}: {_describe_stored_reward(mdp, state, column)}"
    cure = "Forbid the action with allowed=" + ("" if mdp.normalize else ", or pass normalize=True to rescale the rows")
    return f"{place}: the probabilities sum to {float(table.row_mass[state, column]):.7g}, not 1. {cure}"


def _row(mdp: "MDP", state: int, action: int) -> DenseTable | SparseTable:
    """The table's fields at one state and action, on the host."""
    table, place = mdp.table, (state, action)
    if isinstance(table, RaggedTable):
        long, table = table.long, table.short
        for rows in long:
            if (found := (to_host(rows.state) == state) & (to_host(rows.action) == action)).any():
                table, place = rows.table, (first(found)[0], 0)
    return jax.tree.map(lambda leaf: to_host(leaf[tuple(np.array(place)[:, None])])[0], table)


def _describe_row(mdp: "MDP", state: int, action: int, uncast: dict[str, np.ndarray]) -> str:
    row = _row(mdp, state, action)
    probability = np.asarray(row.probability)
    if isinstance(row, SparseTable) and (outside := (row.next_state < 0) | (row.next_state >= mdp.num_states)).any():
        successors = uncast["next_state"][state, action] if "next_state" in uncast else row.next_state
        return (
            f"next_state {successors[first(outside)]} is out of range or not a whole number; states are 0 to "
            f"{mdp.num_states - 1}. Pad short rows with any valid state and probability 0"
        )
    message = f"the row {describe_weights(probability, 'next state' if isinstance(row, DenseTable) else 'outcome')}"
    if not (np.isfinite(probability) & (probability >= 0)).all():
        return message
    if isinstance(mdp.table, DenseTable) and np.allclose(
        to_host(mdp.transitions.sum(0)), 1, rtol=0, atol=10 * SUM_TOLERANCE
    ):
        return f"{message}. The columns sum to 1: the layout is [S, A, next S], so pass transitions.swapaxes(-1, -3)"
    if not probability.any():
        return f"{message}. Forbid the action with mask=, or mark the state with terminal="
    return message if mdp.normalize else f"{message}. Pass normalize=True to rescale the rows"


def _describe_reward(mdp: "MDP", state: int, action: int, uncast: dict[str, np.ndarray]) -> str:
    noun, forbids = ("cost", "+inf") if mdp.minimize else ("reward", "-inf")
    stored = float(mdp.reward[state, action])
    given = float(uncast["reward"][state, action]) if "reward" in uncast else stored
    if np.isfinite(given) and not np.isfinite(stored):
        return (
            f"the {noun} {given:g} does not fit in {mdp.dtype}; forbid the action with {forbids}, or {FLOAT64_ADVICE}"
        )
    row = _row(mdp, state, action)
    if np.isfinite(stored) and row.outcome_reward is not None:
        outcome = first(~np.isfinite(np.asarray(row.outcome_reward)) & (row.probability > 0))
        return (
            f"outcome_reward is {row.outcome_reward[outcome]} for outcome {outcome[0]}; its expectation must be finite"
        )
    return _describe_stored_reward(mdp, state, action)


def _describe_stored_reward(mdp: "MDP", state: int, action: int) -> str:
    noun, forbids = ("cost", "+inf") if mdp.minimize else ("reward", "-inf")
    return f"the {noun} is {float(mdp.reward[state, action])}; it must be finite, or {forbids} to forbid the action"
