"""A model as a flat list of transitions on the host: the form that other tools and files have in common."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bellman_jax.core.host import on_all_cores
from bellman_jax.core.pytrees import is_concrete
from bellman_jax.models.lean import NO_ROOM, LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.models.pairs import lay_out
from bellman_jax.models.tables import DenseTable, RaggedTable

# Up to this many entries, padding costs less than compiling for long rows does.
_SMALL_TABLE = 1 << 12
_WORTH_THREADS = 1 << 17


class Transitions(NamedTuple):
    """N outcomes, each a row of these [N] fields. Rows that repeat a state, action and next state stay separate."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    done: np.ndarray

    def take(self, index: np.ndarray) -> "Transitions":
        """The rows at `index`."""
        if len(index) < _WORTH_THREADS:
            return Transitions(*(field[index] for field in self))
        fields = list(self)

        def gather(place: int) -> None:
            fields[place] = fields[place][index]

        on_all_cores(gather, len(fields))
        return Transitions(*fields)

    def by_pair(self, num_states: int, num_actions: int) -> tuple["Transitions", np.ndarray, np.ndarray]:
        """The rows in order of state and action, with the [S, A] place of each pair's first row, and their number."""
        pair = self.state.astype(np.int64, copy=False) * num_actions + self.action
        rows = self if (pair[1:] >= pair[:-1]).all() else self.take(_stable_order(pair))
        lengths = np.bincount(pair, minlength=num_states * num_actions)
        return rows, (np.cumsum(lengths) - lengths).reshape(num_states, -1), lengths.reshape(num_states, -1)


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable `argsort` of fewer than 2**32 keys below 2**31. Sorting values is several times faster."""
    return np.sort((keys << 32) | np.arange(len(keys))) & 0xFFFFFFFF


def fields_of_transitions(
    rows: Transitions, first: np.ndarray, lengths: np.ndarray, dtype: np.dtype
) -> tuple[dict[str, Any], RaggedTable | None]:
    """The table, rewards and mask for rows that `by_pair` has placed. A pair without rows is forbidden."""
    entries = {"next_state": rows.next_state, "probability": rows.probability}
    is_listed = lengths > 0
    reward = np.zeros(lengths.shape)
    reward[is_listed] = rows.reward[first[is_listed]]
    if not np.array_equal(np.repeat(reward.ravel(), lengths.ravel()), rows.reward):
        reward[...], entries["outcome_reward"] = 0, rows.reward
    if rows.done.any():
        entries["done"] = rows.done
    table, ragged = lay_out(entries, first, lengths, dtype, _SMALL_TABLE)
    return table | {"reward": reward, "mask": None if is_listed.all() else is_listed}, ragged


def as_table(mdp: MDP, use: str) -> MDP:
    """`mdp` with its outcomes in a table, even if it comes from functions. `use` names what needs one."""
    if isinstance(mdp, LeanMDP):
        raise ValueError(f"{use} {NO_ROOM}")
    if not isinstance(mdp, MDP):
        raise TypeError(f"{use} needs an MDP; got {type(mdp).__name__}")
    return mdp.with_events()


def as_one_table(mdp: MDP, use: str, may_be_traced: bool = False) -> MDP:
    """`as_table` for a single model."""
    if not (may_be_traced or is_concrete(mdp)):
        raise TypeError(f"{use} needs concrete arrays; call it outside jit, vmap and grad")
    if isinstance(mdp, MDP) and mdp.batch_shape:
        raise ValueError(f"{use} needs a single model; got a batch of shape {mdp.batch_shape}")
    return as_table(mdp, use)


def list_transitions(mdp: MDP) -> Transitions:
    """The possible outcomes of the allowed actions of a model from `as_one_table`.

    Terminal states have none. Probabilities are as given, unless the model asks for them to be normalised.
    `reward` is all that an outcome pays.
    """
    mdp = jax.tree.map(np.asarray, mdp)
    forbidding = np.inf if mdp.minimize else -np.inf
    is_used = mdp.reward != forbidding
    if mdp.mask is not None:
        is_used &= mdp.mask
    if mdp.terminal is not None:
        is_used &= ~mdp.terminal[:, None]
    short, long = (mdp.table.short, mdp.table.long) if isinstance(mdp.table, RaggedTable) else (mdp.table, ())
    blocks: list[Any] = [
        (*np.indices(is_used.shape).reshape(2, -1), short),
        *((b.state, b.action, b.table) for b in long),
    ]
    parts = []
    for state, action, table in blocks:
        is_possible = is_used[state, action, None] & (table.probability.reshape(len(state), -1) > 0)
        place = np.flatnonzero(is_possible)
        row, column = np.divmod(place, table.width)
        state, action = state[row], action[row]
        probability, reward = table.probability.ravel()[place].astype(float), mdp.reward[state, action].astype(float)
        if mdp.normalize:
            probability /= np.bincount(row, probability)[row]
        if table.outcome_reward is not None:
            reward += table.outcome_reward.ravel()[place]
        next_state = column if isinstance(table, DenseTable) else table.next_state.ravel()[place]
        done = np.zeros(len(place), bool) if table.done is None else table.done.ravel()[place]
        parts.append(Transitions(state, action, next_state, probability, reward, done))
    rows = Transitions(*map(np.concatenate, zip(*parts, strict=True)))
    # One infinite outcome forbids its whole action.
    is_used[rows.state[rows.reward == forbidding], rows.action[rows.reward == forbidding]] = False
    return rows.take(is_used[rows.state, rows.action])
