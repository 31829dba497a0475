"""Models and games as the named arrays of an .npz file. These names are the format: they never change."""

from typing import Any

import jax
import numpy as np

from bellman_jax.convert.transitions import as_table
from bellman_jax.core.inputs import as_indices, to_device
from bellman_jax.core.pytrees import Shape
from bellman_jax.files.npz.archive import Archive
from bellman_jax.models.game import MarkovGame
from bellman_jax.models.mdp import MDP, build, exact_discount
from bellman_jax.models.names import Named, Names
from bellman_jax.models.pairs import sparse_table
from bellman_jax.models.tables import DenseTable, LongRows, RaggedTable, SparseTable

Stored = tuple[dict[str, Any], dict[str, Any]]

_OUTCOMES = {"next_state": "i", "probability": "f", "outcome_reward": "f", "done": "b"}


def stored_names(thing: Named) -> dict[str, Any]:
    """The header's entries for names."""
    return {"state_names": thing.state_names, "action_names": thing.action_names}


def read_names(archive: Archive, shape: Shape) -> Names | None:
    """The names of a model or a solution of `shape` (S, A)."""
    names = [archive.setting(entry, list, required=False) for entry in ("state_names", "action_names")]
    if not all(isinstance(name, str) for own in names for name in own or ()):
        raise ValueError("the header's names must be strings")
    return Names.of(names[0], names[1], shape)


def store_model(model: MDP | MarkovGame) -> Stored:
    """The header and the arrays of a model or a game."""
    mdp = as_table(model.joint if isinstance(model, MarkovGame) else model, "save")
    header = {"kind": "mdp", "minimize": mdp.minimize, "normalize": mdp.normalize} | stored_names(mdp)
    arrays = {
        "reward": np.broadcast_to(mdp.reward, (*model.batch_shape, mdp.num_states, mdp.num_actions)),
        "discount": exact_discount(mdp),
        "mask": mdp.mask,
        "terminal": mdp.terminal,
        "start": mdp.given_start,
    }
    table: Any = mdp.table
    if isinstance(table, RaggedTable):
        for block, rows in enumerate(table.long):
            arrays |= {f"long{block}_state": rows.state, f"long{block}_action": rows.action}
            for name, field in _outcomes(rows.table).items():
                arrays[f"long{block}_{name}"] = None if field is None else np.asarray(field)[..., 0, :]
        table = table.short
    if isinstance(table, DenseTable):
        arrays |= {"transitions": table.probability, "outcome_reward": table.outcome_reward, "done": table.done}
    else:
        arrays |= _outcomes(table)
    if isinstance(model, MarkovGame):
        header["kind"] = "game"
        if model.opponent_turn is not None:
            arrays["opponent_turn"] = model.opponent_turn
        else:
            header["num_opponent_actions"] = model.num_opponent_actions
            arrays |= {"mask": model.mask, "opponent_mask": model.opponent_mask}
    return header, arrays


def _outcomes(table: SparseTable) -> dict[str, Any]:
    return {name: getattr(table, name) for name in _OUTCOMES}


def read_model(archive: Archive, discount: Any, dtype: np.dtype | None) -> MDP | MarkovGame:
    """The model or the game in `archive`. A `discount` or a `dtype` that is given replaces its own."""
    batch = archive.shape("reward")[:-2]
    fields = {"reward": archive.take("reward", "f", "SA", batch)}
    shape = fields["reward"].shape[-2:]
    dtype = jax.dtypes.canonicalize_dtype(fields["reward"].dtype) if dtype is None else dtype
    is_game = archive.setting("kind", str) == "game"
    is_at_once = is_game and "opponent_turn" not in archive

    def take(name: str, kind: str, axes: str, required: bool = False) -> Any:
        return archive.take(name, kind, axes, batch, required=required, shared=True)

    fields |= {"discount": take("discount", "f", "", True), "terminal": take("terminal", "b", "S")}
    fields |= {"start": take("start", "f", "S"), "mask": None if is_at_once else take("mask", "b", "SA")}
    players = [take("mask", "b", "Sa"), take("opponent_mask", "b", "Sb")] if is_at_once else []
    turn = take("opponent_turn", "b", "S") if is_game else None
    ragged = None
    if "transitions" in archive:
        kinds = {"transitions": "f", "outcome_reward": "f", "done": "b"}
        fields |= {name: take(name, kind, "SAS") for name, kind in kinds.items()}
    else:
        short = {
            name: take(name, kind, "SAK", name in ("next_state", "probability")) for name, kind in _OUTCOMES.items()
        }
        if "long0_state" in archive:
            ragged = _read_ragged(
                archive, {name: part for name, part in short.items() if part is not None}, batch, dtype
            )
        else:
            fields |= short
    archive.finish()

    if discount is not None:
        fields["discount"] = discount
    flags = {name: archive.setting(name, bool) for name in ("minimize", "normalize")}
    mdp = build(fields, ragged, dtype, **flags, names=read_names(archive, shape), check=not is_at_once)
    if not is_at_once:
        return mdp if turn is None else MarkovGame.turn_based(mdp, turn)
    columns = archive.setting("num_opponent_actions", int)
    if columns < 1 or shape[1] % columns or ragged is not None:
        raise ValueError(f"the table does not fit a game in which the opponent has {columns} actions")
    # This checks the game, and finds which pairs of actions are allowed.
    return MarkovGame(mdp, None, None, None, columns).replace(mask=players[0], opponent_mask=players[1])


def _read_ragged(archive: Archive, short: dict[str, np.ndarray], batch: Shape, dtype: np.dtype) -> RaggedTable:
    num_states, num_actions = short["probability"].shape[-3:-1]

    def table(fields: dict[str, np.ndarray]) -> SparseTable:
        if not fields["probability"].size or any(
            field.shape[-3:] != fields["probability"].shape[-3:] for field in fields.values()
        ):
            raise ValueError("the arrays of a block of long rows must have one shape, with no empty axis")
        return sparse_table(fields | {"next_state": np.asarray(as_indices(fields["next_state"], num_states))}, dtype)

    # A row stands either in the table or in one block.
    is_taken = np.broadcast_to((short["probability"] != 0).any(-1), (*batch, num_states, num_actions))
    uses = is_taken.reshape(-1, num_states * num_actions).astype(np.int32)
    long: list[LongRows] = []
    while f"long{len(long)}_state" in archive:
        prefix = f"long{len(long)}_"
        state, action = (archive.take(prefix + name, "i", "r", batch, shared=True) for name in ("state", "action"))
        fields = {
            name: archive.take(prefix + name, _OUTCOMES[name], "rk", batch, shared=True)[..., None, :] for name in short
        }
        rows = table(fields)
        if not state.shape[-1] == action.shape[-1] == rows.probability.shape[-3]:
            raise ValueError(f"{prefix}state and {prefix}action must have one entry for each long row")
        if state.min() < 0 or state.max() >= num_states or action.min() < 0 or action.max() >= num_actions:
            raise ValueError(f"{prefix}state or {prefix}action is out of range")
        pair = np.broadcast_to(state.astype(int) * num_actions + action, (*batch, state.shape[-1]))
        np.add.at(uses, (np.arange(len(uses))[:, None], pair.reshape(len(uses), -1)), 1)
        long.append(LongRows(to_device(state, np.int32), to_device(action, np.int32), rows))
    if uses.max(initial=0) > 1:
        raise ValueError("a long row is listed twice, or stands in the table too")
    return RaggedTable(table(short), tuple(long))
