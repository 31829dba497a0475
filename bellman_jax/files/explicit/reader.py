"""Reads a model from the explicit files of PRISM or Storm."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from bellman_jax.convert.transitions import Transitions
from bellman_jax.files.explicit.state_files import read_state_labels, read_state_names
from bellman_jax.files.explicit.words import Lines, as_indices
from bellman_jax.files.faults import at_lines, in_file, quoted, refuse
from bellman_jax.files.rows import Request, check_size, model_of_rows, too_many_pairs
from bellman_jax.files.text import Cells, as_numbers
from bellman_jax.models.mdp import MDP
from bellman_jax.models.names import Names
from bellman_jax.models.pairs import MOST_PAIRS

REWARD_SUFFIXES = (".srew", ".trew", ".rews", ".rewt", ".rew", ".state.rew", ".trans.rew")
# Labels become actions unless that makes a large model this many times wider.
_MOST_WIDENING, _SMALL_MODEL = 4, 10**6


class _Header(NamedTuple):
    """What the first line says. PRISM's gives `counts` of states, maybe choices, and rows. Storm's gives none."""

    line: int
    has_choices: bool
    counts: tuple[int, ...]

    def layout(self, amount: str) -> list[str]:
        return ["state", *["choice"] * self.has_choices, "next state", amount]


def companions(path: Path, suffixes: Sequence[str] = (".lab", ".sta", *REWARD_SUFFIXES)) -> list[Path]:
    """The files beside `path` that are read with it unless others are named."""
    return [file for suffix in suffixes if (file := path.with_suffix(suffix)).is_file()]


def read_explicit(path: Path, request: Request, rewards: Sequence[Path] | None, labels: Path | None) -> MDP:
    """The model of a .tra file, which starts in the states that have the label "init"."""
    lines = Lines(path, request.encoding)
    header = _read_header(lines)
    with at_lines(lines.line_of):
        lines.expect(header.layout("probability"), optional=1)
        state, choice, next_state, probability = _read_rows(lines, header, "probability")
        rows = Transitions(state, choice, next_state, probability, np.zeros(len(lines)), np.zeros(len(lines), bool))
        num_states = header.counts[0] if header.counts else int(max(state.max(), next_state.max())) + 1
        shape = (num_states, int(choice.max()) + 1)
        if header.counts and (cause := too_many_pairs(num_states, 1, len(lines))):
            raise ValueError(f"line {header.line}: {cause}")
        check_size(rows, shape)
        _check_choices(rows, shape, header)
        action, action_names = _actions(rows, shape, lines.column(4)) if header.has_choices else (choice, None)

    by_state, by_row = np.zeros(num_states), rows.reward
    for file in companions(path, REWARD_SUFFIXES) if rewards is None else rewards:
        _add_rewards(file, request.encoding, header, rows, by_state, by_row)
    rows, action_names = _with_loops(rows._replace(action=action, reward=by_row), num_states, action_names)
    rows = rows._replace(reward=rows.reward + by_state[rows.state])

    start = state_names = None
    for file in companions(path, [".lab"]) if labels is None else [labels]:
        is_first = read_state_labels(file, num_states, request.encoding).get("init")
        start = None if is_first is None or not is_first.any() else is_first / is_first.sum()
    for file in companions(path, [".sta"]):
        state_names = read_state_names(file, num_states, request.encoding)
    shape = (num_states, int(rows.action.max()) + 1)
    with at_lines(lambda row: lines.line_of(row) if row < len(lines) else header.line):
        return model_of_rows(rows, shape, Names.of(state_names, action_names, shape), request, start)


def _read_header(lines: Lines) -> _Header:
    for number, comment in lines.comments[:1]:
        if (kind := re.fullmatch(r"# Transitions \((\w{1,20})\)", comment)) and kind[1] not in ("DTMC", "MDP"):
            raise ValueError(f"line {number}: the model is a {kind[1]}; only a DTMC or an MDP can be read")
    number, text = lines.pop()
    if text.lower() in ("dtmc", "mdp"):
        header = _Header(number, text.lower() == "mdp", ())
    elif len(counts := _counts(text)) in (2, 3):
        header = _Header(number, len(counts) == 3, counts)
        _check_count(number, counts[-1], len(lines), "transitions")
    else:
        raise ValueError(
            f'line {number}: expected "mdp" or "dtmc", as Storm writes, or the numbers of states, choices and '
            f"transitions, as PRISM does; got {quoted(text)}"
        )
    if not len(lines):
        raise ValueError(f"line {number}: the header has no transitions below it")
    return header


def _counts(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split())) if re.fullmatch(r"[0-9]{1,30}(\s+[0-9]{1,30}){1,2}", text) else ()


def _check_count(line: int, claimed: int, found: int, what: str) -> None:
    if claimed != found:
        raise ValueError(f"line {line}: the header claims {claimed:,} {what}, and there are {found:,}")


def _read_rows(lines: Lines, header: _Header, amount: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    limit = min(header.counts[0], MOST_PAIRS) if header.counts else MOST_PAIRS
    state = as_indices(lines.column(0), "state", limit)
    choice = as_indices(lines.column(1), "choice", MOST_PAIRS) if header.has_choices else np.zeros_like(state)
    next_state = as_indices(lines.column(1 + header.has_choices), "next state", limit)
    return state, choice, next_state, as_numbers(lines.column(2 + header.has_choices), amount)


def _check_choices(rows: Transitions, shape: tuple[int, int], header: _Header) -> None:
    is_listed = np.zeros(shape, bool)
    is_listed[rows.state, rows.action] = True
    refuse(
        ~is_listed[rows.state, np.maximum(rows.action - 1, 0)],
        lambda row: f"state {rows.state[row]} has choice {rows.action[row]}, but no choice {rows.action[row] - 1}",
    )
    if len(header.counts) == 3:
        _check_count(header.line, header.counts[1], int(is_listed.sum()), "choices")


def _actions(rows: Transitions, shape: tuple[int, int], labels: Cells) -> tuple[np.ndarray, list[str] | None]:
    """Each row's action, and the actions' names: the choices' labels, if they tell each state's choices apart."""
    if labels.null_count == len(labels):
        return rows.action, None
    labels = pc.coalesce(labels, pc.binary_join_element_wise("choice ", pc.cast(rows.action, "string"), ""))
    encoded = labels.dictionary_encode()
    action, names = np.asarray(encoded.indices), encoded.dictionary
    of_choice = np.full(shape, -1, np.int32)
    of_choice[rows.state[::-1], rows.action[::-1]] = action[::-1]
    refuse(
        of_choice[rows.state, rows.action] != action,
        lambda row: f"the label {quoted(labels[row])} differs from that of other rows of this choice",
    )
    in_order = np.sort(of_choice, 1)
    is_repeated = ((in_order[:, 1:] == in_order[:, :-1]) & (in_order[:, 1:] >= 0)).any()
    is_too_wide = len(names) > _MOST_WIDENING * shape[1] and shape[0] * len(names) > _SMALL_MODEL
    return (rows.action, None) if is_repeated or is_too_wide else (action, names.to_pylist())


def _add_rewards(
    path: Path, encoding: str | None, header: _Header, rows: Transitions, by_state: np.ndarray, by_row: np.ndarray
) -> None:
    """Adds a file of rewards, of states or of transitions, to those so far."""
    with in_file(path):
        lines = Lines(path, encoding)
        if header.counts:
            number, text = lines.pop()
            if not (counts := _counts(text)):
                raise ValueError(f"line {number}: expected the numbers of states and of rewards; got {quoted(text)}")
            _check_count(number, counts[0], len(by_state), "states")
            _check_count(number, counts[-1], len(lines), "rewards")
            if not len(lines):
                return
        elif not len(lines):
            raise ValueError("the file is empty")
        with at_lines(lines.line_of):
            is_by_state = lines.lengths[0] == 2
            lines.expect(["state", "reward"] if is_by_state else header.layout("reward"))
            if is_by_state:
                place = as_indices(lines.column(0), "state", len(by_state))
                reward, count, spread = as_numbers(lines.column(1), "reward"), len(by_state), np.arange(len(by_state))
            else:
                *listed, reward = _read_rows(lines, header, "reward")
                place, count, spread = _find(listed, rows, len(by_state))
            refuse(~np.isfinite(reward), lambda row: f"the reward is {reward[row]}; it must be finite")
            last = np.zeros(count, int)
            last[place] = np.arange(len(place))
            refuse(
                last[place] != np.arange(len(place)),
                lambda row: f"line {lines.line_of(last[place[row]])} gives this reward again",
            )
    (by_state if is_by_state else by_row)[:] += np.bincount(place, reward, count)[spread]


def _find(listed: Sequence[np.ndarray], rows: Transitions, num_states: int) -> tuple[np.ndarray, int, np.ndarray]:
    """Numbers the distinct transitions. Returns the numbers of the `listed` ones, the count, and those of `rows`."""
    shape = (num_states, int(rows.action.max()) + 1, num_states)
    known, of_row = np.unique(np.ravel_multi_index(rows[:3], shape), return_inverse=True)
    wanted = np.ravel_multi_index(listed, shape, mode="clip")
    place = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
    is_outside = np.any([index >= size for index, size in zip(listed, shape, strict=True)], 0)
    refuse(is_outside | (known[place] != wanted), lambda _: "the model has no such transition")
    return place, len(known), of_row


def _with_loops(rows: Transitions, num_states: int, names: list[str] | None) -> tuple[Transitions, list[str] | None]:
    """`rows` and the actions' `names`, with a loop in each state that has no row, as both tools add one."""
    stuck = np.flatnonzero(np.bincount(rows.state, minlength=num_states) == 0)
    if not stuck.size:
        return rows, names
    names = names and [*dict.fromkeys([*names, "choice 0"])]
    action = np.full(len(stuck), names.index("choice 0") if names else 0)
    loops = (stuck, action, stuck, np.ones(len(stuck)), np.zeros(len(stuck)), np.zeros(len(stuck), bool))
    return Transitions(*map(np.append, rows, loops)), names
