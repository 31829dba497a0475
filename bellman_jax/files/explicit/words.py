"""A text file as lines of words, which is the form of PRISM's and Storm's explicit files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellman_jax.files.faults import quoted, refuse
from bellman_jax.files.text import Cells, as_numbers, as_whole_numbers, decode, read_utf8

_MOST_BYTES = 2**31 - 2  # Of one Arrow array of strings.


class Lines:
    """The lines of a file that are neither blank nor comments. Rows count from 0, after those that were popped.

    Attributes:
        comments: the lines that begin with `#`, after their numbers.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("the file is above the limit of 2 GB")
        text = decode(read_utf8(path, encoding)).replace("\r\n", "\n").replace("\r", "\n")
        lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([text]), "\n").flatten())
        is_comment = np.asarray(pc.starts_with(lines, "#"))
        numbers = (np.flatnonzero(is_comment) + 1).tolist()
        self.comments: list[tuple[int, str]] = list(zip(numbers, lines.filter(is_comment).to_pylist(), strict=True))
        is_kept = ~is_comment & (np.asarray(pc.binary_length(lines)) > 0)
        self._numbers, self.text = np.flatnonzero(is_kept) + 1, lines.filter(is_kept)
        self._words = pc.ascii_split_whitespace(self.text)

    def __len__(self) -> int:
        return len(self.text)

    def line_of(self, row: int) -> int:
        """The number of the line of `row`."""
        return int(self._numbers[row])

    def pop(self) -> tuple[int, str]:
        """Takes the first line away, and returns it after its number."""
        if not len(self):
            raise ValueError("the file is empty")
        first = self.line_of(0), self.text[0].as_py()
        self._numbers, self.text, self._words = self._numbers[1:], self.text[1:], self._words[1:]
        return first

    @property
    def lengths(self) -> np.ndarray:
        """How many words each row has."""
        return np.asarray(pc.list_value_length(self._words))

    def expect(self, layout: list[str], optional: int = 0) -> None:
        """Refuses a row unless it has the words of `layout`, and at most `optional` more."""
        refuse(
            (self.lengths < len(layout)) | (self.lengths > len(layout) + optional),
            lambda row: f"expected {', '.join(layout)}; got {quoted(self.text[row])}",
        )

    def column(self, place: int) -> Cells:
        """The word at `place` in each row, or null."""
        position = np.asarray(self._words.offsets)[:-1] + place
        return self._words.values.take(pa.array(position, mask=self.lengths <= place))

    def after_first(self) -> tuple[np.ndarray, Cells]:
        """The row of each word that is not the first of its row, and those words."""
        rest = pc.list_slice(self._words, 1)
        return np.repeat(np.arange(len(self)), self.lengths - 1), rest.flatten()


def as_indices(cells: Cells, what: str, limit: int) -> np.ndarray:
    """Cells that each hold one of `range(limit)`."""
    return as_whole_numbers(as_numbers(cells, what), what, limit)
