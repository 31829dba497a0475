"""Finds the table in a file as a spreadsheet saves it, and reads its columns."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bellman_jax.files.faults import quoted
from bellman_jax.files.text import Cells, decode

_SEPARATORS = ",;\t|"
_NUMERIC = re.compile(r"[+−-]?[.,]?\d[\d.,eE%/+\s-]*|[+-]?inf")
_TITLE_LINES, _HEAD_BYTES = 100, 1 << 16


class Sheet:
    """A table under a header. Rows are counted from 0, without the blank ones.

    `titles` gives the column that each title stands for, in lower case and without punctuation. The header is the
    first line with a title for every one of the `required` choices of columns.

    Attributes:
        separator: what stands between cells.
        first_row: the first row's cell in each column that was found.
    """

    def __init__(self, data: pa.Buffer, titles: Mapping[str, str], required: Sequence[Sequence[str]]) -> None:
        self._data = data
        lines = data[:_HEAD_BYTES].to_pybytes().splitlines(keepends=True)[:_TITLE_LINES]
        self._header_line, self.separator, header = self._find_header(lines, titles, required)
        self._body = data[sum(map(len, lines[: self._header_line])) :]
        self._places: dict[str, int] = {}
        for place, title in enumerate(header):
            if (column := titles.get(_plain(title))) and self._places.setdefault(column, place) != place:
                both = f"{quoted(header[self._places[column]])} and {quoted(title)}"
                raise ValueError(f"line {self._header_line}: the columns {both} both give the {column}")
        self._titled = len(header)
        self._refuse_rows_above(lines[: self._header_line - 1])
        line, cells = next(self._records(), (0, None))
        if cells is None:
            raise ValueError(f"line {self._header_line}: the header has no rows below it")
        # Rows may end with more or fewer empty cells than the header.
        self._width = len(cells) if len(cells) > max(self._places.values()) else len(header)
        self._check_length(line, cells)
        self.first_row = {column: cells[place].strip() for column, place in self._places.items()}

    def _find_header(
        self, lines: list[bytes], titles: Mapping[str, str], required: Sequence[Sequence[str]]
    ) -> tuple[int, str, list[str]]:
        needed, closest = [" or ".join(choices) for choices in required], None
        for (number, line), separator in itertools.product(enumerate(lines, 1), _SEPARATORS):
            cells = _cells(line, separator)
            found = {titles.get(_plain(cell)) for cell in cells}
            missing = [name for name, choices in zip(needed, required, strict=True) if found.isdisjoint(choices)]
            if not missing:
                return number, separator, cells
            if len(missing) < (len(needed) if closest is None else len(closest[1])):
                closest = number, missing
        if not decode(self._data).strip():
            raise ValueError("the file is empty")
        problem = "line 1: no header" if closest is None else f"line {closest[0]}: no column {', '.join(closest[1])}"
        raise ValueError(
            f"{problem}. A header names the columns {', '.join(needed)}, with commas, semicolons or tabs between them"
        )

    def _refuse_rows_above(self, lines: list[bytes]) -> None:
        """Sorting a sheet can move its header down, and the rows above it are no title."""
        for number, line in enumerate(lines, 1):
            cells = _cells(line, self.separator) + [""] * self._titled
            own = [cells[place].strip() for place in self._places.values()]
            if sum(map(bool, own)) >= len(own) - 1 and sum(bool(_NUMERIC.fullmatch(cell)) for cell in own) >= 2:
                raise ValueError(f"line {number}: a row of data stands above the header, on line {self._header_line}")

    def typed(self, types: Mapping[str, pa.DataType], decimal: str) -> dict[str, Cells] | None:
        """The columns in these types, read in one pass, or None unless each line is a row that fits them."""
        try:
            table = self._read(types, decimal)
        except pa.ArrowInvalid:
            return None
        if any(cells.null_count for cells in table.columns) or _has_line_break(table):
            return None
        return self._columns(table)

    def text(self) -> dict[str, Cells]:
        """The columns as text, with the space around each cell."""
        decode(self._data)

        def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
            return "error" if row.text.replace('""', "").replace(self.separator, "").strip() else "skip"

        try:
            table = self._read({}, ".", newlines_in_values=True, invalid_row_handler=skip_blank)
        except pa.ArrowInvalid as error:
            self._check_rows()
            raise ValueError(f"the table cannot be read: {quoted(error)}") from None
        maybe_blank = np.flatnonzero(is_blank(table.column(0)))
        for cells in table.columns[1:]:
            maybe_blank = maybe_blank[is_blank(cells.take(maybe_blank))]
        if maybe_blank.size:
            is_kept = np.ones(len(table), bool)
            is_kept[maybe_blank] = False
            table = table.filter(is_kept)
        if _has_line_break(table):  # Arrow lets a quote that is never closed swallow the rows below it.
            self._check_rows()
        return self._columns(table)

    def line_of(self, row: int) -> int:
        """The line on which `row` begins."""
        return next(itertools.islice(self._records(), row, None), (self._header_line, None))[0]

    def _read(self, types: Mapping[str, pa.DataType], decimal: str, **parsing: object) -> pa.Table:
        column_types = dict.fromkeys(map(str, range(self._width)), pa.string())
        column_types |= {str(self._places[column]): kind for column, kind in types.items()}
        return pyarrow.csv.read_csv(
            self._body,
            pyarrow.csv.ReadOptions(column_names=list(column_types)),
            pyarrow.csv.ParseOptions(delimiter=self.separator, **parsing),
            pyarrow.csv.ConvertOptions(column_types=column_types, null_values=[""], decimal_point=decimal),
        )

    def _columns(self, table: pa.Table) -> dict[str, Cells]:
        if not all(is_blank(cells).all() for cells in table.columns[self._titled :]):
            self._check_rows()
        return {column: table.column(place) for column, place in self._places.items()}

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, after its line. This is slow, and serves to place faults."""
        stream = io.TextIOWrapper(pa.BufferReader(self._body), "utf-8", "replace", newline="")
        reader, line = csv.reader(stream, delimiter=self.separator, strict=strict), self._header_line + 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield line, cells
                line = self._header_line + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line}: a quote is not closed, or a cell is too long ({error})") from None

    def _check_rows(self) -> None:
        for line, cells in self._records(strict=True):
            self._check_length(line, cells)

    def _check_length(self, line: int, cells: list[str]) -> None:
        if len(cells) != self._width or "".join(cells[self._titled :]).strip():
            expected = self._titled if len(cells) != self._titled else self._width
            hint = ". A cell with a comma in it needs quotes" * (self.separator == "," and len(cells) > expected)
            raise ValueError(f"line {line}: the row has {len(cells)} cells, and should have {expected}{hint}")


def is_blank(cells: Cells) -> np.ndarray:
    """Flags of the cells that hold nothing but space."""
    return np.asarray(pc.binary_length(pc.utf8_trim_whitespace(cells))) == 0


def _cells(line: bytes, separator: str) -> list[str]:
    return next(csv.reader([line.decode(errors="replace")], delimiter=separator, skipinitialspace=True), [])


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _has_line_break(table: pa.Table) -> bool:
    chunks = (chunk for cells in table.columns if pa.types.is_string(cells.type) for chunk in cells.chunks)
    return any(b"\n" in (text := chunk.buffers()[2].to_pybytes()) or b"\r" in text for chunk in chunks)
