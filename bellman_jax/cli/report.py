"""A solution as rows: a table to read, CSV or JSON."""

import csv
import json
import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np

from bellman_jax.cli.terminal import printable
from bellman_jax.files.tables.spreadsheets import as_text
from bellman_jax.solvers.games import GameSolution
from bellman_jax.solvers.undiscounted.average_solution import AverageSolution

_ROWS_AT_ONCE = 1 << 14
_NUMBER = "{:.8g}"


class Column(NamedTuple):
    """Numbers, or indices that may have `names`. An index of -1 leaves its cell empty."""

    values: np.ndarray
    names: Sequence[str] | None = None

    def spelled(self, spell: Callable[[str], str]) -> "Column":
        """The column with each name spelled anew."""
        return self if self.names is None else Column(self.values, [*map(spell, self.names)])

    def cells(self, rows: slice) -> list[Any]:
        """Python's numbers, names or None."""
        values = self.values.flat[rows].tolist()
        if self.values.dtype.kind == "f":
            return [value + 0.0 for value in values]  # No negative zero.
        return [None if index < 0 else index if self.names is None else self.names[index] for index in values]


def columns_of(solution: Any, is_over: np.ndarray) -> dict[str, Column]:
    """One row for each member, time and state. No action is taken where `is_over` [..., S]."""
    batch, shape = solution.converged.shape, solution.action.shape
    is_by_time = len(shape) > len(batch) + 1
    columns = {}
    if batch:
        columns["member"] = Column(np.arange(math.prod(batch)).reshape(*batch, *[1] * (1 + is_by_time)))
    if is_by_time:
        columns["time"], is_over = Column(np.arange(shape[-2])[:, None]), is_over[..., None, :]
    columns["state"] = Column(np.arange(shape[-1]), solution.state_names)
    for name in ("gain", "bias") if isinstance(solution, AverageSolution) else ("value",):
        values = np.asarray(getattr(solution, name))
        columns[name] = Column(values[..., :-1, :] if is_by_time else values)

    is_game = isinstance(solution, GameSolution)
    is_at_once = is_game and solution.q.ndim > solution.policy.ndim
    for player in ("", "opponent_") if is_at_once else ("",):
        action = np.where(is_over, -1, getattr(solution, f"{player}action"))
        columns[f"{player}action"] = Column(action, solution.action_names)
        if is_at_once or (not is_game and solution.mixed_policy is not None):
            policy = np.where(is_over[..., None], 0, getattr(solution, f"{player}policy"))
            for index in range(policy.shape[-1]):
                name = str(index) if solution.action_names is None else solution.action_names[index]
                columns[f"{player}policy({name})"] = Column(policy[..., index])
    return {title: Column(np.broadcast_to(values, shape), names) for title, (values, names) in columns.items()}


def _blocks(columns: Sequence[Column]) -> Iterator[list[list[Any]]]:
    """The columns' cells, some rows at a time."""
    for first in range(0, columns[0].values.size, _ROWS_AT_ONCE):
        yield [column.cells(slice(first, first + _ROWS_AT_ONCE)) for column in columns]


def write_table(stream: TextIO, facts: dict[str, Any], columns: dict[str, Column]) -> None:
    """Lines of facts, then aligned columns."""
    for name, fact in facts.items():
        shown = f"{fact:.2g}" if name == "error_bound" else fact
        stream.write(f"{name.replace('_', ' '):<13}{printable(str(shown))}\n")
    stream.write("\n")
    titles, shown_columns = [*map(printable, columns)], [column.spelled(printable) for column in columns.values()]

    def texts() -> Iterator[list[list[str]]]:
        yield [[title] for title in titles]
        for block in _blocks(shown_columns):
            yield [
                ["-" if c is None else _NUMBER.format(c) if type(c) is float else str(c) for c in own] for own in block
            ]

    widths = np.max([[max(map(_width, own)) for own in block] for block in texts()], 0).tolist()
    for block in texts():
        padded = (
            [text.ljust(width + len(text) - _width(text)) for text in own]
            if column.names is not None
            else [text.rjust(width + len(text) - _width(text)) for text in own]
            for own, width, column in zip(block, widths, shown_columns, strict=True)
        )
        stream.writelines("  ".join(row).rstrip() + "\n" for row in zip(*padded, strict=True))


def _width(text: str) -> int:
    """The cells of a terminal that `text` fills."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def write_csv(stream: TextIO, facts: dict[str, Any], columns: dict[str, Column]) -> None:
    """The rows alone, with every digit."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(printable, columns))
    for block in _blocks([column.spelled(lambda name: as_text(printable(name))) for column in columns.values()]):
        writer.writerows(zip(*block, strict=True))


def write_json(stream: TextIO, facts: dict[str, Any], columns: dict[str, Column]) -> None:
    """An object of the facts and the `rows`. JSON has no infinity, so that is a string."""

    def finite(cell: Any) -> Any:
        return json.dumps(cell) if type(cell) is float and not math.isfinite(cell) else cell

    stream.write(json.dumps({name: finite(fact) for name, fact in facts.items()})[:-1] + ', "rows": [')
    for place, block in enumerate(_blocks([*columns.values()])):
        rows = [dict(zip(columns, map(finite, row), strict=True)) for row in zip(*block, strict=True)]
        stream.write(", " * bool(place) + json.dumps(rows)[1:-1])
    stream.write("]}\n")


WRITERS = {"table": write_table, "csv": write_csv, "json": write_json}
