"""Reads a model from a table of transitions."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellman_jax.convert.transitions import Transitions
from bellman_jax.files.faults import RowError, at_lines, quoted, refuse
from bellman_jax.files.rows import Request, check_size, model_of_rows
from bellman_jax.files.tables.labels import BLANK, read_labels
from bellman_jax.files.tables.sheet import Sheet
from bellman_jax.files.text import Cells, any_number, as_numbers, matches, read_utf8
from bellman_jax.models.mdp import MDP
from bellman_jax.models.names import Names

_TITLES = {
    title: column
    for column, titles in {
        "state": "state idstatefrom statefrom fromstate from currentstate",
        "action": "action idaction",
        "next_state": "nextstate idstateto stateto tostate to",
        "probability": "probability prob",
        "reward": "reward rewards",
        "cost": "cost costs",
        "done": "done isdone terminated terminal isterminal",
    }.items()
    for title in titles.split()
}
_REQUIRED = (("state",), ("action",), ("next_state",), ("probability",), ("reward", "cost"))
_STATES, _AMOUNTS = ("state", "next_state"), ("probability", "reward", "cost")
_TRUE, _FALSE = r"(?i:true|yes|1(?:[.,]0*)?)", r"(?i:false|no|0(?:[.,]0*)?|)"
# A thousand and more with one decimal mark, and about one with the other.
_AMBIGUOUS = r"[+−-]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:\D.*)?"


def read_csv(path: Path, request: Request, decimal: str | None, as_names: bool) -> MDP:
    """The model of the table in `path`."""
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ","; got {decimal!r}')
    sheet = Sheet(read_utf8(path, request.encoding), _TITLES, _REQUIRED)
    if {"reward", "cost"} <= sheet.first_row.keys():
        raise ValueError("the header has both a reward and a cost; keep one of the two columns")
    paid = "cost" if "cost" in sheet.first_row else "reward"
    request = dataclasses.replace(request, minimize=request.minimize or paid == "cost")

    with at_lines(sheet.line_of):
        columns, decimal = _read_columns(sheet, decimal, as_names)
        states = read_labels({column: columns[column] for column in _STATES}, decimal, as_names)
        actions = read_labels({"action": columns["action"]}, decimal, as_names)
        for column, index in zip(_STATES, states.columns, strict=True):
            if index.min() == BLANK:
                raise RowError(int(index.argmin()), f"the {column} is missing")
        rows = Transitions(
            states.columns[0],
            actions.columns[0],
            states.columns[1],
            as_numbers(columns["probability"], "probability", decimal),
            as_numbers(columns[paid], paid, decimal),
            _as_flags(columns["done"]) if "done" in columns else np.zeros(len(columns["state"]), bool),
        )
        shape = (states.size, actions.size)
        is_numbered = states.names is None or actions.names is None
        check_size(rows, shape, "; if the numbers are only labels, pass names=True" * is_numbered)
        kept = _rows_with_actions(rows)
    names = Names(states.names, actions.names) if states.names or actions.names else None
    with at_lines(lambda row: sheet.line_of(row if kept is None else kept[row])):
        return model_of_rows(rows if kept is None else rows.take(kept), shape, names, request)


def _read_columns(sheet: Sheet, decimal: str | None, as_names: bool) -> tuple[dict[str, Cells], str]:
    """The columns and their decimal mark. Those of a plain file come as numbers at once."""
    first = sheet.first_row
    if (mark := decimal or _first_decimal_mark(sheet)) is not None:
        types = {column: pa.float64() for column in _AMOUNTS if column in first}
        for group in (_STATES, ("action",)):
            if not as_names and all(re.fullmatch("[0-9]+", first[column]) for column in group):
                types |= dict.fromkeys(group, pa.int32())
        if (columns := sheet.typed(types, mark)) is not None:
            return columns, mark
    columns = sheet.text()
    amounts = {column: pc.utf8_trim_whitespace(columns[column]) for column in _AMOUNTS if column in columns}
    return columns | amounts, decimal or _decimal_mark(amounts, sheet.separator)


def _first_decimal_mark(sheet: Sheet) -> str | None:
    """The mark that the file has if all its numbers are plain, where the separator or the first row tells."""
    if shown := re.fullmatch("0([.,])[0-9]+", sheet.first_row["probability"]):
        return shown[1]
    return None if sheet.separator == ";" else "."


def _decimal_mark(amounts: dict[str, Cells], separator: str) -> str:
    """The mark of the first cell that can be read in one way only."""
    cells = pa.chunked_array([chunk for column in amounts.values() for chunk in column.chunks])
    for sample in (cells[:1000], cells):
        with_point, with_comma = (matches(sample, any_number(mark)) for mark in ".,")
        if (telling := with_point != with_comma).any():
            return "." if with_point[telling.argmax()] else ","
    for column, own in amounts.items():
        is_unclear = matches(own, _AMBIGUOUS if separator == ";" else _AMBIGUOUS.replace("[.,]", ","))
        if is_unclear.any():
            raise RowError(
                row := int(is_unclear.argmax()),
                f"the {column} {quoted(own[row])} may have a decimal mark or a mark between thousands; "
                'pass decimal="." or decimal=","',
            )
    return "."


def _as_flags(cells: Cells) -> np.ndarray:
    encoded = pc.utf8_trim_whitespace(cells).combine_chunks().dictionary_encode()
    is_true, is_false = (matches(encoded.dictionary, words)[encoded.indices] for words in (_TRUE, _FALSE))
    refuse(~(is_true | is_false), lambda row: f"done must be true, false, 1 or 0; got {quoted(cells[row])}")
    return is_true


def _rows_with_actions(rows: Transitions) -> np.ndarray | None:
    """The other rows, if there are any without an action. Those only give a terminal state its place."""
    if rows.action.min() != BLANK:
        return None
    has_action = rows.action != BLANK
    rests = (rows.next_state == rows.state) & (rows.probability == 1) & (rows.reward == 0)
    refuse(~has_action & (~rests | np.isin(rows.state, rows.state[has_action])), lambda _: "the action is missing")
    return np.flatnonzero(has_action)
