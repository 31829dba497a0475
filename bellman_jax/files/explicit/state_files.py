"""The labels and the variables of states, in PRISM's and Storm's explicit files."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellman_jax.core import memory
from bellman_jax.files.explicit.words import Lines, as_indices
from bellman_jax.files.faults import at_lines, in_file, quoted, refuse
from bellman_jax.files.text import matches

_DECLARED = r'([0-9]+)="([^"]+)"'
_MOST_FLAGS = 10**9


def read_state_labels(path: Path, num_states: int, encoding: str | None) -> dict[str, np.ndarray]:
    """The [S] flags of each label in a .lab file."""
    with in_file(path):
        lines = Lines(path, encoding)
        keys, names = _declarations(lines)
        if len(names) * num_states > _MOST_FLAGS:
            raise ValueError(f"{len(names):,} labels of {num_states:,} states are above the limit of 10^9 flags")
        memory.require(len(names) * num_states, f"the labels of {path}", "keep only those that you need")
        with at_lines(lines.line_of):
            state = as_indices(pc.utf8_rtrim(lines.column(0), ":"), "state", num_states)
        row, words = lines.after_first()
        with at_lines(lambda word: lines.line_of(row[word])):
            label = np.asarray(pc.index_in(words, pa.array(keys, pa.string())).fill_null(-1))
            refuse(label < 0, lambda word: f"the label {quoted(words[word])} is not declared")
    flags = np.zeros((len(names), num_states), bool)
    flags[label, state[row]] = True
    return dict(zip(names, flags, strict=True))


def _declarations(lines: Lines) -> tuple[list[str], list[str]]:
    """Pops the declarations, and returns the words by which rows give each label, and the labels' names."""
    marks = {text.upper(): number for number, text in reversed(lines.comments)}
    if "#DECLARATION" in marks:
        if "#END" not in marks:
            raise ValueError(f"line {marks['#DECLARATION']}: #DECLARATION has no #END")
        number, names = marks["#DECLARATION"], []
        while len(lines) and lines.line_of(0) < marks["#END"]:
            names += lines.pop()[1].split()
        keys = names
    else:
        number, text = lines.pop()
        if re.sub(_DECLARED, "", text).strip():
            raise ValueError(
                f'line {number}: expected labels such as 0="init" 1="goal", or #DECLARATION; got {quoted(text)}'
            )
        keys, names = map(list, zip(*re.findall(_DECLARED, text), strict=True))
    if len(set(keys)) < len(keys) or len(set(names)) < len(names):
        raise ValueError(f"line {number}: a label is declared twice")
    return keys, names


def read_state_names(path: Path, num_states: int, encoding: str | None) -> list[str]:
    """A name such as "x=1, y=0" for each state in a .sta file."""
    with in_file(path):
        lines = Lines(path, encoding)
        number, text = lines.pop()
        if not re.fullmatch(r"\(\w+(,\w+)*\)", text):
            raise ValueError(f"line {number}: expected variables such as (x,y); got {quoted(text)}")
        variables = text[1:-1].split(",")
        if len(lines) != num_states:
            raise ValueError(f"it lists {len(lines):,} states, and the model has {num_states:,}")
        memory.require(2 * len(text) * num_states, f"the names in {path}", "move that file away")
        with at_lines(lines.line_of):
            is_right = matches(lines.text, r"[0-9]+:\([^()]*\)")
            refuse(
                ~is_right | (np.asarray(pc.count_substring(lines.text, ",")) != len(variables) - 1),
                lambda row: f"expected a state and its values of {quoted(text)}; got {quoted(lines.text[row])}",
            )
            parts = pc.extract_regex(lines.text, r"(?P<state>[0-9]+):\((?P<values>.*)\)")
            state = as_indices(parts.field("state"), "state", num_states)
            refuse(state != np.arange(num_states), lambda row: f"expected state {row}; got state {state[row]}")
            seen = np.asarray(parts.field("values").dictionary_encode().indices)
            refuse(seen != state, lambda row: f"state {row} has the same values as state {seen[row]}")
    template = ", ".join(f"{variable}={{}}" for variable in variables)
    return [template.format(*values.split(",")) for values in parts.field("values").to_pylist()]
