"""States and actions in a table, as numbers or as names."""

import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellman_jax.core.host import num_cores, on_all_cores
from bellman_jax.files.faults import RowError, quoted, refuse
from bellman_jax.files.tables.spreadsheets import TEXT_MARK, as_text
from bellman_jax.files.text import Cells, as_numbers, as_whole_numbers, matches, plain_number
from bellman_jax.models.pairs import MOST_PAIRS

BLANK = -1

_WORTH_A_THREAD = 1 << 15
_AS_NAMES = "; to read the cells as names, pass names=True"
_SPREADSHEET_ERROR = r"#(?:N/A|NAME\?|(?:REF|VALUE|NUM|NULL|DIV/0|SPILL)!)"


class Labels(NamedTuple):
    """The index in each row of each column, or BLANK, and the distinct names if there are any."""

    columns: list[np.ndarray]
    names: tuple[str, ...] | None

    @property
    def size(self) -> int:
        """How many states or actions there are."""
        return 1 + max(0, *(int(column.max()) for column in self.columns))


def read_labels(columns: dict[str, Cells], decimal: str, as_names: bool) -> Labels:
    """Numbers the cells of columns that share their labels. Names count in order of their first use."""
    (what, first), *others = columns.items()
    if not pa.types.is_string(first.type):
        return Labels(
            [as_whole_numbers(np.asarray(cells), own, MOST_PAIRS, _AS_NAMES) for own, cells in columns.items()], None
        )
    spellings, places = _encoded(first)
    in_first_column, codes = len(spellings), [places]
    for _, cells in others:
        codes.append(places := _places(cells, spellings))
        if (is_new := places < 0).any():
            new, own = _encoded(cells.filter(is_new))
            places[is_new], spellings = len(spellings) + own, pa.concat_arrays([spellings, new])
    try:
        index, names = _read_spellings(spellings, in_first_column, decimal, as_names, what)
    except RowError as error:
        raise RowError(int((np.stack(codes) == error.row).any(0).argmax()), str(error)) from None
    return Labels(codes if index is None else [index[own] for own in codes], None if names is None else tuple(names))


def _encoded(cells: Cells) -> tuple[Cells, np.ndarray]:
    """The distinct spellings, and the place of each cell among them."""
    chunks = cells.dictionary_encode().chunks  # They share their dictionary.
    return chunks[-1].dictionary, np.concatenate([chunk.indices for chunk in chunks])


def _places(cells: Cells, spellings: Cells) -> np.ndarray:
    """The place of each cell among `spellings`, or -1."""
    places = np.empty(len(cells), np.int32)
    # Each part hashes all the spellings again, so none is shorter than they are.
    size = max(-(-len(cells) // num_cores()), len(spellings), _WORTH_A_THREAD)

    def look_up(part: int) -> None:
        own = slice(part * size, (part + 1) * size)
        places[own] = pc.index_in(cells[own], spellings).fill_null(-1)

    on_all_cores(look_up, -(-len(cells) // size))
    return places


def _read_spellings(
    spellings: Cells, in_first_column: int, decimal: str, as_names: bool, what: str
) -> tuple[np.ndarray | None, list[str] | None]:
    """The index of each distinct cell, or None if that is its place, and the names. Rows of faults count spellings."""
    cells = pc.utf8_trim_whitespace(spellings)
    is_blank = np.asarray(pc.binary_length(cells)) == 0
    if not as_names:
        # The first cells settle most columns of names.
        number = plain_number(decimal) + "|"
        if matches(cells[: min(8, in_first_column)], number).all():
            is_number = matches(cells, number)
            if is_number[:in_first_column].all():
                refuse(
                    ~is_number, lambda row: f"the {what} {quoted(cells[row])} is not a number, as others are{_AS_NAMES}"
                )
                numbers = as_numbers(pc.if_else(is_blank, "0", cells), what, decimal)
                return np.where(is_blank, BLANK, as_whole_numbers(numbers, what, MOST_PAIRS, _AS_NAMES)), None
        if pc.any(pc.starts_with(cells, "#")).as_py():
            refuse(matches(cells, _SPREADSHEET_ERROR), lambda row: f"{quoted(cells[row])} is a spreadsheet's error")

    cells, is_marked = _composed(cells, "NFC"), pc.starts_with(cells, TEXT_MARK)
    if not as_names:
        _refuse_lookalikes(cells, np.flatnonzero(~np.asarray(is_marked) & ~is_blank), what)
    if pc.any(is_marked).as_py():
        cells = pc.if_else(is_marked, pc.utf8_slice_codeunits(pc.utf8_ltrim_whitespace(spellings), 1), cells)
    if not is_blank.any() and cells.equals(spellings):
        return None, cells.to_numpy(zero_copy_only=False).tolist()
    merged = pc.if_else(is_blank, None, cells).dictionary_encode()
    return np.asarray(merged.indices.fill_null(BLANK)), merged.dictionary.to_pylist() or None


def _composed(cells: Cells, form: Literal["NFC", "NFKC"]) -> Cells:
    if pc.all(pc.string_is_ascii(cells)).as_py() is not False:
        return cells
    return pa.array([unicodedata.normalize(form, cell) for cell in cells.to_pylist()])


def _looks(names: Cells) -> Cells:
    """What is left of names without the differences that people do not mean."""
    return pc.utf8_rtrim(pc.utf8_lower(_composed(names, "NFKC")), ". \0")


def _refuse_lookalikes(cells: Cells, rows: np.ndarray, what: str) -> None:
    names = cells if len(rows) == len(cells) else cells.take(rows)
    looks = _looks(names)
    if looks.equals(names):
        return
    group = np.asarray(looks.dictionary_encode().indices)
    if group.max() + 1 == len(group):
        return
    first = names.take(np.unique(group, return_index=True)[1][group])
    if (others := np.flatnonzero(pc.not_equal(first, names))).size:
        raise RowError(
            rows[others[0]],
            f"the {what} {quoted(names[others[0]])} differs from {quoted(first[others[0]])} only in letter case or "
            "form. Spell them alike or, if they are two, pass names=True",
        )


def exact_cells(names: Sequence[str]) -> Cells:
    """Cells that stay text in a spreadsheet, and that `read_labels` reads as these very `names`."""
    cells = pa.array(names, pa.string())
    group = np.asarray(_looks(cells).dictionary_encode().indices)
    needs_mark = (
        (np.bincount(group)[group] > 1)
        | matches(cells, f"{plain_number('.')}|{_SPREADSHEET_ERROR}|(?s:{TEXT_MARK}.*)|")
        | np.asarray(pc.not_equal(cells, _composed(pc.utf8_trim_whitespace(cells), "NFC")))
    )
    return pa.array([TEXT_MARK + name if mark else as_text(name) for name, mark in zip(names, needs_mark, strict=True)])
